"""Gives each thread that the program starts a `ThreadState`, and applies the holds that run tasks one at a time."""

import itertools
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from types import FrameType
from typing import Any

from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import Scope, ThreadState
from detaudit.record.patching import guarded, hook, pass_on, wrap
from detaudit.trace.notes import ByArrival
from detaudit.trace.plan import HoldKind

# When threads are held to one at a time, the starter waits this long for each new thread to end.
_LONGEST_TURN_S = 2.0
# This has the class of pools in each module.
_POOL_CLASSES = {
    "concurrent.futures.thread": "ThreadPoolExecutor",
    "concurrent.futures.process": "ProcessPoolExecutor",
    "multiprocessing.pool": "Pool",
}
_THREAD_POOLS = ("ThreadPoolExecutor", "ThreadPool")
# These functions give the results of tasks in the order in which the tasks end.
_BY_ARRIVAL = (
    ("concurrent.futures", "as_completed"),
    ("concurrent.futures", "wait"),
    ("multiprocessing.pool", "Pool.imap_unordered"),
)


class Threads:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._numbers = itertools.count(1)
        self._is_serial = log.plan.has_hold(HoldKind.SERIAL)
        # The `Recorder` replaces this with a context that watches the thread's ops.
        self.watch: Callable[[ThreadState], AbstractContextManager[object]] = nullcontext

    def install(self, undo: ExitStack) -> None:
        wrap(undo, threading.Thread, "start", self._start)
        for module, function in _BY_ARRIVAL:
            hook(undo, module, function, self._note_order_of_arrival)
        if self._is_serial or self._log.plan.has_hold(HoldKind.ONE_WORKER):
            for module, pool_class in _POOL_CLASSES.items():
                hook(undo, module, f"{pool_class}.__init__", self._limit_to_one_worker)

    def _note_order_of_arrival(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._log.frames.by_user(sys._getframe()):
            self._log.note_once(ByArrival())
        return original(*args, **kwargs)

    def _limit_to_one_worker(self, original: Callable[..., None], pool: object, /, *args: Any, **kwargs: Any) -> None:
        """Wrap the constructor of a pool, whose first argument is the number of workers."""
        is_thread_pool = any(base.__name__ in _THREAD_POOLS for base in type(pool).__mro__)
        if is_thread_pool and not self._is_serial:
            return original(pool, *args, **kwargs)
        kwargs.pop("max_workers", None)
        kwargs.pop("processes", None)
        return original(pool, 1, *args[1:], **kwargs)

    def _start(self, original: Callable[..., None], thread: threading.Thread, /) -> None:
        log = self._log
        run = thread.run
        starter = log.thread()
        state = self._new_state(starter)

        def run_watched() -> None:
            # This function refers to the thread, and the cycle must not keep the thread alive.
            del thread.run
            log.threads[threading.get_ident()] = state
            try:
                with self.watch(state):
                    pass_on(run, (), {})
            finally:
                log.threads.pop(threading.get_ident(), None)

        # `patch` would keep the thread alive until the end of the run.
        thread.run = guarded(run_watched)  # type: ignore[method-assign]
        original(thread)
        if self._is_serial and self._is_started_by_program(starter):
            thread.join(_LONGEST_TURN_S)

    def _new_state(self, starter: ThreadState) -> ThreadState:
        state = ThreadState(pooled=True, depth=starter.depth, number=next(self._numbers))
        state.phase = starter.phase
        state.loading = starter.loading
        if starter.modules:
            state.started_in = self._scope_at(starter.scope, sys._getframe())
        return state

    def _is_started_by_program(self, starter: ThreadState) -> bool:
        """Return whether a module call or the user's own code is starting a thread, and not some library."""
        if starter.modules:
            return True
        stack = self._log.frames.stack(sys._getframe())
        return bool(stack) and stack[-1].user

    def _scope_at(self, scope: Scope, frame: FrameType) -> Scope:
        """Return a scope for the running line of `scope`, to serve as the outermost scope of another thread."""
        log = self._log
        key: list[object] = [Threads]
        context = log.lookup(key, scope, frame)
        if context is None:
            context = replace(scope.context, stack=log.stack(scope, frame), sites=None)
            log.remember(key, context, scope, frame)
        return Scope(None, context, None)
