"""Shows a traced run which statement changed a file, or made native code or another program print."""

import builtins
import glob
import io
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from typing import IO, Any

from xxhash import xxh3_64_intdigest

from detaudit.disk.stamps import Stamp, stamp
from detaudit.record.patching import StandIn, patch
from detaudit.trace.visits import Variable, file_variable

# At most this many bytes are hashed, from the end of a file.
MAX_HASHED_BYTES = 1 << 24


class WatchedFiles:
    """Watches the files that match some globs. Globs are used since a path may hold a process id or a random name."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._stamps = {pattern: _stamps(pattern) for pattern in patterns}
        self._open_for_writing: weakref.WeakSet[IO[Any]] = weakref.WeakSet()

    def install(self, undo: ExitStack) -> None:
        if self._stamps:
            stand_in = StandIn(io.open, self._opened, "io")
            patch(undo, io, "open", stand_in)
            patch(undo, builtins, "open", stand_in)

    def changes(self) -> dict[str, Variable]:
        """Return the files that have changed since the last call, as if they were variables."""
        for file in list(self._open_for_writing):
            # The file may be closed, or another thread may be writing to it.
            with suppress(OSError, ValueError, RuntimeError):
                file.flush()
        changed = {}
        for pattern, earlier in self._stamps.items():
            now = _stamps(pattern)
            self._stamps[pattern] = now
            if paths := [path for path in now | earlier if now.get(path) != earlier.get(path)]:
                changed[file_variable(pattern)] = Variable(max(map(_fingerprint, paths)))
        return changed

    def _opened(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        file = original(*args, **kwargs)
        # A file that was opened by its descriptor has a number for a name.
        path = os.path.realpath(file.name) if isinstance(file.name, str | os.PathLike) else ""
        if file.writable() and any(fnmatchcase(path, pattern) for pattern in self._stamps):
            self._open_for_writing.add(file)
        return file


def _stamps(pattern: str) -> dict[str, Stamp]:
    return {path: stamp(path) for path in glob.glob(pattern)}


def _fingerprint(path: str) -> int:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - MAX_HASHED_BYTES))
        return xxh3_64_intdigest(file.read())
    return 0
