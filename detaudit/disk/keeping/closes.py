"""Hears from the kernel when a file is made, or is closed after writing, whoever does it. See inotify(7)."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

CLOSED = 0x8
CLOSED_UNWRITTEN = 0x10
OPENED = 0x20
CREATED = 0x100
REMOVED = 0x200
# This is IN_EXCL_UNLINK. Without it, a file that has lost its name would be taken for the next of that name.
_NOT_ONCE_REMOVED = 0x4000000
_HEADER = struct.Struct("iIII")

_libc = ctypes.CDLL(None)


class FileEvent(NamedTuple):
    path: str
    kind: int


class FolderWatch:
    """An inotify instance that watches folders and single files.

    If the kernel refuses, or has no watches left, there are no events. A file then counts as open until the run ends.
    """

    def __init__(self) -> None:
        self.descriptor = int(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._paths: dict[int, str] = {}

    def watch(self, folder: str) -> None:
        wanted = CLOSED | CREATED | REMOVED | _NOT_ONCE_REMOVED
        number = _libc.inotify_add_watch(self.descriptor, os.fsencode(folder), wanted)
        self._paths[number] = folder

    def watch_opens(self, file: str) -> None:
        """Also report each opening of this file. Every reader causes one, so whole folders are not watched for it."""
        self._paths[_libc.inotify_add_watch(self.descriptor, os.fsencode(file), OPENED | CLOSED_UNWRITTEN)] = file

    def events(self) -> Iterator[FileEvent]:
        """Yield the events that have happened since the last call."""
        # The read raises once there are no more events.
        with suppress(OSError):
            while data := os.read(self.descriptor, 1 << 16):
                yield from self._parsed(data)

    def forget(self) -> None:
        for number in self._paths:
            _libc.inotify_rm_watch(self.descriptor, number)
        self._paths.clear()

    def close(self) -> None:
        with suppress(OSError):
            os.close(self.descriptor)

    def _parsed(self, data: bytes) -> Iterator[FileEvent]:
        offset = 0
        while offset < len(data):
            number, kind, _, length = _HEADER.unpack_from(data, offset)
            offset += _HEADER.size + length
            name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
            if watched := self._paths.get(number):
                yield FileEvent(os.path.join(watched, name) if name else watched, kind)
