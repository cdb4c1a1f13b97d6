"""Lists the system calls that change files, and reads the arguments of one that the kernel has paused."""

import ctypes
import fcntl
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from detaudit.disk.changes import OVERWRITE_FLAGS, WRITE_FLAGS, Action, FileChange
from detaudit.disk.paths import resolve

MACHINES = ("x86_64", "aarch64")

# These constants and structures have the names that the kernel's headers give them.
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_SYMLINK_FOLLOW = 0x400
_PATH_MAX = 4096
_AF_UNIX = struct.pack("H", 1)
_OPEN_HOW = struct.Struct("QQ")
_FLOCK = struct.Struct("hhqq")

# SQLite locks this byte before it writes to a database.
_SQLITE_RESERVED_BYTE = 0x40000001
# For a database with a write-ahead log, it locks this byte of the `-shm` file instead.
_SQLITE_LOG_WRITER_BYTE = 120


class SystemCall(NamedTuple):
    """Describes one system call.

    `arguments` names the arguments in order. `at` is the descriptor that a path starts from, and `_` is skipped.
    """

    action: Action
    # The call has these numbers on each of the MACHINES, or None where it does not exist.
    numbers: tuple[int | None, int | None]
    arguments: str
    # The call follows a symbolic link at the end of the path.
    follows: bool = False
    # The call implies these flags of `open`.
    flags: int = 0

    def position(self, argument: str) -> int:
        return self.arguments.split().index(argument)


SYSTEM_CALLS = {
    "openat": SystemCall(Action.OPEN, (257, 56), "at path flags mode", follows=True),
    "open": SystemCall(Action.OPEN, (2, None), "path flags mode", follows=True),
    "openat2": SystemCall(Action.OPEN, (437, 437), "at path how", follows=True),
    "creat": SystemCall(Action.OPEN, (85, None), "path mode", follows=True, flags=OVERWRITE_FLAGS),
    "unlink": SystemCall(Action.REMOVE, (87, None), "path"),
    "unlinkat": SystemCall(Action.REMOVE, (263, 35), "at path"),
    "rmdir": SystemCall(Action.REMOVE, (84, None), "path"),
    "rename": SystemCall(Action.RENAME, (82, None), "source path"),
    "renameat": SystemCall(Action.RENAME, (264, 38), "source_at source at path"),
    "renameat2": SystemCall(Action.RENAME, (316, 276), "source_at source at path flags"),
    "link": SystemCall(Action.LINK, (86, None), "source path"),
    "linkat": SystemCall(Action.LINK, (265, 37), "source_at source at path link_flags"),
    "symlink": SystemCall(Action.SYMLINK, (88, None), "text path"),
    "symlinkat": SystemCall(Action.SYMLINK, (266, 36), "text at path"),
    "mkdir": SystemCall(Action.MAKE_FOLDER, (83, None), "path mode"),
    "mkdirat": SystemCall(Action.MAKE_FOLDER, (258, 34), "at path mode"),
    "mknod": SystemCall(Action.MAKE_SPECIAL, (133, None), "path mode"),
    "mknodat": SystemCall(Action.MAKE_SPECIAL, (259, 33), "at path mode"),
    "bind": SystemCall(Action.MAKE_SPECIAL, (49, 200), "_ address length"),
    "truncate": SystemCall(Action.TRUNCATE, (76, 45), "path", follows=True),
    "chmod": SystemCall(Action.SET_ACCESS, (90, None), "path", follows=True),
    "fchmod": SystemCall(Action.SET_ACCESS, (91, 52), "at"),
    "fchmodat": SystemCall(Action.SET_ACCESS, (268, 53), "at path", follows=True),
    "fchmodat2": SystemCall(Action.SET_ACCESS, (452, 452), "at path _ link_flags", follows=True),
    "chown": SystemCall(Action.SET_ACCESS, (92, None), "path", follows=True),
    "fchown": SystemCall(Action.SET_ACCESS, (93, 55), "at"),
    "lchown": SystemCall(Action.SET_ACCESS, (94, None), "path"),
    "fchownat": SystemCall(Action.SET_ACCESS, (260, 54), "at path _ _ link_flags", follows=True),
    "utime": SystemCall(Action.SET_TIMES, (132, None), "path", follows=True),
    "utimes": SystemCall(Action.SET_TIMES, (235, None), "path", follows=True),
    "futimesat": SystemCall(Action.SET_TIMES, (261, None), "at path", follows=True),
    "utimensat": SystemCall(Action.SET_TIMES, (280, 88), "at path _ link_flags", follows=True),
    "fcntl": SystemCall(Action.WRITE_DATABASE, (72, 25), "at command lock"),
    "execve": SystemCall(Action.EXECUTE, (59, 221), "path", follows=True),
    "execveat": SystemCall(Action.EXECUTE, (322, 281), "at path", follows=True),
}


