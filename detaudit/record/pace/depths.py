"""Gives each step its depth, and puts the dispatch mode on or takes it off.

A long run records ops only in the steps that the plan's `zoom` picks, and only results in the others. A dispatch mode
makes torch take other paths, which may round differently. So the runs of a round must switch at the very same steps,
and nothing here depends on time.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from detaudit.record import internals
from detaudit.record.device.streams import Streams
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import ThreadState
from detaudit.trace import signals
from detaudit.trace.notes import End, ShallowWorker
from detaudit.trace.plan import Depth, Plan

# The first steps are recorded in depth until there have been this many steps and this many events.
FIRST_STEPS = 10
FIRST_EVENTS = 8000
MAX_NEW_STEPS = 32
MAX_UNUSUAL_STEPS = 16


def watches_ops(depth: Depth, plan: Plan) -> bool:
    """Return whether the dispatch mode is on, to record ops or only to provoke them."""
    return depth in (Depth.OPS, Depth.PROVOKED) or (depth is Depth.LAYERS and plan.provoke)


class Depths:
    def __init__(
        self, log: EventLog, streams: Streams, mode: Callable[[ThreadState], AbstractContextManager[object]]
    ) -> None:
        self._log, self._plan, self._streams, self._mode = log, log.plan, streams, mode
        self._mode_on = ExitStack()
        self._owner = log.thread()
        # This is how many first steps are recorded in depth, once that is settled.
        self._first_steps: int | None = None
        # This is autograd's node counter as the step began.
        self._node_number = internals.sequence_number()
        self._graph_sizes: set[int] = set()
        self._unusual_steps: list[int] = []
        self._in_depth: list[tuple[int, int]] = []
        # Recording in depth has been on since this step, or is off if this is None.
        self._since = None if log.depth.is_shallow else 0

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(self._mode_on)
        self._put_mode_on(self._log.thread())

    def begin_step(self) -> None:
        """Switch to the step's depth, unless an open call would end at another, or a CUDA graph would keep the old."""
        log, thread = self._log, self._log.thread()
        if thread is self._owner:
            self._count_nodes(thread)
        if self._plan.zoom is None or thread is not self._owner or thread.scope.parent or self._streams.has_captured:
            return
        depth = self._depth_of(log.step)
        if depth is thread.depth:
            return
        self._switch(thread, depth)
        if not depth.is_shallow:
            self._since = log.step
        elif self._since is not None:
            self._in_depth.append((self._since, log.step - 1))
            self._since = None

    def _count_nodes(self, thread: ThreadState) -> None:
        """Note a step that has built a graph of a new size, as when a further loss begins after a warm-up."""
        number = internals.sequence_number()
        size, self._node_number = number - self._node_number, number
        if size not in self._graph_sizes:
            self._graph_sizes.add(size)
            if thread.depth.is_shallow:
                self._unusual_steps.append(self._log.step - 1)

    def before_batch(self) -> None:
        """Drop a loader's worker to the depth of steps after `FIRST_EVENTS` events. It has no steps to go by."""
        thread = self._log.thread()
        if self._log.writer.count >= FIRST_EVENTS and thread is self._owner and not thread.depth.is_shallow:
            self._switch(thread, Depth.STEPS)
        if thread.depth.is_shallow:
            self._log.note_once(ShallowWorker())

    def _depth_of(self, step: int) -> Depth:
        zoom = self._plan.zoom
        assert zoom is not None
        if zoom.has(step) or (zoom.first and self._is_among_first(step)):
            return self._plan.depth
        return Depth.PROVOKED if step in zoom.provoked else Depth.STEPS

    def _is_among_first(self, step: int) -> bool:
        """Return whether this is one of the first steps. The first run settles their number for the whole round."""
        run = self._log.run
        if self._first_steps is None and step >= FIRST_STEPS - 1:
            self._first_steps = signals.received(run.store, signals.FIRST_STEPS)
            if self._first_steps is None and run.number == 0 and self._log.writer.count >= FIRST_EVENTS:
                # Another rank may have begun this step already.
                self._first_steps = signals.send(run.store, signals.FIRST_STEPS, step + 1)
        return self._first_steps is None or step < self._first_steps

    def _switch(self, thread: ThreadState, depth: Depth) -> None:
        self._mode_on.close()
        self._log.depth = thread.depth = depth
        with thread.pause():
            self._streams.set_tracking(depth is Depth.OPS)
        self._put_mode_on(thread)

    def _put_mode_on(self, thread: ThreadState) -> None:
        if watches_ops(thread.depth, self._plan):
            self._mode_on.enter_context(self._mode(thread))

    def summed_up(self, end: End) -> End:
        """Add to `end` the steps that were recorded in depth, and those others that ran new code."""
        if self._since == 0:
            return end
        last = [] if self._since is None else [(self._since, end.steps)]
        new_steps = sorted(self._log.new_steps)
        # The last new step is always kept, since it may be all that a script does after its loop.
        kept = {*new_steps[: MAX_NEW_STEPS - 1], *new_steps[-1:], *self._unusual_steps[:MAX_UNUSUAL_STEPS]}
        return replace(end, in_depth=(*self._in_depth, *last), new_steps=tuple(sorted(kept)))
