"""Enters each change to a path in the ledger: what was there before it, and what it left."""

import itertools
import os
import posix
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto

from detaudit.record.disk import originals
from detaudit.record.disk.ledger import (
    EVERYONE,
    FILE,
    FOLDER,
    LINK,
    MIXED,
    OTHER,
    FileUse,
    Ledger,
    LedgerEntry,
    Settings,
    Stamp,
    Writer,
    size_of,
    stamp,
)
from detaudit.record.disk.originals import CannotKeep
from detaudit.record.disk.paths import PathKinds
from detaudit.space import why_unwritten
from detaudit.trace import alarm


class How(Enum):
    REPLACE = auto()  # the name gets another file, or none
    TRUNCATE = auto()
    UPDATE = auto()
    APPEND = auto()


class Writes:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.ledger, self.path_kinds = settings, Ledger(settings.ledger), PathKinds(settings)
        self._numbers = itertools.count()
        self.last_thread: int | None = None  # the one that is taking the process down

    def begin(self, paths: Sequence[str], how: How, *, use: FileUse = FileUse.SAVE) -> str:
        """Keep what is there, and return a token for `end`. Raises if the change must not be made."""
        paths = [path for path in paths if self.path_kinds.is_followed(path)]
        if not paths:
            return ""
        token = f"{os.getpid()}.{next(self._numbers)}"
        try:
            with self._admitted(how):
                if how is not How.REPLACE:
                    paths += self._twins(paths)
                if len(paths) > 2:  # a folder is refused whole, before any of it is copied
                    size = sum(size_of(now) for path in paths if self._needs_copy(path, now := stamp(path)))
                    originals.check_room(self.ledger, self.settings, paths[0], size)
                for path, entry in [(path, self._entry(path)) for path in paths if stamp(path) != [OTHER]]:
                    if how is not How.APPEND:
                        entry.size = None
                    elif not entry.writers:
                        entry.size = size_of(entry.after)
                    if how in (How.REPLACE, How.TRUNCATE):
                        entry.renewed_in = self.settings.run
                    entry.writers[token] = Writer(os.getpid(), threading.get_ident(), use)
                    self.ledger.put(path, entry)
        except (CannotKeep, OSError) as error:
            message = str(error) if isinstance(error, CannotKeep) else self._unwritable(error)
            alarm.sound(message)
            raise SystemExit(message) from None
        return token

    @contextmanager
    def _admitted(self, how: How) -> Iterator[None]:
        """In a process that is about to be ended, a thread may finish its save, but waits here with a new one."""
        ledger, me = self.ledger, (os.getpid(), threading.get_ident())
        exempt = how is How.REPLACE or me[1] in (self.last_thread, ledger.holder)
        with ledger.locked():
            writers = (writer for path in ledger.in_progress for writer in ledger.entries[path].writers.values())
            saving = (writer[:2] == me and writer.use not in (FileUse.LOG, FileUse.STREAM) for writer in writers)
            if exempt or not ledger.closing & {EVERYONE, me[0]} or any(saving):
                yield
                return
        threading.Event().wait()

    def end(self, token: str, appended: int | None = None, inode: int | None = None, reach: int | None = None) -> None:
        """Where they are known: the bytes that this writer appended, the file that it had, and how far it wrote."""
        if not token:
            return
        with self.recording():
            for path in list(self.ledger.in_progress):
                entry = self.ledger.entries[path]
                if entry.writers.pop(token, None):
                    entry.size = None if entry.size is None or appended is None else entry.size + appended
                    now = stamp(path)
                    # An editor saves by putting another file in its place.
                    swapped = inode and now[:1] == [FILE] and now[1] != inode and now != entry.after
                    grown = entry.size not in (None, size_of(now))
                    entry.unsure |= reach is not None and now[1:2] == [inode] and size_of(now) > reach
                    entry.after = [MIXED] if not entry.writers and (swapped or grown) else now
                    self.ledger.put(path, entry)

    def appended(self, path: str, count: int) -> None:
        """Count what a forked child added through its parent's file."""
        with self.recording():
            if (entry := self.ledger.entries.get(path)) and entry.size is not None:
                entry.size += count
                if not entry.writers and entry.size == size_of(now := stamp(path)):
                    entry.after = now
                self.ledger.put(path, entry)

    @contextmanager
    def changing(self, paths: Sequence[str], how: How = How.REPLACE) -> Iterator[None]:
        token = self.begin(paths, how)
        try:
            yield
        finally:
            self.end(token)

    @contextmanager
    def moving(self, source: str, target: str) -> Iterator[None]:
        """A folder moves as all that is in it. A file that is still open is followed to its new name."""
        names = [""]
        if stamp(source) == [FOLDER] and any(map(self.path_kinds.is_followed, (source, target))):
            for folder, folders, files in os.walk(source):
                names += [os.path.join(folder, name)[len(source) :] for name in (*folders, *files)]
        token = self.begin([place + name for place in (source, target) for name in names], How.REPLACE)
        try:
            yield
            with self.recording():
                for name in names:
                    old, new = (self.ledger.entries.get(place + name) for place in (source, target))
                    if token and old and new and old is not new:
                        new.writers, new.twin, old.writers = old.writers, old.twin, {token: old.writers[token]}
                        self.ledger.put(source + name, old)
                        self.ledger.put(target + name, new)
        finally:
            self.end(token)

    @contextmanager
    def restamping(self, path: str) -> Iterator[None]:
        """Setting the times of a file leaves it whose it was."""
        was = stamp(path)
        yield
        if self.path_kinds.is_followed(path):
            with self.recording():
                if (entry := self.ledger.entries.get(path)) and entry.after == was:
                    entry.after = stamp(path)
                    self.ledger.put(path, entry)

    def amend(self, path: str, **fields: object) -> None:
        with self.recording():
            if entry := self.ledger.entries.get(path):
                vars(entry).update(fields)
                self.ledger.put(path, entry)

    def set_use(self, token: str, use: FileUse) -> None:
        with self.recording():
            for path in list(self.ledger.in_progress):
                if writer := (entry := self.ledger.entries[path]).writers.get(token):
                    entry.writers[token] = writer._replace(use=use)
                    self.ledger.put(path, entry)

    def _twins(self, paths: list[str]) -> list[str]:
        """Writing through a hard link that the program made also changes the file that it was made from."""
        pairs = [(path, entry.twin) for path in paths if (entry := self.ledger.entries.get(path)) and entry.twin]
        return [twin for path, twin in pairs if stamp(path) == stamp(twin) and self.path_kinds.is_followed(twin)]

    def _entry(self, path: str) -> LedgerEntry:
        now, entry = stamp(path), self.ledger.entries.get(path)
        cache, libraries_only = self.path_kinds.cache_of(path)
        if entry and self._is_as_left(entry, now) and (cache or not entry.cache):
            return entry
        if libraries_only or self._is_temporary(path):
            return LedgerEntry(before=[], after=now, cache=cache)
        entry = LedgerEntry(before=now, after=now, cache=cache, mode=posix.lstat(path).st_mode & 0o7777 if now else 0)
        if now[:1] in ([FILE], [LINK]):
            entry.copy = originals.keep(self.ledger, self.settings, path)
        return entry

    def _needs_copy(self, path: str, now: Stamp) -> bool:
        entry = self.ledger.entries.get(path)
        return not (
            (entry and self._is_as_left(entry, now)) or self.path_kinds.cache_of(path)[1] or self._is_temporary(path)
        )

    @staticmethod
    def _is_as_left(entry: LedgerEntry, now: Stamp) -> bool:
        return bool(entry.writers) or entry.after == now

    def _is_temporary(self, path: str) -> bool:
        """Is it in a folder that this run got from `tempfile`, or named as such a file with a suffix added?

        Tools that are not followed write there too, as the assembler does when Triton compiles a kernel.
        """
        stem, suffix = os.path.splitext(path)
        if suffix and self._is_from_tempfile(stem):
            return True
        while (parent := os.path.dirname(path)) != path:
            if self._is_from_tempfile(parent):
                return True
            path = parent
        return False

    def _is_from_tempfile(self, path: str) -> bool:
        entry = self.ledger.entries.get(path)
        return entry is not None and entry.temporary_in == self.settings.run

    @contextmanager
    def recording(self) -> Iterator[None]:
        """For after the fact, when the program's own call has succeeded and must not raise."""
        with self.ledger.locked():
            try:
                yield
            except OSError as error:
                alarm.sound(self._unwritable(error))

    def _unwritable(self, error: OSError) -> str:
        return why_unwritten("the list of changed files", os.path.dirname(self.ledger.path), error)
