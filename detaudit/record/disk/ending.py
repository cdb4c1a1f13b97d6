"""Ends a process that `--steps` has stopped, but not in the middle of a save."""

import atexit
import gc
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from detaudit import processes
from detaudit.disk import saves
from detaudit.disk.changes import WRITING
from detaudit.disk.descriptors import Descriptor
from detaudit.disk.line import RunSettings, Topic, tell
from detaudit.disk.places import is_followed
from detaudit.record.disk.callers import real_path
from detaudit.record.patching import wrap

# The program gets this long for its own clean-up, not counting the time that it spends saving.
GRACE_S = 5.0


class Ending:
    """Tells saves, which are waited for, from logs, which are not, by when each file was opened for writing.

    A file that was open as the first step ended is a log. So is one that is text, or is appended to, when the program
    is stopped. One that is opened after the stop is a save. Any other counts as a save for as long as it changes.
    """

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._logs: set[Descriptor] = set()
        self._open_at_stop: set[Descriptor] = set()
        # This has each open file's time stamp, and when that stamp was first seen.
        self._changed: dict[Descriptor, tuple[int, float]] = {}
        # The main thread has opened these since the stop.
        self._opened_by_main: set[str] = set()
        self._stopped_process: int | None = None
        self._is_closing = False

    def first_step_ended(self) -> None:
        self._logs |= set(self._open_files())
        tell(self._settings.socket, Topic.STEPPED)

    def stop(self) -> None:
        """Prepare for the SystemExit that the caller will raise. The program may catch it, or have endless threads."""
        if self._stopped_process == os.getpid():
            return
        self._stopped_process = os.getpid()
        self._open_at_stop = set(self._open_files()) - self._logs
        if self._open_at_stop:
            texts = {file.fileno() for file in _python_files() if isinstance(file, io.TextIOWrapper)}
            self._logs |= {each for each in self._open_at_stop if each.number in texts or saves.is_appended(each)}
        # Leaving a pool, or the interpreter, ends children that the program would have waited for.
        # The other start methods build on this module.
        if module := sys.modules.get("multiprocessing.popen_fork"):
            wrap(ExitStack(), module.Popen, "terminate", self._terminate)
        atexit.register(self._let_threads_finish)
        sys.addaudithook(self._on_open)
        threading.Thread(target=self._end_in_time, name=__name__, daemon=True).start()

    def _end_in_time(self) -> None:
        """End the process if it has not ended by itself after the grace period and its saves."""
        try:
            self._allow_grace(lambda: GRACE_S)
            self._close()
            saves.await_saves(lambda: saves.likely_saves(self._other_processes(), self._settings.own))
            for file in _python_files():
                with suppress(Exception):
                    file.flush()
        finally:
            os._exit(0)

    def _let_threads_finish(self) -> None:
        """At exit, wait for the saves of daemon threads, which would die with the process."""
        self._logs |= {each for each in self._open_files() if each.path in self._opened_by_main}
        others = [each for each in threading.enumerate() if each.name != __name__ and each.daemon]
        if others and self._stopped_process == os.getpid() and self._saves():
            self._allow_grace(lambda: min(GRACE_S, saves.BETWEEN_FILES_S))
            self._close()

    def _allow_grace(self, seconds: Callable[[], float]) -> None:
        """Wait for `seconds()`. A checkpoint may be many files, so the clock stops while each is first saved."""
        started = time.monotonic()
        spent = 0.0
        saves_now: dict[Descriptor, os.stat_result] = {}
        saved: set[str] = set()
        while spent < seconds() and time.monotonic() - started < saves.STALLED_S:
            saves_before, saves_now = saves_now, self._saves()
            saved |= {each.path for each, was in saves_before.items() if _has_ended(was, saves_now.get(each))}
            is_saving = any(each.path not in saved for each in saves_now)
            before = time.monotonic()
            time.sleep(saves.POLL_S)
            spent += 0 if is_saving else time.monotonic() - before

    def _close(self) -> None:
        """Let no thread begin another save, and wait for those that have begun."""
        self._is_closing = True
        # A thread may have just passed the check in `_on_open`.
        time.sleep(saves.POLL_S)
        while self._saves():
            time.sleep(saves.POLL_S)
        for descriptor in set(self._open_files()) - self._logs - self._open_at_stop:
            tell(self._settings.socket, Topic.CUT, descriptor.path)

    def _on_open(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Block a thread that opens a new save while the process is closing. This is an audit hook."""
        if event != "open" or self._stopped_process != os.getpid():
            return
        name, _, flags = arguments
        if not flags & WRITING or isinstance(name, int):
            return
        path = real_path(name, follow=True)
        is_main = threading.current_thread() is threading.main_thread()
        if is_main:
            self._opened_by_main.add(path)
        is_exit_handler = is_main and not threading.main_thread().is_alive()
        is_save = not flags & os.O_APPEND and is_followed(path, self._settings.own)
        if self._is_closing and is_save and not is_exit_handler:
            # This waits until the process ends.
            threading.Event().wait()

    def _saves(self) -> dict[Descriptor, os.stat_result]:
        """Return the open files that count as saves in progress."""
        found = {}
        now = time.monotonic()
        for descriptor, file in self._open_files().items():
            modified, since = self._changed.get(descriptor, (0, now))
            if modified != file.st_mtime_ns:
                since = now
                self._changed[descriptor] = file.st_mtime_ns, now
            if descriptor in self._open_at_stop:
                is_save = time.time() - file.st_mtime < saves.QUIET_S
            else:
                is_save = now - since < saves.STALLED_S
            if is_save and descriptor not in self._logs:
                found[descriptor] = file
        return found

    def _terminate(self, original: Callable[[Any], None], process: Any, /) -> None:
        inherited = {descriptor.path for descriptor in self._logs}
        own = self._settings.own
        saves.await_saves(lambda: [path for path in saves.likely_saves([process.pid], own) if path not in inherited])
        original(process)

    def _open_files(self) -> dict[Descriptor, os.stat_result]:
        return saves.open_for_writing(os.getpid(), self._settings.own)

    @staticmethod
    def _other_processes() -> list[int]:
        return [pid for pid in processes.members(os.environ.get(processes.MARKER, "none")) if pid != os.getpid()]


def _has_ended(was: os.stat_result, now: os.stat_result | None) -> bool:
    """Return whether a save has ended. The next save of the same file may have begun between two polls."""
    return now is None or (now.st_mtime_ns != was.st_mtime_ns and now.st_size <= was.st_size)


def _python_files() -> list[Any]:
    """Return the buffered file objects that Python has open."""
    found = []
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter):
            # A file that is closed, or is no real file, has no descriptor.
            with suppress(OSError, ValueError):
                each.fileno()
                found.append(each)
    return found
