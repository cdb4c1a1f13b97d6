"""Lets an audited process stop the audit with a message, even if the program catches errors or the disk is full."""

import os
import posix  # the functions that `os` had before they were wrapped
from contextlib import suppress
from pathlib import Path

ALARM_VARIABLE = "DETAUDIT_ALARM"
_SIZE = 4096


def prepare(path: Path) -> None:
    """The file has its block from the start, so that the message needs no free space."""
    path.write_bytes(b" " * _SIZE)


def sound(message: str) -> None:
    if path := os.environ.get(ALARM_VARIABLE):
        write(path, message)


def write(path: str, message: str) -> None:
    """Put the message into a prepared file, unless another came first."""
    with suppress(OSError):
        descriptor = posix.open(path, os.O_RDWR)
        try:
            if not os.pread(descriptor, _SIZE, 0).strip():
                os.pwrite(descriptor, os.fsencode(message)[:_SIZE], 0)
        finally:
            posix.close(descriptor)


def heard(path: Path) -> str:
    return os.fsdecode(path.read_bytes()).strip()
