"""Learns from the kernel when a file is made, opened, closed or removed, whoever does it. See inotify(7)."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

IN_CLOSE_WRITE = 0x8
IN_CLOSE_NOWRITE = 0x10
IN_OPEN = 0x20
IN_CREATE = 0x100
IN_DELETE = 0x200
# Without this flag, a file that has lost its name would be taken for the next of that name.
_IN_EXCL_UNLINK = 0x4000000
_EVENT_HEADER = struct.Struct("iIII")
_READ_BYTES = 1 << 16

_libc = ctypes.CDLL(None)


class FileEvent(NamedTuple):
    path: str
    mask: int


class Inotify:
    """An inotify instance that watches folders and single files.

    If the kernel refuses, or has no watches left, there are no events. A file then counts as open until the run ends.
    """

    def __init__(self) -> None:
        self.descriptor = int(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._path_by_watch: dict[int, str] = {}

    def watch_folder(self, folder: str) -> None:
        """Report each file in the folder that is made, removed, or closed by a writer."""
        self._add_watch(folder, IN_CLOSE_WRITE | IN_CREATE | IN_DELETE | _IN_EXCL_UNLINK)

    def watch_opens(self, file: str) -> None:
        """Also report each opening of this file. Every reader causes one, so whole folders are not watched for it."""
        self._add_watch(file, IN_OPEN | IN_CLOSE_NOWRITE)

    def events(self) -> Iterator[FileEvent]:
        """Yield the events that have happened since the last call."""
        # The read raises once there are no more events.
        with suppress(OSError):
            while data := os.read(self.descriptor, _READ_BYTES):
                yield from self._parse(data)

    def remove_watches(self) -> None:
        for watch in self._path_by_watch:
            _libc.inotify_rm_watch(self.descriptor, watch)
        self._path_by_watch.clear()

    def close(self) -> None:
        with suppress(OSError):
            os.close(self.descriptor)

    def _add_watch(self, path: str, mask: int) -> None:
        watch = _libc.inotify_add_watch(self.descriptor, os.fsencode(path), mask)
        self._path_by_watch[watch] = path

    def _parse(self, data: bytes) -> Iterator[FileEvent]:
        offset = 0
        while offset < len(data):
            watch, mask, _, name_length = _EVENT_HEADER.unpack_from(data, offset)
            name_start = offset + _EVENT_HEADER.size
            offset = name_start + name_length
            path = self._path_by_watch.get(watch)
            if not path:
                continue
            # An event of a watched folder has the file's name. One of a watched file has none.
            if name := data[name_start:offset].rstrip(b"\0"):
                path = os.path.join(path, os.fsdecode(name))
            yield FileEvent(path, mask)
