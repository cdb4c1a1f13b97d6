"""A change that a process is about to make to a file."""

import os
from typing import NamedTuple

from detaudit.terms import StrEnum

# An `open` with none of these flags changes nothing.
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# These two are flags of renameat2(2).
NO_REPLACE = 1
EXCHANGE = 2


class Act(StrEnum):
    OPEN = "open"
    REMOVE = "remove"
    RENAME = "rename"
    LINK = "link"
    SYMLINK = "symlink"
    MAKE_FOLDER = "make folder"
    # This makes a socket or a named pipe.
    MAKE_SPECIAL = "make special"
    TRUNCATE = "truncate"
    # This sets the permissions or the owner.
    SET_ACCESS = "set access"
    SET_TIMES = "set times"
    # SQLite begins to write to a file that it has open.
    WRITE_DATABASE = "write database"
    EXECUTE = "execute"


class FileChange(NamedTuple):
    """One call that is about to change a file.

    Its paths are absolute and have their symbolic links resolved, except for a link that is itself what is changed.
    """

    act: Act
    path: str
    pid: int
    # This is what is renamed or linked to `path`, or the target of a new symbolic link.
    source: str = ""
    flags: int = 0
    mode: int = 0
