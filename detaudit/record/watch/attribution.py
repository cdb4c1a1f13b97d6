"""Says which line, module and phase an op belongs to. A backward op belongs to the forward call that made its node.

Autograd numbers its nodes from a counter. Each op claims the numbers given out since the last claim, in its thread's
`Timeline`. In the backward pass, the number of the running node then leads back to the site of that op.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch

from detaudit.record.autograd_engine import ACCUMULATE, node_number
from detaudit.record.internals import current_node, plain_torch, sequence_number
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.marks import Marks
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.log.timeline import NO_OWNER, Timeline
from detaudit.record.watch.names import Names
from detaudit.tensors import contents
from detaudit.terms import Frame, Phase
from detaudit.trace.sites import Kind

# Looking up an enum's member for each op would be slow.
_FORWARD = Phase.FORWARD


class Attribution:
    """Gives each op its site, and remembers which site made each autograd node."""

    def __init__(self, log: EventLog, names: Names) -> None:
        self._log = log
        self._names = names
        # The key is the site of a forward call and the name of an op in its backward.
        self._backward_sites: dict[tuple[LoggedSite, str], LoggedSite] = {}
        self._main_timeline = log.thread().timeline()
        # This is true once the program has started a thread.
        self._has_threads = False

    @contextmanager
    def marking(self, thread: ThreadState) -> Iterator[None]:
        """Mark the autograd nodes that a thread of the program's makes inside this block."""
        self._has_threads = True
        # The main timeline is the key that tells this run's marks from those in a graph that an earlier run has left.
        marks = Marks(self._main_timeline, thread.timeline(), _nodes_of)
        thread.marks = marks
        try:
            yield
        finally:
            marks.settle()
            thread.marks = None

    def before_backward(self, thread: ThreadState, roots: object) -> None:
        """Mark the last node of each thread, since a thread may have handed its result over and be idle."""
        if self._has_threads:
            for other in list(self._log.threads.values()):
                if marks := other.marks:
                    marks.settle()
        if thread.marks:
            thread.marks.mark(roots, sequence_number())

    def timeline_of(self, node: Any) -> Timeline:
        """Return the timeline of the thread that made `node`."""
        if not self._has_threads:
            return self._main_timeline
        timeline: Timeline = node.metadata.get(self._main_timeline, self._main_timeline)
        return timeline

    def op(self, kind: Kind, name: str, thread: ThreadState, frame: FrameType | None) -> LoggedSite:
        """Return the site of an op that is about to run, and let it claim the autograd nodes that are new."""
        timeline = thread.timeline()
        number = sequence_number()
        made_node = number != timeline.unclaimed
        takes_over = timeline.provisional and torch.is_grad_enabled()
        thread.ops += 1
        if thread.backward:
            site = self._in_backward(kind, name, thread, frame)
        else:
            may_start_forward = (made_node or takes_over) and thread.phase is not _FORWARD
            if may_start_forward and self._starts_forward(thread):
                thread.phase = _FORWARD
            site = self._log.site(kind, name, thread.phase, thread, frame)
        if takes_over:
            stack = site.stack
            if thread.backward:
                # In a backward pass, a site has the stack of its forward call and not that of the running code.
                stack = self._log.stack(thread.scope, frame)
            self._take_over(timeline, site, stack)
        if made_node:
            if not torch.is_grad_enabled():
                timeline.provisional.append(timeline.unclaimed)
            timeline.claim(timeline.unclaimed, site.number)
            timeline.unclaimed = number
        return site

    def _take_over(self, timeline: Timeline, site: LoggedSite, stack: tuple[Frame, ...]) -> None:
        """Give the op at `stack` the nodes that were claimed by code which ran inside its call.

        Autograd makes an op's node, then runs the pack hooks for its inputs with gradients off, and only then the op.
        """
        for number in timeline.provisional:
            claimant = timeline.owner(number)
            ran_inside = claimant != NO_OWNER and self._log.sites[claimant].stack[: len(stack)] == stack
            if ran_inside:
                timeline.reassign(number, site.number)
        timeline.provisional.clear()

    def _starts_forward(self, thread: ThreadState) -> bool:
        """Return whether an op that made an autograd node outside any module begins a forward pass."""
        # Building a model may make nodes too.
        is_building = thread.phase is Phase.SETUP and (not self._log.plan.infers_steps or self._names.any_built)
        return not is_building and not thread.loading and torch.is_grad_enabled()

    def view(self, name: str, thread: ThreadState, frame: FrameType | None) -> None:
        """Let a view op claim its autograd node. The view is no event, but its backward may be one."""
        if thread.backward:
            node = current_node()
            if type(node) is ACCUMULATE:
                thread.leaves[id(node.variable)] = node.variable
            if not torch.is_grad_enabled():
                return
        if sequence_number() != thread.timeline().unclaimed:
            self.op(Kind.OP, name, thread, frame)

    def forward_of(self, node: Any, thread: ThreadState) -> LoggedSite | None:
        """Return the site of the forward call that made `node`, and count the thread as pooled if that call was."""
        assert thread.backward is not None
        number = node_number(node)
        timeline = self.timeline_of(node)
        owner = timeline.owner(number) if number < timeline.unclaimed else NO_OWNER
        if len(thread.timelines) > 1 and timeline is self._main_timeline:
            owner = self._owner_in_any_thread(node, number, owner, thread)
        if owner == NO_OWNER:
            thread.pooled = thread.backward.pooled
            return None
        site = self._log.sites[owner]
        thread.pooled = thread.backward.pooled or site.pooled
        return site

    def _owner_in_any_thread(self, node: Any, number: int, main_owner: int, thread: ThreadState) -> int:
        """Return the owner of an unmarked node. A device thread makes such nodes too, for a second derivative."""
        owners = []
        if main_owner != NO_OWNER:
            owners.append(main_owner)
        for timeline in thread.timelines.values():
            if timeline is not self._main_timeline and number < timeline.unclaimed:
                owner = timeline.owner(number)
                if owner != NO_OWNER:
                    owners.append(owner)
        if not owners:
            return NO_OWNER
        if len(owners) > 1:
            # Several threads have used this number, so prefer the op that the node is named after.
            node_name = node.name().lower()
            for owner in owners:
                if node_name.startswith(_backward_name(self._log.sites[owner].op)):
                    return owner
        return owners[0]

    def _in_backward(self, kind: Kind, name: str, thread: ThreadState, frame: FrameType | None) -> LoggedSite:
        """Return the site of an op that runs during a backward pass."""
        backward = thread.backward
        assert backward is not None
        log = self._log
        node = current_node()
        # A module call or Function that has begun since the pass did has a scope, and so a module, of its own.
        belongs_to_node = node is not None and thread.scope is backward.scope
        # Autograd itself runs the op if there is no Python frame, as on a device thread, or only the one that started
        # the engine.
        if belongs_to_node and (frame is None or frame.f_back is backward.scope.frame):
            if type(node) is ACCUMULATE:
                thread.leaves[id(node.variable)] = node.variable
                thread.pooled = backward.pooled
            elif forward := self.forward_of(node, thread):
                site = self._backward_sites.get((forward, name))
                if site is None:
                    site = log.vary(forward, kind=kind, op=name, phase=Phase.BACKWARD, names=())
                    self._backward_sites[forward, name] = site
                return site
            return log.site(kind, name, Phase.BACKWARD, thread, None)

        # Python is running: a hook, a Function's backward, or a checkpoint repeating its forward.
        repeats_forward = torch.is_grad_enabled() and not backward.create_graph
        phase = Phase.FORWARD if repeats_forward else Phase.BACKWARD
        forward = self.forward_of(node, thread) if belongs_to_node else None
        if forward is None:
            return log.site(kind, name, phase, thread, frame)
        return log.site(
            kind,
            name,
            phase,
            thread,
            frame,
            module=forward.module,
            module_type=forward.module_type,
            model=forward.model,
        )


def _nodes_of(result: object) -> list[Any]:
    """Return the autograd node of each tensor in `result`."""
    nodes = []
    with plain_torch():
        tensors: list[Any] = [result]
        if not isinstance(result, torch.Tensor):
            tensors = [tensor for _, tensor in contents(result).tensors]
        for tensor in tensors:
            # Some views refuse to give their `grad_fn` once they have been written.
            with suppress(RuntimeError):
                nodes.append(tensor.grad_fn)
    return nodes


def _backward_name(op: str) -> str:
    """Return how the name of an op's node begins, in lower case: `indexaddbackward` for `aten.index_add_`."""
    short_name = op.rpartition(".")[2]
    return short_name.replace("_", "").lower() + "backward"
