"""Tells the auditor when the program reads or looks for a path that an earlier run changed.

Pausing every read in the kernel would slow each import. So Python's functions are wrapped, and only in a run that is
given such paths or has no kernel filter. What native code reads shows in the files' access times.
"""

import functools
import glob
import io
import os
import pathlib
import posix  # This module has the original functions of `os`, whoever has wrapped them.
import stat
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from detaudit.disk.protocol import RunSettings, Topic, send
from detaudit.record.disk.callers import calling_frame, intermediate_frames, real_path
from detaudit.record.disk.file_functions import Function, wrap_file_functions
from detaudit.record.patching import pass_on, patch

# After this many different messages, paths that are not there are no longer reported.
MAX_MESSAGES_FOR_MISSES = 20_000
# This code of the standard library looks at paths for its own ends, and tells the program nothing of them.
_IGNORED_MODULES = ("shutil", "glob", "tempfile", "importlib", "linecache", "logging", "zipimport", "pkgutil")
_IGNORED_FUNCTIONS = ("makedirs", "mkdir", "realpath", "resolve", "glob", "rglob", "select_from", "_select_from")
# A bad argument raises one of these. The wrapped function is left to raise it for the program.
_LOOKUP_ERRORS = (OSError, TypeError, ValueError)

# A file is identified by its device and its inode.
_FileId = tuple[int, int]


