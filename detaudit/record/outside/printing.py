"""Records what the program prints, with the line that prints it.

Text for the run's log goes into the *printout* instead, a file of tagged records. Those also say when other programs
ran, and list *labels*: ids, ports and names that only tell one run from another.
"""

import os

# `posix` still has the original functions after those in `os` are wrapped.
import posix
import re
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from functools import partial
from types import CodeType, FrameType, ModuleType
from typing import Any, TextIO

from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import hook, pass_on, when_imported, wrap
from detaudit.terms import Frame, Phase
from detaudit.trace.printout import LOG_VARIABLE, Tag, encoded, encoded_text, printout_of
from detaudit.trace.sites import in_pool

_STREAMS = {"stdout": "standard output", "stderr": "standard error"}
# `os.system` does not tell the id of its process.
_UNKNOWN_PID = 0
# This matches the names that Python gives to threads and processes.
_NUMBERED = re.compile(r"\w+-\d+([_:]\d+)*( \(.*\))?")


class Printing:
    """Writes one process's records to the printout."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._log_path = os.environ.get(LOG_VARIABLE, "")
        self._descriptor: int | None = None
        # This has the number of each site that the printout has been told of.
        self._sites: dict[Hashable, int] = {}
        # A site is found faster by the instructions on the stack. Their code is kept, so that no address is reused.
        self._sites_by_path: dict[Hashable, int] = {}
        self._codes: list[CodeType] = []
        # If a thread has begun a line of text on a stream, the rest of that line keeps the same site.
        self._unfinished: dict[tuple[int, str], int] = {}

    def install(self, undo: ExitStack) -> None:
        try:
            self._log_status = posix.stat(self._log_path)
        except OSError:
            # The log is missing because this process is on another machine.
            return
        for attribute, name in _STREAMS.items():
            stream = getattr(sys, attribute)
            if hasattr(stream, "__dict__"):
                wrap(undo, stream, "write", partial(self._write, stream, name))
        wrap(undo, subprocess.Popen, "__init__", self._start_program)
        wrap(undo, subprocess.Popen, "wait", self._wait_for_program)
        wrap(undo, os, "system", self._system)
        wrap(undo, threading.Thread, "start", self._start_thread)
        hook(undo, "multiprocessing.process", "BaseProcess.start", self._start_process)
        when_imported(undo, "socket", lambda module: wrap(undo, module.socket, "getsockname", self._own_address))
        self.add_record(Tag.LABEL, str(threading.get_ident()))
        when_imported(undo, "tempfile", partial(self._watch_temporary_names, undo))

    def forked(self) -> None:
        self._sites.clear()
        self._sites_by_path.clear()
        self._unfinished.clear()

    def add_record(self, tag: Tag, *fields: object) -> None:
        self._append(encoded(tag, *fields))

    def _append(self, record: bytes) -> bool:
        """Add a record to the printout, and return whether that worked."""
        try:
            if self._descriptor is None:
                self._descriptor = posix.open(printout_of(self._log_path), os.O_WRONLY | os.O_APPEND)
            return posix.write(self._descriptor, record) == len(record)
        except OSError:
            return False

    def _write(self, stream: TextIO, name: str, original: Callable[[str], int], text: str, /) -> int:
        size = self._size_of_log(stream, text)
        if size is None:
            return original(text)
        thread = self._log.thread()
        writer = (threading.get_ident(), name)
        site = self._unfinished.pop(writer, None) or self._site(name, thread.phase, sys._getframe())
        ends_line = text.endswith("\n") or "\r" in text
        if text and not ends_line:
            self._unfinished[writer] = site
        is_recorded = self._append(encoded_text(thread.number, site, self._log.step, size, text))
        if is_recorded:
            return len(text)
        return original(text)

    def _size_of_log(self, stream: TextIO, text: str) -> int | None:
        """Return the size of the run's log, or None if the stream leads elsewhere or would refuse the text."""
        try:
            str.encode(text, stream.encoding, stream.errors or "strict")
            status = posix.fstat(stream.fileno())
        except (OSError, TypeError, ValueError):
            return None
        if not os.path.samestat(status, self._log_status):
            return None
        return status.st_size

    def _site(self, stream: str, phase: Phase, frame: FrameType) -> int:
        """Return the number of the site that is printing."""
        path: list[object] = [stream, phase]
        caller: FrameType | None = frame
        while caller is not None:
            path += id(caller.f_code), caller.f_lasti
            caller = caller.f_back
        key = tuple(path)
        number = self._sites_by_path.get(key)
        if number is None:
            self._codes += [caller.f_code for caller, _ in traceback.walk_stack(frame)]
            number = self._site_of_stack(stream, phase, self._log.frames.stack(frame))
            self._sites_by_path[key] = number
        return number

    def _site_of_stack(self, stream: str, phase: Phase, stack: tuple[Frame, ...]) -> int:
        """Return the number of a site. A new one is first described in the printout."""
        key = (stream, phase, stack)
        if key not in self._sites:
            # The dict keeps the key alive, so its id is a number that no other site of this process has.
            number = self._sites.setdefault(key, id(key))
            frames = [list(vars(entry).values()) for entry in stack]
            self.add_record(Tag.SITE, number, stream, phase, in_pool(stack), frames)
        return self._sites[key]

    def _start_program(self, original: Callable[..., None], process: Any, /, *args: Any, **kwargs: Any) -> None:
        size = self._size_so_far()
        original(process, *args, **kwargs)
        self.add_record(Tag.LABEL, str(process.pid))
        self.add_record(Tag.STARTED, process.pid, size)

    def _wait_for_program(self, original: Callable[..., int], process: Any, /, *args: Any, **kwargs: Any) -> int:
        status = original(process, *args, **kwargs)
        self.add_record(Tag.ENDED, process.pid, self._size_so_far())
        return status

    def _system(self, original: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
        self.add_record(Tag.STARTED, _UNKNOWN_PID, self._size_so_far())
        status: int = pass_on(original, args, kwargs)
        self.add_record(Tag.ENDED, _UNKNOWN_PID, self._size_so_far())
        return status

    def _size_so_far(self) -> int:
        with suppress(OSError):
            return posix.stat(self._log_path).st_size
        return 0

    def _start_thread(self, original: Callable[..., None], thread: threading.Thread, /) -> None:
        original(thread)
        self.add_record(Tag.LABEL, str(thread.native_id))
        self.add_record(Tag.LABEL, str(thread.ident))
        self._tell_of_worker(thread.name)

    def _start_process(self, original: Callable[..., None], process: Any, /) -> None:
        original(process)
        self._tell_of_worker(process.name)

    def _tell_of_worker(self, name: str) -> None:
        """Mark a worker's numbered name as a label, since it is not a result which worker takes a task."""
        if _NUMBERED.fullmatch(name):
            self.add_record(Tag.LABEL, name)

    def _own_address(self, original: Callable[..., Any], connection: Any, /) -> Any:
        """Mark a socket's port as a label. A program asks for its own address to learn which free port it got."""
        address = original(connection)
        if isinstance(address, tuple) and len(address) > 1 and address[1]:
            self.add_record(Tag.LABEL, str(address[1]))
        return address

    def _watch_temporary_names(self, undo: ExitStack, tempfile: ModuleType) -> None:
        wrap(undo, tempfile._RandomNameSequence, "__next__", self._temporary_name)

    def _temporary_name(self, original: Callable[..., Any], /, *args: Any) -> Any:
        made_up = original(*args)
        self.add_record(Tag.LABEL, str(made_up))
        return made_up
