"""Lets one audit at a time work in a folder."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress

from detaudit.processes import MARKER


def take_turn(folder: str, on_waiting: Callable[[], None]) -> int | None:
    """Lock the folder, waiting if need be, and return the descriptor whose closing unlocks it.

    The lock is on the folder itself, so nothing is written there. None means that there is no lock.
    """
    if MARKER in os.environ:
        # This audit is part of an audited program, whose own audit has the lock.
        return None
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    # Some file systems have no locks. Only the claims on single paths then keep audits apart.
    with suppress(OSError):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_waiting()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor
