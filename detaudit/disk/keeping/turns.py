"""Lets one audit at a time work in a folder."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress

from detaudit.processes import MARKER


def take_turn(folder: str, on_waiting: Callable[[], None]) -> int | None:
    """Wait for the folder, and return the descriptor whose closing ends the turn. Nothing is written there."""
    if MARKER in os.environ:
        return None  # this audit is part of an audited program, whose own audit has the turn
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    with suppress(OSError):  # some file systems have no locks; the claims on single paths then remain
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_waiting()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor
