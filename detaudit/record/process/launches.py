"""Names the programs that this one starts, and carries the recorder into them."""

import os
import re
import secrets
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from detaudit.record.heritage import POPEN, STARTUP, Heritage
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import wrap
from detaudit.trace.names import FOLDER_VARIABLE, LAUNCH_VARIABLE, PLAN_VARIABLE, UNRECORDED
from detaudit.trace.sites import user_frame

_COMPILERS = (os.path.join(os.sep, "triton", ""), os.path.join("torch", "_inductor", ""))


def avoids_recorder(words: Sequence[str], environment: Mapping[str, str]) -> bool:
    """Is this a Python interpreter that will not load the recorder?"""
    if not words or not re.fullmatch(r"python[0-9.]*t?", os.path.basename(words[0])):  # `t` is free-threaded
        return False
    has_variables = PLAN_VARIABLE in environment and FOLDER_VARIABLE in environment
    has_startup = STARTUP in environment.get("PYTHONPATH", "").split(os.pathsep)
    return _is_isolated(words[1:]) or not (has_variables and has_startup)


def _is_isolated(arguments: Sequence[str]) -> bool:
    """Do Python's own options, which end at the program, include -I, -E or -S?"""
    rest = iter(arguments)
    for word in rest:
        if word == "-" or not word.startswith("-"):
            break
        flags = "" if word.startswith("--") else word[1:]
        # One word may hold several flags, up to one that takes a value from the rest of it or from the next word.
        end = min((flags.index(flag) for flag in "cmWX" if flag in flags), default=len(flags))
        if set(flags[:end]) & set("IES"):
            return True
        if flags[end : end + 1] in ("c", "m"):
            break
        if flags[end:] in ("W", "X"):
            next(rest, None)
    return False


def note_unrecorded(folder: str, words: Sequence[str]) -> None:
    command = shlex.join([os.path.basename(words[0]), *words[1:]])[:200]
    Path(folder, f"{secrets.token_hex(4)}{UNRECORDED}").write_bytes(os.fsencode(command))


class Launches:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._counts: Counter[str] = Counter()
        self._heritage = Heritage()

    def install(self, undo: ExitStack) -> None:
        wrap(undo, subprocess.Popen, "__init__", self._popen)
        self._heritage.install(undo)

    def next_launch(self) -> str:
        """The line that starts a process, and how many it has started. Other lines may run in one run only."""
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
        if call is None:  # Popen words the mistake best
            return original(*args, **kwargs)
        given, command = call.arguments.get("env"), call.arguments["args"]
        # Without `env`, a child inherits the C library's environment, which may hold more than `os.environ`.
        os.putenv(LAUNCH_VARIABLE, launch := self.next_launch())
        if given is not None:
            call.arguments["env"] = self._heritage.completed(given) | {LAUNCH_VARIABLE: launch}
        try:
            original(*call.args, **call.kwargs)
        finally:
            os.putenv(LAUNCH_VARIABLE, self._log.identity.launch)
        if isinstance(command, list | tuple) and self._log.frames.is_user(_launcher()):
            words = list(map(os.fsdecode, command))
            if avoids_recorder(words, self._heritage.completed({})):  # it has our variables, so only its options count
                note_unrecorded(self._log.run.folder, words)
        return None


def _launcher() -> str:
    """The file of the code that called `subprocess`."""
    frame = sys._getframe(3)  # past `_popen` and its wrapper
    while frame.f_back and frame.f_code.co_filename in (subprocess.__file__, wrap.__code__.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename
