"""Decides which changes are put back. What a library adds to its cache is not."""

import os
import tempfile
import time
from collections import defaultdict
from contextlib import suppress

from detaudit.disk import places
from detaudit.disk.changes import Act, FileChange
from detaudit.disk.paths import is_within

# This many of the new files in each cache are remembered.
SAMPLES = 100


class FileScope:
    def __init__(self, working_folder: str) -> None:
        self.working_folder = working_folder
        # These are detaudit's own folders.
        self.own: list[str] = []
        self.caches = list(places.known_caches(os.environ))
        # For each cache, these are some of the files that the runs have put in it.
        self.cached: dict[str, list[str]] = defaultdict(list)
        self._temporary = os.path.realpath(tempfile.gettempdir())
        self._started = time.time()

    def covers(self, change: FileChange) -> bool:
        """Return whether a change to a path that is not yet in the journal is one to put back."""
        path = change.path
        if not places.is_followed(path, self.own):
            return False
        if places.is_bytecode(path):
            return self._is_users_bytecode(path)
        if cache := self.cache_around(path):
            if change.act in (Act.OPEN, Act.RENAME) and len(self.cached[cache]) < SAMPLES:
                self.cached[cache].append(path)
            return self._destroys_earlier_work(change)
        if change.act is Act.MAKE_FOLDER and any(is_within(cache, path) for cache in self.caches):
            return False
        if os.path.dirname(path) == places.SHARED_MEMORY and not is_within(path, self.working_folder):
            # Programs share memory through files here, and open them for writing even if they only read.
            is_plain_file = change.act is Act.MAKE_FOLDER or (change.act is Act.OPEN and change.flags & os.O_TRUNC)
            return bool(is_plain_file) or self._destroys_earlier_work(change)
        return True

    def cache_around(self, path: str) -> str:
        return places.cache_around(path, self.caches, self.working_folder)

    def is_private(self, change: FileChange) -> bool:
        """Return whether the path is made as `mkstemp` and `mkdtemp` make theirs, or is Python's bytecode."""
        if places.is_bytecode(change.path):
            return True
        is_exclusive = change.act is Act.MAKE_FOLDER or bool(change.flags & os.O_EXCL)
        is_for_owner = change.mode in (0o600, 0o700)
        return is_exclusive and is_for_owner and self.is_temporary(change.path)

    def is_temporary(self, path: str) -> bool:
        return os.path.dirname(path) in (self._temporary, "/tmp")

    def _is_users_bytecode(self, path: str) -> bool:
        """Return whether this is a new `__pycache__` folder in the project. No other bytecode is taken away again."""
        is_installed = "-packages/" in path
        is_new_folder = path.endswith("/__pycache__") and not os.path.lexists(path)
        return is_new_folder and is_within(path, self.working_folder) and not is_installed

    def _destroys_earlier_work(self, change: FileChange) -> bool:
        """Return whether the change removes or overwrites something that was there before the audit.

        A program that clears a cache, or saves over a file in one, would otherwise cost the user what was there.
        """
        is_overwritten = change.act is Act.TRUNCATE or (change.act is Act.OPEN and change.flags & os.O_TRUNC)
        if change.act is not Act.REMOVE and not is_overwritten:
            return False
        with suppress(OSError):
            found = os.lstat(change.path)
            return found.st_size > 0 and found.st_mtime < self._started
        return False
