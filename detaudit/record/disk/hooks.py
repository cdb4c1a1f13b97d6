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

from detaudit.disk import places
from detaudit.disk.changes import WRITING, Act, FileChange
from detaudit.disk.line import RunSettings, Topic, tell
from detaudit.record.disk.callers import real_path
from detaudit.record.patching import hook

_OVERWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# These write from native code, which raises no audit event. Each takes its path second, or by the keyword given here.
_SAVERS = (
    ("torch", "save", "f"),
    ("torch.serialization", "save", "f"),
    ("torch.jit", "save", "f"),
    ("safetensors.torch", "save_file", "filename"),
    ("safetensors.numpy", "save_file", "filename"),
)


class AuditHooks:
    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            "sqlite3.connect": self._connect,
            "socket.bind": self._bind,
            "os.remove": lambda path, at: self._tell(Act.REMOVE, real_path(path, at, follow=False)),
            "os.rmdir": lambda path, at: self._tell(Act.REMOVE, real_path(path, at, follow=False)),
            "os.mkdir": self._make_folder,
            "os.rename": partial(self._move, Act.RENAME),
            "os.link": partial(self._move, Act.LINK),
            "os.symlink": self._symlink,
            "os.truncate": self._truncate,
            "os.chmod": lambda path, _, at: self._tell(Act.SET_ACCESS, real_path(path, at, follow=True)),
            "os.chown": lambda path, _, __, at: self._tell(Act.SET_ACCESS, real_path(path, at, follow=True)),
            "os.utime": lambda path, _, __, at: self._tell(Act.SET_TIMES, real_path(path, at, follow=True)),
        }

    def install(self) -> None:
        handlers = self._handlers

        def on_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](*arguments)

        sys.addaudithook(on_event)
        for module, name, keyword in _SAVERS:
            hook(ExitStack(), module, name, partial(self._save, keyword))

    def _open(self, path: object, _: object, flags: int) -> None:
        if flags & WRITING and not isinstance(path, int):
            is_exclusive = bool(flags & os.O_EXCL)
            # The event lacks the file's mode. `tempfile` is the usual caller that insists on a new file, and uses
            # 0o600.
            mode = 0o600 if is_exclusive else 0
            self._tell(Act.OPEN, real_path(path, follow=not is_exclusive), flags=flags, mode=mode)

    def _save(self, keyword: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._open(args[1] if len(args) > 1 else kwargs.get(keyword), None, _OVERWRITE)
        return original(*args, **kwargs)

    def _connect(self, database: object) -> None:
        if isinstance(database, str) and database.startswith("file:"):
            address = urlsplit(database)
            is_written = parse_qs(address.query).get("mode", ["rwc"])[0].startswith("rw")
            database = unquote(address.path) if is_written else ""
        if database not in ("", ":memory:") and (path := real_path(database, follow=True)):
            for suffix in ("", "-journal", "-wal", "-shm"):
                self._open(path + suffix, None, os.O_RDWR | os.O_CREAT)

    def _bind(self, _: object, address: object) -> None:
        if isinstance(address, str | bytes):
            self._tell(Act.MAKE_SPECIAL, real_path(address, follow=False))

    def _make_folder(self, path: object, mode: int, at: int) -> None:
        self._tell(Act.MAKE_FOLDER, real_path(path, at, follow=False), mode=mode)

    def _move(self, act: Act, source: object, path: object, source_at: int, at: int) -> None:
        self._tell(act, real_path(path, at, follow=False), real_path(source, source_at, follow=False))

    def _symlink(self, text: Any, path: object, at: int) -> None:
        self._tell(Act.SYMLINK, real_path(path, at, follow=False), os.fsdecode(text))

    def _truncate(self, path: object, _: int) -> None:
        # A descriptor was reported when it was opened.
        if not isinstance(path, int):
            self._tell(Act.TRUNCATE, real_path(path, follow=True))

    def _tell(self, act: Act, path: str, source: str = "", flags: int = 0, mode: int = 0) -> None:
        if any(places.is_followed(each, self._settings.own) for each in (path, source)):
            tell(self._settings.socket, Topic.CHANGE, *FileChange(act, path, os.getpid(), source, flags, mode))
