"""Decides which changes are put back. What a library adds to its cache is not."""

import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator

from detaudit.disk import locations
from detaudit.disk.changes import Action, FileChange
from detaudit.disk.paths import is_within
from detaudit.disk.stamps import stamp

SAMPLES_PER_CACHE = 100
# Other programs work in these folders all the time, and no run is likely to.
_REPOSITORY_FOLDERS = (".git", ".hg", ".svn")
# A folder that holds one of these is a virtual environment.
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


class FileScope:
    """Knows which paths are the user's, which are detaudit's own, and which lie in the caches of libraries."""

    def __init__(self, working_folder: str) -> None:
        self.working_folder = working_folder
        self.own_folders: list[str] = []
        # Each cache is listed with some of the files that the runs have put in it.
        self.cache_samples: dict[str, list[str]] = defaultdict(list)
        self._caches = locations.known_caches(os.environ)
        self._temporary_folder = os.path.realpath(tempfile.gettempdir())
        self._audit_began = time.time()

    def covers(self, change: FileChange) -> bool:
        """Return whether a change to a path that is not yet in the journal is one to put back."""
        path = change.path
        if not locations.is_followed(path, self.own_folders):
            return False
        if locations.is_bytecode(path):
            return self._is_new_bytecode_folder(path)
        if cache := self.cache_around(path):
            self._sample(cache, change)
            return self._destroys_earlier_work(change)
        makes_folder = change.action is Action.MAKE_FOLDER
        if makes_folder and any(is_within(cache, path) for cache in self._caches):
            return False
        if locations.is_shared_memory(path) and not is_within(path, self.working_folder):
            # Programs share memory through files here, and open them for writing even if they only read.
            is_ordinary_use = makes_folder or change.opens_and_truncates
            return is_ordinary_use or self._destroys_earlier_work(change)
        return True

    def add_cache(self, folder: str) -> None:
        if folder not in self._caches:
            self._caches.append(folder)

    def cache_around(self, path: str) -> str:
        """Return the cache that `path` lies in, or an empty string."""
        return locations.cache_around(path, self._caches, self.working_folder)

    def is_cached(self, path: str) -> bool:
        """Return whether the path is Python's bytecode, or lies in a library's cache."""
        return locations.is_bytecode(path) or bool(self.cache_around(path))

    def holds_filled_cache(self, folder: str) -> bool:
        """Return whether a cache that the runs have added to lies inside the folder."""
        return any(is_within(cache, folder) for cache in self.cache_samples)

    def is_private(self, change: FileChange) -> bool:
        """Return whether the path is made as `mkstemp` and `mkdtemp` make theirs, or is Python's bytecode."""
        if locations.is_bytecode(change.path):
            return True
        must_be_new = change.action is Action.MAKE_FOLDER or bool(change.flags & os.O_EXCL)
        is_for_owner_only = change.mode in (0o600, 0o700)
        return must_be_new and is_for_owner_only and self.is_temporary(change.path)

    def is_temporary(self, path: str) -> bool:
        return os.path.dirname(path) in (self._temporary_folder, "/tmp")

    def is_users_folder(self, folder: str) -> bool:
        return locations.is_followed(folder, self.own_folders) and not self.is_cached(folder)

    def files_modified_since(self, moment: int) -> Iterator[str]:
        """Yield the files in the working folder that anyone has written since `moment`, in nanoseconds."""
        for folder, subfolders, files in os.walk(self.working_folder):
            subfolders[:] = sorted(name for name in subfolders if self._may_hold_output(os.path.join(folder, name)))
            for name in sorted(files):
                path = os.path.join(folder, name)
                if stamp(path).modified >= moment:
                    yield path

    def _may_hold_output(self, folder: str) -> bool:
        return self.is_users_folder(folder) and not is_repository_or_environment(folder)

    def _sample(self, cache: str, change: FileChange) -> None:
        """Remember a file that is put into a cache, to tell later whether another run has read it."""
        adds_file = change.action in (Action.OPEN, Action.RENAME)
        if adds_file and len(self.cache_samples[cache]) < SAMPLES_PER_CACHE:
            self.cache_samples[cache].append(change.path)

    def _is_new_bytecode_folder(self, path: str) -> bool:
        """Return whether this is a new `__pycache__` folder in the project. No other bytecode is taken away again."""
        is_installed = "-packages/" in path
        is_new_folder = path.endswith("/__pycache__") and not os.path.lexists(path)
        return is_new_folder and is_within(path, self.working_folder) and not is_installed

    def _destroys_earlier_work(self, change: FileChange) -> bool:
        """Return whether the change removes or overwrites something that was there before the audit.

        A program that clears a cache, or saves over a file in one, would otherwise cost the user what was there.
        """
        is_destructive = change.action in (Action.REMOVE, Action.TRUNCATE) or change.opens_and_truncates
        if not is_destructive:
            return False
        try:
            status = os.lstat(change.path)
        except OSError:
            return False
        return status.st_size > 0 and status.st_mtime < self._audit_began


def is_repository_or_environment(folder: str) -> bool:
    if os.path.basename(folder) in _REPOSITORY_FOLDERS:
        return True
    return any(os.path.exists(f"{folder}/{marker}") for marker in _ENVIRONMENT_MARKERS)
