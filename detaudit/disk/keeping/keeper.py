"""Notes each change before it happens, and keeps what it would destroy.

A file that is about to be removed or replaced is kept by a hard link, and one that is about to be changed in place is
copied. The journal gets the states that the change may leave, so that restoring can tell the runs' work from someone
else's. For the same reason, the runs' opens for writing are counted against the closes that inotify reports.
"""

import os
import stat
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from detaudit.disk.changes import EXCHANGE, NO_REPLACE, Act, FileChange
from detaudit.disk.descriptors import name_of
from detaudit.disk.keeping import closes, databases
from detaudit.disk.keeping.closes import FolderWatch
from detaudit.disk.keeping.journal import Journal, JournalEntry
from detaudit.disk.keeping.originals import CannotKeep, Originals
from detaudit.disk.keeping.others import Claims, OtherPrograms
from detaudit.disk.keeping.restoring import THEIRS, Stayed
from detaudit.disk.keeping.scope import FileScope
from detaudit.disk.paths import is_within
from detaudit.disk.stamps import ABSENT, FILE, FOLDER, LINK, SPECIAL, Stamp, attributes, stamp

# A database may be written with no lock to warn of it. One up to this size is therefore copied as it is opened.
SMALL_DATABASE = 16 * 10**6
# This stands for the number of writers of a file whose opening was not noted.
_UNCOUNTED = 1000
_WAY_OUT = "Close it there, or have the program use a copy"


