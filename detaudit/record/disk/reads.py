"""Notices when a run reads or looks for a path that an earlier run changed."""

import os
import posix
import stat
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from types import FrameType

from detaudit.record.disk.paths import resolve
from detaudit.record.disk.writes import Writes
from detaudit.record.frames import is_own, is_stdlib

# Code of the standard library that looks at paths for its own ends, and tells the program nothing of them.
_INCURIOUS_MODULES = ("shutil", "glob", "tempfile", "importlib", "linecache", "logging", "zipimport", "pkgutil")
_INCURIOUS_FUNCTIONS = ("makedirs", "mkdir", "realpath", "resolve", "glob", "rglob", "select_from", "_select_from")


class Reads:
    """Goes by inode, which costs no look-up of the path and sees through links, `dir_fd` and `chdir`."""

    def __init__(self, writes: Writes) -> None:
        self._writes, self._left = writes, set(writes.settings.left)
        self._removed_names: set[str] = set()
        self._paths: dict[tuple[int, int], list[str]] = defaultdict(list)
        self._children: dict[tuple[int, int], list[str]] = defaultdict(list)
        for path in self._left:
            try:
                self._paths[_identity(posix.lstat(path))].append(path)
                with suppress(OSError):
                    if os.path.islink(path):
                        self._paths[_identity(posix.stat(path))].append(path)
            except OSError:
                self._removed_names.add(os.path.basename(path))
            with suppress(OSError):
                self._children[_identity(posix.stat(os.path.dirname(path)))].append(path)

    def is_left(self, path: str) -> bool:
        return path in self._left

    def read(self, path: object, dir_fd: int | None = None) -> None:
        """Also for a path that is missing because an earlier run removed it."""
        if self._left:
            try:
                self._note(self._paths.get(_identity(posix.stat(path, dir_fd=dir_fd)), []))  # type: ignore[arg-type]
            except (OSError, TypeError, ValueError):
                self._note(self._removed(path, dir_fd))

    def opened(self, path: object, dir_fd: int | None) -> None:
        """A folder is opened to work in it, as `shutil.rmtree` does."""
        with suppress(OSError, TypeError, ValueError):
            if not self._left or stat.S_ISDIR(posix.stat(path, dir_fd=dir_fd).st_mode):  # type: ignore[arg-type]
                return
        self.read(path, dir_fd)

    def tested(self, found: os.stat_result) -> None:
        if (paths := self._paths.get(_identity(found))) and _program_asks():
            self._note(paths)

    def missed(self, path: object, dir_fd: int | None) -> None:
        if (paths := self._removed(path, dir_fd)) and _program_asks():
            self._note(paths)

    def listed(self, folder: object) -> None:
        with suppress(OSError, TypeError, ValueError):
            paths = self._children.get(_identity(posix.stat(folder or os.curdir)))  # type: ignore[arg-type]
            if paths and _program_asks():
                self._note(paths)

    def _removed(self, path: object, dir_fd: int | None) -> list[str]:
        named = self._removed_names and isinstance(path, str | bytes | os.PathLike)
        if named and os.path.basename(os.fsdecode(path)) in self._removed_names:  # type: ignore[arg-type]
            return [real] if (real := resolve(path, dir_fd, follow=False)) in self._left else []
        return []

    def _note(self, paths: list[str]) -> None:
        ledger = self._writes.ledger
        # While this thread holds the ledger, it is detaudit that reads.
        if ledger.holder == threading.get_ident() or ledger.read.issuperset(paths):
            return
        with self._writes.recording():
            for path in paths:
                entry = ledger.entries.get(path)
                if entry and entry.renewed_in != self._writes.settings.run and path not in ledger.read:
                    ledger.add("read", path)


def _identity(found: os.stat_result) -> tuple[int, int]:
    return found.st_dev, found.st_ino


def _program_asks() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (is_own(file := frame.f_code.co_filename) or is_stdlib(file)):
        module = str(frame.f_globals.get("__name__")).partition(".")[0]
        if module in _INCURIOUS_MODULES or frame.f_code.co_name in _INCURIOUS_FUNCTIONS:
            return False
        frame = frame.f_back
    return True
