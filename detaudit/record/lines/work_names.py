"""Names the work of the calling thread in a way that is equal in every run, so that two runs' records can be paired."""

import os
import sys

from detaudit.record.log.event_log import EventLog
from detaudit.trace.sites import in_process_pool


class WorkNames:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._main = log.identity.guess_name()
        # This says whether a process, given by its id and name, is a worker of a pool.
        self._is_in_pool: dict[tuple[int, str], bool] = {}

    def current(self) -> str:
        """Return the name, or "" if the thread's share of the work may change between runs."""
        log = self._log
        if log.thread().pooled:
            return ""
        if not log.identity.parent:
            return self._main
        name = log.identity.guess_name()
        process = os.getpid(), name
        if process not in self._is_in_pool:
            self._is_in_pool[process] = in_process_pool(log.frames.stack(sys._getframe()))
        if self._is_in_pool[process]:
            return ""
        return name + log.identity.launch