class LookupReporter:
    """Wraps the calls that look at files.

    It knows the given paths by inode, which needs no resolving and sees through links, `dir_fd` and `chdir`.
    """

    def __init__(self, settings: RunSettings) -> None:
        self._socket = settings.socket
        self._times_sent: Counter[tuple[Topic, str, str]] = Counter()
        self._given_by_file: dict[_FileId, list[str]] = defaultdict(list)
        self._given_by_folder: dict[_FileId, list[str]] = defaultdict(list)
        for path in settings.given_paths:
            # A symbolic link is known both as itself and as its target.
            for get_status in (posix.lstat, posix.stat):
                with suppress(OSError):
                    self._given_by_file[_file_id(get_status(path))].append(path)
            with suppress(OSError):
                folder_status = posix.stat(os.path.dirname(path))
                self._given_by_folder[_file_id(folder_status)].append(path)

    def install(self) -> None:
        os_wrappers: dict[str, Function] = {
            "stat": self._stat,
            "lstat": self._stat,
            "access": self._access,
            "listdir": self._list,
            "scandir": self._list,
            "open": self._os_open,
            "mkdir": self._make_folder,
        }
        wrap_file_functions(os, os_wrappers)
        wrap_file_functions(io, {"open": self._open})
        # These patches last for the life of the process.
        undo = ExitStack()
        patch(undo, glob, "iglob", self._wrap_glob(glob.iglob, _pattern_of_iglob))
        patch(undo, pathlib.Path, "glob", self._wrap_glob(pathlib.Path.glob, os.path.join))
        patch(undo, pathlib.Path, "rglob", self._wrap_glob(pathlib.Path.rglob, _pattern_of_rglob))

    def _stat(self, original: Function, /, path: Any, **kwargs: Any) -> Any:
        try:
            status = original(path, **kwargs)
        except FileNotFoundError:
            self._report_miss(path, kwargs.get("dir_fd"))
            raise
        given = self._given_by_file.get(_file_id(status))
        if given and not _is_ignored_lookup():
            self._report_found(given, _calling_line())
        return status

    def _access(self, original: Function, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        with suppress(*_LOOKUP_ERRORS):
            self._stat(posix.stat, path, dir_fd=kwargs.get("dir_fd"))
        return original(path, *args, **kwargs)

    def _list(self, original: Function, /, path: Any = None) -> Any:
        folder = os.curdir if path is None else path
        with suppress(*_LOOKUP_ERRORS):
            given = self._given_by_folder.get(_file_id(posix.stat(folder)))
            if given and not _is_ignored_lookup():
                line = _calling_line()
                self._report_found(given, line)
                pattern = glob.escape(real_path(folder, follow=True)) + "/*"
                self._send(Topic.SEARCHED, pattern, line)
        return original(path)

    def _open(self, original: Function, /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        depends_on_what_is_there = isinstance(mode, str) and "w" not in mode and "a" not in mode
        if depends_on_what_is_there and not isinstance(file, int):
            self._report_read(file)
        return original(file, mode, *args, **kwargs)

    def _os_open(self, original: Function, /, path: Any, flags: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(flags, int):
            only_reads_file = not flags & (os.O_ACCMODE | os.O_DIRECTORY)
            if only_reads_file:
                self._report_read(path, kwargs.get("dir_fd"))
            elif flags & os.O_EXCL:
                self._report_exclusive_creation(path, kwargs.get("dir_fd"))
        return original(path, flags, *args, **kwargs)

    def _make_folder(self, original: Function, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_existing_folder_accepted():
            self._report_exclusive_creation(path, kwargs.get("dir_fd"))
        return original(path, *args, **kwargs)

    def _wrap_glob(self, original: Function, pattern_of: Function) -> Function:
        """Wrap a glob function so that only its matches count as found, and not all that it scans.

        `pattern_of` makes the whole pattern from the function's arguments.
        """

        @functools.wraps(original)
        def reporting_glob(*args: Any, **kwargs: Any) -> Iterator[Any]:
            matches = pass_on(original, args, kwargs)
            keyword_parts = [kwargs[name] for name in ("pathname", "pattern") if name in kwargs]
            root = os.fsdecode(kwargs.get("root_dir") or "")
            parts = [os.fsdecode(part) for part in (*args, *keyword_parts)]
            return self._report_matches(matches, pattern_of(*parts), root, _calling_line())

        return reporting_glob

    def _report_matches(self, matches: Iterator[Any], pattern: str, root: str, line: str) -> Iterator[Any]:
        """Yield the matches, and report each given path as the program takes it."""
        for match in matches:
            with suppress(OSError):
                status = posix.stat(os.path.join(root, os.fsdecode(match)))
                if given := self._given_by_file.get(_file_id(status)):
                    self._report_found(given, line)
                    self._send(Topic.SEARCHED, os.path.realpath(os.path.join(root, pattern)), line)
            yield match

    def _report_exclusive_creation(self, path: Any, dir_fd: int | None) -> None:
        """Report a call that fails if the path exists, since that tells the program whether it does."""
        with suppress(*_LOOKUP_ERRORS):
            try:
                status = posix.lstat(path, dir_fd=dir_fd)
            except FileNotFoundError:
                pattern = glob.escape(real_path(path, dir_fd, follow=False))
                self._send(Topic.SEARCHED, pattern, _calling_line())
                return
            if given := self._given_by_file.get(_file_id(status)):
                self._report_found(given, _calling_line())

    def _report_read(self, path: Any, dir_fd: int | None = None) -> None:
        try:
            status = posix.stat(path, dir_fd=dir_fd)
        except FileNotFoundError:
            self._report_miss(path, dir_fd)
            return
        except _LOOKUP_ERRORS:
            return
        given = self._given_by_file.get(_file_id(status))
        # A folder is opened to work in it, as `shutil.rmtree` does.
        if given and not stat.S_ISDIR(status.st_mode):
            self._report_found(given, _calling_line())

    def _report_miss(self, path: Any, dir_fd: int | None) -> None:
        if len(self._times_sent) >= MAX_MESSAGES_FOR_MISSES or _is_ignored_lookup():
            return
        # The folder may be missing too.
        missing = real_path(path, dir_fd, follow=False) or os.path.abspath(os.fsdecode(path))
        # A second miss shows that the program waits for the file.
        self._send(Topic.NOT_FOUND, missing, _calling_line(), max_times=2)

    def _report_found(self, paths: list[str], line: str) -> None:
        for path in paths:
            self._send(Topic.FOUND, path, line)

    def _send(self, topic: Topic, path: str, line: str, max_times: int = 1) -> None:
        if self._times_sent[topic, path, line] < max_times:
            self._times_sent[topic, path, line] += 1
            send(self._socket, topic, path, line)


def _pattern_of_iglob(pattern: str) -> str:
    return pattern


def _pattern_of_rglob(folder: str, pattern: str) -> str:
    return os.path.join(folder, "**", pattern)


def _file_id(status: os.stat_result) -> _FileId:
    return status.st_dev, status.st_ino


def _calling_line() -> str:
    frame = calling_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_ignored_lookup() -> bool:
    """Return whether the standard library is looking at a path for itself."""
    for frame in intermediate_frames():
        package, _, _ = str(frame.f_globals.get("__name__")).partition(".")
        if package in _IGNORED_MODULES or frame.f_code.co_name in _IGNORED_FUNCTIONS:
            return True
    return False


def _is_existing_folder_accepted() -> bool:
    """Return whether `mkdir` was called for `makedirs` or `Path.mkdir` with `exist_ok`, and so tells nothing."""
    for frame in intermediate_frames():  # noqa: SIM110
        if frame.f_locals.get("exist_ok"):
            return True
    return False
