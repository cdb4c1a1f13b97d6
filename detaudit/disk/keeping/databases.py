"""Recognises SQLite's files. SQLite opens them for writing even to read, so only its lock tells that it will write."""

import os
from contextlib import suppress

from detaudit.disk.stamps import FILE, stamp

_HEADER = b"SQLite format 3\0"
_LOG = "-wal"
_INDEX = "-shm"
_JOURNAL = "-journal"


def database_of(path: str) -> str:
    """Return the database that the file is or belongs to, or an empty string."""
    for suffix in (_LOG, _INDEX, _JOURNAL, ""):
        database = path.removesuffix(suffix)
        if path.endswith(suffix) and _start_of(database) == _HEADER:
            return database
    return ""


def has_unfinished_work(database: str) -> bool:
    """Return whether even a reader would write to the database, to finish what an earlier program began."""
    return any(stamp(database + suffix).size for suffix in (_LOG, _JOURNAL))


def is_first_read(locked: str) -> bool:
    """Return whether the write lock on this file is only a first reader's, who takes it to fill the empty index."""
    return locked.endswith(_INDEX) and not _start_of(locked).strip(b"\0")


def _start_of(path: str) -> bytes:
    if stamp(path).kind == FILE:
        with suppress(OSError), open(path, "rb", opener=_unnoticed) as file:
            return file.read(len(_HEADER))
    return b""


def _unnoticed(path: str, flags: int) -> int:
    """Open a file without changing its access time, which is what tells whether a run has read it."""
    try:
        return os.open(path, flags | os.O_NOATIME)
    # Only the owner may use O_NOATIME.
    except PermissionError:
        return os.open(path, flags)
