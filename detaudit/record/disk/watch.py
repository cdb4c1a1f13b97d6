"""Sets up a Python process of a run so that the auditor hears of its changes to files.

The first choice is a seccomp filter, with which the kernel holds up each such system call until the auditor has kept
the original. Without one, `hooks.py` reports what Python itself changes.
"""

import errno
import os
from typing import Any

from detaudit.disk import places
from detaudit.disk.line import Hearing, RunSettings, Topic, tell
from detaudit.disk.paths import is_within
from detaudit.record.disk.callers import frames_to_caller, real_path
from detaudit.record.disk.ending import Ending
from detaudit.record.disk.standins import Function, stand_in_for
from detaudit.record.frames import Frames

# A signal can interrupt a call that the filter holds up. Python retries `open` by itself, but not these, which do not
# block as a rule.
_NOT_RETRIED = (
    *("rename", "replace", "remove", "unlink", "rmdir", "link", "symlink"),
    *("truncate", "chmod", "chown", "utime"),
)


class DiskWatch:
    current: "DiskWatch | None" = None

    def __init__(self) -> None:
        self._settings = settings = RunSettings.read()
        self._frames = Frames(tuple(settings.user_paths))
        self.ending = Ending(settings)
        DiskWatch.current = self
        if settings.hearing == Hearing.NOBODY:
            return
        is_filtered = settings.hearing == Hearing.KERNEL and self._come_under_filter()
        stand_in_for(os, {"mkdir": self._make_folder, **dict.fromkeys(_NOT_RETRIED if is_filtered else (), _retried)})
        if not is_filtered:
            from detaudit.record.disk.hooks import AuditHooks

            AuditHooks(settings).install()
        if settings.left or not is_filtered:
            from detaudit.record.disk.looks import Looks

            Looks(settings).install()

    def _come_under_filter(self) -> bool:
        """Return whether the process has the seccomp filter, after installing it if need be.

        A process inherits the filter, unless it was started by a server that was running before the audit.
        """
        from detaudit.disk.hearing import seccomp

        if not os.path.exists(self._settings.socket):
            return False
        seccomp.let_read(self._settings.auditor)
        try:
            listener = seccomp.install(watches_setuid=self._settings.watches_setuid)
        except OSError as error:
            # There can be only one listener, so EBUSY means that the process already has a filter.
            return error.errno == errno.EBUSY
        tell(self._settings.socket, Topic.LISTENER, descriptors=[listener])
        os.close(listener)
        return True

    def _make_folder(self, original: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        if cache := self._cache_around(real_path(path, kwargs.get("dir_fd"), follow=False)):
            tell(self._settings.socket, Topic.CACHE, cache)
        _retried(original, path, *args, **kwargs)

    def _cache_around(self, path: str) -> str:
        """Return the library's cache that `path` is in, or "". Only this process knows its variables and its caller."""
        if known := places.cache_around(path, list(places.known_caches(os.environ)), self._settings.working_folder):
            return known
        for home in places.cache_homes(os.environ):
            if is_within(os.path.dirname(path), home) and not self._is_asked_by_user():
                library, _, _ = os.path.relpath(path, home).partition(os.sep)
                return os.path.join(home, library)
        return ""

    def _is_asked_by_user(self) -> bool:
        *_, caller = frames_to_caller()
        return self._frames.is_user(caller.f_code.co_filename)


def _retried(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    while True:
        try:
            return original(*args, **kwargs)
        except InterruptedError:
            continue
