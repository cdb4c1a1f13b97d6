"""Appends pickled records to a file for each process, and gives that process a name that is equal in every run."""

import os
import sys

# The name `pickle` is avoided, since the recorder wraps functions there to see saves.
from _pickle import dumps
from pathlib import Path

from detaudit.record.log.event_log import EventLog
from detaudit.trace.sites import in_process_pool

BATCH = 1 << 16


class Spool:
    def __init__(self, log: EventLog, folder: Path) -> None:
        self._log, self._folder = log, folder
        self._waiting = bytearray()
        self._pid = os.getpid()
        self._in_pool: dict[tuple[int, str], bool] = {}
        self._main = log.identity.guess_name()
        folder.mkdir(exist_ok=True)

    def add(self, record: object) -> None:
        # After a fork, the buffered records belong to the parent.
        if self._pid != os.getpid():
            self._pid, self._waiting = os.getpid(), bytearray()
        self._waiting += dumps(record)
        # A worker may be ended without warning, so it writes at once.
        if len(self._waiting) > BATCH or self._log.identity.parent:
            self.flush()

    def flush(self) -> None:
        data, self._waiting = self._waiting, bytearray()
        if data and self._pid == os.getpid():
            with self._log.writer.lock, open(self._folder / str(self._pid), "ab") as file:
                file.write(data)

    def process(self) -> str:
        """Return a name for the calling thread's work, or "" if its share of the work may change between runs."""
        log = self._log
        if log.thread().pooled:
            return ""
        if not log.identity.parent:
            return self._main
        name = log.identity.guess_name()
        if (key := (os.getpid(), name)) not in self._in_pool:
            self._in_pool[key] = in_process_pool(log.frames.stack(sys._getframe()))
        return "" if self._in_pool[key] else name + log.identity.launch
