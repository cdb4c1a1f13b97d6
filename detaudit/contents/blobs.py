"""Blobs, which are the bytes that a format's reader is given: a whole file, or something inside one."""

import io
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

from detaudit.contents.parts import FilePart

# Streams are read this many bytes at a time.
BLOCK = 1 << 20
# Unpacked data of more bytes than this goes into a temporary file.
KEPT_IN_MEMORY = 16 << 20


@dataclass
class Allowance:
    """How many more bytes one file may unpack to, which stops an archive bomb."""

    left: int

    def spend(self, count: int) -> None:
        self.left -= count
        if self.left < 0:
            raise ValueError("the file unpacks to too much")


@dataclass(frozen=True)
class Blob:
    """A range of bytes in an open file, with the name that its parts go under."""

    file: IO[bytes]
    start: int
    size: int
    allowance: Allowance
    # This function reads any format, so a container need not know the formats of its members.
    reader: Callable[["Blob"], Iterator[FilePart]]
    name: str = ""
    # This counts the containers around the blob.
    depth: int = 0

    def open(self) -> io.BufferedReader:
        """Return a stream over the bytes. Each stream has a position of its own, and needs no closing."""
        return io.BufferedReader(_BlobStream(self))

    def read(self, offset: int, count: int) -> bytes:
        self._check_range(offset, count)
        self.file.seek(self.start + offset)
        return self.file.read(count)

    def head(self, count: int) -> bytes:
        """Return the first `count` bytes, or all of them if there are fewer."""
        return self.read(0, min(count, self.size))

    def slice(self, offset: int, count: int) -> "Blob":
        self._check_range(offset, count)
        return replace(self, start=self.start + offset, size=count)

    def holding(self, data: bytes) -> "Blob":
        """Return a blob of other bytes, with this one's name, depth and allowance."""
        return replace(self, file=io.BytesIO(data), start=0, size=len(data))

    @contextmanager
    def unpacked(self, blocks: Iterable[bytes]) -> Iterator["Blob"]:
        """Yield a blob of decompressed blocks, which count against the allowance. A large one is kept on disk."""
        with tempfile.SpooledTemporaryFile(KEPT_IN_MEMORY) as file:
            for block in blocks:
                self.allowance.spend(len(block))
                file.write(block)
            yield replace(self, file=file, start=0, size=file.tell())

    def parts(self, name: str) -> Iterator[FilePart]:
        """Read these bytes as a file of any format that lies inside another, and return its parts under `name`."""
        return self.reader(replace(self, name=name, depth=self.depth + 1))

    def place_name(self, place: str) -> str:
        return place_name(self.name, place)

    def member_name(self, key: str) -> str:
        return member_name(self.name, key)

    def _check_range(self, offset: int, count: int) -> None:
        if not 0 <= offset <= offset + count <= self.size:
            raise EOFError("the data is cut short")


def place_name(name: str, place: str) -> str:
    """Name a place inside something, as in `log.txt, line 3`."""
    if not name:
        return place
    return f"{name}, {place}"


def member_name(name: str, key: str) -> str:
    """Name a member of a container, as in `model/weight`."""
    if not name:
        return key
    return f"{name}/{key}"


def blocks_of(stream: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    return iter(partial(stream.read, BLOCK), b"")


def text_of(data: bytes) -> str:
    """Decode UTF-8, in such a way that different invalid bytes still give different text."""
    return data.decode(errors="surrogateescape")


class _BlobStream(io.RawIOBase):
    """A file object over a blob's range of bytes, for the libraries that read from one."""

    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.blob.size}[whence]
        if origin + offset < 0:
            raise OSError("a position before the start")
        self.position = origin + offset
        return self.position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self.blob.size - self.position, BLOCK)
        if count <= 0:
            return 0
        data = self.blob.read(self.position, count)
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