class FileKeeper:
    """Prepares for each change that a run is about to make. Only one thread at a time may call its methods."""

    def __init__(
        self, scope: FileScope, originals: Originals, is_ours: Callable[[int], bool], *, restores: bool
    ) -> None:
        self.scope = scope
        self.originals = originals
        self.journal = Journal(originals.folder, scope.working_folder, is_written=restores)
        self.entries = self.journal.entries
        self.watch = FolderWatch()
        self.others = OtherPrograms(is_ours)
        self.claims = Claims()
        # These paths could not be put back.
        self.stayed: dict[str, Stayed] = {}
        # This is true if the kernel reports every open and lock, and false if only Python reports its own.
        self.hears_all = True
        self._restores = restores
        # For each inode, these are the paths that it may have, or has had.
        self._names: dict[int, set[str]] = defaultdict(set)
        # This counts who has opened each original since a writer last closed it, less those who closed it unwritten.
        self._visitors: Counter[str] = Counter()
        # For the change at hand, these are the paths to write to the journal, and whether an original was kept.
        self._touched: dict[str, None] = {}
        self._has_kept = False

    def before(self, change: FileChange) -> None:
        """Prepare for a change that is about to happen. Raises CannotKeep if it must not."""
        self.hear_closes()
        if any(is_within(change.path, folder) for folder in self.originals.folders):
            raise CannotKeep(f"stopped before the program changed {change.path}, where detaudit keeps originals")
        self._touched, self._has_kept = {}, False
        self._PREPARE[change.act](self, change)
        if self._touched:
            try:
                self.journal.write(self._touched, durably=self._has_kept)
            except OSError as error:
                raise self.originals.refusal(change.path, error) from None

    def hear_closes(self) -> None:
        """Note what each file was like when the run closed it. One close too many was someone else's."""
        for path, kind in self.watch.events():
            entry = self.entries.get(path)
            if entry is None:
                continue
            if kind & (closes.OPENED | closes.CLOSED_UNWRITTEN):
                self._visitors[path] += 1 if kind & closes.OPENED else -1
                continue
            found = stamp(path)
            if kind & closes.CLOSED:
                # Whoever came after the last close, and left the file as it was then, has only read it.
                is_reader = self._visitors.pop(path, 0) > 0 and found in entry.states
                entry.is_shared |= not entry.writers and self.hears_all and not is_reader
                entry.writers = max(0, entry.writers - 1)
                if not entry.writers:
                    self._settle(path, found)
            elif kind & closes.CREATED and found.kind == FILE and ABSENT.opened() in entry.states:
                entry.states.remove(ABSENT.opened())
                self._expect(path, found.opened())
            elif kind & closes.REMOVED and found == ABSENT and entry.is_private and entry.is_new:
                # The entry is dropped, since some programs make millions of temporary files.
                del self.entries[path]
            self.journal.write([path])

    def run_ended(self) -> None:
        """Settle every entry. No process of the run is left, so each file is in its final state."""
        self.hear_closes()
        unsettled = [path for path, entry in self.entries.items() if any(state.is_open for state in entry.states)]
        for path in unsettled:
            entry = self.entries[path]
            entry.settle(stamp(path))
            entry.states = [state for state in entry.states if not state.is_open]
        for entry in self.entries.values():
            entry.writers = 0
        self.journal.write(unsettled)
        self.others.forget()

    def note_stayed(self, path: str, stayed: Stayed) -> None:
        """Note a path that was not put back. Of several originals, the first is kept: it is from before the audit."""
        if path not in self.stayed or not self.stayed[path].original:
            self.stayed[path] = stayed

    def forget_restored(self) -> None:
        if not self.entries:
            self._names.clear()
            self._visitors.clear()
            self.watch.forget()
            self.claims.release()

    def _open(self, change: FileChange) -> None:
        found = stamp(change.path)
        if not _will_open(change, found):
            return
        is_for_reading_too = change.flags & os.O_ACCMODE == os.O_RDWR and not change.flags & os.O_TRUNC
        database = databases.database_of(change.path) if is_for_reading_too else ""
        if database and self.hears_all and database not in self.entries and self.others.holding(database):
            # The database may only be read. If it is written, its lock will tell.
            return
        entry = self._write(change)
        if entry and change.flags & os.O_ACCMODE:
            entry.writers += 1

    def _write(self, change: FileChange) -> JournalEntry | None:
        """Prepare for the file at the path to be made, or to be changed in place."""
        path, found = change.path, stamp(change.path)
        entry = self._entry(change)
        if entry is None:
            return None
        self.watch.watch(os.path.dirname(path))
        if found.kind == FILE and not entry.writers:
            self._mind_other_writers(change, entry, found)
            if not entry.is_new:
                self.watch.watch_opens(path)
        self._expect(path, found.opened())
        for name in self._other_names(path, found):
            if stamp(name) == found:
                self._expect(name, found.opened())
        if not self._is_large_database(change, found):
            self._keep_content(path, found)
        return entry

    def _is_large_database(self, change: FileChange, found: Stamp) -> bool:
        """Return whether this opens a database that is large enough to be copied only once its lock shows a write."""
        is_opened = change.act is Act.OPEN and not change.flags & (os.O_TRUNC | os.O_APPEND)
        if not (is_opened and self.hears_all and found.size > min(SMALL_DATABASE, self.originals.limit)):
            return False
        is_database = databases.database_of(change.path) == change.path
        return is_database and not databases.has_unfinished_work(change.path)

    def _mind_other_writers(self, change: FileChange, entry: JournalEntry, found: Stamp) -> None:
        """Refuse the change if another program is using the file. Appending, or an empty file, only marks it shared."""
        if entry.is_new or not self._restores or self.scope.cache_around(change.path):
            return
        holders = self.others.holding(change.path)
        if not databases.database_of(change.path):
            holders = [descriptor for descriptor in holders if descriptor.can_write()]
        if not holders:
            return
        only_adds = change.act is Act.OPEN and change.flags & os.O_APPEND and not change.flags & os.O_TRUNC
        if found.size and not only_adds:
            raise _in_use(change.path, holders[0].pid)
        entry.is_shared = True

    def _write_database(self, change: FileChange) -> None:
        """Prepare for SQLite's write lock to be taken on a file."""
        database = databases.database_of(change.path)
        if not database or databases.is_first_read(change.path):
            return
        whole = change._replace(path=database)
        if database not in self.entries and not self.scope.covers(whole):
            return
        if self._restores and (holders := self.others.holding(database)):
            raise _in_use(database, holders[0].pid)
        if database in self.entries:
            self._keep_content(database, stamp(database))
        elif entry := self._write(whole):
            entry.writers = _UNCOUNTED

    def _truncate(self, change: FileChange) -> None:
        if stamp(change.path).kind == FILE:
            self._write(change)

    def _remove(self, change: FileChange) -> None:
        if stamp(change.path) != ABSENT:
            self._replace(change, ABSENT)

    def _make(self, change: FileChange) -> None:
        if stamp(change.path) != ABSENT:
            return
        made = {
            Act.MAKE_FOLDER: Stamp(FOLDER),
            Act.SYMLINK: Stamp(LINK, target=change.source),
            Act.MAKE_SPECIAL: ABSENT.opened() if _makes_plain_file(change) else Stamp(SPECIAL),
        }
        self._replace(change, made[change.act])

    def _link(self, change: FileChange) -> None:
        if stamp(change.path) != ABSENT:
            return
        # A file that was made without a name has no stamp.
        linked = stamp(change.source) if stamp(change.source).kind else ABSENT.opened()
        if self._replace(change, linked) and linked.kind == FILE and not linked.is_open:
            # The source gets an entry too, so that a write through the new name is seen to hit it.
            self._entry(change._replace(path=change.source))

    def _rename(self, change: FileChange) -> None:
        """Prepare for a rename, as a removal and an arrival for the source and for each path inside it."""
        source, target = change.source, change.path
        is_refused = change.flags & NO_REPLACE and stamp(target) != ABSENT
        if not source or stamp(source) == ABSENT or is_refused or is_within(target, source):
            return
        moves = [(source + part, target + part) for part in _parts(source)]
        if change.flags & EXCHANGE:
            moves += [(target + part, source + part) for part in _parts(target)]
        for old, new in moves:
            left = self._replace(change._replace(act=Act.REMOVE, path=old), ABSENT)
            found = stamp(old)
            moved = (left.state_for(found) if left else None) or found
            if arrived := self._replace(change._replace(path=new), moved):
                arrived.is_private |= bool(left and left.is_private and arrived.is_new and old != source)
                arrived.is_shared |= bool(left and left.is_shared)
                arrived.writers += left.writers if left and moved.is_open else 0
        self.watch.watch(os.path.dirname(target))

    def _set_attributes(self, change: FileChange) -> None:
        found = stamp(change.path)
        if found != ABSENT and (entry := self._entry(change)):
            entry.has_new_attributes = True
            if change.act is Act.SET_TIMES and found.kind == FILE:
                self.watch.watch(os.path.dirname(change.path))
                self._expect(change.path, found.opened())

    def _replace(self, change: FileChange, state: Stamp) -> JournalEntry | None:
        """Prepare for the path to lead to something else, which has this `state`."""
        entry = self._entry(change)
        if entry is None:
            return None
        found = stamp(change.path)
        is_original = found.is_same_file(entry.before) or found.kind == entry.before.kind == SPECIAL
        if is_original and not entry.link:
            self._refuse_database_in_use(change.path)
            entry.link = self.originals.link(change.path)
            if not entry.link:
                self._keep_content(change.path, found)
            self._has_kept = True
        self._expect(change.path, state)
        return entry

    def _refuse_database_in_use(self, path: str) -> None:
        if self._restores and databases.database_of(path) == path and (holders := self.others.holding(path)):
            raise _in_use(path, holders[0].pid)

    def _keep_content(self, path: str, found: Stamp) -> None:
        """Copy the file if it is an original, under this name or any other."""
        for name in (path, *self._other_names(path, found)):
            entry = self.entries[name]
            if found.is_same_file(entry.before) and not entry.copy:
                entry.copy = self.originals.copy(path)
                self._touched[name] = None
                self._has_kept = True

    def _other_names(self, path: str, found: Stamp) -> list[str]:
        """Return the other paths in the journal that are hard links to this file, or whose kept link is."""
        names = [name for name in self._names.get(found.inode, ()) if name != path and name in self.entries]
        # A file with one link has no other name. An equal inode is not enough, since inodes repeat from disk to disk.
        if not names or found.kind != FILE or os.lstat(path).st_nlink == 1:
            return []
        return [name for name in names if _is_one_file(path, self.entries[name].link or name)]

    def _entry(self, change: FileChange) -> JournalEntry | None:
        """Return the entry for the path, making one if need be, or None if the change is not to be put back."""
        path, found = change.path, stamp(change.path)
        entry = self.entries.get(path)
        if entry is None and not self.scope.covers(change):
            return None
        if entry is None or entry.state_for(found) is None:
            # Someone else has changed the path. What they made of it is the original from now on.
            if entry:
                self.note_stayed(path, Stayed(THEIRS, entry.kept))
            entry = self.entries[path] = self._new_entry(change, found)
            self._expect(path, found)
        self._touched[path] = None
        return entry

    def _new_entry(self, change: FileChange, found: Stamp) -> JournalEntry:
        path = change.path
        entry = JournalEntry(before=found, attributes=attributes(path))
        folder = self.entries.get(os.path.dirname(path))
        entry.is_private = entry.is_new and (self.scope.is_private(change) or bool(folder and folder.is_private))
        # A run may already have written to the file under another name.
        for name in self._other_names(path, found):
            if (other := self.entries[name]).before.is_same_file(found):
                entry.before, entry.attributes, entry.copy = other.before, other.attributes, other.copy
        is_claimed = self._restores and not entry.is_private and found.kind != FOLDER and change.act != Act.MAKE_FOLDER
        if is_claimed and not self.claims.claim(path):
            raise CannotKeep(f"stopped before the program changed {path}, since another audit is changing it too")
        return entry

    def _expect(self, path: str, state: Stamp) -> None:
        self.entries[path].expect(state)
        self._touched[path] = None
        if state.inode:
            self._names[state.inode].add(path)

    def _settle(self, path: str, found: Stamp) -> None:
        self.entries[path].settle(found)
        self._names[found.inode].add(path)

    _PREPARE = {  # noqa: RUF012
        Act.OPEN: _open,
        Act.REMOVE: _remove,
        Act.RENAME: _rename,
        Act.LINK: _link,
        Act.SYMLINK: _make,
        Act.MAKE_FOLDER: _make,
        Act.MAKE_SPECIAL: _make,
        Act.TRUNCATE: _truncate,
        Act.SET_ACCESS: _set_attributes,
        Act.SET_TIMES: _set_attributes,
        Act.WRITE_DATABASE: _write_database,
    }


