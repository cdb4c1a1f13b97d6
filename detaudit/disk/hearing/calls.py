"""The system calls that change files, and how to read the arguments of one that is waiting."""

import fcntl
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from detaudit.disk.changes import WRITING, Act, FileChange
from detaudit.disk.paths import resolve

MACHINES = ("x86_64", "aarch64")
# These three are AT_FDCWD, AT_SYMLINK_NOFOLLOW and AT_SYMLINK_FOLLOW.
_WORKING_FOLDER = -100
_NO_FOLLOW = 0x100
_FOLLOW = 0x400
_LONGEST_PATH = 4096
_UNIX_SOCKET = 1
# SQLite locks this byte before it writes to a database.
_SQLITE_RESERVED_BYTE = 0x40000001
# For a database with a write-ahead log, it locks this byte of the `-shm` file instead.
_SQLITE_LOG_WRITER_BYTE = 120


class SystemCall(NamedTuple):
    """Describes one system call.

    `arguments` names the arguments in order. `at` is the descriptor that a path starts from, and `_` is skipped.
    """

    act: Act
    # The call has these numbers on each of the MACHINES.
    numbers: tuple[int | None, int | None]
    arguments: str
    # The call follows a symbolic link at the end of the path.
    follows: bool = False
    # The call implies these flags of `open`.
    flags: int = 0

    def position(self, argument: str) -> int:
        return self.arguments.split().index(argument)


