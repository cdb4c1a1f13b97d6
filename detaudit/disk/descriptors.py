"""Asks the kernel which files processes have open."""

import os
import posix  # This has the original functions of `os`, whoever has wrapped them.
import stat
from collections.abc import Iterator
from typing import NamedTuple


class Descriptor(NamedTuple):
    """One open file of a process."""

    pid: int
    number: int
    path: str

    @property
    def link(self) -> str:
        return f"/proc/{self.pid}/fd/{self.number}"

    def flags(self) -> int:
        """Return the flags that the file was opened with, or 0 if it has been closed."""
        try:
            with open(f"/proc/{self.pid}/fdinfo/{self.number}") as info:
                return int(info.read().partition("flags:")[2].split()[0], 8)
        except (OSError, IndexError):
            return 0

    def can_write(self) -> bool:
        return bool(self.flags() & os.O_ACCMODE)

    def file(self) -> os.stat_result | None:
        """Return the status of the file, if it is a regular one that still has a name."""
        try:
            found = posix.stat(self.link)
        except OSError:
            return None
        return found if stat.S_ISREG(found.st_mode) and found.st_nlink else None


def descriptors(pid: int) -> Iterator[Descriptor]:
    """Yield a process's descriptors that have a path. One that has ended, or is another user's, has none."""
    try:
        numbers = posix.listdir(f"/proc/{pid}/fd")
    except OSError:
        return
    for number in numbers:
        try:
            path = posix.readlink(f"/proc/{pid}/fd/{number}")
        except OSError:
            continue
        if os.path.isabs(path):
            yield Descriptor(pid, int(number), path)


def name_of(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/comm", errors="replace") as file:
            return f"`{file.read().strip()}` (process {pid})"
    except OSError:
        return f"process {pid}"
