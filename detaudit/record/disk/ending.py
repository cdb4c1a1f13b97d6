"""Waits for the writes in progress, before a process is ended that would have gone on."""

import os
import posix
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from detaudit import processes
from detaudit.record.disk.ledger import EVERYONE, FileUse, Ledger, Stamp, Writer, stamp

GRACE_S = 5.0  # for the program's own clean-up, not counting the time that it spends saving
BETWEEN_FILES_S = 1.0  # the same for a thread or child that was in the middle of a checkpoint
STREAM_S = 30.0  # the longest wait for a file that may never be closed
STALLED_S = 120.0  # a save is waited for until its file has not changed for this long
POLL_S = 0.05


class Ending:
    def __init__(self, ledger: Ledger, is_followed: Callable[[str], bool], token: str) -> None:
        self._ledger, self._is_followed, self._token = ledger, is_followed, token
        self._seen: dict[tuple[str, str], tuple[float, Stamp]] = {}  # when each write was last seen to move

    def reclassify(self, use_of: Callable[[Writer], str]) -> None:
        """What an open file is for shows only as the program goes on."""
        with suppress(OSError), self._ledger.locked():
            for path in list(self._ledger.in_progress):
                entry = self._ledger.entries[path]
                writers = {token: writer._replace(use=use_of(writer)) for token, writer in entry.writers.items()}
                if writers != entry.writers:
                    entry.writers = writers
                    self._ledger.put(path, entry)

    def unfinished(self, pid: int = EVERYONE) -> set[tuple[str, str]]:
        """The path and token of each write, other than to logs and by the thread that asks."""
        asker = os.getpid(), threading.get_ident()
        with self._ledger.locked():
            return {
                (path, token)
                for path in self._ledger.in_progress
                for token, writer in self._ledger.entries[path].writers.items()
                if writer.use != FileUse.LOG and pid in (EVERYONE, writer.pid) and writer[:2] != asker
                if processes.is_running(writer.pid)
            }

    def allow_grace(self, goes_on: Callable[[], bool], *, short: bool = False) -> None:
        """A checkpoint may be many files, so the clock stands while one is saved for the first time."""
        spent, first, started = 0.0, dict[str, str](), time.monotonic()
        while spent < (BETWEEN_FILES_S if short else GRACE_S) and time.monotonic() - started < STALLED_S and goes_on():
            fresh = [path for path, token in self._awaited(EVERYONE) if first.setdefault(path, token) == token]
            before = time.monotonic()
            time.sleep(POLL_S)
            spent += 0 if fresh else time.monotonic() - before

    def let_finish(self, pid: int, goes_on: Callable[[], bool] = lambda: True) -> None:
        """For processes or threads that would have been waited for, had the program not been stopped."""
        if self.unfinished(pid):
            self.allow_grace(goes_on, short=True)
        self.close(pid, goes_on)

    def close(self, pid: int, goes_on: Callable[[], bool] = lambda: True) -> None:
        """Let a process start no other write, and wait for those that it has started."""
        with suppress(OSError), self._ledger.locked():
            self._ledger.add("closing", "", pid)
        while self._awaited(pid) and goes_on():
            time.sleep(POLL_S)
        with suppress(OSError), self._ledger.locked():
            for path, _ in self.unfinished(pid):
                self._ledger.add("cut", path)

    def await_unfollowed(self, goes_on: Callable[[], bool] = lambda: True) -> None:
        """Native libraries and programs that are not Python show only by the files that they have open."""
        while any(map(self._writes_unfollowed, processes.members(self._token))) and goes_on():
            time.sleep(5 * POLL_S)

    def _awaited(self, pid: int) -> list[tuple[str, str]]:
        found, now = [], time.monotonic()
        with self._ledger.locked():
            for path, token in self.unfinished(pid):
                stream = self._ledger.entries[path].writers[token].use == FileUse.STREAM
                since, was = self._seen.setdefault((path, token), (now, stamp(path)))
                if not stream and (state := stamp(path)) != was:
                    since, _ = self._seen[path, token] = now, state
                if now - since < (STREAM_S if stream else STALLED_S):
                    found.append((path, token))
        return found

    def _writes_unfollowed(self, pid: int) -> bool:
        with suppress(OSError):
            for number in set(posix.listdir(f"/proc/{pid}/fd")) - {"0", "1", "2"}:
                with suppress(OSError):
                    link = f"/proc/{pid}/fd/{number}"
                    path, file = posix.readlink(link), posix.stat(link)
                    if not (stat.S_ISREG(file.st_mode) and posix.lstat(link).st_mode & stat.S_IWUSR and file.st_nlink):
                        continue
                    with open(f"/proc/{pid}/fdinfo/{number}") as info:
                        if int(info.read().partition("flags:")[2].split()[0], 8) & os.O_APPEND:
                            continue
                    # Nothing else tells a native log from a save, so the wait has a limit.
                    since, _ = self._seen.setdefault((path, ""), (time.monotonic(), []))
                    moving = time.time() - file.st_mtime < GRACE_S and time.monotonic() - since < STALLED_S
                    if moving and self._is_followed(path) and path not in self._ledger.in_progress:
                        return True
        return False
