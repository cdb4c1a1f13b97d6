"""Keeps what one run leaves on disk for the other runs. It imports no torch.

A store is a folder that any thread or process may write to. It takes three things:

- A *value* is put under a key. Every process can get it at once.
- A *record* is added after those that came before it. Records are buffered, since there may be millions.
- A *block* is raw bytes, which are mapped back without a copy. A value or a record may refer to blocks.

`values/stored.py` keeps tensors as blocks.
"""

import mmap
import os
import threading

# The name `pickle` is avoided, since the recorder wraps functions there to see saves.
from _pickle import UnpicklingError, dumps, load, loads
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from detaudit.space import why_unwritten
from detaudit.trace import alarm
from detaudit.trace.writer import TraceWriteError

_RECORDS = ".records"
_BLOCKS = ".blocks"
_BUFFERED_BYTES = 1 << 16
# A value counts as at least this many bytes, so that a limit on bytes also limits the number of files.
_SMALLEST_FILE = 1 << 10
# Torch aligns its own tensors like this, and some kernels round differently with another alignment.
_BLOCK_ALIGNMENT = 64


class Block(NamedTuple):
    path: str
    offset: int
    size: int

    def load(self) -> memoryview:
        """Map the bytes, of which there must be some. Only what is used is read, and a write changes no file."""
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        with open(self.path, "rb") as file:
            memory = mmap.mmap(file.fileno(), lead + self.size, access=mmap.ACCESS_COPY, offset=self.offset - lead)
        return memoryview(memory)[lead:]


class _Appender:
    """Adds to the files that belong to one process. Each process has its own, so only its threads need a lock."""

    def __init__(self, folder: Path) -> None:
        self.pid = os.getpid()
        self.buffered_records = bytearray()
        self._stem = str(folder / str(self.pid))
        self._descriptors: dict[str, int] = {}
        self._lock = threading.RLock()

    def append(self, suffix: str, data: memoryview, alignment: int = 1) -> Block:
        path = self._stem + suffix
        with self._lock:
            if suffix not in self._descriptors:
                self._descriptors[suffix] = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
            descriptor = self._descriptors[suffix]
            end = os.lseek(descriptor, 0, os.SEEK_END)
            offset = end + -end % alignment
            written = 0
            while written < len(data):
                written += os.pwrite(descriptor, data[written:], offset + written)
        return Block(path, offset, len(data))

    def close(self) -> None:
        with self._lock:
            while self._descriptors:
                _, descriptor = self._descriptors.popitem()
                os.close(descriptor)


class Store:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        # This counts the values and blocks, but not the records.
        self.bytes_written = 0
        self._latest_appender = _Appender(self.folder)

    @classmethod
    def create(cls, folder: Path) -> "Store":
        """Return the store in `folder`, which is made if no other process has made it."""
        store = cls(folder)
        with store._writing():
            folder.mkdir(exist_ok=True)
        return store

    def path(self, key: int, suffix: str = ".value") -> Path:
        return self.folder / f"{key:016x}{suffix}"

    def put(self, key: int, value: object) -> None:
        pickled = dumps(value)
        with self.replacing(self.path(key)) as partial:
            partial.write_bytes(pickled)
        self.bytes_written += max(len(pickled), _SMALLEST_FILE)

    def get(self, key: int) -> Any:
        """Return the value under `key`, or None if there is none."""
        path = self.path(key)
        if not path.exists():
            return None
        return loads(path.read_bytes())

    @contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        """Yield a path to write to, and then rename it to `path`, so that no other thread reads half a file."""
        partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        with self._writing():
            yield partial
            partial.replace(path)

    def add_block(self, data: memoryview) -> Block:
        with self._writing():
            block = self._appender().append(_BLOCKS, data, _BLOCK_ALIGNMENT)
        self.bytes_written += block.size + -block.size % _BLOCK_ALIGNMENT
        return block

    def add_record(self, record: object, *, at_once: bool) -> None:
        """Add a record. A worker may be ended without warning, so it must have its records written `at_once`."""
        pickled = dumps(record)
        appender = self._appender()
        appender.buffered_records += pickled
        if at_once or len(appender.buffered_records) > _BUFFERED_BYTES:
            self._flush(appender)

    def records(self) -> Iterator[Any]:
        """Yield the records of each process in turn. A killed process may have left half of its last one."""
        for path in sorted(self.folder.glob(f"*{_RECORDS}")):
            with path.open("rb") as file, suppress(EOFError, UnpicklingError):
                while True:
                    yield load(file)

    def remove_records(self) -> None:
        """Remove the records, and the blocks that they may refer to. No process may be using the store."""
        for path in [*self.folder.glob(f"*{_RECORDS}"), *self.folder.glob(f"*{_BLOCKS}")]:
            path.unlink()

    def close(self) -> None:
        """Write the buffered records, and close this process's files."""
        appender = self._appender()
        self._flush(appender)
        appender.close()

    def _appender(self) -> _Appender:
        # After a fork, the open files and the buffered records belong to the parent.
        if self._latest_appender.pid != os.getpid():
            self._latest_appender = _Appender(self.folder)
        return self._latest_appender

    def _flush(self, appender: _Appender) -> None:
        records = appender.buffered_records
        appender.buffered_records = bytearray()
        if records:
            with self._writing():
                appender.append(_RECORDS, memoryview(bytes(records)))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Stop the audit if a write fails, even if the program catches the error."""
        try:
            yield
        except RecursionError:
            raise
        # `torch.save` reports a failed write as a RuntimeError.
        except (OSError, RuntimeError) as error:
            message = why_unwritten("a value", str(self.folder), error)
            alarm.sound(message)
            raise TraceWriteError(message) from None
