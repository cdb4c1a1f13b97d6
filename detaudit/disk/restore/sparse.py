"""Copies a file with its holes. A database such as LMDB may claim a terabyte, and use a few blocks of it."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

_BLOCK_BYTES = 512


def room_for(path: str) -> int:
    """Return how many bytes a copy of the file takes."""
    with suppress(OSError):
        status = os.lstat(path)
        # A file on a disk that compresses also uses fewer blocks than its size, so the data is measured.
        if _may_have_holes(status):
            with open(path, "rb") as file:
                return sum(end - start for start, end in _data_ranges(file.fileno()))
        return status.st_size
    return 0


def copy_content(source: str, target: str) -> None:
    """Copy the content, and leave the holes as holes. If the target exists, it keeps its inode."""
    status = os.stat(source)
    if not _may_have_holes(status):
        shutil.copyfile(source, target)
        return
    with open(source, "rb") as source_file, open(target, "wb") as target_file:
        for start, end in _data_ranges(source_file.fileno()):
            os.lseek(target_file.fileno(), start, os.SEEK_SET)
            while sent := os.sendfile(target_file.fileno(), source_file.fileno(), start, end - start):
                start += sent
        target_file.truncate(status.st_size)


def _may_have_holes(status: os.stat_result) -> bool:
    return status.st_blocks * _BLOCK_BYTES < status.st_size


def _data_ranges(descriptor: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each range of the file that is no hole."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            is_past_last_data = error.errno == errno.ENXIO
            if is_past_last_data:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end
