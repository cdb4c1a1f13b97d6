"""Sets up a Python process of a run so that the auditor learns of its changes to files.

The first choice is a seccomp filter, with which the kernel pauses each such system call until the auditor has kept the
original. Without one, `audit_hooks.py` reports what Python itself changes.
"""

import errno
import os
from typing import Any

from detaudit.disk import locations
from detaudit.disk.paths import is_within
from detaudit.disk.protocol import RunSettings, Topic, Watcher, send
from detaudit.record.disk.callers import calling_frame, real_path
from detaudit.record.disk.ending import Ending
from detaudit.record.disk.file_functions import Function, wrap_file_functions
from detaudit.record.frames import Frames

# A signal can interrupt a call that the filter has paused. Python retries `open` by itself, but not these functions,
# which do not block as a rule.
_NOT_RETRIED_BY_PYTHON = (
    "rename",
    "replace",
    "remove",
    "unlink",
    "rmdir",
    "link",
    "symlink",
    "truncate",
    "chmod",
    "chown",
    "utime",
)


class DiskWatch:
    """Follows the files of this process from the moment that it is made. A process has at most one."""

    current: "DiskWatch | None" = None

    def __init__(self) -> None:
        settings = RunSettings.read()
        self._settings = settings
        self._frames = Frames(tuple(settings.user_paths))
        self.ending = Ending(settings)
        DiskWatch.current = self
        if settings.watcher == Watcher.NOBODY:
            return
        has_filter = settings.watcher == Watcher.KERNEL and self._ensure_filter()
        wrappers: dict[str, Function] = {"mkdir": self._make_folder}
        if has_filter:
            wrappers |= dict.fromkeys(_NOT_RETRIED_BY_PYTHON, _retry_if_interrupted)
        wrap_file_functions(os, wrappers)
        if not has_filter:
            from detaudit.record.disk.audit_hooks import AuditHooks

            AuditHooks(settings).install()
        if settings.given_paths or not has_filter:
            from detaudit.record.disk.lookups import LookupReporter

            LookupReporter(settings).install()

    def _ensure_filter(self) -> bool:
        """Return whether the process has the seccomp filter, after installing it if need be.

        A process inherits the filter, unless it was started by a server that was running before the audit.
        """
        from detaudit.disk.watch import seccomp

        is_auditor_in_reach = os.path.exists(self._settings.socket)
        if not is_auditor_in_reach:
            return False
        seccomp.allow_reading_by(self._settings.auditor_pid)
        try:
            listener = seccomp.install(watches_setuid=self._settings.watches_setuid)
        except OSError as error:
            # There can be only one listener, so EBUSY means that the process already has a filter.
            return error.errno == errno.EBUSY
        send(self._settings.socket, Topic.LISTENER, descriptors=[listener])
        os.close(listener)
        return True

    def _make_folder(self, original: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        """Tell the auditor first if the new folder belongs to a library's cache."""
        folder = real_path(path, kwargs.get("dir_fd"), follow=False)
        if cache := self._cache_around(folder):
            send(self._settings.socket, Topic.CACHE, cache)
        _retry_if_interrupted(original, path, *args, **kwargs)

    def _cache_around(self, path: str) -> str:
        """Return the library's cache that `path` is in, or an empty string.

        The auditor cannot tell that by itself, since only this process knows its variables and its caller.
        """
        known_caches = locations.known_caches(os.environ)
        if cache := locations.cache_around(path, known_caches, self._settings.working_folder):
            return cache
        for home in locations.cache_homes(os.environ):
            if is_within(os.path.dirname(path), home) and not self._is_called_by_user():
                library, _, _ = os.path.relpath(path, home).partition(os.sep)
                return os.path.join(home, library)
        return ""

    def _is_called_by_user(self) -> bool:
        return self._frames.is_user(calling_frame().f_code.co_filename)


def _retry_if_interrupted(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    while True:
        try:
            return original(*args, **kwargs)
        except InterruptedError:
            continue
