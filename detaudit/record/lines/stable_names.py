"""Stands in for what differs in each run but is no fault: temporary names, the process id, and the state of futures.

Fingerprints use these stand-ins, so that such a value does not look like the source of a difference.
"""

import itertools
import os
import re
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from detaudit.record.frames import Frames, is_stdlib, true_caller
from detaudit.record.lines.lookup import is_instance
from detaudit.record.patching import when_imported, wrap

MAX_TEMPORARY_NAMES = 32
# A process id needs this many digits to be recognised in a string.
_SHORTEST_PID = 3
# A future's number has the name of the counter that it is from, and its count there.
FutureNumber = tuple[str, int]


def without_pid(text: str) -> str:
    """Replace this process's id in a string, so that a name which contains it is equal in each run.

    A short id is left alone, since it could be any other number.
    """
    pid = str(os.getpid())
    is_in_name = len(text) > len(pid) >= _SHORTEST_PID and pid in text
    if not is_in_name:
        return text
    return re.sub(rf"(?<!\d){pid}(?!\d)", "<pid>", text)


class TemporaryNames:
    """Numbers the names that `tempfile` makes up for the user's code."""

    def __init__(self, frames: Frames) -> None:
        self._frames = frames
        # Each name has a mask of the same length, so that a pickle stays valid when one replaces the other.
        self._masks: list[tuple[bytes, bytes]] = []

    def install(self, undo: ExitStack) -> None:
        when_imported(undo, "tempfile", partial(self._follow, undo))

    def masked(self, data: bytes) -> bytes:
        """Replace the temporary names with their numbers, which are the same in each run."""
        for name, mask in self._masks:
            data = data.replace(name, mask)
        return data

    def unmasked(self, data: bytes) -> bytes:
        """Replace the numbers with this run's temporary names."""
        for name, mask in self._masks:
            data = data.replace(mask, name)
        return data

    def _follow(self, undo: ExitStack, module: ModuleType) -> None:
        for name in ("mkdtemp", "mkstemp", "NamedTemporaryFile"):
            wrap(undo, module, name, self._make)

    def _make(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        callers = [frame for frame in self._frames.stack(sys._getframe()) if not is_stdlib(frame.file)]
        is_for_user = bool(callers) and callers[-1].user
        if is_for_user and len(self._masks) < MAX_TEMPORARY_NAMES:
            name = os.fsencode(os.path.basename(_path_of(made)))
            mask = f"~{len(self._masks)}".encode().ljust(len(name), b"~")
            self._masks.append((name, mask))
        return made


def _path_of(made: Any) -> Any:
    """Return the path in what `tempfile` returned: a descriptor with its path, an open file, or a path alone."""
    if isinstance(made, tuple):
        return made[1]
    return getattr(made, "name", made)


class FutureNumbers:
    """Numbers each new future. A future counts by its number, since its state depends on when it is looked at.

    Two futures with one number look alike, so a change in their order would go unseen.
    """

    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[object, FutureNumber] = weakref.WeakKeyDictionary()
        self._in_main_thread = itertools.count()
        self._in_other_threads = itertools.count()
        # Each executor has a counter for each line that submits to it.
        self._by_executor: weakref.WeakKeyDictionary[object, dict[int, Iterator[int]]] = weakref.WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        when_imported(undo, "concurrent.futures", lambda module: wrap(undo, module.Future, "__init__", self._make))

    def of(self, future: object) -> FutureNumber:
        return self._numbers.get(future, ("unseen", 0))

    def _make(self, original: Callable[..., None], future: object, /) -> None:
        original(future)
        self._numbers[future] = self._next_number(true_caller(sys._getframe()))

    def _next_number(self, maker: FrameType | None) -> FutureNumber:
        """Return the number of a future that this frame makes.

        Threads that submit tasks side by side would take numbers in any order, so there each executor counts for
        itself. Executors have no order either, so it is the submitting line that tells their futures apart.
        """
        if threading.current_thread() is threading.main_thread():
            return "main", next(self._in_main_thread)
        executor = maker.f_locals.get("self") if maker else None
        if maker is None or not is_instance(executor, "concurrent.futures", "Executor"):
            return "thread", next(self._in_other_threads)
        submitter = true_caller(maker.f_back)
        line = submitter.f_lineno if submitter else 0
        counters = self._by_executor.setdefault(executor, defaultdict(itertools.count))
        return f"line {line}", next(counters[line])
