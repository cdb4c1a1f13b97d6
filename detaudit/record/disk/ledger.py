"""The list of paths that an audit has changed, shared by the auditor and every audited process."""

import fcntl
import json
import os
import posix  # the functions that `os` had before they were wrapped
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from detaudit.terms import StrEnum

SETTINGS_VARIABLE = "DETAUDIT_FILES"
FILE, FOLDER, LINK, OTHER, MIXED = "file", "folder", "link", "other", "mixed"
EVERYONE = 0  # in place of a process
# What is at a path: its kind, then whatever changes when its content does. Empty if nothing is there.
Stamp = list[Any]


def stamp(path: str) -> Stamp:
    try:
        found = posix.lstat(path)
        if stat.S_ISLNK(found.st_mode):
            return [LINK, posix.readlink(path)]
    except (OSError, ValueError):
        return []
    if stat.S_ISREG(found.st_mode):
        return [FILE, found.st_ino, found.st_size, found.st_mtime_ns]
    return [FOLDER] if stat.S_ISDIR(found.st_mode) else [OTHER]


def size_of(found: Stamp) -> int:
    return int(found[2]) if found[:1] == [FILE] else 0


@dataclass(kw_only=True)
class Settings:
    """What the auditor tells the processes of one run."""

    ledger: str
    originals: str  # the folder for kept files, which is made when the first is kept
    limit: int
    own: list[str]  # detaudit's folders
    working_folder: str
    user_paths: list[str]
    run: int = 0
    left: list[str] = field(default_factory=list)  # the paths that earlier runs changed


class FileUse(StrEnum):
    """How a file was opened, or what it has turned out to be. This decides how long it is waited for."""

    SAVE = "save"
    TEXT = "text"
    APPEND = "append"
    STREAM = "stream"  # may never be closed
    LOG = "log"  # is never waited for


class Writer(NamedTuple):
    pid: int
    thread: int
    use: str


@dataclass(kw_only=True)
class LedgerEntry:
    before: Stamp  # the latest state that the audit did not make, which is the one to go back to
    after: Stamp  # the state in which the audit left it
    copy: str = ""  # of `before`
    mode: int = 0  # of `before`
    cache: str = ""  # the library's cache folder that it belongs to
    twin: str = ""  # the file that this is a hard link to
    renewed_in: int = 0  # the last run that made it anew, so that nothing of earlier runs shows
    temporary_in: int | None = None  # the run that made this folder or file with `tempfile`
    size: int | None = None  # while it is only appended to, the size that the audit's own writes explain
    unsure: bool = False  # `after` may include someone else's edit, made while the program had it open
    writers: dict[str, Writer] = field(default_factory=dict)


class Ledger:
    """A file of JSON lines. It is read and written only inside `locked()`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.entries: dict[str, LedgerEntry] = {}
        self.in_progress: set[str] = set()  # the paths that have writers
        self.kept: list[tuple[str, str, int]] = []  # each original, its copy and its size
        self.kept_bytes = 0
        self.read: set[str] = set()
        self.closing: set[int] = set()  # the processes that are about to be ended
        self.cut: set[str] = set()  # the paths that were still being written then
        self._offset = 0
        self.forked()

    def forked(self) -> None:
        self._lock = threading.RLock()
        self._descriptor = -1
        self.holder: int | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._lock:
            if self.holder is not None:  # a finalizer or a signal handler, inside the thread that holds it
                yield
                return
            descriptor = self._descriptor = posix.open(self.path, os.O_RDWR | os.O_APPEND)
            try:
                self.holder = threading.get_ident()
                # Unlike flock, this lock is not shared with a child that another thread forks meanwhile.
                fcntl.lockf(descriptor, fcntl.LOCK_EX)
                self._catch_up()
                yield
            finally:
                self.holder = None
                posix.close(descriptor)

    def put(self, path: str, entry: LedgerEntry) -> None:
        self.add("entry", path, vars(entry))

    def add(self, *record: object) -> None:
        # The first newline ends any line that a killed process left unfinished.
        data = memoryview(f"\n{json.dumps(record)}\n".encode())
        while data:
            data = data[os.write(self._descriptor, data) :]
        self._catch_up()

    def compact(self) -> None:
        """Between runs: keep only what the next needs, since each of its processes reads it all."""
        self.entries = {path: entry for path, entry in self.entries.items() if entry.before or entry.after}
        self.read.clear()
        self.closing.clear()
        records: list[object] = [("entry", path, vars(entry)) for path, entry in self.entries.items()]
        records += [("kept", *kept) for kept in self.kept]
        with open(f"{self.path}.new", "w") as file:
            offset = file.write("".join(f"{json.dumps(each)}\n" for each in records))
        os.replace(file.name, self.path)
        self._offset = offset

    def _catch_up(self) -> None:
        while data := os.pread(self._descriptor, os.fstat(self._descriptor).st_size - self._offset, self._offset):
            self._offset += len(data)
            for line in filter(None, data.split(b"\n")):
                try:
                    kind, path, *rest = json.loads(line)
                except ValueError:
                    continue
                if kind == "entry":
                    entry = self.entries[path] = LedgerEntry(**rest[0])
                    entry.writers = {token: Writer(*writer) for token, writer in entry.writers.items()}
                    (self.in_progress.add if entry.writers else self.in_progress.discard)(path)
                elif kind == "kept":
                    self.kept.append((path, rest[0], rest[1]))
                    self.kept_bytes += rest[1]
                elif kind == "closing":
                    self.closing.add(rest[0])
                else:
                    (self.read if kind == "read" else self.cut).add(path)
