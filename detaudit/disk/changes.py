"""Describes a change that a process is about to make to a file."""

import os
from typing import NamedTuple

from detaudit.terms import StrEnum

# An `open` with none of these flags changes nothing.
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# An `open` with these flags replaces the file's content, as mode "w" does.
OVERWRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# These two are flags of renameat2(2).
RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2


class Action(StrEnum):
    """What a call does to a file."""

    OPEN = "open"
    REMOVE = "remove"
    RENAME = "rename"
    LINK = "link"
    SYMLINK = "symlink"
    MAKE_FOLDER = "make folder"
    # The call makes a socket or a named pipe.
    MAKE_SPECIAL = "make special"
    TRUNCATE = "truncate"
    # The call sets the permissions or the owner.
    SET_ACCESS = "set access"
    SET_TIMES = "set times"
    # SQLite begins to write to a file that it has open.
    WRITE_DATABASE = "write database"
    # The call starts a program. That changes no file, but a setuid program would not work under the kernel's filter.
    EXECUTE = "execute"


class FileChange(NamedTuple):
    """One call that is about to change a file.

    Its paths are absolute and have their symbolic links resolved, except for a link that is itself what is changed.
    """

    action: Action
    path: str
    pid: int
    # The source is what is renamed or linked to `path`, or the target of a new symbolic link.
    source: str = ""
    flags: int = 0
    mode: int = 0

    @property
    def opens_and_truncates(self) -> bool:
        return self.action is Action.OPEN and bool(self.flags & os.O_TRUNC)

    @property
    def opens_without_truncating(self) -> bool:
        return self.action is Action.OPEN and not self.flags & os.O_TRUNC
