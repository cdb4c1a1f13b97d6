"""Gives each thread that the program starts a lane of its own. Imports no torch."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from detaudit.record.journal import Journal, Lane
from detaudit.record.patching import wrap
from detaudit.record.plan import HoldKind

TURN_S = 2.0  # how long a thread runs alone, when threads are held to one at a time


class Threads:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._serial = journal.holds(HoldKind.SERIAL)
        self.watch: Callable[[Lane], AbstractContextManager[object]] = nullcontext

    def install(self, undo: ExitStack) -> None:
        wrap(undo, threading.Thread, "start", self._start)
        if self._serial:
            wrap(undo, ThreadPoolExecutor, "__init__", self._one_worker)

    def _start(self, original: Callable[..., None], thread: threading.Thread, /) -> None:
        journal, run = self._journal, thread.run
        starter, lane = journal.lane(), Lane(pooled=True)
        lane.phase, lane.loading = starter.phase, starter.loading

        def run_in_lane() -> None:
            del thread.run
            journal.lanes[threading.get_ident()] = lane
            try:
                with self.watch(lane):
                    run()
            finally:
                journal.lanes.pop(threading.get_ident(), None)

        thread.run = run_in_lane  # type: ignore[method-assign]
        original(thread)
        if self._serial and (stack := journal.frames.stack(sys._getframe())) and stack[-1].user:
            thread.join(TURN_S)

    @staticmethod
    def _one_worker(
        original: Callable[..., None], pool: object, /, max_workers: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        original(pool, 1, *args, **kwargs)
