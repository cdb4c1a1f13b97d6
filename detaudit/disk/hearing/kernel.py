"""Starts processes under a seccomp filter, and receives the calls that the filter pauses.

A filter belongs to a thread and to what that thread starts. So one thread of the auditor takes the filter and starts
every run, and the rest of the auditor is free of it.
"""

import errno
import os
import select
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from detaudit.disk.changes import FileChange
from detaudit.disk.descriptors import name_of
from detaudit.disk.hearing import seccomp
from detaudit.disk.hearing.calls import WaitingCall
from detaudit.disk.hearing.seccomp import Listener, Notification
from detaudit.disk.paths import OtherFileSystem

# A signal can interrupt a call until it has been received, so a thread should always be waiting for the next.
RECEIVERS = 4
# At this value of Yama's ptrace_scope, only an administrator may read another process.
_ADMINISTRATORS_ONLY = "2"
T = TypeVar("T")


class Audience(Protocol):
    """Is told of the changes that a `KernelEar` hears."""

    def allows(self, change: FileChange) -> bool:
        """Return whether the change may go ahead. If not, its process waits until it is killed."""

    def missed(self, reason: str) -> None:
        """Note that a change went ahead whose file is not known."""


class KernelEar:
    """Owns the filter, the thread that starts the runs, and the threads that answer their calls."""

    def __init__(self, audience: Audience, *, watches_setuid: bool) -> None:
        """Install the filter. Raises OSError if the kernel refuses."""
        _check_that_children_can_be_read()
        self._audience = audience
        self._is_closing = False
        self._starter = ThreadPoolExecutor(max_workers=1)
        try:
            self._listener = Listener(self.start(lambda: seccomp.install(watches_setuid=watches_setuid)))
        except OSError:
            self._starter.shutdown()
            raise
        self._starter_id = self.start(threading.get_native_id)
        self._closed, self._close_signal = os.pipe()
        self._receivers = [_thread(self._receive) for _ in range(RECEIVERS)]
        self._guests: list[threading.Thread] = []
        seccomp.adopt_orphans(True)
        if self.start(_knock) == errno.ENOSYS:
            self.close()
            raise OSError(errno.ENOSYS, "it is older than Linux 5.5")

    def start(self, work: Callable[[], T]) -> T:
        """Call `work` under the filter, which the processes that it starts inherit."""
        return self._starter.submit(work).result()

    def adopt(self, descriptor: int) -> None:
        """Also listen to a "guest": a process that some server started for the run, and that has filtered itself."""
        self._guests = [guest for guest in self._guests if guest.is_alive()]
        self._guests.append(_thread(lambda: self._receive_from_guest(Listener(descriptor))))

    def close(self) -> None:
        self._is_closing = True
        os.close(self._close_signal)
        # Each receiver is blocked until a call comes, and ends after one from the starter thread.
        for _ in self._receivers:
            self.start(_knock)
        self._starter.shutdown()
        for thread in (*self._receivers, *self._guests):
            thread.join()
        os.close(self._listener.descriptor)
        os.close(self._closed)
        seccomp.adopt_orphans(False)

    def _receive(self) -> None:
        while True:
            notification = self._listener.receive()
            if notification is None:
                continue
            if notification.pid != self._starter_id:
                self._hear(self._listener, notification)
                continue
            is_last = self._is_closing
            self._listener.let_go_on(notification)
            if is_last:
                return

    def _receive_from_guest(self, listener: Listener) -> None:
        waiting = select.poll()
        waiting.register(listener.descriptor, select.POLLIN)
        waiting.register(self._closed, select.POLLIN)
        while waiting.poll() == [(listener.descriptor, select.POLLIN)]:
            if notification := listener.receive():
                self._hear(listener, notification)
        os.close(listener.descriptor)

    def _hear(self, listener: Listener, notification: Notification) -> None:
        change = None
        try:
            change = WaitingCall(notification.call, notification.pid, notification.arguments).change()
        except PermissionError:
            self._audience.missed(f"{name_of(notification.pid)} does not let detaudit see which files it changes")
        except OtherFileSystem as folder:
            self._audience.missed(f"the program wrote in {folder}, on a mount that only it can see")
        except (FileNotFoundError, ProcessLookupError):
            # The process has been killed.
            pass
        except OSError as error:
            self._audience.missed(f"a call of the program's could not be read: {error.strerror}")
        if change is None or self._audience.allows(change):
            listener.let_go_on(notification)


def _thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


def _knock() -> int | None:
    """Make a call that the filter pauses and that changes nothing. Return its error number."""
    try:
        os.rmdir("")
    except InterruptedError:
        return _knock()
    except OSError as error:
        return error.errno
    return None


def _check_that_children_can_be_read() -> None:
    rule = ""
    with suppress(OSError):
        rule = Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip()
    if rule > _ADMINISTRATORS_ONLY or (rule == _ADMINISTRATORS_ONLY and os.geteuid()):
        raise OSError(errno.EPERM, f"kernel.yama.ptrace_scope is {rule}")
