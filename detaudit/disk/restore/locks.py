"""Keeps audits apart: one at a time may work in a folder, and one at a time may change a path."""

import fcntl
import os
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress

from detaudit.disk.restore.originals import originals_root
from detaudit.processes import MARKER

# The locks on paths are limited, because the kernel goes through all of them for each new one.
MAX_PATH_LOCKS = 2000
# This is `struct flock`, which has the lock's type, whence, start, length and pid.
_FLOCK = struct.Struct("hhqqi4x")


def lock_folder(folder: str, on_waiting: Callable[[], None]) -> int | None:
    """Lock the folder, waiting if need be, and return the descriptor whose closing unlocks it.

    The lock is on the folder itself, so nothing is written there. None means that there is no lock.
    """
    if MARKER in os.environ:
        # This audit is part of an audited program, whose own audit has the lock.
        return None
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    # Some file systems have no locks. Only the locks on single paths then keep audits apart.
    with suppress(OSError):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_waiting()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


class PathLocks:
    """Keeps audits in different folders from changing the same file.

    To lock a path, an audit locks one byte of a common file, at an offset that is a hash of the path.
    """

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._count = 0

    def acquire(self, path: str) -> bool:
        """Lock the path. Return False if another audit has it."""
        self._count += 1
        if self._count > MAX_PATH_LOCKS:
            return True
        lock = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, _offset_for(path), 1, 0)
        try:
            fcntl.fcntl(self._common_file(), fcntl.F_OFD_SETLK, lock)
        except BlockingIOError:
            return False
        except OSError:
            # There is nowhere to keep the lock, so the change goes ahead without one.
            pass
        return True

    def release_all(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None
        self._count = 0

    def _common_file(self) -> int:
        if self._descriptor is None:
            root = originals_root()
            os.makedirs(root, mode=0o700, exist_ok=True)
            path = os.path.join(root, f".claims-{os.uname().nodename}")
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        return self._descriptor


def _offset_for(path: str) -> int:
    """Return a hash of the path that has 62 bits, and so is a valid offset in a file."""
    name = os.fsencode(path)
    return (zlib.crc32(name) << 30) ^ zlib.adler32(name)
