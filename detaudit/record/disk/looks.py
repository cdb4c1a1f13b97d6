"""Tells the auditor when the program reads or looks for a path that an earlier run changed.

Holding up every read in the kernel would slow each import. So Python's functions are wrapped, and only in a run that is
given such paths or has no kernel filter. What native code reads shows in the files' access times.
"""

import functools
import glob
import io
import os
import pathlib

# `posix` has the functions of `os`, whoever wraps those.
import posix
import stat
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from detaudit.disk.line import RunSettings, Topic, tell
from detaudit.record.disk.callers import frames_to_caller, real_path
from detaudit.record.disk.standins import Function, stand_in_for
from detaudit.record.patching import pass_on

MOST_MISSES = 20_000
# This code of the standard library looks at paths for its own ends, and tells the program nothing of them.
_INCURIOUS_MODULES = ("shutil", "glob", "tempfile", "importlib", "linecache", "logging", "zipimport", "pkgutil")
_INCURIOUS_FUNCTIONS = ("makedirs", "mkdir", "realpath", "resolve", "glob", "rglob", "select_from", "_select_from")
_Identity = tuple[int, int]


class Looks:
    """Wraps the calls that look at files.

    It knows the paths by inode, which needs no resolving and sees through links, `dir_fd` and `chdir`.
    """

    def __init__(self, settings: RunSettings) -> None:
        self._socket = settings.socket
        self._told: Counter[tuple[str, str, str]] = Counter()
        self._paths: dict[_Identity, list[str]] = defaultdict(list)
        self._children: dict[_Identity, list[str]] = defaultdict(list)
        for path in settings.left:
            for look_up in (posix.lstat, posix.stat):
                with suppress(OSError):
                    self._paths[_identity(look_up(path))].append(path)
            with suppress(OSError):
                self._children[_identity(posix.stat(os.path.dirname(path)))].append(path)

    def install(self) -> None:
        stand_in_for(os, {"stat": self._stat, "lstat": self._stat, "access": self._access})
        stand_in_for(
            os, {"listdir": self._list, "scandir": self._list, "open": self._os_open, "mkdir": self._make_folder}
        )
        stand_in_for(io, {"open": self._open})
        glob.iglob = self._telling_matches(glob.iglob, _pattern_of_iglob)
        pathlib.Path.glob = self._telling_matches(pathlib.Path.glob, os.path.join)  # type: ignore[method-assign]
        pathlib.Path.rglob = self._telling_matches(pathlib.Path.rglob, _pattern_of_rglob)  # type: ignore[method-assign]

    def _stat(self, original: Function, /, path: Any, **kwargs: Any) -> Any:
        try:
            found = original(path, **kwargs)
        except FileNotFoundError:
            self._missed(path, kwargs.get("dir_fd"))
            raise
        if (paths := self._paths.get(_identity(found))) and (line := _asking_line()):
            self._found(paths, line)
        return found

    def _access(self, original: Function, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        with suppress(OSError, TypeError, ValueError):
            self._stat(posix.stat, path, dir_fd=kwargs.get("dir_fd"))
        return original(path, *args, **kwargs)

    def _list(self, original: Function, /, path: Any = None) -> Any:
        folder = os.curdir if path is None else path
        with suppress(OSError, TypeError, ValueError):
            if (paths := self._children.get(_identity(posix.stat(folder)))) and (line := _asking_line()):
                self._found(paths, line)
                self._tell(Topic.SOUGHT, glob.escape(real_path(folder, follow=True)) + "/*", line)
        return original(path)

    def _open(self, original: Function, /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(mode, str) and not {"w", "a"} & set(mode) and not isinstance(file, int):
            self._read(file)
        return original(file, mode, *args, **kwargs)

    def _os_open(self, original: Function, /, path: Any, flags: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(flags, int) and not flags & (os.O_ACCMODE | os.O_DIRECTORY):
            self._read(path, kwargs.get("dir_fd"))
        elif isinstance(flags, int) and flags & os.O_EXCL:
            self._claim(path, kwargs.get("dir_fd"))
        return original(path, flags, *args, **kwargs)

    def _make_folder(self, original: Function, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        *helpers, _ = frames_to_caller()
        if not any(frame.f_locals.get("exist_ok") for frame in helpers):
            self._claim(path, kwargs.get("dir_fd"))
        return original(path, *args, **kwargs)

    def _claim(self, path: Any, dir_fd: int | None) -> None:
        """Report a call that fails if the path exists, since that tells the program whether it does."""
        with suppress(OSError, TypeError, ValueError):
            try:
                self._found(self._paths.get(_identity(posix.lstat(path, dir_fd=dir_fd)), []), _line())
            except FileNotFoundError:
                self._tell(Topic.SOUGHT, glob.escape(real_path(path, dir_fd, follow=False)), _line())

    def _read(self, path: Any, dir_fd: int | None = None) -> None:
        try:
            found = posix.stat(path, dir_fd=dir_fd)
        except FileNotFoundError:
            self._missed(path, dir_fd)
        except (OSError, TypeError, ValueError):
            pass
        else:
            # A folder is opened to work in it, as `shutil.rmtree` does.
            if (paths := self._paths.get(_identity(found))) and not stat.S_ISDIR(found.st_mode):
                self._found(paths, _line())

    def _missed(self, path: Any, dir_fd: int | None) -> None:
        if len(self._told) < MOST_MISSES and (line := _asking_line()):
            # The folder may be missing too.
            real = real_path(path, dir_fd, follow=False) or os.path.abspath(os.fsdecode(path))
            # A second miss shows that the program waits for the file.
            self._tell(Topic.MISSED, real, line, times=2)

    def _telling_matches(self, original: Function, pattern_of: Function) -> Any:
        """Wrap a glob function so that only its matches count as found, and not all that it scans."""

        def told(matches: Iterator[Any], pattern: str, root: Any, line: str) -> Iterator[Any]:
            for match in matches:
                with suppress(OSError):
                    found = posix.stat(os.path.join(root, os.fsdecode(match)))
                    if paths := self._paths.get(_identity(found)):
                        self._found(paths, line)
                        self._tell(Topic.SOUGHT, os.path.realpath(os.path.join(root, pattern)), line)
                yield match

        @functools.wraps(original)
        def matching(*args: Any, **kwargs: Any) -> Iterator[Any]:
            matches = pass_on(original, args, kwargs)
            named = [kwargs[name] for name in ("pathname", "pattern") if name in kwargs]
            root = os.fsdecode(kwargs.get("root_dir") or "")
            return told(matches, pattern_of(*map(os.fsdecode, (*args, *named))), root, _line())

        return matching

    def _found(self, paths: list[str], line: str) -> None:
        for path in paths:
            self._tell(Topic.FOUND, path, line)

    def _tell(self, topic: Topic, path: str, line: str, times: int = 1) -> None:
        if self._told[topic, path, line] < times:
            self._told[topic, path, line] += 1
            tell(self._socket, topic, path, line)


def _pattern_of_iglob(pattern: str) -> str:
    return pattern


def _pattern_of_rglob(folder: str, pattern: str) -> str:
    return os.path.join(folder, "**", pattern)


def _identity(found: os.stat_result) -> _Identity:
    return found.st_dev, found.st_ino


def _line() -> str:
    *_, caller = frames_to_caller()
    return f"{caller.f_code.co_filename}:{caller.f_lineno}"


def _asking_line() -> str:
    """Return the line of the program that asks, or "" if the standard library asks for itself."""
    *helpers, _ = frames_to_caller()
    for frame in helpers:
        module = str(frame.f_globals.get("__name__")).partition(".")[0]
        if module in _INCURIOUS_MODULES or frame.f_code.co_name in _INCURIOUS_FUNCTIONS:
            return ""
    return _line()
