"""Has the kernel pause each call that changes a file, until the auditor lets it go on. See seccomp_unotify(2)."""

import ctypes
import errno
import fcntl
import os
import struct
from contextlib import suppress
from typing import NamedTuple

from detaudit.disk.changes import WRITE_FLAGS, Action
from detaudit.disk.watch.calls import MACHINES, SystemCall, calls_by_number

_MACHINE = os.uname().machine

# These constants and structures have the names that the kernel's headers give them.
_AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_SYS_SECCOMP = {"x86_64": 317, "aarch64": 277}
_SECCOMP_SET_MODE_FILTER = 1
# Without this flag, older kernels switch speculation off in the program, which slows it.
_SECCOMP_FILTER_FLAG_SPEC_ALLOW = 4
_SECCOMP_FILTER_FLAG_NEW_LISTENER = 8
# With this flag, a signal cannot interrupt a call once it has been received. It needs Linux 5.19.
_SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV = 32
_SECCOMP_IOCTL_NOTIF_RECV = 0xC0502100
_SECCOMP_IOCTL_NOTIF_SEND = 0xC0182101
_SECCOMP_IOCTL_NOTIF_SET_FLAGS = 0x40082104
# This flag wakes the receiver sooner. It needs Linux 6.6.
_SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP = 1
# This flag lets a paused call go ahead. It needs Linux 5.5.
_SECCOMP_USER_NOTIF_FLAG_CONTINUE = 1
_SECCOMP_RET_ALLOW = 0x7FFF0000
_SECCOMP_RET_USER_NOTIF = 0x7FC00000
_PR_SET_NO_NEW_PRIVS = 38
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_SECCOMP_NOTIF = struct.Struct("QIIiIQ6Q")
_SECCOMP_NOTIF_RESP = struct.Struct("QqiI")
_SOCK_FILTER = struct.Struct("HBBI")
_SOCK_FPROG = struct.Struct("HP")

# A filter is made of these BPF instructions.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_ANY_BIT = 0x45
_RETURN = 0x06
# A filter loads what it tests from these offsets in `seccomp_data`.
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_ARGUMENTS_OFFSET = 16
_ARGUMENT_BYTES = 8

_libc = ctypes.CDLL(None, use_errno=True)


class Notification(NamedTuple):
    """A call that the filter has paused."""

    id: int
    # The kernel gives the id of the calling thread, which may not be that of its process.
    pid: int
    call: SystemCall
    arguments: tuple[int, ...]


class Listener:
    """The descriptor on which a filter's paused calls are received and answered."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._calls = calls_by_number(_MACHINE)
        with suppress(OSError):
            fcntl.ioctl(descriptor, _SECCOMP_IOCTL_NOTIF_SET_FLAGS, _SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)

    def receive(self) -> Notification | None:
        """Wait for a call. Return None if its process was killed or got a signal first."""
        buffer = bytearray(_SECCOMP_NOTIF.size)
        try:
            fcntl.ioctl(self.descriptor, _SECCOMP_IOCTL_NOTIF_RECV, buffer)
        except (FileNotFoundError, InterruptedError):
            return None
        identifier, pid, _, number, _, _, *arguments = _SECCOMP_NOTIF.unpack(buffer)
        return Notification(identifier, pid, self._calls[number], tuple(arguments))

    def resume(self, notification: Notification) -> None:
        """Let the call proceed. On a kernel that cannot do so, make it fail with ENOSYS instead."""
        try:
            self._respond(notification, error=0, flags=_SECCOMP_USER_NOTIF_FLAG_CONTINUE)
        except OSError:
            self._respond(notification, error=-errno.ENOSYS, flags=0)

    def _respond(self, notification: Notification, error: int, flags: int) -> None:
        response = _SECCOMP_NOTIF_RESP.pack(notification.id, 0, error, flags)
        # The caller may have gone.
        with suppress(FileNotFoundError):
            fcntl.ioctl(self.descriptor, _SECCOMP_IOCTL_NOTIF_SEND, bytearray(response))


def install(*, watches_setuid: bool) -> int:
    """Put the filter on this thread and on all that it starts. Return the listener's descriptor, or raise OSError."""
    is_64_bit = ctypes.sizeof(ctypes.c_void_p) == 8
    if _MACHINE not in MACHINES or not is_64_bit:
        raise OSError(errno.ENOSYS, f"the calls of {_MACHINE} are not known")
    try:
        return _install(_program(watches_setuid=False))
    except PermissionError:
        # Only an administrator may filter a program that can still gain privileges.
        _prctl(_PR_SET_NO_NEW_PRIVS, 1)
        return _install(_program(watches_setuid=watches_setuid))


