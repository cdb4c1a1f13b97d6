"""Ends a process that `--steps` has stopped, but not in the middle of a save."""

import atexit
import gc
import io
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from detaudit import processes
from detaudit.disk import saves
from detaudit.disk.changes import WRITE_FLAGS
from detaudit.disk.descriptors import Descriptor
from detaudit.disk.locations import is_followed
from detaudit.disk.protocol import RunSettings, Topic, send
from detaudit.disk.saves import OpenFiles
from detaudit.record.disk.callers import real_path
from detaudit.record.patching import wrap

# The program gets this long for its own clean-up, not counting the time that it spends saving.
GRACE_S = 5.0
_TIMER_THREAD_NAME = __name__


class Ending:
    """Tells saves, which are waited for, from logs, which are not, by when each file was opened for writing.

    A file that was open as the first step ended is a log. So is one that is text, or is appended to, when the program
    is stopped. One that is opened after the stop is a save. Any other counts as a save for as long as it changes.
    """

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._logs: set[Descriptor] = set()
        self._open_at_stop: set[Descriptor] = set()
        # Each open file is listed with its modification time, and with the moment when that was first seen.
        self._last_changes: dict[Descriptor, tuple[int, float]] = {}
        self._opened_by_main_since_stop: set[str] = set()
        # A forked child inherits this object, but has not been stopped itself.
        self._stopped_pid: int | None = None
        self._blocks_new_saves = False

    def first_step_ended(self) -> None:
        self._logs |= set(self._open_files())
        send(self._settings.socket, Topic.FIRST_STEP_ENDED)

    def stop(self) -> None:
        """Prepare for the SystemExit that the caller will raise. The program may catch it, or have endless threads."""
        if self._is_stopped():
            return
        self._stopped_pid = os.getpid()
        self._open_at_stop = set(self._open_files()) - self._logs
        self._logs |= _text_or_appended(self._open_at_stop)
        # Leaving a pool, or the interpreter, ends children that the program would have waited for. The other start
        # methods build on this module.
        if popen_fork := sys.modules.get("multiprocessing.popen_fork"):
            wrap(ExitStack(), popen_fork.Popen, "terminate", self._terminate_after_saves)
        atexit.register(self._wait_for_daemon_threads)
        sys.addaudithook(self._on_audit_event)
        threading.Thread(target=self._exit_after_grace, name=_TIMER_THREAD_NAME, daemon=True).start()

    def _is_stopped(self) -> bool:
        return self._stopped_pid == os.getpid()

    def _exit_after_grace(self) -> None:
        """End the process if it has not ended by itself after the grace period and its saves."""
        try:
            self._wait_out_grace()
            self._finish_saves()
            saves.wait_for_saves(self._saves_of_other_processes)
            for file in _python_files():
                with suppress(Exception):
                    file.flush()
        finally:
            os._exit(0)

    def _wait_for_daemon_threads(self) -> None:
        """At exit, wait for the saves of daemon threads, which would die with the process."""
        # The main thread has ended, so nothing more will be saved to the files that it left open.
        opened_by_main = self._opened_by_main_since_stop
        self._logs |= {descriptor for descriptor in self._open_files() if descriptor.path in opened_by_main}
        has_daemons = any(thread.daemon and thread.name != _TIMER_THREAD_NAME for thread in threading.enumerate())
        if has_daemons and self._is_stopped() and self._saves():
            self._wait_out_grace(at_most_s=saves.BETWEEN_FILES_S)
            self._finish_saves()

    def _wait_out_grace(self, at_most_s: float = math.inf) -> None:
        """Wait for the grace period. A checkpoint may be many files, so the clock stops while each is first saved."""
        started = time.monotonic()
        spent = 0.0
        saved_once: set[str] = set()
        earlier_saves: OpenFiles = {}
        while spent < min(GRACE_S, at_most_s) and time.monotonic() - started < saves.STALLED_S:
            current_saves = self._saves()
            for descriptor, earlier_status in earlier_saves.items():
                if _has_save_ended(earlier_status, current_saves.get(descriptor)):
                    saved_once.add(descriptor.path)
            earlier_saves = current_saves
            is_clock_stopped = any(descriptor.path not in saved_once for descriptor in current_saves)
            before_sleep = time.monotonic()
            time.sleep(saves.POLL_S)
            if not is_clock_stopped:
                spent += time.monotonic() - before_sleep

    def _finish_saves(self) -> None:
        """Let no thread begin another save, wait for those that have begun, and report those that have stalled."""
        self._blocks_new_saves = True
        # A thread may have just passed the check in `_on_audit_event`.
        time.sleep(saves.POLL_S)
        while self._saves():
            time.sleep(saves.POLL_S)
        stalled = set(self._open_files()) - self._logs - self._open_at_stop
        for descriptor in stalled:
            send(self._settings.socket, Topic.UNFINISHED, descriptor.path)

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Note each file that is opened for writing, and block a thread that begins a save too late."""
        if event != "open" or not self._is_stopped():
            return
        name, _, flags = arguments
        if not flags & WRITE_FLAGS or isinstance(name, int):
            return
        path = real_path(name, follow=True)
        main_thread = threading.main_thread()
        is_main = threading.current_thread() is main_thread
        if is_main:
            self._opened_by_main_since_stop.add(path)
        is_exit_handler = is_main and not main_thread.is_alive()
        is_save = not flags & os.O_APPEND and is_followed(path, self._settings.own_folders)
        if self._blocks_new_saves and is_save and not is_exit_handler:
            # This waits until the process ends.
            threading.Event().wait()

    def _saves(self) -> OpenFiles:
        """Return the open files that count as saves in progress."""
        in_progress = {}
        now = time.monotonic()
        for descriptor, status in self._open_files().items():
            seen_mtime, last_changed = self._last_changes.get(descriptor, (0, now))
            if seen_mtime != status.st_mtime_ns:
                last_changed = now
                self._last_changes[descriptor] = (status.st_mtime_ns, now)
            if descriptor in self._open_at_stop:
                is_active = saves.has_just_changed(status)
            else:
                is_active = now - last_changed < saves.STALLED_S
            if is_active and descriptor not in self._logs:
                in_progress[descriptor] = status
        return in_progress

    def _terminate_after_saves(self, original: Callable[[Any], None], process: Any, /) -> None:
        inherited_logs = {descriptor.path for descriptor in self._logs}

        def saves_of_child() -> list[str]:
            paths = saves.likely_saves([process.pid], self._settings.own_folders)
            return [path for path in paths if path not in inherited_logs]

        saves.wait_for_saves(saves_of_child)
        original(process)

    def _saves_of_other_processes(self) -> list[str]:
        run_token = os.environ.get(processes.MARKER, "none")
        others = [pid for pid in processes.members(run_token) if pid != os.getpid()]
        return saves.likely_saves(others, self._settings.own_folders)

    def _open_files(self) -> OpenFiles:
        return saves.open_for_writing(os.getpid(), self._settings.own_folders)


def _has_save_ended(earlier: os.stat_result, current: os.stat_result | None) -> bool:
    """Return whether a save has ended. The next save of the same file may have begun between two polls."""
    if current is None:
        return True
    return current.st_mtime_ns != earlier.st_mtime_ns and current.st_size <= earlier.st_size


def _text_or_appended(descriptors: set[Descriptor]) -> set[Descriptor]:
    # Finding Python's files is slow, so it is done only if there is something to decide.
    if not descriptors:
        return set()
    text_numbers = {file.fileno() for file in _python_files() if isinstance(file, io.TextIOWrapper)}
    return {descriptor for descriptor in descriptors if descriptor.number in text_numbers or descriptor.appends()}


def _python_files() -> list[Any]:
    """Return the buffered file objects that Python has open."""
    files = []
    for value in gc.get_objects():
        if type(value) in (io.TextIOWrapper, io.BufferedWriter):
            # A file that is closed, or is no real file, has no descriptor.
            with suppress(OSError, ValueError):
                value.fileno()
                files.append(value)
    return files
