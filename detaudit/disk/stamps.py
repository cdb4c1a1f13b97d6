"""Describes what is at a path, in just enough detail to tell whether it has changed.

Journals store a `Stamp` and its `Attributes` as lists, so the order of their fields is part of that format.
"""

import os
import posix  # This module has the original functions of `os`, whoever has wrapped them.
import stat
from typing import NamedTuple

from detaudit.disk.paths import without_links

FILE = "file"
FOLDER = "folder"
LINK = "link"
SPECIAL = "special"
_ANY_SIZE = -1


class Stamp(NamedTuple):
    """The state of a path. A wildcard stamp stands for a file that is being written, and so for any content."""

    kind: str = ""
    inode: int = 0
    size: int = 0
    # The time is in nanoseconds.
    modified: int = 0
    # Only a symbolic link has a target.
    target: str = ""

    @property
    def is_wildcard(self) -> bool:
        return self.size == _ANY_SIZE

    def wildcard(self) -> "Stamp":
        """Return the stamp of this file with any content. For a file that is yet to be made, it matches any file."""
        return Stamp(FILE, self.inode, _ANY_SIZE)

    def covers(self, found: "Stamp") -> bool:
        """Return whether `found` is a state that this stamp stands for."""
        if self.is_wildcard:
            return found.kind == FILE and self.inode in (0, found.inode)
        return self == found

    def is_same_file(self, other: "Stamp") -> bool:
        return self.kind == other.kind == FILE and self.inode == other.inode


ABSENT = Stamp()
ANY_FILE = ABSENT.wildcard()


class Attributes(NamedTuple):
    """What is restored with a file, beside its content."""

    mode: int = 0
    owner: int = 0
    group: int = 0
    accessed: int = 0
    modified: int = 0


def stamp(path: str) -> Stamp:
    try:
        status = posix.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return Stamp(LINK, target=posix.readlink(path))
    except (OSError, ValueError):
        return ABSENT
    if stat.S_ISREG(status.st_mode):
        return Stamp(FILE, status.st_ino, status.st_size, status.st_mtime_ns)
    if stat.S_ISDIR(status.st_mode):
        return Stamp(FOLDER)
    return Stamp(SPECIAL)


def direct_stamp(path: str) -> Stamp:
    """Like `stamp`, but ABSENT if a link has replaced a folder on the way: the path then names someone else's file."""
    found = stamp(path)
    if found == ABSENT or is_direct(path):
        return found
    return ABSENT


def is_direct(path: str) -> bool:
    """Return whether the path's folder is reached without a symbolic link."""
    folder = os.path.dirname(path)
    # The kernel resolves a folder several times faster than `realpath`, which also copes with one that is missing.
    return without_links(folder) == folder or os.path.realpath(folder) == folder


def attributes(path: str) -> Attributes:
    try:
        status = posix.lstat(path)
    except OSError:
        return Attributes()
    return Attributes(
        mode=stat.S_IMODE(status.st_mode),
        owner=status.st_uid,
        group=status.st_gid,
        accessed=status.st_atime_ns,
        modified=status.st_mtime_ns,
    )