def calls_by_number(machine: str) -> dict[int, SystemCall]:
    column = MACHINES.index(machine)
    calls = {}
    for call in SYSTEM_CALLS.values():
        number = call.numbers[column]
        if number is not None:
            calls[number] = call
    return calls


class PausedCall:
    """A call that the kernel has paused. Its arguments point into the memory of its process."""

    def __init__(self, call: SystemCall, pid: int, values: Sequence[int]) -> None:
        self._call = call
        self._pid = pid
        self._arguments = dict(zip(call.arguments.split(), values, strict=False))

    def change(self) -> FileChange | None:
        """Return what the call will do, or None if it changes no file. Raises OSError if its process is unreadable."""
        action = self._call.action
        flags, mode = self._flags_and_mode()
        may_write = flags & WRITE_FLAGS and not flags & os.O_PATH
        if action is Action.OPEN and not may_write:
            return None
        path = self._path(flags)
        if not path:
            return None
        return FileChange(action, path, self._pid, self._source(), flags, mode)

    def _flags_and_mode(self) -> tuple[int, int]:
        if "how" in self._arguments:
            flags, mode = _OPEN_HOW.unpack(self._read("how", _OPEN_HOW.size))
            return flags, mode
        return self._number("flags") | self._call.flags, self._number("mode")

    def _path(self, flags: int) -> str:
        """Return the path that the call changes, or an empty string if there is none."""
        if self._call.action is Action.WRITE_DATABASE:
            return self._locked_database()
        follows = self._call.follows and not self._number("link_flags") & _AT_SYMLINK_NOFOLLOW
        if self._call.action is Action.OPEN and flags & (os.O_NOFOLLOW | os.O_EXCL):
            follows = False
        name = self._socket_name() if "address" in self._arguments else self._text("path")
        return resolve(name, self._pid, self._descriptor("at"), follow=follows)

    def _source(self) -> str:
        if "source" not in self._arguments:
            return self._text("text")
        follows = bool(self._number("link_flags") & _AT_SYMLINK_FOLLOW)
        return resolve(self._text("source"), self._pid, self._descriptor("source_at"), follow=follows)

    def _socket_name(self) -> str:
        """Return the path that a socket is bound to, or an empty string if its address is no path."""
        address = self._read("address", min(self._number("length"), _PATH_MAX))
        if not address.startswith(_AF_UNIX):
            return ""
        return _c_string(address.removeprefix(_AF_UNIX))

    def _locked_database(self) -> str:
        """Return the locked file if this is SQLite's write lock, or else an empty string.

        Only the lock tells, since SQLite opens a database for writing even to read it.
        """
        kind, _, start, length = _FLOCK.unpack(self._read("lock", _FLOCK.size))
        is_writers_byte = start in (_SQLITE_RESERVED_BYTE, _SQLITE_LOG_WRITER_BYTE) and length == 1
        if kind != fcntl.F_WRLCK or not is_writers_byte:
            return ""
        return resolve("", self._pid, self._descriptor("at"), follow=False)

    def _number(self, argument: str) -> int:
        """Return an argument as a signed C int, or 0 if the call has no such argument."""
        return ctypes.c_int(self._arguments.get(argument, 0)).value

    def _descriptor(self, argument: str) -> int | None:
        """Return the descriptor that a path starts from, or None if it starts from the working folder."""
        if argument not in self._arguments or self._number(argument) == _AT_FDCWD:
            return None
        return self._number(argument)

    def _text(self, argument: str) -> str:
        """Return the string that an argument points to. It is empty if the argument is missing or null."""
        if not self._arguments.get(argument):
            return ""
        return _c_string(self._read(argument, _PATH_MAX))

    def _read(self, argument: str, size: int) -> bytes:
        """Read the memory that an argument points to. Unmapped memory reads as zeros; the call itself then fails."""
        memory = os.open(f"/proc/{self._pid}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, self._arguments[argument]).ljust(size, b"\0")
        except (OSError, OverflowError):
            return bytes(max(size, 0))
        finally:
            os.close(memory)


def _c_string(data: bytes) -> str:
    text, _, _ = data.partition(b"\0")
    return os.fsdecode(text)
