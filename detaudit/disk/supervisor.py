"""Receives what the processes of a run are about to do to files, and passes it to the objects that keep track.

Changes and messages arrive on several threads, and are handled one at a time under a lock. The process that asked stays
paused until then.
"""

import glob
import os
import select
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from detaudit.disk.changes import Action, FileChange
from detaudit.disk.protocol import Topic, Watcher
from detaudit.disk.restore.folder_copy import FolderCopy
from detaudit.disk.restore.keeper import FileKeeper
from detaudit.disk.restore.leftovers import GivenFiles
from detaudit.disk.watch.kernel import KernelWatcher
from detaudit.disk.watch.server import MessageServer

SECCOMP_VARIABLE = "DETAUDIT_SECCOMP"
# A thread reads inotify's events for closed files, and rests this long each time. They are also read before each
# change, so waking for every one would only compete with that for the interpreter.
SECONDS_BETWEEN_READING_CLOSES = 0.01
T = TypeVar("T")


class FilterInTheWay(Exception):
    """The program does not work under the kernel's filter, as when it starts a setuid helper."""


class Supervisor:
    """Connects the kernel's filter and the message socket to the `FileKeeper`."""

    def __init__(self, keeper: FileKeeper, address: str) -> None:
        self.keeper = keeper
        self.address = address
        self.watcher = Watcher.NOBODY
        self.watches_setuid = False
        # These are the files of earlier runs that the current run finds, and what it does with them.
        self.given = GivenFiles()
        # The working folder is copied only if the kernel does not report changes.
        self.folder_copy: FolderCopy | None = None
        # These are the ids of the threads whose calls have been reported.
        self.callers: set[int] = set()
        # These two dictionaries serve as ordered sets.
        self.reasons_for_unseen_changes: dict[str, None] = {}
        self.unfinished_files: dict[str, None] = {}
        # Once there is a failure, no further change goes ahead.
        self.failure: Exception | None = None
        self._lock = threading.Lock()
        self._kernel: KernelWatcher | None = None
        self._server = MessageServer(address, self._on_message)
        # Closing the write end of this pipe stops the thread below.
        self._stop_reader, self._stop_writer = os.pipe()
        self._closes_thread = threading.Thread(target=self._read_closes_until_stopped, daemon=True)
        self._closes_thread.start()

    def begin_watching(self, why_no_filter: str = "") -> str:
        """Begin to follow changes. Return why the kernel's filter is not used, or an empty string if it is."""
        if os.environ.get(SECCOMP_VARIABLE) == "0":
            why_no_filter = f"{SECCOMP_VARIABLE} is 0"
        if not why_no_filter:
            self.watches_setuid = _can_gain_privileges()
            try:
                self._kernel = KernelWatcher(self, watches_setuid=self.watches_setuid)
            except OSError as error:
                why_no_filter = f"the kernel refuses a seccomp listener ({error.strerror})"
        self.watcher = Watcher.PYTHON if why_no_filter else Watcher.KERNEL
        self.keeper.sees_every_call = not why_no_filter
        if why_no_filter and self.keeper.restores:
            self.folder_copy = FolderCopy(self.keeper.paths)
        return why_no_filter

    def begin_run(self, given: GivenFiles) -> None:
        """Forget the last run, before one that finds these files of earlier runs."""
        self.given = given
        self.callers.clear()

    def launch_watched(self, launch: Callable[[], T]) -> T:
        """Call `launch`, so that the processes that it starts are watched."""
        if self._kernel:
            return self._kernel.under_filter(launch)
        return launch()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep changes and messages from being handled, so that the caller can use the keeper safely."""
        with self._lock:
            yield

    def fail(self, error: Exception) -> None:
        """Let no further change go ahead. The first such error is kept, for the main thread to raise."""
        if self.failure is None:
            self.failure = error

    def close(self) -> None:
        if self._kernel:
            self._kernel.close()
        self._server.close()
        os.close(self._stop_writer)
        self._closes_thread.join()
        os.close(self._stop_reader)
        self.keeper.inotify.close()

    def allows(self, change: FileChange) -> bool:
        """Prepare for a change, and return whether it may go ahead."""
        with self._handling():
            if self.failure is None:
                self._on_change(change)
        return self.failure is None

    def note_unseen_change(self, reason: str) -> None:
        self.reasons_for_unseen_changes[reason] = None

    def _on_change(self, change: FileChange) -> None:
        self.callers.add(change.pid)
        if change.action is Action.EXECUTE:
            if _gives_privileges(change.path):
                raise FilterInTheWay(f"the program starts {change.path}, which needs its privileges")
            return
        self.given.before(change)
        if self.folder_copy:
            self.folder_copy.announced |= {change.path, change.source}
        self.keeper.before(change)

    def _on_message(self, topic: Topic, fields: list[Any], descriptors: list[int]) -> bool:
        """Handle a message, and return whether its sender may go on."""
        if topic is Topic.CHANGE:
            action, *other_fields = fields
            return self.allows(FileChange(Action(action), *other_fields))
        with self._handling():
            if topic is Topic.LISTENER and self._kernel:
                self._kernel.add_listener(descriptors[0])
            elif topic is Topic.CACHE:
                self.keeper.scope.add_cache(*fields)
            elif topic is Topic.FOUND:
                self.given.note_found(*fields)
            elif topic is Topic.SEARCHED:
                self.given.note_search(*fields)
            elif topic is Topic.NOT_FOUND:
                self._on_not_found(*fields)
            elif topic is Topic.FIRST_STEP_ENDED:
                self.given.has_first_step_ended = True
            elif topic is Topic.UNFINISHED:
                self.unfinished_files[fields[0]] = None
        return True

    def _on_not_found(self, path: str, line: str) -> None:
        # The path counts as found if an earlier run removed it.
        self.given.note_found(path, line)
        self.given.note_search(glob.escape(path), line)
        if self.folder_copy:
            self.folder_copy.misses[path] += 1

    def _read_closes_until_stopped(self) -> None:
        poller = select.poll()
        poller.register(self._stop_reader, select.POLLIN)
        if self.keeper.inotify.descriptor >= 0:
            poller.register(self.keeper.inotify.descriptor, select.POLLIN)
        while True:
            ready = dict(poller.poll())
            if self._stop_reader in ready:
                return
            with self._handling():
                self.keeper.read_closes()
            time.sleep(SECONDS_BETWEEN_READING_CLOSES)

    @contextmanager
    def _handling(self) -> Iterator[None]:
        """Take the lock, and turn any error into the supervisor's failure."""
        with self._lock:
            try:
                yield
            except Exception as error:
                self.fail(error)


def _can_gain_privileges() -> bool:
    with open("/proc/self/status") as status:
        return "NoNewPrivs:\t1\n" not in status and os.geteuid() != 0


def _gives_privileges(program: str) -> bool:
    """Return whether the program is setuid or setgid to someone else, or has file capabilities."""
    try:
        status = os.stat(program)
        if status.st_mode & stat.S_ISUID and status.st_uid != os.geteuid():
            return True
        if status.st_mode & stat.S_ISGID and status.st_gid != os.getegid():
            return True
        return "security.capability" in os.listxattr(program)
    except OSError:
        return False
