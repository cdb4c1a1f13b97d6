"""Gives each thread that the program starts a `ThreadState`, and applies the holds that run tasks one at a time."""

import itertools
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import Scope, ThreadState
from detaudit.record.patching import guarded, pass_on, when_imported, wrap
from detaudit.trace.notes import ByArrival
from detaudit.trace.plan import HoldKind

# When threads are held to one at a time, the starter waits this long for each new thread to end.
TURN_S = 2.0
_POOLS = {
    "concurrent.futures.thread": "ThreadPoolExecutor",
    "concurrent.futures.process": "ProcessPoolExecutor",
    "multiprocessing.pool": "Pool",
}
_OF_THREADS = ("ThreadPoolExecutor", "ThreadPool")
_BY_ARRIVAL = {"concurrent.futures": ("as_completed", "wait"), "multiprocessing.pool": ("imap_unordered",)}


class Threads:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._numbers = itertools.count(1)
        self._serial = log.plan.has_hold(HoldKind.SERIAL)
        # The `Recorder` replaces this with a context that watches the thread's ops.
        self.watch: Callable[[ThreadState], AbstractContextManager[object]] = nullcontext

    def install(self, undo: ExitStack) -> None:
        wrap(undo, threading.Thread, "start", self._start)
        for module, names in _BY_ARRIVAL.items():
            when_imported(undo, module, partial(self._watch_arrivals, undo, names))
        if self._serial or self._log.plan.has_hold(HoldKind.ONE_WORKER):
            for module, pool in _POOLS.items():
                when_imported(undo, module, partial(self._limit, undo, pool))

    def _watch_arrivals(self, undo: ExitStack, names: tuple[str, ...], module: ModuleType) -> None:
        for name in names:
            wrap(undo, getattr(module, "Pool", module), name, self._by_arrival)

    def _by_arrival(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._log.frames.by_user(sys._getframe()):
            self._log.note_once(ByArrival())
        return original(*args, **kwargs)

    def _limit(self, undo: ExitStack, name: str, module: ModuleType) -> None:
        wrap(undo, getattr(module, name), "__init__", self._one_worker)

    def _one_worker(self, original: Callable[..., None], pool: object, /, *args: Any, **kwargs: Any) -> None:
        if not self._serial and any(kind.__name__ in _OF_THREADS for kind in type(pool).__mro__):
            return original(pool, *args, **kwargs)
        rest = {name: value for name, value in kwargs.items() if name not in ("max_workers", "processes")}
        return original(pool, 1, *args[1:], **rest)

    def _start(self, original: Callable[..., None], started: threading.Thread, /) -> None:
        log, run = self._log, started.run
        starter = log.thread()
        thread = ThreadState(pooled=True, depth=starter.depth, number=next(self._numbers))
        thread.phase, thread.loading = starter.phase, starter.loading
        if starter.modules:
            thread.started_in = self._here(starter.scope, sys._getframe())

        def run_watched() -> None:
            # This function refers to the thread, and the cycle must not keep the thread alive.
            del started.run
            log.threads[threading.get_ident()] = thread
            try:
                with self.watch(thread):
                    pass_on(run, (), {})
            finally:
                log.threads.pop(threading.get_ident(), None)

        started.run = guarded(run_watched)  # type: ignore[method-assign]
        original(started)
        if self._serial and (starter.modules or ((stack := log.frames.stack(sys._getframe())) and stack[-1].user)):
            started.join(TURN_S)

    def _here(self, scope: Scope, frame: FrameType) -> Scope:
        """Return a scope for the running line of `scope`, to serve as the outermost scope of another thread."""
        log = self._log
        key: list[object] = [Threads]
        if (context := log.lookup(key, scope, frame)) is None:
            context = replace(scope.context, stack=log.stack(scope, frame), sites=None)
            log.remember(key, context, scope, frame)
        return Scope(None, context, None)
