"""Finds the other programs that have a file open, and the other audits that are changing it."""

import fcntl
import os
import struct
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from detaudit.disk.descriptors import Descriptor, descriptors
from detaudit.disk.keeping.originals import originals_root

# A scan of all processes is reused for this long, since it is too slow to repeat for each file.
FRESH_S = 1.0
# Claims are limited because the kernel goes through all of them for each new one.
MOST_CLAIMS = 2000


class OtherPrograms:
    def __init__(self, is_ours: Callable[[int], bool]) -> None:
        self._is_ours = is_ours
        self._open: dict[str, list[Descriptor]] = {}
        self._looked = -FRESH_S

    def holding(self, path: str) -> list[Descriptor]:
        """Return other programs' descriptors for the file. Those of other users and other machines do not show."""
        if time.monotonic() - self._looked > FRESH_S:
            self._look()
        return [each for each in self._open.get(path, ()) if _is_still_open(each) and not self._is_ours(each.pid)]

    def forget(self) -> None:
        self._looked = -FRESH_S

    def _look(self) -> None:
        self._open = defaultdict(list)
        for pid in filter(str.isdigit, os.listdir("/proc")):
            for descriptor in descriptors(int(pid)):
                self._open[descriptor.path].append(descriptor)
        self._looked = time.monotonic()


class Claims:
    """Keeps audits in different folders from changing the same file.

    To claim a path, an audit locks one byte of a common file, at an offset that is a hash of the path.
    """

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._count = 0

    def claim(self, path: str) -> bool:
        """Claim the path. Return False if another audit has it."""
        self._count += 1
        if self._count > MOST_CLAIMS:
            return True
        try:
            if self._descriptor is None:
                os.makedirs(originals_root(), mode=0o700, exist_ok=True)
                self._descriptor = os.open(_claims_file(), os.O_RDWR | os.O_CREAT, 0o600)
            name = os.fsencode(path)
            byte = zlib.crc32(name) << 30 ^ zlib.adler32(name)
            fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, byte, 1, 0))
        except BlockingIOError:
            return False
        except OSError:
            # There is nowhere to keep the claim, so the change goes ahead without one.
            pass
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None
        self._count = 0


def _claims_file() -> str:
    return os.path.join(originals_root(), f".claims-{os.uname().nodename}")


def _is_still_open(descriptor: Descriptor) -> bool:
    with suppress(OSError):
        return os.readlink(descriptor.link) == descriptor.path
    return False
