"""Wraps the functions through which Python code changes and reads files.

An audit hook sees the same calls, but Python also runs it for each `id()` and `frame.f_code`, which slows every op.
"""

import abc
import builtins
import functools
import glob
import inspect
import io
import os
import pathlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from detaudit.record.disk.handles import OpenFile, OpenFiles, raw_of
from detaudit.record.disk.ledger import FOLDER, FileUse, stamp
from detaudit.record.disk.paths import resolve
from detaudit.record.disk.reads import Reads
from detaudit.record.disk.writes import How, Writes
from detaudit.record.patching import StandIn

Function = Callable[..., Any]
_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)
_FileIO = io.FileIO


class Hooks:
    def __init__(self, writes: Writes, reads: Reads, handles: OpenFiles, exiting: Callable[[], None]) -> None:
        self._writes, self._reads, self._handles, self._exiting = writes, reads, handles, exiting

    def install(self) -> None:
        arounds: dict[str, Function] = {
            "open": self._os_open,
            "close": self._close,
            "_exit": self._exit,
            "truncate": self._truncate,
            "utime": self._utime,
            "mkdir": self._mkdir,
            "link": self._link,
            "symlink": self._symlink,
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._rename),
        }
        if self._writes.settings.left:
            arounds |= {"stat": self._stat, "lstat": self._stat, "listdir": self._list, "scandir": self._list}
            self._wrap_globs()
        stand_ins = [StandIn(getattr(os, name), around, "os") for name, around in arounds.items()]
        for stand_in in stand_ins:
            for capable in _CAPABILITIES:
                if stand_in._original in capable:
                    capable.add(stand_in)
        replacements: dict[int, object] = {id(each._original): each for each in stand_ins}
        replacements[id(builtins.open)] = StandIn(builtins.open, self._open, "io")
        # Modules that are already loaded may have taken their own reference, as bz2 and tarfile do.
        for name, module in list(sys.modules.items()):
            if name not in ("posix", "_io") and type(module) is ModuleType:
                names = vars(module)
                names.update(
                    {key: replacements[id(value)] for key, value in names.items() if id(value) in replacements}
                )
        # In Python 3.10, pathlib keeps its references in a class.
        for kind in filter(inspect.isclass, list(vars(pathlib).values())):
            for key, value in list(vars(kind).items()):
                if id(value) in replacements:
                    setattr(kind, key, replacements[id(value)])
        io.FileIO = self._file_io()  # type: ignore[misc,assignment]

    def _open(self, original: Function, /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        opener = kwargs.get("opener", args[5] if len(args) > 5 else None)
        if isinstance(file, int) or opener or not isinstance(mode, str):
            # The descriptor comes from `os.open`, which has seen to the rest.
            opened = original(file, mode, *args, **kwargs)
            if raw_of(opened).closefd and (handle := self._handles.take(opened.fileno())):
                self._handles.attach(handle, opened)
            return opened
        handle = self._opening(file, _flags(mode), None, text="b" not in mode)
        try:
            opened = original(file, mode, *args, **kwargs)
        except BaseException:
            self._writes.end(handle.token if handle else "")
            raise
        if handle:
            self._handles.attach(handle, opened)
        return opened

    def _os_open(self, original: Function, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        handle = self._opening(path, flags, kwargs.get("dir_fd"), text=False)
        try:
            descriptor = original(path, flags, *args, **kwargs)
        except BaseException:
            self._writes.end(handle.token if handle else "")
            raise
        if handle:
            self._handles.add(handle, descriptor)
            if (caller := sys._getframe(1).f_back) and caller.f_code.co_name == "_mkstemp_inner":
                self._writes.amend(handle.path, temporary_in=self._writes.settings.run)
        return descriptor

    def _opening(self, file: Any, flags: int, dir_fd: int | None, *, text: bool) -> OpenFile | None:
        access = flags & os.O_ACCMODE
        if flags & os.O_EXCL or (access != os.O_WRONLY and not flags & os.O_TRUNC):
            self._reads.opened(file, dir_fd)
        if access == os.O_RDONLY and not flags & (os.O_CREAT | os.O_TRUNC):
            return None
        path = resolve(file, dir_fd, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
        found = stamp(path)
        if found and (found == [FOLDER] or flags & os.O_EXCL or not os.access(path, os.W_OK)):
            return None  # the call fails, or makes a file with no name
        appends = bool(flags & os.O_APPEND and not flags & os.O_TRUNC)
        how = How.TRUNCATE if flags & os.O_TRUNC or not found else How.UPDATE
        use = FileUse.APPEND if appends else FileUse.TEXT if text else FileUse.SAVE
        token = self._writes.begin([path], How.APPEND if appends else how, use=use)
        sequential = use is FileUse.TEXT and how is How.TRUNCATE and access == os.O_WRONLY
        return OpenFile(token, path, appends, access == os.O_RDWR, os.getpid(), sequential) if token else None

    def _file_io(self) -> type:
        hooks = self

        class Alike(abc.ABCMeta):
            def __instancecheck__(cls, value: object) -> bool:
                return isinstance(value, _FileIO) if cls is FileIO else super().__instancecheck__(value)

            def __subclasscheck__(cls, kind: type) -> bool:
                return issubclass(kind, _FileIO) if cls is FileIO else type.__subclasscheck__(cls, kind)

        class FileIO(_FileIO, metaclass=Alike):
            def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
                def original(*_: object, **__: object) -> object:
                    _FileIO.__init__(self, file, mode, closefd, opener)
                    return self

                hooks._open(original, file, f"{mode}b", opener=opener)

        FileIO.__module__, FileIO.__qualname__ = "io", "FileIO"
        return FileIO

    def _close(self, original: Function, /, fd: int) -> None:
        handle = self._handles.take(fd)
        try:
            original(fd)
        finally:
            if handle:
                self._handles.closed(handle)

    def _exit(self, original: Function, /, status: int) -> None:
        try:
            self._exiting()
        finally:
            original(status)

    def _truncate(self, original: Function, /, path: Any, length: int) -> None:
        with self._writes.changing([resolve(path, follow=True)], How.UPDATE):
            original(path, length)

    def _utime(self, original: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        with self._writes.restamping(resolve(path, kwargs.get("dir_fd"), follow=kwargs.get("follow_symlinks", True))):
            original(path, *args, **kwargs)

    def _remove(self, original: Function, /, path: Any, **kwargs: Any) -> None:
        real = resolve(path, kwargs.get("dir_fd"), follow=False)
        with self._writes.changing([real] if stamp(real) else []):
            original(path, **kwargs)

    def _rename(self, original: Function, /, src: Any, dst: Any, **kwargs: Any) -> None:
        source = resolve(src, kwargs.get("src_dir_fd"), follow=False)
        self._reads.read(source)  # what it holds lives on under the new name
        with self._writes.moving(source, resolve(dst, kwargs.get("dst_dir_fd"), follow=False)):
            original(src, dst, **kwargs)

    def _mkdir(self, original: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        real = resolve(path, kwargs.get("dir_fd"), follow=False)
        caller: FrameType | None = sys._getframe(1).f_back
        function = caller.f_code.co_name if caller else ""
        if self._reads.is_left(real):
            if caller and function in ("makedirs", "mkdir") and caller.f_locals.get("exist_ok"):
                self._writes.amend(real, renewed_in=self._writes.settings.run)
            elif stamp(real):
                self._reads.read(real)
        with self._writes.changing([] if stamp(real) else [real]):
            original(path, *args, **kwargs)
        if function == "mkdtemp":
            self._writes.amend(real, temporary_in=self._writes.settings.run)

    def _symlink(self, original: Function, /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        real = resolve(dst, kwargs.get("dir_fd"), follow=False)
        with self._writes.changing([] if stamp(real) else [real]):
            original(src, dst, *args, **kwargs)

    def _link(self, original: Function, /, src: Any, dst: Any, **kwargs: Any) -> None:
        real = resolve(dst, kwargs.get("dst_dir_fd"), follow=False)
        with self._writes.changing([] if stamp(real) else [real]):
            original(src, dst, **kwargs)
        self._writes.amend(real, twin=resolve(src, kwargs.get("src_dir_fd"), follow=True))

    def _stat(self, original: Function, /, path: Any, **kwargs: Any) -> Any:
        try:
            found = original(path, **kwargs)
        except FileNotFoundError:
            self._reads.missed(path, kwargs.get("dir_fd"))
            raise
        self._reads.tested(found)
        return found

    def _list(self, original: Function, /, path: Any = None) -> Any:
        self._reads.listed(path)
        return original(path)

    def _wrap_globs(self) -> None:
        """A pattern finds only what it matches, not all that it scans."""

        def noted(found: Iterator[Any], root: Any = None, dir_fd: int | None = None) -> Iterator[Any]:
            for path in found:
                self._reads.read(path if root is None else os.path.join(os.fsdecode(root), os.fsdecode(path)), dir_fd)
                yield path

        def wrapped(original: Function) -> Function:
            @functools.wraps(original)
            def matches(*args: Any, **kwargs: Any) -> Iterator[Any]:
                return noted(original(*args, **kwargs), kwargs.get("root_dir"), kwargs.get("dir_fd"))

            return matches

        for owner, name in ((glob, "iglob"), (pathlib.Path, "glob"), (pathlib.Path, "rglob")):
            setattr(owner, name, wrapped(getattr(owner, name)))


def _flags(mode: str) -> int:
    flags = {"w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT | os.O_APPEND, "x": os.O_CREAT | os.O_EXCL}
    writing = sum(flag for letter, flag in flags.items() if letter in mode)
    return writing | (os.O_RDWR if "+" in mode else os.O_WRONLY if writing else os.O_RDONLY)
