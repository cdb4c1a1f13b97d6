"""Asks the kernel which files processes have open."""

import os
import posix  # This module has the original functions of `os`, whoever has wrapped them.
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
                _, _, after_label = info.read().partition("flags:")
            return int(after_label.split()[0], base=8)
        except (OSError, IndexError):
            return 0

    def can_write(self) -> bool:
        return bool(self.flags() & os.O_ACCMODE)

    def appends(self) -> bool:
        return bool(self.flags() & os.O_APPEND)

    def is_still_open(self) -> bool:
        try:
            return posix.readlink(self.link) == self.path
        except OSError:
            return False

    def file_status(self) -> os.stat_result | None:
        """Return the status of the file, if it is a regular one that still has a name."""
        try:
            status = posix.stat(self.link)
        except OSError:
            return None
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 0:
            return status
        return None


def descriptors(pid: int) -> Iterator[Descriptor]:
    """Yield a process's descriptors that have a path. A process that has ended, or is another user's, shows none."""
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


def describe_process(pid: int) -> str:
    """Return the name and id of a process, for a message."""
    try:
        with open(f"/proc/{pid}/comm", errors="replace") as file:
            return f"`{file.read().strip()}` (process {pid})"
    except OSError:
        return f"process {pid}"
