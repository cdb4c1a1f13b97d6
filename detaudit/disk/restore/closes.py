"""Tells whether someone else wrote to a file that a run writes too.

Each time that a run opens a file for writing, the keeper counts a writer. inotify reports each close by a writer,
whoever it is. So one close too many was someone else's. Once the last of the run's writers has closed the file, its
state is noted, and any later change is someone else's too.
"""

from collections import Counter

from detaudit.disk.restore.changed_paths import ChangedPaths
from detaudit.disk.restore.journal import JournalEntry
from detaudit.disk.stamps import ABSENT, ANY_FILE, FILE, Stamp, stamp
from detaudit.disk.watch.inotify import IN_CLOSE_NOWRITE, IN_CLOSE_WRITE, IN_CREATE, IN_DELETE, IN_OPEN, FileEvent


class CloseCounter:
    """Brings the journal's entries up to date with what inotify reports."""

    def __init__(self, paths: ChangedPaths) -> None:
        self._paths = paths
        # For each original, this counts the opens since a writer last closed it, less the closes by readers.
        self._recent_opens: Counter[str] = Counter()

    def on_event(self, event: FileEvent, *, are_writers_counted: bool) -> None:
        """Handle one event. Without the kernel's filter, a run may have writers that were not counted."""
        path = event.path
        entry = self._paths.entries.get(path)
        if entry is None:
            return
        if event.mask & IN_OPEN:
            self._recent_opens[path] += 1
            return
        if event.mask & IN_CLOSE_NOWRITE:
            self._recent_opens[path] -= 1
            return
        found = stamp(path)
        if event.mask & IN_CLOSE_WRITE:
            self._on_close(path, entry, found, are_writers_counted=are_writers_counted)
        elif event.mask & IN_CREATE:
            self._on_create(path, entry, found)
        elif event.mask & IN_DELETE:
            self._on_delete(path, entry, found)
        self._paths.journal.write([path])

    def run_ended(self) -> None:
        """Settle every entry. No process of the run is left, so each file is in its final state."""
        unsettled = []
        for path, entry in self._paths.entries.items():
            entry.writers = 0
            if entry.has_wildcards:
                entry.settle(stamp(path))
                entry.drop_wildcards()
                unsettled.append(path)
        self._paths.journal.write(unsettled)

    def forget(self) -> None:
        self._recent_opens.clear()

    def _on_close(self, path: str, entry: JournalEntry, found: Stamp, *, are_writers_counted: bool) -> None:
        recent_opens = self._recent_opens.pop(path, 0)
        # Whoever came after the last close, and left the file as it was then, has only read it.
        has_only_read = recent_opens > 0 and found in entry.states
        if entry.writers > 0:
            entry.writers -= 1
        elif are_writers_counted and not has_only_read:
            entry.is_shared = True
        if entry.writers == 0:
            self._paths.settle(path, found)

    def _on_create(self, path: str, entry: JournalEntry, found: Stamp) -> None:
        """Narrow the entry from any file to the one that was made, so that a file put in its place is told apart."""
        if found.kind == FILE and ANY_FILE in entry.states:
            entry.states.remove(ANY_FILE)
            self._paths.expect(path, found.wildcard())

    def _on_delete(self, path: str, entry: JournalEntry, found: Stamp) -> None:
        """Drop the entry of a temporary file that is gone, since some programs make millions of them."""
        is_temporary = entry.is_private and entry.is_new
        if is_temporary and found == ABSENT:
            del self._paths.entries[path]
