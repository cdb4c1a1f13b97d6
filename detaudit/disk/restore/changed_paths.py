"""Holds the journal's entry for each path that the runs change, and keeps the original that belongs to it.

One file may have several paths, through hard links. A write through any of them changes all, so their entries share the
original.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from detaudit.disk.changes import Action, FileChange
from detaudit.disk.paths import folders_around
from detaudit.disk.restore.journal import Journal, JournalEntry
from detaudit.disk.restore.locks import PathLocks
from detaudit.disk.restore.originals import CannotKeep, Originals
from detaudit.disk.restore.restoring import CHANGED_BY_OTHERS, Unrestored, is_changed
from detaudit.disk.restore.scope import FileScope
from detaudit.disk.stamps import FILE, FOLDER, Stamp, attributes, stamp


class ChangedPaths:
    """The paths that the runs have changed, or have tried to, since the files were last put back."""

    def __init__(self, scope: FileScope, originals: Originals, *, restores: bool) -> None:
        self.scope = scope
        self.originals = originals
        self.journal = Journal(originals.folder, scope.working_folder, is_written=restores)
        self.entries = self.journal.entries
        self.locks = PathLocks()
        self.unrestored: dict[str, Unrestored] = {}
        self._restores = restores
        # Each inode is listed with the paths that it may have, or has had.
        self._paths_by_inode: dict[int, set[str]] = defaultdict(set)
        # These two describe the change at hand. The dictionary serves as an ordered set.
        self._paths_to_journal: dict[str, None] = {}
        self._has_kept_original = False

    @contextmanager
    def journaling(self, change: FileChange) -> Iterator[None]:
        """Write the entries that the block touches to the journal. Raises CannotKeep if an original would be lost."""
        self._paths_to_journal = {}
        self._has_kept_original = False
        yield
        if not self._paths_to_journal:
            return
        try:
            self.journal.write(self._paths_to_journal, durably=self._has_kept_original)
        except OSError as error:
            raise self.originals.refusal(change.path, error) from None

    def entry_for(self, change: FileChange) -> JournalEntry | None:
        """Return the entry for the path, making one if need be, or None if the change is not to be put back."""
        path = change.path
        found = stamp(path)
        entry = self.entries.get(path)
        if entry is None:
            if not self.scope.covers(change):
                return None
            entry = self._add_entry(change, found)
        elif entry.state_for(found) is None:
            # Someone else has changed the path. What they made of it is the original from now on.
            self.note_unrestored(path, Unrestored(CHANGED_BY_OTHERS, entry.kept))
            entry = self._add_entry(change, found)
        self._paths_to_journal[path] = None
        return entry

    def expect(self, path: str, state: Stamp) -> None:
        """Add a state in which the runs may leave the path."""
        self.entries[path].expect(state)
        self._paths_to_journal[path] = None
        if state.inode:
            self._paths_by_inode[state.inode].add(path)

    def settle(self, path: str, found: Stamp) -> None:
        """Note that the runs have stopped writing to the file, and have left it as it was found."""
        self.entries[path].settle(found)
        self._paths_by_inode[found.inode].add(path)

    def keep_by_copy(self, path: str, found: Stamp) -> None:
        """Copy the file if it is an original, under this path or any other."""
        for name in (path, *self.hard_links_of(path, found)):
            entry = self.entries[name]
            if found.is_same_file(entry.before) and not entry.copy:
                entry.copy = self.originals.copy(path)
                self._paths_to_journal[name] = None
                self._has_kept_original = True

    def keep_by_link(self, path: str, found: Stamp) -> None:
        """Keep an original by a hard link, or by a copy where no link can be made."""
        entry = self.entries[path]
        entry.link = self.originals.link(path)
        if not entry.link:
            self.keep_by_copy(path, found)
        self._has_kept_original = True

    def hard_links_of(self, path: str, found: Stamp) -> list[str]:
        """Return the other paths in the journal that are hard links to this file, or whose kept link is."""
        with_same_inode = self._paths_by_inode.get(found.inode, ())
        candidates = [name for name in with_same_inode if name != path and name in self.entries]
        if not candidates or found.kind != FILE:
            return []
        if os.lstat(path).st_nlink == 1:
            return []
        # An equal inode is not enough, since inodes repeat from disk to disk.
        return [name for name in candidates if _is_same_file(path, self.entries[name].link or name)]

    def note_unrestored(self, path: str, unrestored: Unrestored) -> None:
        """Note a path that was not put back. Of several originals, the first is kept: it is from before the audit."""
        earlier = self.unrestored.get(path)
        if earlier is None or not earlier.original:
            self.unrestored[path] = unrestored

    def forget_inodes(self) -> None:
        self._paths_by_inode.clear()

    def changed(self, among: Iterable[str] | None = None) -> list[str]:
        """Return the paths that are not as they were, and that a later run could come across."""
        paths = self.entries if among is None else among
        return [path for path in paths if not self.entries[path].is_private and is_changed(path, self.entries[path])]

    def created(self) -> tuple[str, ...]:
        """Return the new paths that can stay while all else is put back. A moved original is not among them."""
        original_files = {entry.before for entry in self.entries.values() if entry.before.kind == FILE}
        linked_inodes = {entry.before.inode for entry in self.entries.values() if entry.link}
        can_stay = functools.cache(self._can_folder_stay)
        created = []
        for path in self.changed():
            entry = self.entries[path]
            found = stamp(path)
            if not entry.is_new or not entry.is_ours(found):
                continue
            has_original_inode = found.kind == FILE and found.inode in linked_inodes
            is_moved_original = found in original_files or has_original_inode
            if not is_moved_original and can_stay(os.path.dirname(path)):
                created.append(path)
        return tuple(created)

    def kept_originals(self) -> dict[str, str]:
        """Return where the original of each changed path is kept, if it has one."""
        kept = {}
        for path in self.changed():
            if original := self.entries[path].kept:
                kept[path] = original
        for path, unrestored in self.unrestored.items():
            if unrestored.original:
                kept[path] = unrestored.original
        return kept

    def _can_folder_stay(self, folder: str) -> bool:
        """Return whether neither this folder nor any around it has taken the place of a file or a link."""
        entries = [self.entries[path] for path in (folder, *folders_around(folder)) if path in self.entries]
        return all(entry.is_new or entry.before.kind == FOLDER for entry in entries)

    def _add_entry(self, change: FileChange, found: Stamp) -> JournalEntry:
        path = change.path
        entry = JournalEntry(before=found, attributes=attributes(path))
        entry.is_private = entry.is_new and self._is_private(change)
        # A run may already have written to the file under another name.
        for name in self.hard_links_of(path, found):
            other = self.entries[name]
            if other.before.is_same_file(found):
                entry.before = other.before
                entry.attributes = other.attributes
                entry.copy = other.copy
        is_folder = found.kind == FOLDER or change.action is Action.MAKE_FOLDER
        needs_lock = self._restores and not entry.is_private and not is_folder
        if needs_lock and not self.locks.acquire(path):
            raise CannotKeep(f"stopped before the program changed {path}, since another audit is changing it too")
        self.entries[path] = entry
        self.expect(path, found)
        return entry

    def _is_private(self, change: FileChange) -> bool:
        if self.scope.is_private(change):
            return True
        folder = self.entries.get(os.path.dirname(change.path))
        return folder is not None and folder.is_private


def _is_same_file(path: str, other: str) -> bool:
    try:
        return os.path.samestat(os.lstat(path), os.lstat(other))
    except OSError:
        return False
