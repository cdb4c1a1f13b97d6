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
        if path.endswith(suffix) and _first_bytes(database) == _HEADER:
            return database
    return ""


def is_database(path: str) -> bool:
    return database_of(path) == path


def has_unfinished_work(database: str) -> bool:
    """Return whether even a reader would write to the database, to finish what an earlier program began."""
    return any(stamp(database + suffix).size for suffix in (_LOG, _JOURNAL))


def is_first_read(locked: str) -> bool:
    """Return whether the write lock on this file is only a first reader's, who takes it to fill the empty index."""
    if not locked.endswith(_INDEX):
        return False
    return _first_bytes(locked).strip(b"\0") == b""


def _first_bytes(path: str) -> bytes:
    if stamp(path).kind == FILE:
        with suppress(OSError), open(path, "rb", opener=_open_keeping_access_time) as file:
            return file.read(len(_HEADER))
    return b""


def _open_keeping_access_time(path: str, flags: int) -> int:
    """Open a file without changing its access time, which is what tells whether a run has read it."""
    try:
        return os.open(path, flags | os.O_NOATIME)
    except PermissionError:
        # Only the owner may use O_NOATIME.
        return os.open(path, flags)
