"""Appends pickles to a file of this process's own, and names the process as every run does."""

import os
import sys
from _pickle import dumps  # not the name that the recorder wraps to see saves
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
        if self._pid != os.getpid():  # what waits is the parent's
            self._pid, self._waiting = os.getpid(), bytearray()
        self._waiting += dumps(record)
        if len(self._waiting) > BATCH or self._log.identity.parent:  # a worker may be ended without warning
            self.flush()

    def flush(self) -> None:
        data, self._waiting = self._waiting, bytearray()
        if data and self._pid == os.getpid():
            with self._log.writer.lock, open(self._folder / str(self._pid), "ab") as file:
                file.write(data)

    def process(self) -> str:
        """A name for the calling thread's work; none if its share of that may change from run to run."""
        log = self._log
        if log.thread().pooled:
            return ""
        if not log.identity.parent:
            return self._main
        name = log.identity.guess_name()
        if (key := (os.getpid(), name)) not in self._in_pool:
            self._in_pool[key] = in_process_pool(log.frames.stack(sys._getframe()))
        return "" if self._in_pool[key] else name + log.identity.launch
