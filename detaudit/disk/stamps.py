"""What is at a path, in brief: enough to tell whether it has changed."""

import os
import posix  # the functions that `os` has, whoever wraps them
import stat
from typing import NamedTuple

FILE = "file"
FOLDER = "folder"
LINK = "link"
SPECIAL = "special"
_ANY_SIZE = -1


class Stamp(NamedTuple):
    kind: str = ""
    inode: int = 0
    size: int = 0
    modified: int = 0  # in nanoseconds
    target: str = ""  # of a symbolic link

    @property
    def is_open(self) -> bool:
        """Does it stand for a file that is being written, and so for any content?"""
        return self.size == _ANY_SIZE

    def opened(self) -> "Stamp":
        """This file with any content. If it is yet to be made, it stands for any file."""
        return Stamp(FILE, self.inode, _ANY_SIZE)

    def covers(self, found: "Stamp") -> bool:
        if self.is_open:
            return found.kind == FILE and self.inode in (0, found.inode)
        return self == found

    def is_same_file(self, other: "Stamp") -> bool:
        return self.kind == other.kind == FILE and self.inode == other.inode


ABSENT = Stamp()


class Attributes(NamedTuple):
    """What comes back with a file, beside its content."""

    mode: int = 0
    owner: int = 0
    group: int = 0
    accessed: int = 0
    modified: int = 0


def stamp(path: str) -> Stamp:
    try:
        found = posix.lstat(path)
        if stat.S_ISLNK(found.st_mode):
            return Stamp(LINK, target=posix.readlink(path))
    except (OSError, ValueError):
        return ABSENT
    if stat.S_ISREG(found.st_mode):
        return Stamp(FILE, found.st_ino, found.st_size, found.st_mtime_ns)
    return Stamp(FOLDER if stat.S_ISDIR(found.st_mode) else SPECIAL)


def direct_stamp(path: str) -> Stamp:
    """As `stamp`, but where a link has replaced a folder on the way, the path names someone else's file."""
    return stamp(path) if is_direct(path) else ABSENT


def is_direct(path: str) -> bool:
    folder = os.path.dirname(path)
    return os.path.realpath(folder) == folder


def attributes(path: str) -> Attributes:
    try:
        found = posix.lstat(path)
    except OSError:
        return Attributes()
    return Attributes(stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid, found.st_atime_ns, found.st_mtime_ns)