def adopt_orphans(adopts: bool) -> None:
    """Make this process the parent of its descendants' orphans, or stop doing so.

    Many systems let a process read the memory of its descendants only, and an orphan would cease to be one.
    """
    _prctl(_PR_SET_CHILD_SUBREAPER, adopts)


def allow_reading_by(pid: int) -> None:
    """Let the auditor read the arguments of this process's calls, though it is not an ancestor."""
    _prctl(_PR_SET_PTRACER, pid)


def _prctl(option: int, value: int) -> None:
    arguments = [ctypes.c_ulong(number) for number in (value, 0, 0, 0)]
    _libc.prctl(option, *arguments)


def _install(program: bytes) -> int:
    flags = _SECCOMP_FILTER_FLAG_NEW_LISTENER | _SECCOMP_FILTER_FLAG_SPEC_ALLOW
    try:
        return _set_filter(program, flags | _SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
    except OSError as error:
        is_flag_unknown = error.errno == errno.EINVAL
        if not is_flag_unknown:
            raise
    return _set_filter(program, flags)


def _set_filter(program: bytes, flags: int) -> int:
    """Call seccomp(2), and return the listener's descriptor."""
    instructions = ctypes.create_string_buffer(program)
    header = _SOCK_FPROG.pack(len(program) // _SOCK_FILTER.size, ctypes.addressof(instructions))
    numbers = [ctypes.c_long(number) for number in (_SYS_SECCOMP[_MACHINE], _SECCOMP_SET_MODE_FILTER, flags)]
    descriptor = int(_libc.syscall(*numbers, header))
    if descriptor < 0:
        error = ctypes.get_errno()
        raise OSError(error, os.strerror(error))
    return descriptor


def _program(*, watches_setuid: bool) -> bytes:
    """Return the filter as BPF. With `watches_setuid`, it also pauses the calls that execute a program."""
    allow = _instruction(_RETURN, _SECCOMP_RET_ALLOW)
    program = [
        _instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _instruction(_IF_EQUAL, _AUDIT_ARCH[_MACHINE], skip_if_true=1),
        allow,
        _instruction(_LOAD, _NUMBER_OFFSET),
    ]
    for number, call in calls_by_number(_MACHINE).items():
        if call.action is Action.EXECUTE and not watches_setuid:
            continue
        decision = _decision(call)
        program.append(_instruction(_IF_EQUAL, number, skip_if_false=len(decision)))
        program += decision
    program.append(allow)
    return b"".join(program)


def _decision(call: SystemCall) -> list[bytes]:
    """Return the instructions that decide on one call. What only reads is let through, and so costs nothing."""
    if call.action is Action.OPEN and "flags" in call.arguments:
        return _pause_if(call.position("flags"), _IF_ANY_BIT, WRITE_FLAGS)
    if call.action is Action.WRITE_DATABASE:
        return _pause_if(call.position("command"), _IF_EQUAL, fcntl.F_SETLK)
    return [_instruction(_RETURN, _SECCOMP_RET_USER_NOTIF)]


def _pause_if(position: int, test: int, value: int) -> list[bytes]:
    """Return instructions that pause a call if its argument at this position passes the test, and else allow it."""
    return [
        _instruction(_LOAD, _ARGUMENTS_OFFSET + _ARGUMENT_BYTES * position),
        _instruction(test, value, skip_if_false=1),
        _instruction(_RETURN, _SECCOMP_RET_USER_NOTIF),
        _instruction(_RETURN, _SECCOMP_RET_ALLOW),
    ]


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return _SOCK_FILTER.pack(code, skip_if_true, skip_if_false, value)
