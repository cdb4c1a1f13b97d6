"""Wraps the functions of torch, safetensors and sqlite3 that open files from native code."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from detaudit.record.disk.handles import OpenFile, OpenFiles
from detaudit.record.disk.ledger import FileUse, stamp
from detaudit.record.disk.paths import resolve
from detaudit.record.disk.reads import Reads
from detaudit.record.disk.writes import How, Writes
from detaudit.record.patching import hook, wrap


class Native:
    def __init__(self, writes: Writes, reads: Reads, handles: OpenFiles) -> None:
        self._writes, self._reads, self._handles = writes, reads, handles
        self._archives: dict[int, OpenFile] = {}
        self._undo = ExitStack()  # never closed: writes are followed until the process is gone

    def follow_torch(self) -> None:
        hook(self._undo, "torch._C", "PyTorchFileWriter.__init__", self._open_archive)
        hook(self._undo, "torch._C", "PyTorchFileWriter.write_end_of_file", self._close_archive)
        hook(self._undo, "torch._C", "PyTorchFileReader.__init__", self._load)
        for name in ("ScriptModule.save", "ScriptModule._save_for_mobile", "ScriptFunction.save", "_save_jit_module"):
            hook(self._undo, "torch._C", name, partial(self._save, False))

    def follow_safetensors(self, safetensors: ModuleType) -> None:
        """Its modules for each framework import these names from the package."""
        wrap(self._undo, safetensors, "serialize_file", partial(self._save, True))
        # The class opens its file in __new__, and has no __init__ of its own.
        safetensors.safe_open.__init__ = lambda _, filename, *args, **kwargs: self._reads.read(filename)

    def follow_sqlite(self, sqlite3: ModuleType) -> None:
        for owner in (sqlite3, sqlite3.dbapi2):
            wrap(self._undo, owner, "connect", self._connect)

    def _connect(self, original: Callable[..., Any], /, database: Any, *args: Any, **kwargs: Any) -> Any:
        """A database that was there is kept once and never put back, since other programs may have it open."""
        name, options = database, ""
        if isinstance(name, str) and name.startswith("file:"):
            name, _, options = unquote(name.removeprefix("file:")).partition("?")
        unwritten = name == ":memory:" or any(each in options for each in ("mode=ro", "mode=memory", "immutable=1"))
        path = "" if unwritten else resolve(name, follow=True)
        if path:
            self._reads.read(path)
        with self._writes.recording():
            entry = self._writes.ledger.entries.get(path)
        paths = [path, f"{path}-wal", f"{path}-shm"] if path else []
        if not (entry.before if entry else stamp(path)):
            # One that the audit made counts as being written until the run ends, as a log does.
            self._writes.begin([] if entry and entry.writers else paths, How.UPDATE, use=FileUse.LOG)
            return original(database, *args, **kwargs)
        with self._writes.changing([] if entry else paths[:2], How.UPDATE):
            return original(database, *args, **kwargs)

    def _open_archive(self, original: Callable[..., None], archive: object, /, *args: Any, **kwargs: Any) -> None:
        target = args[0] if args else kwargs.get("file_name")
        path = resolve(target, follow=True) if isinstance(target, str | os.PathLike) else ""
        token = self._writes.begin([path], How.TRUNCATE)
        try:
            original(archive, *args, **kwargs)
        except BaseException:
            self._writes.end(token)
            raise
        if token:
            handle = self._archives[id(archive)] = OpenFile(token, path, False, False, os.getpid())
            self._handles.add(handle)

    def _close_archive(self, original: Callable[..., None], archive: object, /) -> None:
        try:
            original(archive)
        finally:
            if handle := self._archives.pop(id(archive), None):
                self._handles.closed(handle)

    def _save(self, may_replace: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Newer versions of safetensors replace a link, where older ones write through it."""
        target = args[1] if len(args) > 1 else kwargs.get("filename")
        paths = {resolve(target, follow=True), resolve(target, follow=not may_replace)}
        with self._writes.changing(sorted(paths), How.TRUNCATE):
            return original(*args, **kwargs)

    def _load(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if args[1:] and isinstance(args[1], str):
            self._reads.read(args[1])
        original(*args, **kwargs)
