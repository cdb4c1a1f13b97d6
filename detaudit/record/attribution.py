"""Says which line, module and phase an op belongs to. A backward op belongs to the forward call that made it."""

from types import FrameType
from typing import Any

import torch

from detaudit.record.internals import ACCUMULATE, current_node, node_number, sequence_number
from detaudit.record.journal import Journal, Lane, Mark
from detaudit.record.names import Names
from detaudit.record.timeline import NO_OWNER
from detaudit.report.model import Phase
from detaudit.trace.events import Kind

_FORWARD = Phase.FORWARD


class Attribution:
    def __init__(self, journal: Journal, names: Names) -> None:
        self._journal, self._names = journal, names
        self._backward: dict[tuple[Mark, str], Mark] = {}
        self.leaves: dict[int, torch.Tensor] = {}  # those that got a gradient in this backward pass

    def op(self, kind: Kind, name: str, lane: Lane, frame: FrameType | None) -> Mark:
        timeline, number = lane.timeline(), sequence_number()
        made_node = number != timeline.unclaimed
        if lane.backward:
            mark = self._in_backward(kind, name, lane, frame)
        else:
            if made_node and lane.phase is not _FORWARD and self._starts_forward(lane):
                lane.phase = _FORWARD
            mark = self._journal.mark(kind, name, lane.phase, lane, frame)
        if made_node:
            timeline.claim(timeline.unclaimed, mark.number)
            timeline.unclaimed = number
        return mark

    def _starts_forward(self, lane: Lane) -> bool:
        """Outside modules, making a node is the only sign of a forward pass. Building a model may make some too."""
        building = lane.phase is Phase.SETUP and (not self._journal.plan.script or self._names.any_built)
        return not building and not lane.loading and torch.is_grad_enabled()

    def view(self, name: str, lane: Lane, frame: FrameType | None) -> None:
        """A view is no event, but its backward may be."""
        if lane.backward:
            if type(node := current_node()) is ACCUMULATE:
                self.leaves[id(node.variable)] = node.variable
            if not torch.is_grad_enabled():
                return
        if sequence_number() != lane.timeline().unclaimed:
            self.op(Kind.OP, name, lane, frame)

    def forward_of(self, node: Any, lane: Lane) -> Mark | None:
        """The mark of the forward call that made `node`."""
        number = node_number(node)
        assert lane.backward is not None
        timeline = lane.backward[2]
        owner = timeline.owner(number) if number < timeline.unclaimed else NO_OWNER
        if len(lane.timelines) > 1:
            # Each thread numbers its own nodes, and a device thread makes some for a second derivative.
            others = [t.owner(number) for t in lane.timelines.values() if t is not timeline and number < t.unclaimed]
            known = [each for each in (owner, *others) if each != NO_OWNER]
            if len(known) > 1:
                name, marks = node.name().lower(), self._journal.marks
                known = [each for each in known if name.startswith(f"{_stem(marks[each].site.op)}backward")] or known
            owner = known[0] if known else NO_OWNER
        return None if owner == NO_OWNER else self._journal.marks[owner]

    def _in_backward(self, kind: Kind, name: str, lane: Lane, frame: FrameType | None) -> Mark:
        assert lane.backward is not None
        journal, (scope, create_graph, _) = self._journal, lane.backward
        node = current_node()
        # On a device thread there is no Python frame; on the caller's thread it is the one that started the engine.
        if lane.scope is scope and (frame is None or frame.f_back is scope.frame) and node is not None:
            if type(node) is ACCUMULATE:
                self.leaves[id(node.variable)] = node.variable
            elif forward := self.forward_of(node, lane):
                mark = self._backward.get((forward, name))
                if mark is None:
                    changes = {"kind": kind, "op": name, "phase": Phase.BACKWARD, "names": ()}
                    mark = self._backward[forward, name] = journal.vary(forward, **changes)
                return mark
            return journal.mark(kind, name, Phase.BACKWARD, lane, None)
        # Python is running: a hook, a Function's backward, or a checkpoint repeating its forward.
        phase = Phase.FORWARD if torch.is_grad_enabled() and not create_graph else Phase.BACKWARD
        if lane.scope is scope and node is not None and (forward := self.forward_of(node, lane)):
            site = forward.site
            return journal.mark(
                kind, name, phase, lane, frame, module=site.module, module_type=site.module_type, model=site.model
            )
        return journal.mark(kind, name, phase, lane, frame)


def _stem(op: str) -> str:
    return op.rpartition(".")[2].replace("_", "").lower()
