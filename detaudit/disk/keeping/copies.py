"""Protects the working folder where the kernel does not tell of changes: copies it first, and compares it after.

A comparison shows what changed, but not who changed it. So whatever it puts back is also set aside.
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
    def __init__(self, keeper: FileKeeper) -> None:
        self._keeper = keeper
        self._seen: dict[str, Stamp] = {}  # the folder as the run found it
        self._runs = 0
        self._left_alone: dict[str, None] = {}  # folders
        self._uncopied: list[str] = []
        self.heard: set[str] = set()  # the paths that Python has said it will change
        self.misses: Counter[str] = Counter()
        self.unclaimed: dict[str, None] = {}  # new paths that no run was seen to make
        self.awaited: set[str] = set()  # those of them that a run waited for, and that so come from outside
        self.set_aside: dict[str, list[str]] = defaultdict(list)  # what each path held after each run that changed it

    @property
    def unprotected(self) -> list[str]:
        """What in the folder has no copy, the largest first."""
        return [*self._uncopied[::-1], *self._left_alone]

    def run_begins(self) -> None:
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
        """What happened in every run was the program's doing, and what happened in only one was someone else's."""
        for path, versions in list(self.set_aside.items()):
            is_always_the_same = len(versions) > 1 and len(set(map(digest, versions))) == 1
            if is_always_the_same:
                del self.set_aside[path]
            elif len(versions) == 1 < self._runs:
                self._give_back(path, versions[0])

    def _is_likely_ours(self, path: str) -> bool:
        """The run looked for it once, as for a cache, or made its folder. For someone else's, it would look again."""
        folder = self._keeper.entries.get(os.path.dirname(path))
        return self.misses[path] == 1 or bool(folder and folder.is_new)

    def _take(self, path: str, entry: JournalEntry, found: Stamp, *, is_copy: bool = False) -> None:
        """Count a change that nobody announced as the run's, once what it made is safe."""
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
    """The files in the working folder that anyone has written since then."""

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
