"""Names the programs that this one starts, and carries the recorder into them."""

import ctypes
import itertools
import mmap
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from detaudit.record.child_environment import POPEN_SIGNATURE, STARTUP, ChildEnvironment
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import wrap
from detaudit.record.plugins import ProcessPlugin
from detaudit.record.process.clusters import watch_clusters
from detaudit.terms import Frame
from detaudit.trace.names import LAUNCH_VARIABLE, UNRECORDED
from detaudit.trace.plan import Plan
from detaudit.trace.sites import user_frame

_COMPILER_FOLDERS = (os.path.join(os.sep, "triton", ""), os.path.join("torch", "_inductor", ""))
_LONGEST_LINE = 80
_LONGEST_LAUNCH = 1000
# Each process that has the recorder maps this file into its memory.
SIGN = os.path.join(STARTUP, "sitecustomize.py")


def show_sign() -> None:
    """Let the auditor see that this process has the recorder, by mapping `SIGN` into its memory.

    A fork inherits a mapping and a new program loses it, just as with the recorder. The environment tells less: Python
    may ignore it, and a process that sets its title writes over it.
    """
    # Python's own mmap would keep a descriptor open, and would end before the process does.
    libc = ctypes.CDLL(None)
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    with open(SIGN, "rb") as file:
        libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)


def note_unrecorded(folder: str, name: str) -> Path:
    """Leave a file in the run's folder which says that the process `name` was not recorded."""
    note = Path(folder, f"{secrets.token_hex(4)}{UNRECORDED}")
    note.write_bytes(os.fsencode(name))
    return note


class Launches:
    """Tells each child its launch, which is a name that lists the lines that started it and its ancestors."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        # Threads may launch at the same time, and `next` never gives two of them the same number.
        self._counters: dict[str, Iterator[int]] = {}
        # Each process has its own lock, by its pid, since a fork may happen while another thread holds the parent's.
        self._environment_locks: dict[int, threading.RLock] = {}
        self._child_environment = ChildEnvironment()

    def install(self, undo: ExitStack) -> None:
        show_sign()
        wrap(undo, subprocess.Popen, "__init__", self._popen)
        self._child_environment.install(undo)
        watch_clusters(undo, partial(note_unrecorded, self._log.run.folder))

    def next_launch(self) -> str:
        """Return a name for the next child: the line that starts it, and how many that line has started.

        Each line has its own count, since other lines may start a process in one run only.
        """
        line = _launching_line(self._log.frames.stack(sys._getframe()))
        number = next(self._counters.setdefault(line, itertools.count(1)))
        launch = f"{self._log.identity.launch}/{line[:_LONGEST_LINE]}#{number}"
        return launch[-_LONGEST_LAUNCH:]

    def _popen(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        try:
            call = POPEN_SIGNATURE.bind(*args, **kwargs)
        except TypeError:
            call = None
        if call is None:
            # The arguments are wrong, and Popen words that error best.
            original(*args, **kwargs)
            return
        launch = self.next_launch()
        given = call.arguments.get("env")
        if given is not None:
            call.arguments["env"] = self._child_environment.completed(given) | {LAUNCH_VARIABLE: launch}
            original(*call.args, **call.kwargs)
            return
        # Without `env`, a child inherits the C library's environment, which may hold more than `os.environ`. So the
        # launch is put there. All threads share that environment, and must take turns until their child has started.
        with self._environment_locks.setdefault(os.getpid(), threading.RLock()):
            os.putenv(LAUNCH_VARIABLE, launch)
            try:
                original(*call.args, **call.kwargs)
            finally:
                os.putenv(LAUNCH_VARIABLE, self._log.identity.launch)


def _launching_line(stack: tuple[Frame, ...]) -> str:
    """Return the text of the user's line that starts a child."""
    # A compiler starts more tools while its cache is cold, which must not change the numbers of the line's own.
    if any(map(_is_in_compiler, stack)):
        return "a compiler"
    frame = user_frame(stack)
    return frame.source.strip() if frame else ""


def _is_in_compiler(frame: Frame) -> bool:
    return not frame.user and any(folder in frame.file for folder in _COMPILER_FOLDERS)


class LaunchesPlugin(ProcessPlugin):
    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return plan.owns_process

    def install(self, undo: ExitStack) -> None:
        self.host.launches.install(undo)
