"""Gives each thread that the program starts a lane of its own. Imports no torch."""

import itertools
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from types import ModuleType
from typing import Any

from detaudit.record.journal import Journal, Lane
from detaudit.record.patching import when_imported, wrap
from detaudit.record.plan import HoldKind

TURN_S = 2.0  # how long a thread runs alone, when threads are held to one at a time
_POOLS = {
    "concurrent.futures.thread": "ThreadPoolExecutor",
    "concurrent.futures.process": "ProcessPoolExecutor",
    "multiprocessing.pool": "Pool",
}
_BY_ARRIVAL = {"concurrent.futures": ("as_completed", "wait"), "multiprocessing.pool": ("imap_unordered",)}


class Threads:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._numbers = itertools.count(1)
        self._serial = journal.holds(HoldKind.SERIAL)
        self.watch: Callable[[Lane], AbstractContextManager[object]] = nullcontext

    def install(self, undo: ExitStack) -> None:
        wrap(undo, threading.Thread, "start", self._start)
        for module, names in _BY_ARRIVAL.items():
            when_imported(undo, module, partial(self._watch_arrivals, undo, names))
        if self._serial:
            for module, pool in _POOLS.items():
                when_imported(undo, module, partial(self._limit, undo, pool))

    def _watch_arrivals(self, undo: ExitStack, names: tuple[str, ...], module: ModuleType) -> None:
        for name in names:
            wrap(undo, getattr(module, "Pool", module), name, self._by_arrival)

    def _by_arrival(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._journal.frames.is_user(sys._getframe(2).f_code.co_filename):  # past the wrapper
            self._journal.note_once("by_arrival", original.__name__)
        return original(*args, **kwargs)

    @staticmethod
    def _limit(undo: ExitStack, name: str, module: ModuleType) -> None:
        wrap(undo, getattr(module, name), "__init__", _one_worker)

    def _start(self, original: Callable[..., None], thread: threading.Thread, /) -> None:
        journal, run = self._journal, thread.run
        starter, lane = journal.lane(), Lane(pooled=True, number=next(self._numbers))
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


def _one_worker(original: Callable[..., None], pool: object, /, *args: Any, **kwargs: Any) -> None:
    rest = {name: value for name, value in kwargs.items() if name not in ("max_workers", "processes")}
    original(pool, 1, *args[1:], **rest)
