"""Tells a save in progress from a log, so that a run is not ended half-way through a checkpoint."""

import os
import time
from collections.abc import Callable, Iterable, Sequence

from detaudit.disk.descriptors import Descriptor, descriptors
from detaudit.disk.locations import is_followed, is_shared_memory

# A file of unknown purpose counts as a save until it has not changed for this long.
QUIET_S = 5.0
# A file that is known to be a save is given up once it has not changed for this long. No other wait lasts longer.
STALLED_S = 120.0
# The wait goes on for this long after a save, since a checkpoint may be several files.
BETWEEN_FILES_S = 1.0
POLL_S = 0.02

OpenFiles = dict[Descriptor, os.stat_result]


def open_for_writing(pid: int, own_folders: Sequence[str]) -> OpenFiles:
    """Return the user's files that a process has open for writing, each with its status."""
    files = {}
    for descriptor in descriptors(pid):
        if not is_followed(descriptor.path, own_folders) or is_shared_memory(descriptor.path):
            continue
        status = descriptor.file_status()
        if status and descriptor.can_write():
            files[descriptor] = status
    return files


def has_just_changed(status: os.stat_result) -> bool:
    return time.time() - status.st_mtime < QUIET_S


def likely_saves(pids: Iterable[int], own_folders: Sequence[str]) -> list[str]:
    """Return the files that these processes seem to be saving, going by what shows from outside."""
    paths = []
    for pid in pids:
        for descriptor, status in open_for_writing(pid, own_folders).items():
            if has_just_changed(status) and not descriptor.appends():
                paths.append(descriptor.path)
    return paths


def wait_for_saves(list_saves: Callable[[], list[str]], may_wait: Callable[[], bool] = lambda: True) -> list[str]:
    """Wait until there have been no saves for a moment. If that takes too long, return those still under way."""
    unfinished = list_saves()
    if not unfinished:
        return []
    started = time.monotonic()
    last_seen = started
    while time.monotonic() - last_seen < BETWEEN_FILES_S:
        if time.monotonic() - started >= STALLED_S or not may_wait():
            break
        time.sleep(POLL_S)
        unfinished = list_saves()
        if unfinished:
            last_seen = time.monotonic()
    return unfinished
