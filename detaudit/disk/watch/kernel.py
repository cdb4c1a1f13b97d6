"""Starts processes under a seccomp filter, and receives the calls that the filter pauses.

A filter belongs to a thread and to what that thread starts. So one thread of the auditor, the launcher, takes the
filter and starts every run, and the rest of the auditor is free of it.
"""

import errno
import os
import select
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, TypeVar

from detaudit.disk.changes import FileChange
from detaudit.disk.descriptors import describe_process
from detaudit.disk.paths import OtherFileSystem
from detaudit.disk.watch import seccomp
from detaudit.disk.watch.calls import PausedCall
from detaudit.disk.watch.seccomp import Listener, Notification

# A signal can interrupt a call until it has been received, so a thread should always be waiting for the next.
RECEIVER_THREADS = 4
# At this value of Yama's ptrace_scope, only an administrator may read another process. Above it, nobody may.
_ADMINISTRATORS_ONLY = "2"
T = TypeVar("T")


class ChangeHandler(Protocol):
    """Is told of the changes that a `KernelWatcher` receives."""

    def allows(self, change: FileChange) -> bool:
        """Return whether the change may go ahead. If not, its process waits until it is killed."""

    def note_unseen_change(self, reason: str) -> None:
        """Note that a change went ahead whose file is not known."""


class KernelWatcher:
    """Owns the filter, the thread that starts the runs, and the threads that answer their calls."""

    def __init__(self, handler: ChangeHandler, *, watches_setuid: bool) -> None:
        """Install the filter. Raises OSError if the kernel refuses."""
        _check_that_children_can_be_read()
        self._handler = handler
        self._is_closing = False
        self._launcher = ThreadPoolExecutor(max_workers=1)
        try:
            descriptor = self.under_filter(lambda: seccomp.install(watches_setuid=watches_setuid))
        except OSError:
            self._launcher.shutdown()
            raise
        self._listener = Listener(descriptor)
        self._launcher_id = self.under_filter(threading.get_native_id)
        # Closing the write end of this pipe stops the threads of added listeners.
        self._stop_reader, self._stop_writer = os.pipe()
        self._receivers = [_start_thread(self._receive) for _ in range(RECEIVER_THREADS)]
        self._added_receivers: list[threading.Thread] = []
        seccomp.adopt_orphans(True)
        if self.under_filter(_make_harmless_call) == errno.ENOSYS:
            self.close()
            raise OSError(errno.ENOSYS, "it is older than Linux 5.5")

    def under_filter(self, work: Callable[[], T]) -> T:
        """Call `work` under the filter, which the processes that it starts inherit."""
        return self._launcher.submit(work).result()

    def add_listener(self, descriptor: int) -> None:
        """Also listen to a process that some server started for the run, and that has put a filter on itself."""
        self._added_receivers = [thread for thread in self._added_receivers if thread.is_alive()]
        self._added_receivers.append(_start_thread(lambda: self._receive_from_added(Listener(descriptor))))

    def close(self) -> None:
        self._is_closing = True
        os.close(self._stop_writer)
        # Each receiver is blocked until a call comes, and ends after one from the launcher.
        for _ in self._receivers:
            self.under_filter(_make_harmless_call)
        self._launcher.shutdown()
        for thread in (*self._receivers, *self._added_receivers):
            thread.join()
        os.close(self._listener.descriptor)
        os.close(self._stop_reader)
        seccomp.adopt_orphans(False)

    def _receive(self) -> None:
        while True:
            notification = self._listener.receive()
            if notification is None:
                continue
            if notification.pid != self._launcher_id:
                self._answer(self._listener, notification)
                continue
            # The flag is read before the launcher goes on, since `close` may set it right after an earlier call.
            is_last_call = self._is_closing
            self._listener.resume(notification)
            if is_last_call:
                return

    def _receive_from_added(self, listener: Listener) -> None:
        """Answer the calls of an added listener, until its processes have ended or the watcher is closed."""
        poller = select.poll()
        poller.register(listener.descriptor, select.POLLIN)
        poller.register(self._stop_reader, select.POLLIN)
        only_a_call_is_ready = [(listener.descriptor, select.POLLIN)]
        while poller.poll() == only_a_call_is_ready:
            if notification := listener.receive():
                self._answer(listener, notification)
        os.close(listener.descriptor)

    def _answer(self, listener: Listener, notification: Notification) -> None:
        change = self._change_of(notification)
        if change is None or self._handler.allows(change):
            listener.resume(notification)

    def _change_of(self, notification: Notification) -> FileChange | None:
        """Return what the paused call will do, or None if it changes no file or cannot be read."""
        try:
            return PausedCall(notification.call, notification.pid, notification.arguments).change()
        except PermissionError:
            process = describe_process(notification.pid)
            self._handler.note_unseen_change(f"{process} does not let detaudit see which files it changes")
        except OtherFileSystem as folder:
            self._handler.note_unseen_change(f"the program wrote in {folder}, on a mount that only it can see")
        except (FileNotFoundError, ProcessLookupError):
            # The process has been killed.
            pass
        except OSError as error:
            self._handler.note_unseen_change(f"a call of the program's could not be read: {error.strerror}")
        return None


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


def _make_harmless_call() -> int | None:
    """Make a call that the filter pauses and that changes nothing. Return its error number."""
    try:
        os.rmdir("")
    except InterruptedError:
        return _make_harmless_call()
    except OSError as error:
        return error.errno
    return None


def _check_that_children_can_be_read() -> None:
    """Raise OSError if the kernel will not let this process read the arguments of its children's calls."""
    try:
        scope = Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip()
    except OSError:
        return
    lacks_privileges = scope == _ADMINISTRATORS_ONLY and os.geteuid() != 0
    if lacks_privileges or scope > _ADMINISTRATORS_ONLY:
        raise OSError(errno.EPERM, f"kernel.yama.ptrace_scope is {scope}")
