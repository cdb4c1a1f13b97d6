"""Finds out when a file that the program opened for writing is closed, which is when it is stamped."""

import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from detaudit.record.disk.ledger import FileUse
from detaudit.record.disk.writes import Writes


@dataclass(eq=False)
class OpenFile:
    token: str
    path: str
    appends: bool
    readable: bool  # only then can it be mapped into memory
    pid: int
    sequential: bool = False  # it was emptied, and is written as text, so from front to back
    appended: int | None = None
    inode: int | None = None
    reach: int | None = None  # its position when it was closed


def raw_of(file: Any) -> Any:
    return getattr(getattr(file, "buffer", file), "raw", file)


class OpenFiles:
    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        self._open: set[OpenFile] = set()
        self._by_descriptor: dict[int, OpenFile] = {}
        self._files: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, handle: OpenFile, descriptor: int | None = None) -> None:
        self._open.add(handle)
        if descriptor is not None:
            self._by_descriptor[descriptor], handle.inode = handle, os.fstat(descriptor).st_ino

    def take(self, descriptor: object) -> OpenFile | None:
        return self._by_descriptor.pop(descriptor, None) if isinstance(descriptor, int) else None

    def attach(self, handle: OpenFile, file: Any) -> None:
        """The program gets the real file object. Its buffers call the methods of the raw file by name."""
        self._open.add(handle)
        self._files.add(file)
        raw = raw_of(file)
        kind, handle.inode = type(raw), os.fstat(raw.fileno()).st_ino
        # A cycle would keep an unbuffered file open after the program has dropped it.
        target = weakref.ref(raw) if raw is file else lambda: raw

        def close() -> None:
            if (found := target()) is not None:
                vars(found).pop("close", None)
                vars(found).pop("write", None)
                with suppress(OSError, ValueError):
                    handle.reach = found.tell() if handle.sequential else None
                try:
                    kind.close(found)
                finally:
                    self.closed(handle)

        def write(data: Any) -> Any:
            count = kind.write(target(), data)
            handle.appended = (handle.appended or 0) + (count or 0)
            return count

        raw.close = close
        if handle.appends and raw is not file:
            handle.appended, raw.write = 0, write

    def closed(self, handle: OpenFile, *, exiting: bool = False) -> None:
        if handle not in self._open:
            return
        with suppress(OSError):  # the audit may be over
            if handle.readable and not exiting and _is_mapped(handle.path):
                self._writes.set_use(handle.token, FileUse.LOG)
                return
            self._open.discard(handle)
            if handle.pid == os.getpid():
                self._writes.end(handle.token, handle.appended, handle.inode, handle.reach)
            elif handle.appended:
                self._writes.appended(handle.path, handle.appended)

    def flush(self) -> None:
        for file in list(self._files):
            with suppress(OSError, ValueError, RuntimeError):
                file.flush()

    def exiting(self) -> None:
        for handle in list(self._open):
            self.closed(handle, exiting=True)

    def forked(self) -> None:
        for handle in self._open:
            handle.appended = handle.appended and 0


def _is_mapped(path: str) -> bool:
    """`numpy.memmap` closes its file, and goes on writing."""
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        return b" " + os.fsencode(path) + b"\n" in maps.read()
    return False