def _will_open(change: FileChange, found: Stamp) -> bool:
    """Return whether the `open` call will succeed and may change a regular file."""
    if found == ABSENT:
        return bool(change.flags & os.O_CREAT) and os.access(os.path.dirname(change.path), os.W_OK)
    is_written = change.flags & (os.O_ACCMODE | os.O_TRUNC)
    must_be_new = change.flags & os.O_EXCL and change.flags & os.O_CREAT
    return found.kind == FILE and bool(is_written) and not must_be_new and os.access(change.path, os.W_OK)


def _makes_plain_file(change: FileChange) -> bool:
    return change.mode != 0 and stat.S_IFMT(change.mode) in (0, stat.S_IFREG)


def _parts(path: str) -> Iterator[str]:
    """Yield the suffixes that, added to `path`, give the path itself and everything inside it."""
    yield ""
    if stamp(path).kind == FOLDER:
        for folder, folders, files in os.walk(path):
            yield from (os.path.join(folder, name).removeprefix(path) for name in (*folders, *files))


def _is_one_file(path: str, other: str) -> bool:
    try:
        return os.path.samestat(os.lstat(path), os.lstat(other))
    except OSError:
        return False


def _in_use(path: str, pid: int) -> CannotKeep:
    return CannotKeep(
        f"stopped before the program wrote to {path}, since {name_of(pid)} has it open, and so it could not be put "
        f"back. {_WAY_OUT}"
    )
