"""Names the programs that this one starts, and carries the recorder into them."""

import ctypes
import mmap
import os
import secrets
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from detaudit.record.heritage import POPEN, STARTUP, Heritage
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import wrap
from detaudit.record.process.clusters import watch_clusters
from detaudit.trace.names import LAUNCH_VARIABLE, UNRECORDED
from detaudit.trace.sites import user_frame

_COMPILERS = (os.path.join(os.sep, "triton", ""), os.path.join("torch", "_inductor", ""))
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
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._counts: Counter[str] = Counter()
        self._heritage = Heritage()

    def install(self, undo: ExitStack) -> None:
        show_sign()
        wrap(undo, subprocess.Popen, "__init__", self._popen)
        self._heritage.install(undo)
        watch_clusters(undo, partial(note_unrecorded, self._log.run.folder))

    def next_launch(self) -> str:
        """Return a name for the next child: the line that starts it, and how many that line has started.

        Each line has its own count, since other lines may start a process in one run only.
        """
        stack = self._log.frames.stack(sys._getframe())
        frame = user_frame(stack)
        line = frame.source.strip() if frame else ""
        # A compiler starts more tools while its cache is cold, which must not change the numbers of the line's own.
        if any(folder in each.file for each in stack if not each.user for folder in _COMPILERS):
            line = "a compiler"
        self._counts[line] += 1
        return f"{self._log.identity.launch}/{line[:80]}#{self._counts[line]}"[-1000:]

    def _popen(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        try:
            call = POPEN.bind(*args, **kwargs)
        except TypeError:
            call = None
        # The arguments are wrong, and Popen words that error best.
        if call is None:
            return original(*args, **kwargs)
        given = call.arguments.get("env")
        # Without `env`, a child inherits the C library's environment, which may hold more than `os.environ`.
        os.putenv(LAUNCH_VARIABLE, launch := self.next_launch())
        if given is not None:
            call.arguments["env"] = self._heritage.completed(given) | {LAUNCH_VARIABLE: launch}
        try:
            original(*call.args, **call.kwargs)
        finally:
            os.putenv(LAUNCH_VARIABLE, self._log.identity.launch)
        return None
