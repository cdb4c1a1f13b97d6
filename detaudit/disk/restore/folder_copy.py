"""Protects the working folder when the kernel does not report changes: copies it first, and compares it after.

A comparison shows what changed, but not who changed it. So before a file is put back, its changed content is "set
aside": copied to the folder of originals, in case it was someone else's work.
"""

import os
import shutil
from collections import Counter, defaultdict
from contextlib import suppress

from detaudit.disk.paths import is_within_any
from detaudit.disk.restore.changed_paths import ChangedPaths
from detaudit.disk.restore.journal import JournalEntry
from detaudit.disk.restore.leftovers import digest
from detaudit.disk.restore.originals import CannotKeep
from detaudit.disk.restore.restoring import Unrestored
from detaudit.disk.restore.scope import is_repository_or_environment
from detaudit.disk.restore.sparse import room_for
from detaudit.disk.stamps import ABSENT, ANY_FILE, FILE, SPECIAL, Stamp, attributes, stamp

# The rest of the limit is left for the changes that the runs announce, and for what is set aside.
SHARE_OF_LIMIT = 0.9
_SOURCE_SUFFIXES = (".py", ".ipynb")


class FolderCopy:
    """The copy of the working folder, and what comparing with it has shown."""

    def __init__(self, paths: ChangedPaths) -> None:
        self._paths = paths
        self._entries = paths.entries
        self._originals = paths.originals
        self._states_before_run: dict[str, Stamp] = {}
        self._finished_runs = 0
        # The dictionaries with None for values serve as ordered sets.
        self._skipped_folders: dict[str, None] = {}
        self._uncopied_files: list[str] = []
        # The run's Python processes have announced that they will change these paths.
        self.announced: set[str] = set()
        # This counts how often the run looked for each path and did not find it.
        self.misses: Counter[str] = Counter()
        # These paths are new, but no run was seen to make them.
        self.unexplained: dict[str, None] = {}
        # Each path is listed with copies of what it held after each run that changed it.
        self.set_aside: dict[str, list[str]] = defaultdict(list)

    @property
    def unprotected(self) -> list[str]:
        """The files and folders that have no copy, with the largest files first."""
        return [*reversed(self._uncopied_files), *self._skipped_folders]

    def run_begins(self) -> None:
        """Copy the files that have no journal entry yet, the smallest first, for as long as there is room."""
        states = self._scan()
        self._states_before_run = states
        self._uncopied_files = []
        self.announced.clear()
        self.misses.clear()
        room = self._originals.limit * SHARE_OF_LIMIT
        for path in sorted(states, key=lambda path: states[path].size):
            found = states[path]
            is_known = path in self._entries or path in self.unexplained
            if is_known or found.kind == SPECIAL:
                continue
            entry = JournalEntry(before=found, attributes=attributes(path), states=[found, ABSENT], is_unsure=True)
            if found.kind == FILE:
                room -= room_for(path)
                if room >= 0:
                    entry.copy = self._try_to_copy(path)
                if not entry.copy:
                    self._uncopied_files.append(path)
                    continue
                entry.expect(ANY_FILE)
            self._entries[path] = entry
        with suppress(OSError):
            self._paths.journal.write(self._entries, durably=True)

    def run_ended(self) -> None:
        """Compare the folder with how the run found it, and decide whose work each change was."""
        self._finished_runs += 1
        before = self._states_before_run
        after = self._scan()
        # A new path with one of these states holds a file that was moved there.
        vanished_files = {state for path, state in before.items() if state.kind == FILE and after.get(path) != state}
        for path in sorted({*after, *before}):
            found = after.get(path, ABSENT)
            earlier = before.get(path, ABSENT)
            if path in self._entries:
                self._judge_protected(path, earlier, found)
            elif earlier == ABSENT:
                self._judge_new(path, found, was_moved=found in vanished_files)
            elif found != earlier and path not in self.unexplained:
                self._paths.note_unrestored(path, Unrestored("it changed during a run, and there was no copy", ""))
        self._paths.journal.write(self._entries)

    def audit_ended(self) -> None:
        """Decide on what was set aside.

        A change that came out the same in several runs was the program's, so its copies can go. One that happened in
        only one of several runs is taken for someone else's, and is given back.
        """
        for path, versions in list(self.set_aside.items()):
            if len(versions) > 1:
                contents = {digest(version) for version in versions}
                if len(contents) == 1:
                    del self.set_aside[path]
            elif self._finished_runs > 1:
                self._give_back(path, versions[0])

    def _judge_protected(self, path: str, earlier: Stamp, found: Stamp) -> None:
        """Decide on a path that has an entry in the journal."""
        entry = self._entries[path]
        is_announced_change = path in self.announced and entry.is_ours(found)
        if found == earlier or is_announced_change:
            entry.is_unsure = False
        else:
            self._count_as_change_of_run(path, found, was_moved=False)

    def _judge_new(self, path: str, found: Stamp, *, was_moved: bool) -> None:
        """Decide on a path that appeared during the run, and that nobody announced."""
        if was_moved or self._is_likely_made_by_run(path):
            self._entries[path] = JournalEntry(before=ABSENT, attributes=attributes(path))
            self._count_as_change_of_run(path, found, was_moved=was_moved)
        else:
            self.unexplained[path] = None

    def _is_likely_made_by_run(self, path: str) -> bool:
        """Return whether the run probably made this new path.

        It did if it made the folder, or looked for the path once, as for a cache. If it were waiting for someone else's
        file, it would have looked again.
        """
        if self.misses[path] == 1:
            return True
        folder = self._entries.get(os.path.dirname(path))
        return folder is not None and folder.is_new

    def _count_as_change_of_run(self, path: str, found: Stamp, *, was_moved: bool) -> None:
        """Count a change that nobody announced as the run's, but only if its content is safe elsewhere."""
        entry = self._entries[path]
        has_new_content = found.kind == FILE and not was_moved
        if has_new_content:
            is_edited_source = path.endswith(_SOURCE_SUFFIXES) and not entry.is_new
            version = "" if is_edited_source else self._try_to_copy(path)
            if not version:
                entry.is_shared = True
                return
            self.set_aside[path].append(version)
        entry.is_unsure = False
        entry.expect(found)

    def _give_back(self, path: str, version: str) -> None:
        """Put a version that was set aside back at its path, and keep the original instead."""
        with suppress(OSError, CannotKeep):
            original = ""
            if stamp(path).kind == FILE:
                original = self._originals.copy(path)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copy2(version, path)
            reason = "it changed in one run only, so it may be your change"
            self._paths.note_unrestored(path, Unrestored(reason, original))
            del self.set_aside[path]

    def _try_to_copy(self, path: str) -> str:
        """Return the path of a copy of the file, or an empty string if none can be made."""
        try:
            return self._originals.copy(path)
        except CannotKeep:
            return ""

    def _scan(self) -> dict[str, Stamp]:
        """Return the state of each path in the working folder."""
        states = {}
        for folder, subfolders, files in os.walk(self._paths.scope.working_folder):
            subfolders[:] = [name for name in subfolders if self._should_enter(os.path.join(folder, name))]
            for name in (*subfolders, *files):
                path = os.path.join(folder, name)
                states[path] = stamp(path)
        return states

    def _should_enter(self, folder: str) -> bool:
        if is_within_any(folder, self._originals.folders) or not self._paths.scope.is_users_folder(folder):
            return False
        if is_repository_or_environment(folder):
            self._skipped_folders[folder] = None
            return False
        return True
