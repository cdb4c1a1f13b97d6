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

from detaudit.disk.changes import Act, FileChange
from detaudit.disk.paths import is_within
from detaudit.disk.stamps import FILE, Stamp, attributes, stamp

_SECOND = 10**9


class ReadMarks:
    """Tells which files have been read, by whatever code. On a disk without access times, none seems read."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._accessed: dict[str, int] = {}
        for path in paths:
            found = stamp(path)
            if found.kind == FILE:
                with suppress(OSError):
                    # The kernel notes a read only if the file has not been read since it was written.
                    os.utime(path, ns=(found.modified - 2 * _SECOND, found.modified))
                    self._accessed[path] = attributes(path).accessed

    def take(self, path: str) -> bool:
        """Return whether the file has been read since it was marked. This can be asked only once for each file."""
        marked = self._accessed.pop(path, None)
        return marked is not None and attributes(path).accessed not in (marked, 0)


class GivenFiles:
    """The paths that one run is given as earlier runs left them, and what it does with them."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self.given: dict[str, Stamp] = {path: stamp(path) for path in paths}
        self.found: set[str] = set()
        # The run read the content of these, and did not only test for them.
        self.read: set[str] = set()
        # The run made these anew or removed them, so nothing of earlier runs shows in them.
        self.renewed: set[str] = set()
        self.has_stepped = False
        # The run changed these after its first step had ended.
        self.changed_in_training: set[str] = set()
        self._marks = ReadMarks(self.given)
        # These are hashes of the found files, from before the run changed them.
        self._digests: dict[str, int] = {}
        # For each line of the program, these are the paths that it found and the patterns that it looked for.
        self._found_by: dict[str, set[str]] = defaultdict(set)
        self._sought_by: dict[str, set[str]] = defaultdict(set)

    def before(self, change: FileChange) -> None:
        """Note a change that the run is about to make."""
        # A renamed file counts as found, since its content lives on under the new name.
        if change.act is Act.RENAME:
            self.note_found(change.source)
        path = change.path
        if self.has_stepped:
            self.changed_in_training.add(path)
        if path not in self.given:
            return
        is_opened = change.act is Act.OPEN and not change.flags & os.O_TRUNC
        if self._is_read(path) or (is_opened and change.flags & (os.O_RDWR | os.O_EXCL)):
            self.note_found(path)
        if path in self.found and path not in self._digests:
            self._digests[path] = digest(path)
        if change.act in (Act.REMOVE, Act.RENAME, Act.MAKE_FOLDER) or (change.act is Act.OPEN and not is_opened):
            self.renewed.add(path)

    def note_found(self, path: str, line: str = "") -> None:
        if path in self.given and path not in self.renewed:
            self.found.add(path)
            self._found_by[line].add(path)

    def note_sought(self, pattern: str, line: str) -> None:
        self._sought_by[line].add(pattern)

    def run_ended(self) -> None:
        for path in self.given:
            if self._is_read(path):
                self.note_found(path)

    def _is_read(self, path: str) -> bool:
        """Tell whether the run has read the content of this file. Each read is told of once."""
        is_read = self._marks.take(path)
        if is_read and path not in self.renewed:
            self.read.add(path)
        return is_read

    def advanced(self, created: Collection[str], checkpoints: Collection[str]) -> set[str]:
        """Return the found paths that are work in progress, since the run took them further. A cache stays as it is.

        One kind is a checkpoint that the run loaded and then saved with other content. Another is part of a series,
        such as the marks of finished jobs: the line that found it also looked for a path that the run then made. The
        paths in `checkpoints` count even if they are unchanged.
        """
        advanced = {path for path in self.found if path in checkpoints or self._has_other_content(path)}
        new = [path for path in created if path not in self.given]
        for line, patterns in self._sought_by.items():
            if self._found_by[line] and any(_matches(new, pattern) for pattern in patterns):
                advanced |= self._found_by[line]
        return advanced | {path for path in self.found if _is_inside_any(path, advanced)}

    def steady(self, advanced: Collection[str]) -> set[str]:
        """Return the found paths that a run can be given without giving it any work in progress."""
        return {path for path in self.found if not any(is_within(each, path) for each in advanced)}

    def _has_other_content(self, path: str) -> bool:
        if stamp(path) == self.given[path]:
            return False
        return path not in self._digests or self._digests[path] != digest(path)


def digest(path: str) -> int:
    """Return the hash of a file's content, or 0 for anything that is not a regular file."""
    if stamp(path).kind != FILE:
        return 0
    hashed = xxhash.xxh3_64()
    with suppress(OSError), open(path, "rb") as file:
        while block := file.read(1 << 20):
            hashed.update(block)
    return hashed.intdigest()


def _matches(paths: list[str], pattern: str) -> bool:
    """Return whether any path fits the pattern. As for `glob`, only `**` reaches into folders."""
    if "**" in pattern:
        return bool(fnmatch.filter(paths, pattern.replace("**/", "*")))
    return any(path.count(os.sep) == pattern.count(os.sep) for path in fnmatch.filter(paths, pattern))


def _is_inside_any(path: str, folders: Collection[str]) -> bool:
    parent = os.path.dirname(path)
    return parent != path and (parent in folders or _is_inside_any(parent, folders))
