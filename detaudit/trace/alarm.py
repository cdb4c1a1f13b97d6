"""Lets an audited process stop the audit with a message, even if the program catches errors or the disk is full."""

import os
import posix  # This still has the original functions after the recorder has wrapped those of `os`.
from contextlib import suppress
from pathlib import Path

ALARM_VARIABLE = "DETAUDIT_ALARM"
_SIZE = 4096


def prepare(path: Path) -> None:
    """Create the alarm file at its full size, so that writing a message later needs no free space."""
    path.write_bytes(b" " * _SIZE)


def sound(message: str) -> None:
    """Tell the auditor to stop with this message. Does nothing if the environment names no alarm file."""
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
    """Return the message in a prepared file, or an empty string if there is none."""
    return os.fsdecode(path.read_bytes()).strip()
