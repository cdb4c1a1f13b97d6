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
from detaudit.trace.plan import Depth, Zoom

# The first steps are recorded in depth until there have been this many steps and this many events.
FIRST_STEPS = 10
FIRST_EVENTS = 8000
# The `End` note names at most this many shallow steps that ran new code, and this many that built a new graph.
_MOST_STEPS_WITH_NEW_CODE = 32
_MOST_STEPS_WITH_NEW_GRAPH = 16


class Depths:
    def __init__(
        self, log: EventLog, streams: Streams, mode: Callable[[ThreadState], AbstractContextManager[object]]
    ) -> None:
        self._log = log
        self._plan = log.plan
        self._streams = streams
        self._mode = mode
        self._entered_mode = ExitStack()
        # Only this thread's depth is switched.
        self._owner = log.thread()
        # This is how many first steps are recorded in depth, once that is settled.
        self._first_steps: int | None = None
        # Autograd numbers its nodes, so the growth of this number in a step is the size of the step's graph.
        self._node_number_at_step_start = internals.sequence_number()
        self._graph_sizes: set[int] = set()
        self._shallow_steps_with_new_graph: list[int] = []
        # Each range has the first and the last step of a finished stretch that was recorded in depth.
        self._ranges_in_depth: list[tuple[int, int]] = []
        # This is None while the steps are shallow.
        self._in_depth_since = None if log.depth.is_shallow else 0

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(self._entered_mode)
        self._put_mode_on(self._log.thread())

    def begin_step(self) -> None:
        """Switch to the depth of the step that begins."""
        thread = self._log.thread()
        step = self._log.step
        if thread is not self._owner:
            return
        self._check_graph_size(thread, step - 1)
        # A module call that is still open would end at another depth, and a CUDA graph would keep the old one.
        must_keep_depth = thread.scope.parent or self._streams.has_captured
        if self._plan.zoom is None or must_keep_depth:
            return
        depth = self._depth_of(step, self._plan.zoom)
        if depth is thread.depth:
            return
        self._switch(thread, depth)
        if not depth.is_shallow:
            self._in_depth_since = step
        elif self._in_depth_since is not None:
            self._ranges_in_depth.append((self._in_depth_since, step - 1))
            self._in_depth_since = None

    def _check_graph_size(self, thread: ThreadState, ended_step: int) -> None:
        """Remember a step that has built a graph of a new size, as when a further loss begins after a warm-up."""
        node_number = internals.sequence_number()
        size = node_number - self._node_number_at_step_start
        self._node_number_at_step_start = node_number
        if size not in self._graph_sizes:
            self._graph_sizes.add(size)
            if thread.depth.is_shallow:
                self._shallow_steps_with_new_graph.append(ended_step)

    def before_batch(self) -> None:
        """Drop a loader's worker to the depth of steps after `FIRST_EVENTS` events. It has no steps to go by."""
        thread = self._log.thread()
        has_enough_events = self._log.writer.count >= FIRST_EVENTS
        if has_enough_events and thread is self._owner and not thread.depth.is_shallow:
            self._switch(thread, Depth.STEPS)
        if thread.depth.is_shallow:
            self._log.note_once(ShallowWorker())

    def _depth_of(self, step: int, zoom: Zoom) -> Depth:
        if zoom.has(step):
            return self._plan.depth
        if zoom.first and self._is_among_first(step):
            return self._plan.depth
        if step in zoom.provoked:
            return Depth.PROVOKED
        return Depth.STEPS

    def _is_among_first(self, step: int) -> bool:
        if self._first_steps is None and step >= FIRST_STEPS - 1:
            self._first_steps = self._settle_first_steps(step)
        return self._first_steps is None or step < self._first_steps

    def _settle_first_steps(self, step: int) -> int | None:
        """Return the number of first steps, or None if it is still open. The first run settles it for the round."""
        run = self._log.run
        settled = signals.received(run.store, signals.FIRST_STEPS)
        if settled is not None:
            return settled
        if run.number == 0 and self._log.writer.count >= FIRST_EVENTS:
            # Another rank may have begun this step already, so it still counts among the first.
            return signals.send(run.store, signals.FIRST_STEPS, step + 1)
        return None

    def _switch(self, thread: ThreadState, depth: Depth) -> None:
        self._entered_mode.close()
        self._log.depth = depth
        thread.depth = depth
        with thread.pause():
            self._streams.set_tracking(depth.records_ops)
        self._put_mode_on(thread)

    def _put_mode_on(self, thread: ThreadState) -> None:
        if self._plan.watches_ops(thread.depth):
            self._entered_mode.enter_context(self._mode(thread))

    def summed_up(self, end: End) -> End:
        """Add to `end` the steps that were recorded in depth, and those others that ran new code."""
        was_always_in_depth = self._in_depth_since == 0
        if was_always_in_depth:
            return end
        ranges = list(self._ranges_in_depth)
        if self._in_depth_since is not None:
            ranges.append((self._in_depth_since, end.steps))
        with_new_code = sorted(self._log.new_steps)
        new_steps = set(with_new_code[: _MOST_STEPS_WITH_NEW_CODE - 1])
        # The last of them is always kept, since it may be all that a script does after its loop.
        new_steps.update(with_new_code[-1:])
        new_steps.update(self._shallow_steps_with_new_graph[:_MOST_STEPS_WITH_NEW_GRAPH])
        return replace(end, in_depth=tuple(ranges), new_steps=tuple(sorted(new_steps)))
