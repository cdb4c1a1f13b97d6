"""Notes each change before it happens, and keeps what it would destroy.

A file that is about to be removed or replaced is kept by a hard link, and one that is about to be changed in place is
copied. The journal gets the states that the change may leave, so that restoring can tell the runs' work from someone
else's. For the same reason, the runs' opens for writing are counted; see `closes.py`.
"""

import os
import stat
from collections.abc import Callable, Iterator

from detaudit.disk.changes import RENAME_EXCHANGE, RENAME_NOREPLACE, Action, FileChange
from detaudit.disk.descriptors import describe_process
from detaudit.disk.paths import is_within, is_within_any
from detaudit.disk.restore import databases
from detaudit.disk.restore.changed_paths import ChangedPaths
from detaudit.disk.restore.closes import CloseCounter
from detaudit.disk.restore.journal import JournalEntry
from detaudit.disk.restore.originals import CannotKeep, Originals
from detaudit.disk.restore.other_programs import OtherPrograms
from detaudit.disk.restore.scope import FileScope
from detaudit.disk.stamps import ABSENT, ANY_FILE, FILE, FOLDER, LINK, SPECIAL, Stamp, stamp
from detaudit.disk.watch.inotify import Inotify

# A database may be written with no lock to warn of it. One up to this size is therefore copied as it is opened.
SMALL_DATABASE_BYTES = 16 * 10**6
# A file whose opening was not noted is given so many writers that no close is taken for someone else's.
_UNCOUNTED_WRITERS = 1000


