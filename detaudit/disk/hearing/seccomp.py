"""Has the kernel pause each call that changes a file, until the auditor lets it go on. See seccomp_unotify(2)."""

import ctypes
import errno
import fcntl
import os
import struct
from contextlib import suppress
from typing import NamedTuple

from detaudit.disk.changes import WRITING, Act
from detaudit.disk.hearing.calls import MACHINES, SystemCall, by_number

_MACHINE = os.uname().machine
_ARCHITECTURE = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_SET_FILTER = 1
# This is SECCOMP_FILTER_FLAG_SPEC_ALLOW. Without it, older kernels switch speculation off in the program.
_NO_SLOWER_CPU = 4
_NEW_LISTENER = 8
# This is SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, which needs Linux 5.19.
_NO_SIGNALS_ONCE_HEARD = 32
# These three are options of prctl(2).
_NO_NEW_PRIVILEGES = 38
_CHILD_SUBREAPER = 36
_PTRACER = 0x59616D61
# These are the ioctl requests on a listener.
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_SET_FLAGS = 0x40082104
# This is SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP, which needs Linux 6.6.
_WAKE_AT_ONCE = 1
# This is SECCOMP_USER_NOTIF_FLAG_CONTINUE, which needs Linux 5.5.
_GO_ON = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_RESPONSE = struct.Struct("QqiI")
# These are the BPF instructions of a filter, its verdicts, and the offsets of what it tests in `seccomp_data`.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_NOTIFY = 0x7FC00000
_NUMBER_AT = 0
_ARCHITECTURE_AT = 4
_ARGUMENTS_AT = 16

_libc = ctypes.CDLL(None, use_errno=True)


class Notification(NamedTuple):
    id: int
    # This is the id of the calling thread.
    pid: int
    call: SystemCall
    arguments: tuple[int, ...]


class Listener:
    """The descriptor on which a filter's paused calls are received and answered."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._calls = by_number(_MACHINE)
        with suppress(OSError):
            fcntl.ioctl(descriptor, _SET_FLAGS, _WAKE_AT_ONCE)

    def receive(self) -> Notification | None:
        """Wait for a call. Return None if its process was killed or got a signal first."""
        buffer = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.descriptor, _RECEIVE, buffer)
        except (FileNotFoundError, InterruptedError):
            return None
        identifier, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
        return Notification(identifier, pid, self._calls[number], tuple(arguments))

    def let_go_on(self, notification: Notification) -> None:
        """Let the call proceed. On a kernel that cannot do so, make it fail with ENOSYS instead."""
        try:
            self._respond(notification, 0, _GO_ON)
        except OSError:
            self._respond(notification, -errno.ENOSYS, 0)

    def _respond(self, notification: Notification, error: int, flags: int) -> None:
        # The caller may have gone.
        with suppress(FileNotFoundError):
            fcntl.ioctl(self.descriptor, _SEND, bytearray(_RESPONSE.pack(notification.id, 0, error, flags)))


def install(*, watches_setuid: bool) -> int:
    """Put the filter on this thread and on all that it starts. Return the listener's descriptor, or raise OSError."""
    if _MACHINE not in MACHINES or ctypes.sizeof(ctypes.c_void_p) != 8:
        raise OSError(errno.ENOSYS, f"the calls of {_MACHINE} are not known")
    try:
        return _install(_program(watches_setuid=False))
    except PermissionError:
        # Only an administrator may filter a program that can still gain privileges.
        _prctl(_NO_NEW_PRIVILEGES, 1)
        return _install(_program(watches_setuid=watches_setuid))


def adopt_orphans(adopts: bool) -> None:
    """Make this process the parent of its descendants' orphans, or stop doing so.

    Many systems let a process read the memory of its descendants only, and an orphan would cease to be one.
    """
    _prctl(_CHILD_SUBREAPER, adopts)


def let_read(pid: int) -> None:
    """Let the auditor read the arguments of this process's calls, though it is not an ancestor."""
    _prctl(_PTRACER, pid)


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _install(program: bytes) -> int:
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    for optional in (_NO_SIGNALS_ONCE_HEARD, 0):
        numbers = (_SECCOMP[_MACHINE], _SET_FILTER, _NEW_LISTENER | _NO_SLOWER_CPU | optional)
        descriptor = int(_libc.syscall(*map(ctypes.c_long, numbers), header))
        if descriptor >= 0:
            return descriptor
        error = ctypes.get_errno()
        if error != errno.EINVAL:
            break
    raise OSError(error, os.strerror(error))


def _program(*, watches_setuid: bool) -> bytes:
    """Return the filter as BPF. With `watches_setuid`, it also pauses the calls that execute a program."""
    allow = _instruction(_RETURN, _ALLOW)
    program = [
        _instruction(_LOAD, _ARCHITECTURE_AT),
        _instruction(_IF_EQUAL, _ARCHITECTURE[_MACHINE], skip_if_true=1),
        allow,
        _instruction(_LOAD, _NUMBER_AT),
    ]
    for number, call in by_number(_MACHINE).items():
        if call.act is not Act.EXECUTE or watches_setuid:
            body = _decision(call)
            program += [_instruction(_IF_EQUAL, number, skip_if_false=len(body)), *body]
    return b"".join([*program, allow])


def _decision(call: SystemCall) -> list[bytes]:
    """Return the instructions that decide on one call. What only reads is let through, and so costs nothing."""
    notify = _instruction(_RETURN, _NOTIFY)
    if call.act is Act.OPEN and "flags" in call.arguments:
        argument, test, value = "flags", _IF_ANY_BIT, WRITING
    elif call.act is Act.WRITE_DATABASE:
        argument, test, value = "command", _IF_EQUAL, fcntl.F_SETLK
    else:
        return [notify]
    return [
        _instruction(_LOAD, _ARGUMENTS_AT + 8 * call.position(argument)),
        _instruction(test, value, skip_if_false=1),
        notify,
        _instruction(_RETURN, _ALLOW),
    ]


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)
