"""Tells where a run has begun to add to a file, such as a log that every run appends to."""

import heapq
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from detaudit.disk.stamps import FILE, stamp

# A log has been written lately, so only this many of the newest files are looked at.
MOST_FILES = 1000
_TAIL = 1024


class EarlierEnds:
    """Remembers the size and the last bytes that files had before the run."""

    def __init__(self, paths: Iterable[str]) -> None:
        stamps = ((path, stamp(path)) for path in paths)
        files = ((path, found) for path, found in stamps if found.kind == FILE and found.size)
        newest = heapq.nlargest(MOST_FILES, files, key=lambda item: item[1].modified)
        self._ends = {path: (found.size, _before(path, found.size)) for path, found in newest}

    def appended_at(self, path: str) -> int:
        """Return the file's earlier size if it has grown and still has its earlier last bytes there, or else 0."""
        size, tail = self._ends.get(path, (0, b""))
        if not tail or stamp(path).size <= size:
            return 0
        return size if _before(path, size) == tail else 0


def copy_from(path: str | Path, offset: int, target: IO[bytes]) -> None:
    """Write the part of a file that begins at `offset` to `target`, and flush that."""
    with open(path, "rb") as file:
        file.seek(offset)
        shutil.copyfileobj(file, target)
    target.flush()


def _before(path: str, offset: int) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, offset - _TAIL))
        return file.read(min(offset, _TAIL))
    return b""
