"""Follows what this process does to files, from now until it ends."""

import atexit
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from detaudit.processes import MARKER
from detaudit.record.disk.ending import Ending
from detaudit.record.disk.handles import OpenFiles
from detaudit.record.disk.hooks import Hooks
from detaudit.record.disk.ledger import SETTINGS_VARIABLE, FileUse, Settings, Writer
from detaudit.record.disk.native import Native
from detaudit.record.disk.reads import Reads
from detaudit.record.disk.writes import Writes
from detaudit.record.patching import when_imported, wrap


class DiskWatch:
    current: "DiskWatch | None" = None

    def __init__(self) -> None:
        self._writes = writes = Writes(Settings(**json.loads(Path(os.environ[SETTINGS_VARIABLE]).read_text())))
        reads, self._handles = Reads(writes), OpenFiles(writes)
        self._ending = Ending(writes.ledger, writes.path_kinds.is_followed, os.environ.get(MARKER, "none"))
        self._stopped = False
        self.native = Native(writes, reads, self._handles)
        Hooks(writes, reads, self._handles, self._exiting).install()
        when_imported(ExitStack(), "safetensors", self.native.follow_safetensors)
        when_imported(ExitStack(), "sqlite3", self.native.follow_sqlite)
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self._at_exit)  # the first to be registered, so the last to run
        DiskWatch.current = self

    def first_step_ended(self) -> None:
        """What has been open since before training is likely to stay open."""
        uses: dict[str, str] = {FileUse.TEXT: FileUse.LOG, FileUse.APPEND: FileUse.LOG, FileUse.SAVE: FileUse.STREAM}
        self._ending.reclassify(lambda writer: uses.get(writer.use, writer.use))

    def run_ended(self) -> None:
        """For a process that stays for the next run. What this thread has left open, it will not finish."""
        me = os.getpid(), threading.get_ident()
        self._handles.flush()
        self._ending.reclassify(lambda writer: FileUse.LOG if writer[:2] == me else writer.use)
        self.first_step_ended()

    def stop(self) -> None:
        """The calling thread is about to raise SystemExit. The program may catch it, or have threads that never end."""
        if self._stopped:
            return
        self._stopped = True
        me = os.getpid(), threading.get_ident()

        def use_of(writer: Writer) -> str:
            if writer.use == FileUse.APPEND or (writer.use == FileUse.TEXT and writer[:2] == me):
                return FileUse.LOG
            return (
                FileUse.STREAM
                if writer.use == FileUse.TEXT or (writer.use == FileUse.SAVE and writer[:2] == me)
                else writer.use
            )

        self._ending.reclassify(use_of)
        # Leaving a pool, or the interpreter, ends children that the program would have waited for.
        if module := sys.modules.get("multiprocessing.popen_fork"):  # the other start methods build on it
            wrap(ExitStack(), module.Popen, "terminate", self._terminate)
        threading.Thread(target=self._end_in_time, daemon=True).start()

    def _end_in_time(self) -> None:
        try:
            self._ending.allow_grace(self._note_abandoned)
            self._ending.await_unfollowed()
            self._ending.close(os.getpid(), self._note_abandoned)
            self._stopped = False  # there is nothing left for `_exiting` to wait for
            self._handles.flush()
        finally:
            os._exit(0)

    def _note_abandoned(self) -> bool:
        """A file that outlasts the thread that opened it may have been forgotten."""
        alive = {thread.ident for thread in threading.enumerate() if thread.is_alive()}
        self._ending.reclassify(
            lambda w: (
                FileUse.STREAM if w.pid == os.getpid() and w.thread not in alive and w.use != FileUse.LOG else w.use
            )
        )
        return True

    def _terminate(self, original: Callable[[Any], None], process: Any, /) -> None:
        self._ending.let_finish(process.pid)
        original(process)

    def _forked(self) -> None:
        self._stopped = False
        self._writes.ledger.forked()
        self._handles.forked()

    def _at_exit(self) -> None:
        # Python would flush these files later, after they had been stamped.
        self._handles.flush()
        self._exiting()

    def _exiting(self) -> None:
        if self._stopped:  # daemon threads die with the process
            self._writes.last_thread = threading.get_ident()
            self._ending.let_finish(os.getpid())
        self._handles.exiting()