class FileKeeper:
    """Prepares for each change that a run is about to make. Only one thread at a time may call its methods."""

    def __init__(
        self, scope: FileScope, originals: Originals, is_part_of_run: Callable[[int], bool], *, restores: bool
    ) -> None:
        self.scope = scope
        self.originals = originals
        # If this is false, originals are kept but not put back.
        self.restores = restores
        self.paths = ChangedPaths(scope, originals, restores=restores)
        self.inotify = Inotify()
        self.other_programs = OtherPrograms(is_part_of_run)
        # The kernel reports every open and lock. The supervisor clears this if there is no filter, and only Python
        # reports its own.
        self.sees_every_call = True
        self._closes = CloseCounter(self.paths)
        self._preparations = {
            Action.OPEN: self._before_open,
            Action.REMOVE: self._before_remove,
            Action.RENAME: self._before_rename,
            Action.LINK: self._before_link,
            Action.SYMLINK: self._before_make,
            Action.MAKE_FOLDER: self._before_make,
            Action.MAKE_SPECIAL: self._before_make,
            Action.TRUNCATE: self._before_truncate,
            Action.SET_ACCESS: self._before_set_attributes,
            Action.SET_TIMES: self._before_set_attributes,
            Action.WRITE_DATABASE: self._before_write_database,
        }

    def before(self, change: FileChange) -> None:
        """Prepare for a change that is about to happen. Raises CannotKeep if it must not."""
        self.read_closes()
        if is_within_any(change.path, self.originals.folders):
            raise CannotKeep(f"stopped before the program changed {change.path}, where detaudit keeps originals")
        prepare = self._preparations[change.action]
        with self.paths.journaling(change):
            prepare(change)

    def read_closes(self) -> None:
        """Bring the entries up to date with the files that have been closed since the last call."""
        for event in self.inotify.events():
            self._closes.on_event(event, are_writers_counted=self.sees_every_call)

    def run_ended(self) -> None:
        """Note the final state of each file. No process of the run may be left."""
        self.read_closes()
        self._closes.run_ended()
        self.other_programs.forget()
        if not self.restores:
            return
        # No close has shown the writers that still have a file open.
        for path in self.paths.changed(among=filter(self.other_programs.writing, self.paths.entries)):
            self.paths.entries[path].is_shared = True

    def release_if_all_restored(self) -> None:
        """Give up the watches and locks, unless some path is still changed."""
        if self.paths.entries:
            return
        self.paths.forget_inodes()
        self._closes.forget()
        self.inotify.remove_watches()
        self.paths.locks.release_all()

    def _before_open(self, change: FileChange) -> None:
        if not _will_open_for_change(change) or self._may_only_read_database_in_use(change):
            return
        entry = self._prepare_write(change)
        is_opened_for_writing = (change.flags & os.O_ACCMODE) != os.O_RDONLY
        if entry and is_opened_for_writing:
            entry.writers += 1

    def _before_truncate(self, change: FileChange) -> None:
        if stamp(change.path).kind == FILE:
            self._prepare_write(change)

    def _before_write_database(self, change: FileChange) -> None:
        """Prepare for SQLite's write lock to be taken on a database, or on a file that belongs to one."""
        database = databases.database_of(change.path)
        if not database or databases.is_first_read(change.path):
            return
        database_change = change._replace(path=database)
        has_entry = database in self.paths.entries
        if not has_entry and not self.scope.covers(database_change):
            return
        if self.restores:
            self._refuse_if_open_elsewhere(database)
        if has_entry:
            self.paths.keep_by_copy(database, stamp(database))
        elif entry := self._prepare_write(database_change):
            entry.writers = _UNCOUNTED_WRITERS

    def _before_remove(self, change: FileChange) -> None:
        if stamp(change.path) != ABSENT:
            self._prepare_replacement(change, ABSENT)

    def _before_make(self, change: FileChange) -> None:
        if stamp(change.path) == ABSENT:
            self._prepare_replacement(change, _state_made_by(change))

    def _before_link(self, change: FileChange) -> None:
        if stamp(change.path) != ABSENT:
            return
        source_state = stamp(change.source)
        if source_state == ABSENT:
            # The source may be a file that was made without a name, which has no stamp.
            self._prepare_replacement(change, ANY_FILE)
            return
        entry = self._prepare_replacement(change, source_state)
        if entry and source_state.kind == FILE:
            # The source gets an entry too, so that a write through the new name is seen to hit it.
            self.paths.entry_for(change._replace(path=change.source))

    def _before_rename(self, change: FileChange) -> None:
        """Prepare for a rename, as a move of the source and of each path inside it."""
        if not _will_rename(change):
            return
        source = change.source
        target = change.path
        moves = [(source + suffix, target + suffix) for suffix in _suffixes_of_tree(source)]
        if change.flags & RENAME_EXCHANGE:
            moves += [(target + suffix, source + suffix) for suffix in _suffixes_of_tree(target)]
        for old_path, new_path in moves:
            self._prepare_move(change, old_path, new_path)
        self.inotify.watch_folder(os.path.dirname(target))

    def _before_set_attributes(self, change: FileChange) -> None:
        found = stamp(change.path)
        if found == ABSENT:
            return
        entry = self.paths.entry_for(change)
        if entry is None:
            return
        entry.has_new_attributes = True
        if change.action is Action.SET_TIMES and found.kind == FILE:
            self.inotify.watch_folder(os.path.dirname(change.path))
            self.paths.expect(change.path, found.wildcard())

    def _prepare_write(self, change: FileChange) -> JournalEntry | None:
        """Prepare for the file at the path to be made, or to be changed in place."""
        path = change.path
        found = stamp(path)
        entry = self.paths.entry_for(change)
        if entry is None:
            return None
        self.inotify.watch_folder(os.path.dirname(path))
        is_first_writer = found.kind == FILE and entry.writers == 0
        if is_first_writer and not entry.is_new:
            self._check_for_other_writers(change, entry, found)
            self.inotify.watch_opens(path)
        # What the run will write is not known, so any content is expected. A wildcard is the stamp that says so.
        self.paths.expect(path, found.wildcard())
        for name in self.paths.hard_links_of(path, found):
            if stamp(name) == found:
                self.paths.expect(name, found.wildcard())
        if not self._can_copy_wait_for_lock(change, found):
            self.paths.keep_by_copy(path, found)
        return entry

    def _prepare_replacement(self, change: FileChange, new_state: Stamp) -> JournalEntry | None:
        """Prepare for the path to lead to something else, or to nothing."""
        path = change.path
        entry = self.paths.entry_for(change)
        if entry is None:
            return None
        found = stamp(path)
        is_original = found.is_same_file(entry.before) or found.kind == entry.before.kind == SPECIAL
        if is_original and not entry.link:
            if self.restores and databases.is_database(path):
                self._refuse_if_open_elsewhere(path)
            self.paths.keep_by_link(path, found)
        self.paths.expect(path, new_state)
        return entry

    def _prepare_move(self, rename: FileChange, old_path: str, new_path: str) -> None:
        """Prepare for one path to be removed, and for what it held to arrive at another."""
        old_entry = self._prepare_replacement(rename._replace(action=Action.REMOVE, path=old_path), ABSENT)
        state = stamp(old_path)
        if old_entry:
            # A file that is still being written keeps its wildcard.
            state = old_entry.state_for(state) or state
        new_entry = self._prepare_replacement(rename._replace(path=new_path), state)
        if old_entry is None or new_entry is None:
            return
        is_inside_moved_folder = old_path != rename.source
        if old_entry.is_private and new_entry.is_new and is_inside_moved_folder:
            new_entry.is_private = True
        if old_entry.is_shared:
            new_entry.is_shared = True
        if state.is_wildcard:
            new_entry.writers += old_entry.writers

    def _check_for_other_writers(self, change: FileChange, entry: JournalEntry, found: Stamp) -> None:
        """Refuse the change if another program is using the file. Appending, or an empty file, only marks it shared."""
        if not self.restores or self.scope.cache_around(change.path):
            return
        if databases.database_of(change.path):
            descriptors = self.other_programs.using(change.path)
        else:
            descriptors = self.other_programs.writing(change.path)
        if not descriptors:
            return
        only_appends = change.opens_without_truncating and change.flags & os.O_APPEND
        if found.size and not only_appends:
            raise _in_use_error(change.path, descriptors[0].pid)
        entry.is_shared = True

    def _refuse_if_open_elsewhere(self, database: str) -> None:
        if descriptors := self.other_programs.using(database):
            raise _in_use_error(database, descriptors[0].pid)

    def _may_only_read_database_in_use(self, change: FileChange) -> bool:
        """Return whether this opens a database that another program is using. If it is written, its lock will tell."""
        is_for_reading_too = (change.flags & os.O_ACCMODE) == os.O_RDWR and change.opens_without_truncating
        if not is_for_reading_too or not self.sees_every_call:
            return False
        database = databases.database_of(change.path)
        if not database or database in self.paths.entries:
            return False
        return bool(self.other_programs.using(database))

    def _can_copy_wait_for_lock(self, change: FileChange, found: Stamp) -> bool:
        """Return whether this opens a database that is large enough to be copied only once its lock shows a write."""
        may_only_read = change.opens_without_truncating and not change.flags & os.O_APPEND
        if not may_only_read or not self.sees_every_call:
            return False
        if found.size <= min(SMALL_DATABASE_BYTES, self.originals.limit):
            return False
        return databases.is_database(change.path) and not databases.has_unfinished_work(change.path)


