"""Tells a traced run which statement has changed a file, or has had native code or another program print."""

import builtins
import io
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import IO, Any

from xxhash import xxh3_64_intdigest

from detaudit.record.patching import StandIn, patch
from detaudit.trace.visits import Variable, file_variable

MOST_HASHED = 1 << 24  # bytes, from the end of a file


class WatchedFiles:
    def __init__(self, paths: Iterable[str]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}
        self._open: weakref.WeakSet[IO[Any]] = weakref.WeakSet()

    def install(self, undo: ExitStack) -> None:
        if self._stamps:
            stand_in = StandIn(io.open, self._opened, "io")
            patch(undo, io, "open", stand_in)
            patch(undo, builtins, "open", stand_in)

    def changes(self) -> dict[str, Variable]:
        """The files that have changed since the last call, as if they were variables."""
        for file in list(self._open):
            with suppress(OSError, ValueError, RuntimeError):  # it is closed, or another thread is writing
                file.flush()
        changed = {}
        for path, earlier in self._stamps.items():
            if (stamp := _stamp(path)) != earlier:
                self._stamps[path] = stamp
                changed[file_variable(path)] = Variable(_fingerprint(path))
        return changed

    def _opened(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        file = original(*args, **kwargs)
        if file.writable() and isinstance(file.name, str) and os.path.realpath(file.name) in self._stamps:
            self._open.add(file)
        return file


def _stamp(path: str) -> tuple[int, int, int] | None:
    with suppress(OSError):
        found = os.stat(path)
        return found.st_ino, found.st_size, found.st_mtime_ns
    return None


def _fingerprint(path: str) -> int:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - MOST_HASHED))
        return xxh3_64_intdigest(file.read())
    return 0
