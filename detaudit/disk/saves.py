"""Tells a save in progress from a log, so that a run is not ended half-way through a checkpoint."""

import os
import time
from collections.abc import Callable, Iterable, Sequence

from detaudit.disk.descriptors import Descriptor, descriptors
from detaudit.disk.places import SHARED_MEMORY, is_followed

# A file of unknown purpose counts as a save until it has not changed for this long.
QUIET_S = 5.0
# This is the same limit for a file that is known to be a save, and the longest wait for any other.
STALLED_S = 120.0
# The wait goes on for this long after a save, since a checkpoint may be several files.
BETWEEN_FILES_S = 1.0
POLL_S = 0.02


def open_for_writing(pid: int, own: Sequence[str]) -> dict[Descriptor, os.stat_result]:
    found = {}
    for descriptor in descriptors(pid):
        is_users = is_followed(descriptor.path, own) and os.path.dirname(descriptor.path) != SHARED_MEMORY
        if is_users and (file := descriptor.file()) and descriptor.can_write():
            found[descriptor] = file
    return found


def is_appended(descriptor: Descriptor) -> bool:
    return bool(descriptor.flags() & os.O_APPEND)


def likely_saves(pids: Iterable[int], own: Sequence[str]) -> list[str]:
    """Return the files that these processes seem to be saving, going by what shows from outside."""
    return [
        descriptor.path
        for pid in pids
        for descriptor, file in open_for_writing(pid, own).items()
        if time.time() - file.st_mtime < QUIET_S and not is_appended(descriptor)
    ]


def await_saves(saves: Callable[[], list[str]], goes_on: Callable[[], bool] = lambda: True) -> list[str]:
    """Wait until there have been no saves for a moment. If that takes too long, return those still under way."""
    unfinished = saves()
    if not unfinished:
        return []
    started = last_seen = time.monotonic()
    while time.monotonic() - last_seen < BETWEEN_FILES_S and time.monotonic() - started < STALLED_S and goes_on():
        time.sleep(POLL_S)
        if unfinished := saves():
            last_seen = time.monotonic()
    return unfinished
