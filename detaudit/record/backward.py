"""Records backward passes: the gradients that cross from one module to another, and those that result."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.attribution import Attribution
from detaudit.record.boundaries import Boundaries
from detaudit.record.fingerprints import Fingerprints
from detaudit.record.internals import ACCUMULATE, node_number
from detaudit.record.journal import Journal, Lane, Mark
from detaudit.record.keeper import Keeper
from detaudit.record.names import Names
from detaudit.record.patching import transparent, wrap
from detaudit.record.plan import Depth
from detaudit.record.results import Results
from detaudit.record.timeline import NO_OWNER
from detaudit.report.model import Phase
from detaudit.trace.events import Kind

_LEAF = -2


class Backward:
    def __init__(
        self,
        journal: Journal,
        fingerprints: Fingerprints,
        boundaries: Boundaries,
        attribution: Attribution,
        keeper: Keeper,
        results: Results,
        names: Names,
        after: Callable[[], None],
    ) -> None:
        self._journal, self._fingerprints, self._boundaries = journal, fingerprints, boundaries
        self._attribution, self._keeper, self._results = attribution, keeper, results
        self._names, self._after = names, after
        self._marks: dict[tuple[int, tuple[int, ...]], Mark] = {}

    def install(self, undo: ExitStack) -> None:
        wrap(undo, *internals.ENGINE, self._run)

    @transparent
    def _run(self, original: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        lane = self._journal.lane()
        if lane.quiet or internals.compiling():
            return original(roots, *args, **kwargs)
        outermost = lane.backward is None and not lane.modules
        with ExitStack() as undo:
            self._begin(undo, lane, roots, args, sys._getframe())
            returned = original(roots, *args, **kwargs)
        if outermost:
            self._end(lane, None if kwargs.get("accumulate_grad") else args, returned, sys._getframe())
        return returned

    def _begin(
        self, undo: ExitStack, lane: Lane, roots: Sequence[Any], args: tuple[Any, ...], frame: FrameType
    ) -> None:
        """`args` are the engine's: root gradients, retain_graph, create_graph, inputs."""
        context = lane.scope.context
        scope = self._boundaries.scope(lane, frame, context.module, context.module_type)
        undo.callback(setattr, lane, "backward", lane.backward)
        undo.callback(setattr, lane, "phase", lane.phase)
        undo.callback(self._boundaries.leave, lane, scope)
        undo.callback(self._journal.in_backward.remove, lane)
        if lane.backward is None:
            self._attribution.leaves.clear()
        self._journal.in_backward.append(lane)
        lane.backward, lane.phase, lane.scope = (scope, bool(args[2]), lane.timeline()), Phase.BACKWARD, scope
        undo.callback(setattr, lane, "team", lane.team)
        lane.lead_team()
        if self._journal.plan.depth is Depth.LAYERS:
            with lane.quietly():
                self._hook_graph(undo, lane, roots, args[0])

    def _end(self, lane: Lane, args: tuple[Any, ...] | None, returned: Any, frame: FrameType) -> None:
        """`args` is None after `backward`, which leaves its gradients on the leaves."""
        leaves = self._attribution.leaves
        if args is None:
            pairs = [(leaf, leaf.grad) for leaf in leaves.values()]
        else:
            pairs = list(zip(args[3], returned, strict=False))
        named = self._names.by_leaf([(leaf, gradient) for leaf, gradient in pairs if gradient is not None])
        leaves.clear()
        lane.phase = Phase.BACKWARD
        self._results.record("gradient", named, lane, frame)
        lane.phase = Phase.OPTIMIZER
        self._after()

    def _hook_graph(self, undo: ExitStack, lane: Lane, roots: Sequence[Any], gradients: Sequence[Any]) -> None:
        """Hook each node that sends a gradient out of the module that made it."""
        owner_of, leaves = lane.timeline().owner, self._attribution.leaves
        handles: list[Any] = []
        undo.callback(lambda: [handle.remove() for handle in handles])
        owners: dict[Any, int] = {}
        # The roots' gradients are sent from outside any module.
        starts = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
        leaves.update((id(root), root) for root, node in zip(roots, starts, strict=True) if node is None)
        waiting: list[tuple[Any, int, Any]] = [(None, NO_OWNER, [(start, 0) for start in starts])]
        while waiting:
            node, owner, edges = waiting.pop()
            slots: tuple[int, ...] = ()
            targets: tuple[int, ...] = ()
            for slot, (target, _) in enumerate(edges):
                if target is None:
                    continue
                other = owners.get(target)
                if other is None:
                    if type(target) is ACCUMULATE:
                        leaf, other = target.variable, _LEAF
                        leaves[id(leaf)] = leaf
                    else:
                        other = owner_of(node_number(target))
                        waiting.append((target, other, target.next_functions))
                    owners[target] = other
                if other != owner:
                    slots, targets = (*slots, slot), (*targets, other)
            if slots:
                mark = self._marks.get((owner, targets)) or self._mark(lane, owner, targets)
                if node is None:
                    self._send(lane, mark, slots, gradients, ())
                else:
                    handles.append(node.register_hook(partial(self._send, lane, mark, slots)))

    def _mark(self, lane: Lane, owner: int, targets: tuple[int, ...]) -> Mark:
        journal = self._journal
        names = tuple(journal.marks[target].site.module if target >= 0 else None for target in targets)
        base = journal.marks[owner] if owner >= 0 else journal.mark(Kind.EXIT, "", Phase.BACKWARD, lane, None)
        outside = {} if owner >= 0 else {"module": None, "module_type": None, "model": None}
        mark = journal.vary(base, kind=Kind.GRADIENT, phase=Phase.BACKWARD, names=names, **outside)
        self._marks[owner, targets] = mark
        return mark

    def _send(self, lane: Lane, mark: Mark, slots: Sequence[int], gradients: Sequence[Any], _: object) -> None:
        lane = lane.of_this_thread()
        lane.quiet += 1
        try:
            tensors = [gradients[slot] for slot in slots]
            values = self._fingerprints.of_all(tensors)
            self._journal.emit(mark, 0, values, [])
            self._keeper.layer(mark, tensors, values)
        finally:
            lane.quiet -= 1