SYSTEM_CALLS = {
    "openat": SystemCall(Act.OPEN, (257, 56), "at path flags mode", follows=True),
    "open": SystemCall(Act.OPEN, (2, None), "path flags mode", follows=True),
    "openat2": SystemCall(Act.OPEN, (437, 437), "at path how", follows=True),
    "creat": SystemCall(Act.OPEN, (85, None), "path mode", follows=True, flags=os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
    "unlink": SystemCall(Act.REMOVE, (87, None), "path"),
    "unlinkat": SystemCall(Act.REMOVE, (263, 35), "at path"),
    "rmdir": SystemCall(Act.REMOVE, (84, None), "path"),
    "rename": SystemCall(Act.RENAME, (82, None), "source path"),
    "renameat": SystemCall(Act.RENAME, (264, 38), "source_at source at path"),
    "renameat2": SystemCall(Act.RENAME, (316, 276), "source_at source at path flags"),
    "link": SystemCall(Act.LINK, (86, None), "source path"),
    "linkat": SystemCall(Act.LINK, (265, 37), "source_at source at path link_flags"),
    "symlink": SystemCall(Act.SYMLINK, (88, None), "text path"),
    "symlinkat": SystemCall(Act.SYMLINK, (266, 36), "text at path"),
    "mkdir": SystemCall(Act.MAKE_FOLDER, (83, None), "path mode"),
    "mkdirat": SystemCall(Act.MAKE_FOLDER, (258, 34), "at path mode"),
    "mknod": SystemCall(Act.MAKE_SPECIAL, (133, None), "path mode"),
    "mknodat": SystemCall(Act.MAKE_SPECIAL, (259, 33), "at path mode"),
    "bind": SystemCall(Act.MAKE_SPECIAL, (49, 200), "_ address length"),
    "truncate": SystemCall(Act.TRUNCATE, (76, 45), "path", follows=True),
    "chmod": SystemCall(Act.SET_ACCESS, (90, None), "path", follows=True),
    "fchmod": SystemCall(Act.SET_ACCESS, (91, 52), "at"),
    "fchmodat": SystemCall(Act.SET_ACCESS, (268, 53), "at path", follows=True),
    "fchmodat2": SystemCall(Act.SET_ACCESS, (452, 452), "at path _ link_flags", follows=True),
    "chown": SystemCall(Act.SET_ACCESS, (92, None), "path", follows=True),
    "fchown": SystemCall(Act.SET_ACCESS, (93, 55), "at"),
    "lchown": SystemCall(Act.SET_ACCESS, (94, None), "path"),
    "fchownat": SystemCall(Act.SET_ACCESS, (260, 54), "at path _ _ link_flags", follows=True),
    "utime": SystemCall(Act.SET_TIMES, (132, None), "path", follows=True),
    "utimes": SystemCall(Act.SET_TIMES, (235, None), "path", follows=True),
    "futimesat": SystemCall(Act.SET_TIMES, (261, None), "at path", follows=True),
    "utimensat": SystemCall(Act.SET_TIMES, (280, 88), "at path _ link_flags", follows=True),
    "fcntl": SystemCall(Act.WRITE_DATABASE, (72, 25), "at command lock"),
    "execve": SystemCall(Act.EXECUTE, (59, 221), "path", follows=True),
    "execveat": SystemCall(Act.EXECUTE, (322, 281), "at path", follows=True),
}


def by_number(machine: str) -> dict[int, SystemCall]:
    column = MACHINES.index(machine)
    return {number: call for call in SYSTEM_CALLS.values() if (number := call.numbers[column]) is not None}


class WaitingCall:
    """A call that the kernel has paused. Its arguments point into the memory of its process."""

    def __init__(self, call: SystemCall, pid: int, values: Sequence[int]) -> None:
        self._call = call
        self._pid = pid
        self._values = dict(zip(call.arguments.split(), values, strict=False))

    def change(self) -> FileChange | None:
        """Return what the call will do, or None if it changes no file. Raises OSError if its process is unreadable."""
        act = self._call.act
        flags, mode = self._flags_and_mode()
        if act is Act.OPEN and (not flags & WRITING or flags & os.O_PATH):
            return None
        path = self._locked_database() if act is Act.WRITE_DATABASE else self._path(flags)
        if not path:
            return None
        return FileChange(act, path, self._pid, self._source(), flags, mode)

    def _flags_and_mode(self) -> tuple[int, int]:
        if "how" in self._values:
            flags, mode = struct.unpack("QQ", self._read("how", 16))
            return flags, mode
        return self._number("flags") | self._call.flags, self._number("mode")

    def _path(self, flags: int) -> str:
        follows = self._call.follows and not self._number("link_flags") & _NO_FOLLOW
        if self._call.act is Act.OPEN and flags & (os.O_NOFOLLOW | os.O_EXCL):
            follows = False
        name = self._socket_name() if "address" in self._values else self._text("path")
        return resolve(name, self._pid, self._descriptor("at"), follow=follows)

    def _source(self) -> str:
        if "source" not in self._values:
            return self._text("text")
        follows = bool(self._number("link_flags") & _FOLLOW)
        return resolve(self._text("source"), self._pid, self._descriptor("source_at"), follow=follows)

    def _socket_name(self) -> str:
        address = self._read("address", min(self._number("length"), _LONGEST_PATH))
        is_named = address[:2] == struct.pack("H", _UNIX_SOCKET)
        return os.fsdecode(address[2:].partition(b"\0")[0]) if is_named else ""

    def _locked_database(self) -> str:
        """Return the locked file if this is SQLite's write lock, or else an empty string.

        Only the lock tells, since SQLite opens a database for writing even to read it.
        """
        kind, _, start, length = struct.unpack("hhqq", self._read("lock", 24))
        is_writers = start in (_SQLITE_RESERVED_BYTE, _SQLITE_LOG_WRITER_BYTE) and length == 1
        if kind != fcntl.F_WRLCK or not is_writers:
            return ""
        return resolve("", self._pid, self._descriptor("at"), follow=False)

    def _number(self, argument: str) -> int:
        """Return an argument as a signed C int, or 0 if the call has no such argument."""
        (number,) = struct.unpack("i", struct.pack("I", self._values.get(argument, 0) & 0xFFFFFFFF))
        return int(number)

    def _descriptor(self, argument: str) -> int | None:
        is_given = argument in self._values and self._number(argument) != _WORKING_FOLDER
        return self._number(argument) if is_given else None

    def _text(self, argument: str) -> str:
        if not self._values.get(argument):
            return ""
        return os.fsdecode(self._read(argument, _LONGEST_PATH).partition(b"\0")[0])

    def _read(self, argument: str, size: int) -> bytes:
        """Read the memory that an argument points to. Unmapped memory reads as zeros; the call itself then fails."""
        memory = os.open(f"/proc/{self._pid}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, self._values[argument]).ljust(size, b"\0")
        except (OSError, OverflowError):
            return bytes(max(size, 0))
        finally:
            os.close(memory)
