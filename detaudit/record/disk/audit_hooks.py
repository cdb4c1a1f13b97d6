"""Tells the auditor of Python's changes to files through audit hooks, where the kernel's filter is not available.

Python runs an audit hook for each `id()` and `frame.f_code` too, which slows every op. So this is the second choice.
"""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from detaudit.disk.changes import OVERWRITE_FLAGS, WRITE_FLAGS, Action, FileChange
from detaudit.disk.locations import is_followed
from detaudit.disk.protocol import RunSettings, Topic, send
from detaudit.record.disk.callers import real_path
from detaudit.record.patching import hook

# These write from native code, which raises no audit event. Each takes its path second, or by the keyword given here.
_NATIVE_SAVERS = (
    ("torch", "save", "f"),
    ("torch.serialization", "save", "f"),
    ("torch.jit", "save", "f"),
    ("safetensors.torch", "save_file", "filename"),
    ("safetensors.numpy", "save_file", "filename"),
)
_SQLITE_FILE_SUFFIXES = ("", "-journal", "-wal", "-shm")


class AuditHooks:
    """Turns each audit event that is about to change a file into a `FileChange`, and sends that to the auditor."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings

    def install(self) -> None:
        # Each handler takes the arguments of its event.
        handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "sqlite3.connect": self._on_connect,
            "socket.bind": self._on_bind,
            "os.remove": self._on_remove,
            "os.rmdir": self._on_remove,
            "os.mkdir": self._on_mkdir,
            "os.rename": partial(self._on_rename_or_link, Action.RENAME),
            "os.link": partial(self._on_rename_or_link, Action.LINK),
            "os.symlink": self._on_symlink,
            "os.truncate": self._on_truncate,
            "os.chmod": partial(self._on_set_attributes, Action.SET_ACCESS),
            "os.chown": partial(self._on_set_attributes, Action.SET_ACCESS),
            "os.utime": partial(self._on_set_attributes, Action.SET_TIMES),
        }

        def on_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](*arguments)

        sys.addaudithook(on_event)
        for module, name, keyword in _NATIVE_SAVERS:
            hook(ExitStack(), module, name, partial(self._save, keyword))

    def _save(self, keyword: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path = args[1] if len(args) > 1 else kwargs.get(keyword)
        self._on_open(path, None, OVERWRITE_FLAGS)
        return original(*args, **kwargs)

    def _on_open(self, path: object, _: object, flags: int) -> None:
        # A descriptor was reported when it was opened.
        if not flags & WRITE_FLAGS or isinstance(path, int):
            return
        must_be_new = bool(flags & os.O_EXCL)
        # The event lacks the file's mode. `tempfile` is the usual caller that insists on a new file, and uses 0o600.
        mode = 0o600 if must_be_new else 0
        self._report(Action.OPEN, real_path(path, follow=not must_be_new), flags=flags, mode=mode)

    def _on_connect(self, database: object) -> None:
        """Report a connection as the opening of all the files that SQLite may write."""
        if isinstance(database, str) and database.startswith("file:"):
            uri = urlsplit(database)
            modes = parse_qs(uri.query).get("mode", ["rwc"])
            if not modes[0].startswith("rw"):
                return
            database = unquote(uri.path)
        if database in ("", ":memory:"):
            return
        if path := real_path(database, follow=True):
            for suffix in _SQLITE_FILE_SUFFIXES:
                self._on_open(path + suffix, None, os.O_RDWR | os.O_CREAT)

    def _on_bind(self, _: object, address: object) -> None:
        if isinstance(address, str | bytes):
            self._report(Action.MAKE_SPECIAL, real_path(address, follow=False))

    def _on_remove(self, path: object, dir_fd: int) -> None:
        self._report(Action.REMOVE, real_path(path, dir_fd, follow=False))

    def _on_mkdir(self, path: object, mode: int, dir_fd: int) -> None:
        self._report(Action.MAKE_FOLDER, real_path(path, dir_fd, follow=False), mode=mode)

    def _on_rename_or_link(self, action: Action, source: object, path: object, source_dir_fd: int, dir_fd: int) -> None:
        self._report(action, real_path(path, dir_fd, follow=False), real_path(source, source_dir_fd, follow=False))

    def _on_symlink(self, target: Any, path: object, dir_fd: int) -> None:
        self._report(Action.SYMLINK, real_path(path, dir_fd, follow=False), os.fsdecode(target))

    def _on_truncate(self, path: object, _: int) -> None:
        # A descriptor was reported when it was opened.
        if not isinstance(path, int):
            self._report(Action.TRUNCATE, real_path(path, follow=True))

    def _on_set_attributes(self, action: Action, path: object, *arguments: Any) -> None:
        dir_fd = arguments[-1]
        self._report(action, real_path(path, dir_fd, follow=True))

    def _report(self, action: Action, path: str, source: str = "", flags: int = 0, mode: int = 0) -> None:
        own_folders = self._settings.own_folders
        if is_followed(path, own_folders) or is_followed(source, own_folders):
            change = FileChange(action, path, os.getpid(), source, flags, mode)
            send(self._settings.socket, Topic.CHANGE, *change)
