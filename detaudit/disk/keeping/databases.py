"""Knows SQLite's files. SQLite opens them for writing even to read, so only its lock tells that it will write."""

import os
from contextlib import suppress

from detaudit.disk.stamps import FILE, stamp

_HEADER = b"SQLite format 3\0"
_LOG = "-wal"
_INDEX = "-shm"
_JOURNAL = "-journal"


def database_of(path: str) -> str:
    """The database that the file is or belongs to, or ""."""
    for suffix in (_LOG, _INDEX, _JOURNAL, ""):
        database = path.removesuffix(suffix)
        if path.endswith(suffix) and _start_of(database) == _HEADER:
            return database
    return ""


def has_unfinished_work(database: str) -> bool:
    """Would even a reader write to it, to finish what an earlier program began?"""
    return any(stamp(database + suffix).size for suffix in (_LOG, _JOURNAL))


def is_first_read(locked: str) -> bool:
    """The first reader of a database with a log takes the writer's lock, only to fill the empty index."""
    return locked.endswith(_INDEX) and not _start_of(locked).strip(b"\0")


def _start_of(path: str) -> bytes:
    if stamp(path).kind == FILE:
        with suppress(OSError), open(path, "rb", opener=_unnoticed) as file:
            return file.read(len(_HEADER))
    return b""


def _unnoticed(path: str, flags: int) -> int:
    """The time of the last access tells whether a run has read a file, so our own reading must leave it."""
    try:
        return os.open(path, flags | os.O_NOATIME)
    except PermissionError:  # only the owner may
        return os.open(path, flags)
