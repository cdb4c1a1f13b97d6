"""Copies a file with its holes. A database such as LMDB may claim a terabyte, and use a few blocks of it."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

_BLOCK = 512


def room_for(path: str) -> int:
    """Return how many bytes a copy of the file takes."""
    with suppress(OSError):
        found = os.lstat(path)
        # A file on a disk that compresses also uses fewer blocks than its size, so the data is measured.
        if _may_have_holes(found):
            with open(path, "rb") as file:
                return sum(end - start for start, end in _stretches(file.fileno()))
        return found.st_size
    return 0


def copy_content(source: str, target: str) -> None:
    """Copy the content, and leave the holes as holes. If the target exists, it keeps its inode."""
    found = os.stat(source)
    if not _may_have_holes(found):
        shutil.copyfile(source, target)
        return
    with open(source, "rb") as reading, open(target, "wb") as writing:
        for start, end in _stretches(reading.fileno()):
            os.lseek(writing.fileno(), start, os.SEEK_SET)
            while sent := os.sendfile(writing.fileno(), reading.fileno(), start, end - start):
                start += sent
        writing.truncate(found.st_size)


def _may_have_holes(found: os.stat_result) -> bool:
    return found.st_blocks * _BLOCK < found.st_size


def _stretches(descriptor: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each stretch of data."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end
