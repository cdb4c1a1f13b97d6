"""Records the callbacks of futures, such as those of DDP's communication hooks."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch

from detaudit.record.collectives.recording import Collectives
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import Context, Scope, ThreadState
from detaudit.record.patching import pass_on, wrap
from detaudit.record.watch.boundaries import Boundaries
from detaudit.terms import Phase
from detaudit.trace.plan import Depth


class Callbacks:
    """Timing decides whether a callback runs at once or on a backend's thread, so it always counts as a pool's task."""

    def __init__(
        self,
        log: EventLog,
        boundaries: Boundaries,
        collectives: Collectives,
        watch: Callable[[ThreadState], AbstractContextManager[object]],
    ) -> None:
        self._log, self._boundaries, self._collectives, self._watch = log, boundaries, collectives, watch

    def install(self, undo: ExitStack) -> None:
        if self._log.plan.depth is Depth.OPS and self._collectives.is_on:
            for name in ("then", "add_done_callback"):
                wrap(undo, torch._C.Future, name, self._add)

    def _add(self, original: Callable[..., Any], future: object, callback: Callable[..., Any], /) -> Any:
        thread = self._log.thread()
        if thread.paused or thread.depth is not Depth.OPS or not self._collectives.used:
            return original(future, callback)
        around = thread.scope.context
        context = self._boundaries.scope(thread, sys._getframe(), around.module, around.module_type).context
        return original(future, partial(self._run, callback, context, thread.phase))

    def _run(self, callback: Callable[..., Any], context: Context, phase: Phase, future: object) -> Any:
        if not self._log.open:
            return callback(future)
        threads, task = self._log.threads, ThreadState(pooled=True, depth=Depth.OPS)
        task.phase, task.scope = phase, Scope(None, context, sys._getframe())
        before = threads.get(get_ident())
        try:
            with self._log.thread().pause(), self._watch(task):
                threads[get_ident()] = task
                self._collectives.waits.completed(future)
                return pass_on(callback, (future,), {})
        finally:
            task.scope.frame = None
            if before is None:
                threads.pop(get_ident(), None)
            else:
                threads[get_ident()] = before