def _will_open_for_change(change: FileChange) -> bool:
    """Return whether the `open` call will succeed and may change a regular file."""
    found = stamp(change.path)
    if found == ABSENT:
        return bool(change.flags & os.O_CREAT) and os.access(os.path.dirname(change.path), os.W_OK)
    must_be_new = change.flags & os.O_EXCL and change.flags & os.O_CREAT
    if must_be_new or found.kind != FILE:
        return False
    may_write = bool(change.flags & (os.O_ACCMODE | os.O_TRUNC))
    return may_write and os.access(change.path, os.W_OK)


def _will_rename(change: FileChange) -> bool:
    """Return False if the `rename` call is bound to fail, or to do nothing."""
    if stamp(change.source) == ABSENT or is_within(change.path, change.source):
        return False
    is_target_in_the_way = change.flags & RENAME_NOREPLACE and stamp(change.path) != ABSENT
    return not is_target_in_the_way


def _state_made_by(change: FileChange) -> Stamp:
    """Return the state in which a call that makes a folder, a symbolic link or a special file leaves its path."""
    if change.action is Action.MAKE_FOLDER:
        return Stamp(FOLDER)
    if change.action is Action.SYMLINK:
        return Stamp(LINK, target=change.source)
    # `mknod` can make a regular file too. `bind` has no mode.
    makes_regular_file = change.mode != 0 and stat.S_IFMT(change.mode) in (0, stat.S_IFREG)
    return ANY_FILE if makes_regular_file else Stamp(SPECIAL)


def _suffixes_of_tree(path: str) -> Iterator[str]:
    """Yield the suffixes that, added to `path`, give the path itself and everything inside it."""
    yield ""
    if stamp(path).kind != FOLDER:
        return
    for folder, subfolders, files in os.walk(path):
        for name in (*subfolders, *files):
            yield os.path.join(folder, name).removeprefix(path)


def _in_use_error(path: str, pid: int) -> CannotKeep:
    return CannotKeep(
        f"stopped before the program wrote to {path}, since {describe_process(pid)} has it open, and so it could not "
        "be put back. Close it there, or have the program use a copy"
    )
