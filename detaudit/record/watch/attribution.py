"""Says which line, module and phase an op belongs to. A backward op belongs to the forward call that made its node.

Autograd numbers its nodes from a counter. Each op claims the numbers given out since the last claim, in its thread's
`Timeline`. In the backward pass, the number of the running node then leads back to the site of that op.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch

from detaudit.record.internals import ACCUMULATE, current_node, node_number, plain_torch, sequence_number
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.marks import Marks
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.log.timeline import NO_OWNER, Timeline
from detaudit.record.watch.names import Names
from detaudit.tensors import contents
from detaudit.terms import Frame, Phase
from detaudit.trace.sites import Kind

_FORWARD = Phase.FORWARD


class Attribution:
    def __init__(self, log: EventLog, names: Names) -> None:
        self._log, self._names = log, names
        self._backward: dict[tuple[LoggedSite, str], LoggedSite] = {}
        self._main = log.thread().timeline()
        self._threaded = False

    @contextmanager
    def marking(self, thread: ThreadState) -> Iterator[None]:
        """Mark the autograd nodes that a thread of the program's makes inside this block."""
        self._threaded = True
        # The key tells this run's marks from those in a graph that an earlier run has left.
        marks = thread.marks = Marks(self._main, thread.timeline(), _nodes_of)
        try:
            yield
        finally:
            marks.settle()
            thread.marks = None

    def before_backward(self, thread: ThreadState, roots: object) -> None:
        """Mark the last node of each thread, since a thread may have handed its result over and be idle."""
        for other in list(self._log.threads.values()) if self._threaded else ():
            if marks := other.marks:
                marks.settle()
        if thread.marks:
            thread.marks.mark(roots, sequence_number())

    def timeline_of(self, node: Any) -> Timeline:
        """Return the timeline of the thread that made `node`."""
        timeline: Timeline = node.metadata.get(self._main, self._main) if self._threaded else self._main
        return timeline

    def op(self, kind: Kind, name: str, thread: ThreadState, frame: FrameType | None) -> LoggedSite:
        """Return the site of an op that is about to run, and let it claim the autograd nodes that are new."""
        timeline, number = thread.timeline(), sequence_number()
        made_node = number != timeline.unclaimed
        takes_over = timeline.provisional and torch.is_grad_enabled()
        thread.ops += 1
        if thread.backward:
            site = self._in_backward(kind, name, thread, frame)
        else:
            if (made_node or takes_over) and thread.phase is not _FORWARD and self._starts_forward(thread):
                thread.phase = _FORWARD
            site = self._log.site(kind, name, thread.phase, thread, frame)
        if takes_over:
            # In a backward pass, a site has the stack of its forward call and not that of the running code.
            self._take_over(timeline, site, self._log.stack(thread.scope, frame) if thread.backward else site.stack)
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
        building = thread.phase is Phase.SETUP and (not self._log.plan.is_script or self._names.any_built)
        return not building and not thread.loading and torch.is_grad_enabled()

    def view(self, name: str, thread: ThreadState, frame: FrameType | None) -> None:
        """Let a view op claim its autograd node. The view is no event, but its backward may be one."""
        if thread.backward:
            if type(node := current_node()) is ACCUMULATE:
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
        if len(thread.timelines) > 1 and timeline is self._main:
            # A device thread makes nodes for a second derivative, and they have no marks.
            others = [t.owner(number) for t in thread.timelines.values() if t is not timeline and number < t.unclaimed]
            known = [each for each in (owner, *others) if each != NO_OWNER]
            if len(known) > 1:
                # Several threads have used this number, so prefer the op that the node is named after.
                name, sites = node.name().lower(), self._log.sites
                known = [each for each in known if name.startswith(f"{_stem(sites[each].op)}backward")] or known
            owner = known[0] if known else NO_OWNER
        site = None if owner == NO_OWNER else self._log.sites[owner]
        thread.pooled = thread.backward.pooled or (site is not None and site.pooled)
        return site

    def _in_backward(self, kind: Kind, name: str, thread: ThreadState, frame: FrameType | None) -> LoggedSite:
        """Return the site of an op that runs during a backward pass."""
        assert thread.backward is not None
        log, scope = self._log, thread.backward.scope
        node = current_node()
        # Autograd itself runs the op if there is no Python frame, as on a device thread, or only the one that started
        # the engine.
        if thread.scope is scope and (frame is None or frame.f_back is scope.frame) and node is not None:
            if type(node) is ACCUMULATE:
                thread.leaves[id(node.variable)], thread.pooled = node.variable, thread.backward.pooled
            elif forward := self.forward_of(node, thread):
                site = self._backward.get((forward, name))
                if site is None:
                    changes = {"kind": kind, "op": name, "phase": Phase.BACKWARD, "names": ()}
                    site = self._backward[forward, name] = log.vary(forward, **changes)
                return site
            return log.site(kind, name, Phase.BACKWARD, thread, None)
        # Python is running: a hook, a Function's backward, or a checkpoint repeating its forward.
        phase = Phase.FORWARD if torch.is_grad_enabled() and not thread.backward.create_graph else Phase.BACKWARD
        if thread.scope is scope and node is not None and (forward := self.forward_of(node, thread)):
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
        return log.site(kind, name, phase, thread, frame)


def _nodes_of(result: object) -> list[Any]:
    nodes = []
    with plain_torch():
        for tensor in [result] if isinstance(result, torch.Tensor) else dict(contents(result).tensors).values():
            # Some views refuse to give their `grad_fn` once they have been written.
            with suppress(RuntimeError):
                nodes.append(tensor.grad_fn)
    return nodes


def _stem(op: str) -> str:
    return op.rpartition(".")[2].replace("_", "").lower()
