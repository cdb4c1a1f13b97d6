"""A change that a process is about to make to a file."""

import os
from typing import NamedTuple

from detaudit.terms import StrEnum

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC  # an `open` with none of these changes nothing
NO_REPLACE = 1  # flags of a rename
EXCHANGE = 2


class Act(StrEnum):
    OPEN = "open"
    REMOVE = "remove"
    RENAME = "rename"
    LINK = "link"
    SYMLINK = "symlink"
    MAKE_FOLDER = "make folder"
    MAKE_SPECIAL = "make special"  # a socket or a named pipe
    TRUNCATE = "truncate"
    SET_ACCESS = "set access"  # permissions or owner
    SET_TIMES = "set times"
    WRITE_DATABASE = "write database"  # SQLite begins to write to a file that it has open
    EXECUTE = "execute"


class FileChange(NamedTuple):
    """Its paths are absolute, and have no links but for the last part of one that is itself meant."""

    act: Act
    path: str
    pid: int
    source: str = ""  # what is renamed or linked to `path`, or what a symbolic link will say
    flags: int = 0
    mode: int = 0
