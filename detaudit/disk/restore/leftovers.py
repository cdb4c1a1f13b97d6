"""Tells which of the files that earlier runs left a run has found, and whether it took them for work in progress.

A run has "found" a path if it read it or looked for it. Reads are not paused by the filter, so they are detected by
access times, and by messages from the run's Python processes.
"""

import fnmatch
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress

import xxhash

from detaudit.disk.changes import Action, FileChange
from detaudit.disk.paths import folders_around, is_within
from detaudit.disk.stamps import FILE, Stamp, attributes, stamp

_NANOSECONDS_PER_SECOND = 10**9
_BLOCK_BYTES = 1 << 20


class ReadDetector:
    """Tells which files have been read, by whatever code. On a disk without access times, none seems read."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._access_times: dict[str, int] = {}
        for path in paths:
            found = stamp(path)
            if found.kind != FILE:
                continue
            with suppress(OSError):
                # The kernel notes a read only if the file has not been read since it was written.
                os.utime(path, ns=(found.modified - 2 * _NANOSECONDS_PER_SECOND, found.modified))
                self._access_times[path] = attributes(path).accessed

    def pop_was_read(self, path: str) -> bool:
        """Return whether the file has been read since the detector was made, and stop following it."""
        earlier_time = self._access_times.pop(path, None)
        if earlier_time is None:
            return False
        # A file that is gone has the time 0.
        return attributes(path).accessed not in (earlier_time, 0)


class GivenFiles:
    """The paths that one run is given as earlier runs left them, and what it does with them."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        # Each given path is listed with its state at the start of the run.
        self.states: dict[str, Stamp] = {path: stamp(path) for path in paths}
        self.found: set[str] = set()
        # The run read the content of these paths, and did not only test for them.
        self.read: set[str] = set()
        # The run made these paths anew or removed them, so nothing of earlier runs shows in them.
        self.replaced: set[str] = set()
        self.has_first_step_ended = False
        self.changed_after_first_step: set[str] = set()
        self._reads = ReadDetector(self.states)
        self._digests_before_change: dict[str, int] = {}
        self._found_by_line: dict[str, set[str]] = defaultdict(set)
        self._patterns_by_line: dict[str, set[str]] = defaultdict(set)

    def before(self, change: FileChange) -> None:
        """Note a change that the run is about to make."""
        # A renamed file counts as found, since its content lives on under the new name.
        if change.action is Action.RENAME:
            self.note_found(change.source)
        path = change.path
        if self.has_first_step_ended:
            self.changed_after_first_step.add(path)
        if path not in self.states:
            return
        self._note_if_read(path)
        # Such an `open` can read the file, or fails because the file exists.
        if change.opens_without_truncating and change.flags & (os.O_RDWR | os.O_EXCL):
            self.note_found(path)
        if path in self.found and path not in self._digests_before_change:
            self._digests_before_change[path] = digest(path)
        if change.action in (Action.REMOVE, Action.RENAME, Action.MAKE_FOLDER) or change.opens_and_truncates:
            self.replaced.add(path)

    def note_found(self, path: str, line: str = "") -> None:
        """Note that the program found a path, on this line of its code if that is known."""
        if path in self.states and path not in self.replaced:
            self.found.add(path)
            self._found_by_line[line].add(path)

    def note_search(self, pattern: str, line: str) -> None:
        """Note that a line of the program looked for the paths that match a glob pattern."""
        self._patterns_by_line[line].add(pattern)

    def run_ended(self) -> None:
        for path in self.states:
            self._note_if_read(path)

    def advanced(self, created: Collection[str], checkpoints: Collection[str]) -> set[str]:
        """Return the found paths that are work in progress, since the run took them further. A cache stays as it is.

        One kind is a checkpoint that the run loaded and then saved with other content. Another is part of a series,
        such as the marks of finished jobs: the line that found it also looked for a path that the run then made. The
        paths in `checkpoints` count even if they are unchanged.
        """
        advanced = {path for path in self.found if path in checkpoints or self._has_other_content(path)}
        new_paths = [path for path in created if path not in self.states]
        for line, patterns in self._patterns_by_line.items():
            found_by_line = self._found_by_line[line]
            if found_by_line and any(_matches_any(pattern, new_paths) for pattern in patterns):
                advanced |= found_by_line
        inside_advanced = {path for path in self.found if not advanced.isdisjoint(folders_around(path))}
        return advanced | inside_advanced

    def steady(self, advanced: Collection[str]) -> set[str]:
        """Return the found paths that a run can be given without giving it any work in progress."""
        return {path for path in self.found if not _holds_any(path, advanced)}

    def _note_if_read(self, path: str) -> None:
        if self._reads.pop_was_read(path) and path not in self.replaced:
            self.read.add(path)
            self.note_found(path)

    def _has_other_content(self, path: str) -> bool:
        if stamp(path) == self.states[path]:
            return False
        if path not in self._digests_before_change:
            return True
        return self._digests_before_change[path] != digest(path)


def digest(path: str) -> int:
    """Return the hash of a file's content, or 0 for anything that is not a regular file."""
    if stamp(path).kind != FILE:
        return 0
    hasher = xxhash.xxh3_64()
    with suppress(OSError), open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            hasher.update(block)
    return hasher.intdigest()


def _matches_any(pattern: str, paths: list[str]) -> bool:
    """Return whether any path fits the pattern. As for `glob`, only `**` reaches into folders."""
    if "**" in pattern:
        return bool(fnmatch.filter(paths, pattern.replace("**/", "*")))
    depth = pattern.count(os.sep)
    return any(path.count(os.sep) == depth for path in fnmatch.filter(paths, pattern))


def _holds_any(folder: str, paths: Iterable[str]) -> bool:
    return any(is_within(path, folder) for path in paths)
