"""What is at a path, in brief: enough to tell whether it has changed."""

import os
import posix  # This has the original functions of `os`, whoever has wrapped them.
import stat
from typing import NamedTuple

FILE = "file"
FOLDER = "folder"
LINK = "link"
SPECIAL = "special"
_ANY_SIZE = -1


class Stamp(NamedTuple):
    """The state of a path. An "open" stamp is a wildcard for a file that is being written."""

    kind: str = ""
    inode: int = 0
    size: int = 0
    # The time is in nanoseconds.
    modified: int = 0
    # Only a symbolic link has a target.
    target: str = ""

    @property
    def is_open(self) -> bool:
        """Whether this stands for a file that is being written, and so for any content."""
        return self.size == _ANY_SIZE

    def opened(self) -> "Stamp":
        """Return the stamp of this file with any content. For a file that is yet to be made, it matches any file."""
        return Stamp(FILE, self.inode, _ANY_SIZE)

    def covers(self, found: "Stamp") -> bool:
        """Return whether `found` is a state that this stamp stands for."""
        if self.is_open:
            return found.kind == FILE and self.inode in (0, found.inode)
        return self == found

    def is_same_file(self, other: "Stamp") -> bool:
        return self.kind == other.kind == FILE and self.inode == other.inode


ABSENT = Stamp()


class Attributes(NamedTuple):
    """What is restored with a file, beside its content."""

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
    """Like `stamp`, but ABSENT if a link has replaced a folder on the way: the path then names someone else's file."""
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
