"""Protects the working folder when the kernel does not report changes: copies it first, and compares it after.

A comparison shows what changed, but not who changed it. So before a file is put back, its changed content is "set
aside": copied to the folder of originals, in case it was someone else's work.
"""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

from detaudit.disk import places
from detaudit.disk.keeping.journal import JournalEntry
from detaudit.disk.keeping.keeper import FileKeeper
from detaudit.disk.keeping.leftovers import digest
from detaudit.disk.keeping.originals import CannotKeep
from detaudit.disk.keeping.restoring import Stayed
from detaudit.disk.keeping.scope import FileScope
from detaudit.disk.keeping.sparse import room_for
from detaudit.disk.stamps import ABSENT, FILE, SPECIAL, Stamp, attributes, stamp

# Part of the limit is left for what the runs are heard to change, and for what is set aside.
SHARE_OF_LIMIT = 0.9
# Other programs work in these all the time, and no run is likely to.
_REPOSITORIES = (".git", ".hg", ".svn")
_SOURCES = (".py", ".ipynb")


class FolderCopy:
    """The copy of the working folder, and what comparing with it has shown."""

    def __init__(self, keeper: FileKeeper) -> None:
        self._keeper = keeper
        # This is the folder as the current run found it.
        self._seen: dict[str, Stamp] = {}
        self._runs = 0
        # These folders, which are repositories or virtual environments, were not copied.
        self._left_alone: dict[str, None] = {}
        self._uncopied: list[str] = []
        # The run's Python processes have announced that they will change these paths.
        self.heard: set[str] = set()
        # This counts how often the run looked for each path and did not find it.
        self.misses: Counter[str] = Counter()
        # No run was seen to make these new paths.
        self.unclaimed: dict[str, None] = {}
        # A run waited for these unclaimed paths, so they come from outside.
        self.awaited: set[str] = set()
        # For each path, these are copies of what it held after each run that changed it.
        self.set_aside: dict[str, list[str]] = defaultdict(list)

    @property
    def unprotected(self) -> list[str]:
        """The files and folders that have no copy, with the largest files first."""
        return [*self._uncopied[::-1], *self._left_alone]

    def run_begins(self) -> None:
        """Copy the files that have no journal entry yet, the smallest first, for as long as there is room."""
        keeper = self._keeper
        self._seen = dict(self._scan())
        self._uncopied = []
        self.heard.clear()
        self.misses.clear()
        room = keeper.originals.limit * SHARE_OF_LIMIT
        for path, found in sorted(self._seen.items(), key=lambda item: item[1].size):
            if path in keeper.entries or path in self.unclaimed or found.kind == SPECIAL:
                continue
            entry = JournalEntry(before=found, attributes=attributes(path), states=[found, ABSENT], is_unsure=True)
            if found.kind == FILE:
                room -= room_for(path)
                entry.copy = self._copy(path) if room >= 0 else ""
                entry.expect(ABSENT.opened())
            if entry.copy or found.kind != FILE:
                keeper.entries[path] = entry
            else:
                self._uncopied.append(path)
        with suppress(OSError):
            keeper.journal.write(keeper.entries, durably=True)

    def run_ended(self) -> None:
        """Compare the folder with how the run found it, and decide whose work each change was."""
        self._runs += 1
        entries = self._keeper.entries
        now = dict(self._scan())
        moved = {found for path, found in self._seen.items() if found.kind == FILE and now.get(path) != found}
        for path in sorted({*now, *self._seen}):
            found, was = now.get(path, ABSENT), self._seen.get(path, ABSENT)
            entry = entries.get(path)
            if entry and (found == was or (path in self.heard and entry.is_ours(found))):
                entry.is_unsure = False
            elif entry:
                self._take(path, entry, found)
            elif was == ABSENT and (found in moved or self._is_likely_ours(path)):
                entries[path] = JournalEntry(before=ABSENT, attributes=attributes(path))
                self._take(path, entries[path], found, is_copy=found in moved)
            elif was == ABSENT:
                self.unclaimed[path] = None
                if self.misses[path] > 1:
                    self.awaited.add(path)
            elif found != was and path not in self.unclaimed:
                self._keeper.note_stayed(path, Stayed("it changed during a run, and there was no copy", ""))
        self._keeper.journal.write(entries)

    def audit_ended(self) -> None:
        """Decide on what was set aside.

        A change that came out the same in several runs was the program's, so its copies can go. One that happened in
        only one of several runs is taken for someone else's, and is given back.
        """
        for path, versions in list(self.set_aside.items()):
            is_always_the_same = len(versions) > 1 and len(set(map(digest, versions))) == 1
            if is_always_the_same:
                del self.set_aside[path]
            elif len(versions) == 1 < self._runs:
                self._give_back(path, versions[0])

    def _is_likely_ours(self, path: str) -> bool:
        """Return whether the run probably made this new path.

        It did if it made the folder, or looked for the path once, as for a cache. If it were waiting for someone else's
        file, it would have looked again.
        """
        folder = self._keeper.entries.get(os.path.dirname(path))
        return self.misses[path] == 1 or bool(folder and folder.is_new)

    def _take(self, path: str, entry: JournalEntry, found: Stamp, *, is_copy: bool = False) -> None:
        """Count a change that nobody announced as the run's, once the changed content has been set aside."""
        if found.kind == FILE and not is_copy:
            is_being_edited = path.endswith(_SOURCES) and not entry.is_new
            version = "" if is_being_edited else self._copy(path)
            if not version:
                entry.is_shared = True
                return
            self.set_aside[path].append(version)
        entry.is_unsure = False
        entry.expect(found)

    def _give_back(self, path: str, version: str) -> None:
        """Put a version that was set aside back at its path, and keep the original instead."""
        with suppress(OSError, CannotKeep):
            original = self._keeper.originals.copy(path) if stamp(path).kind == FILE else ""
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copy2(version, path)
            self._keeper.note_stayed(path, Stayed("it changed in one run only, so it may be your change", original))
            del self.set_aside[path]

    def _copy(self, path: str) -> str:
        try:
            return self._keeper.originals.copy(path)
        except CannotKeep:
            return ""

    def _scan(self) -> Iterator[tuple[str, Stamp]]:
        scope = self._keeper.scope
        for folder, folders, files in os.walk(scope.working_folder):
            folders[:] = [name for name in folders if self._is_entered(os.path.join(folder, name))]
            for name in (*folders, *files):
                path = os.path.join(folder, name)
                yield path, stamp(path)

    def _is_entered(self, folder: str) -> bool:
        scope = self._keeper.scope
        own = [*scope.own, *self._keeper.originals.folders]
        if not places.is_followed(folder, own) or places.is_bytecode(folder) or scope.cache_around(folder):
            return False
        if _is_left_alone(folder):
            self._left_alone[folder] = None
            return False
        return True


def changed_since(moment: int, scope: FileScope) -> Iterator[str]:
    """Yield the files in the working folder that anyone has written since `moment`, in nanoseconds."""

    def is_entered(folder: str) -> bool:
        is_cache = places.is_bytecode(folder) or scope.cache_around(folder)
        return places.is_followed(folder, scope.own) and not is_cache and not _is_left_alone(folder)

    for folder, folders, files in os.walk(scope.working_folder):
        folders[:] = sorted(name for name in folders if is_entered(os.path.join(folder, name)))
        paths = (os.path.join(folder, name) for name in sorted(files))
        yield from (path for path in paths if stamp(path).modified >= moment)


def _is_left_alone(folder: str) -> bool:
    is_environment = any(os.path.exists(f"{folder}/{name}") for name in ("pyvenv.cfg", "conda-meta"))
    return is_environment or os.path.basename(folder) in _REPOSITORIES
