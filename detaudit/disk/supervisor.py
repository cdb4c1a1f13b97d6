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
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from detaudit.disk.changes import Act, FileChange
from detaudit.disk.hearing.kernel import KernelEar
from detaudit.disk.hearing.messages import MessageEar
from detaudit.disk.keeping.copies import FolderCopy
from detaudit.disk.keeping.keeper import FileKeeper
from detaudit.disk.keeping.leftovers import GivenFiles
from detaudit.disk.line import Hearing, Topic

SECCOMP_VARIABLE = "DETAUDIT_SECCOMP"
# Closes are also heard before each change. Waking for every one would only compete with that for the interpreter.
BETWEEN_CLOSES_S = 0.01
T = TypeVar("T")


class FilterInTheWay(Exception):
    """The program does not work under the kernel's filter, as when it starts a setuid helper."""


class Supervisor:
    """Connects the kernel's filter and the message socket to the `FileKeeper`."""

    def __init__(self, keeper: FileKeeper, address: str) -> None:
        self.keeper = keeper
        self.hearing = Hearing.NOBODY
        self.watches_setuid = False
        self.leftovers = GivenFiles()
        self.copy: FolderCopy | None = None
        # These are the ids of the threads whose calls have been heard.
        self.callers: set[int] = set()
        # These are the reasons why some changes were missed.
        self.gaps: dict[str, None] = {}
        # These files were being written when their run was ended.
        self.cut: dict[str, None] = {}
        # Once this is set, no further change goes ahead.
        self.failure: Exception | None = None
        self._lock = threading.Lock()
        self._kernel: KernelEar | None = None
        self._messages = MessageEar(address, self._on_message)
        self._closed, self._close_signal = os.pipe()
        self._close_watcher = threading.Thread(target=self._watch_closes, daemon=True)
        self._close_watcher.start()

    def listen(self, refusal: str = "") -> str:
        """Begin to hear changes. Return why the kernel's filter is not used, or an empty string if it is."""
        if os.environ.get(SECCOMP_VARIABLE) == "0":
            refusal = f"{SECCOMP_VARIABLE} is 0"
        if not refusal:
            self.watches_setuid = _can_gain_privileges()
            try:
                self._kernel = KernelEar(self, watches_setuid=self.watches_setuid)
            except OSError as error:
                refusal = f"the kernel refuses a seccomp listener ({error.strerror})"
        self.hearing = Hearing.PYTHON if refusal else Hearing.KERNEL
        self.keeper.hears_all = not refusal
        return refusal

    def start(self, work: Callable[[], T]) -> T:
        """Call `work`, so that the processes that it starts are heard."""
        return self._kernel.start(work) if self._kernel else work()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep changes and messages from being handled, so that the caller can use the keeper safely."""
        with self._lock:
            yield

    def close(self) -> None:
        if self._kernel:
            self._kernel.close()
        self._messages.close()
        os.close(self._close_signal)
        self._close_watcher.join()
        os.close(self._closed)
        self.keeper.watch.close()

    def allows(self, change: FileChange) -> bool:
        with self._guarded():
            if self.failure is None:
                self._hear(change)
        return self.failure is None

    def missed(self, reason: str) -> None:
        self.gaps[reason] = None

    def _hear(self, change: FileChange) -> None:
        self.callers.add(change.pid)
        if change.act is Act.EXECUTE:
            if _gives_privileges(change.path):
                raise FilterInTheWay(f"the program starts {change.path}, which needs its privileges")
            return
        self.leftovers.before(change)
        if self.copy:
            self.copy.heard |= {change.path, change.source}
        self.keeper.before(change)

    def _on_message(self, topic: Topic, fields: list[Any], descriptors: list[int]) -> bool:
        if topic is Topic.CHANGE:
            return self.allows(FileChange(Act(fields[0]), *fields[1:]))
        with self._guarded():
            if topic is Topic.LISTENER and self._kernel:
                self._kernel.adopt(descriptors[0])
            elif topic is Topic.CACHE and fields[0] not in self.keeper.scope.caches:
                self.keeper.scope.caches.append(fields[0])
            elif topic is Topic.FOUND:
                self.leftovers.note_found(*fields)
            elif topic is Topic.SOUGHT:
                self.leftovers.note_sought(*fields)
            elif topic is Topic.MISSED:
                self._on_miss(*fields)
            elif topic is Topic.STEPPED:
                self.leftovers.has_stepped = True
            elif topic is Topic.CUT:
                self.cut[fields[0]] = None
        return True

    def _on_miss(self, path: str, line: str) -> None:
        # The path counts as found if an earlier run removed it.
        self.leftovers.note_found(path, line)
        self.leftovers.note_sought(glob.escape(path), line)
        if self.copy:
            self.copy.misses[path] += 1

    def _watch_closes(self) -> None:
        waiting = select.poll()
        waiting.register(self._closed, select.POLLIN)
        if self.keeper.watch.descriptor >= 0:
            waiting.register(self.keeper.watch.descriptor, select.POLLIN)
        while self._closed not in dict(waiting.poll()):
            with self._guarded():
                self.keeper.hear_closes()
            time.sleep(BETWEEN_CLOSES_S)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Take the lock, and keep any error in `failure` for the main thread to raise."""
        with self._lock:
            try:
                yield
            except Exception as error:
                self.failure = self.failure or error


def _can_gain_privileges() -> bool:
    with open("/proc/self/status") as status:
        return "NoNewPrivs:\t1\n" not in status and os.geteuid() != 0


def _gives_privileges(program: str) -> bool:
    """Return whether the program is setuid or setgid to someone else, or has file capabilities."""
    with suppress(OSError):
        found = os.stat(program)
        changes_user = found.st_mode & stat.S_ISUID and found.st_uid != os.geteuid()
        changes_group = found.st_mode & stat.S_ISGID and found.st_gid != os.getegid()
        return bool(changes_user or changes_group) or "security.capability" in os.listxattr(program)
    return False
