"""Records the callbacks of futures, such as those of DDP's communication hooks."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch

from detaudit.record.collectives.queueing import WaitTarget
from detaudit.record.collectives.recording import Collectives
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import Context, Scope, ThreadState
from detaudit.record.patching import guarded, pass_on, transparent, wrap
from detaudit.record.watch.boundaries import Boundaries
from detaudit.terms import Phase
from detaudit.trace.plan import Depth


class _Task(NamedTuple):
    """A callback, with the module, stack and phase in which the program added it."""

    callback: Callable[..., Any]
    context: Context
    phase: Phase
    # This is the work that a wait for the original future covers.
    wait_targets: list[WaitTarget]
    # This is the work that a wait for the callback's own future covers. It is filled in when the callback has run.
    chained_targets: list[WaitTarget]


class Callbacks:
    """Wraps the callbacks of futures, so that their ops are recorded on whichever thread they run.

    Timing decides whether a callback runs at once or on a backend's thread. So it is always recorded as the task of a
    pool, whose events are compared in no fixed order.
    """

    def __init__(
        self,
        log: EventLog,
        boundaries: Boundaries,
        collectives: Collectives,
        watch: Callable[[ThreadState], AbstractContextManager[object]],
    ) -> None:
        self._log = log
        self._boundaries = boundaries
        self._collectives = collectives
        self._dispatch_mode = watch

    def install(self, undo: ExitStack) -> None:
        if self._collectives.is_on:
            for name in ("then", "add_done_callback"):
                wrap(undo, torch._C.Future, name, self._add_callback)

    def _add_callback(self, original: Callable[..., Any], future: object, callback: Callable[..., Any], /) -> Any:
        """Wrap `then`, which returns a chained future, or `add_done_callback`, which returns None."""
        unawaited = self._collectives.unawaited
        if unawaited.is_used:
            callback = partial(guarded(self._at_any_time), callback)
        chained = self._chain(original, future, callback)
        if chained is not None:
            unawaited.ends_with(chained, unawaited.of(future))
        return chained

    @transparent
    def _at_any_time(self, callback: Callable[..., Any], future: object) -> Any:
        """Run a callback. Timing decides when that happens, so its calls and waits must not decide what is hashed."""
        with self._collectives.unawaited.ignoring():
            return pass_on(callback, (future,), {})

    def _chain(self, original: Callable[..., Any], future: object, callback: Callable[..., Any]) -> Any:
        """Add the callback to the future, as a task if its ops are to be recorded."""
        thread = self._log.thread()
        if thread.paused or not thread.depth.records_ops or not self._collectives.any_called:
            return original(future, callback)
        around = thread.scope.context
        context = self._boundaries.scope(thread, sys._getframe(), around.module, around.module_type).context
        targets = self._collectives.waits.targets
        task = _Task(callback, context, thread.phase, wait_targets=targets.get(future, []), chained_targets=[])
        chained = original(future, partial(guarded(self._run), task))
        if chained is not None:
            targets[chained] = task.chained_targets
        return chained

    def _run(self, task: _Task, future: object) -> Any:
        """Run a callback with a thread state of its own, in place of that of the thread which it interrupts."""
        if not self._log.open:
            return pass_on(task.callback, (future,), {})
        state = ThreadState(pooled=True, depth=Depth.OPS)
        state.phase = task.phase
        state.scope = Scope(None, task.context, sys._getframe())
        threads = self._log.threads
        interrupted = threads.get(get_ident())
        queueing = self._collectives.queueing
        try:
            with self._log.thread().pause(), self._dispatch_mode(state):
                threads[get_ident()] = state
                # Torch runs a callback on streams that have waited for the future.
                queueing.waited_for(task.wait_targets)
                with self._collectives.unawaited.ignoring():
                    self._collectives.waits.waited_for_future(future)
                result = pass_on(task.callback, (future,), {})
                for target in task.wait_targets:
                    task.chained_targets.append(queueing.work_so_far(target.device))
                return result
        finally:
            state.scope.frame = None
            if interrupted is None:
                threads.pop(get_ident(), None)
            else:
                threads[get_ident()] = interrupted
