"""Records backward passes: the gradients that cross from one module to another, and those that result."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.attribution import ACCUMULATE, Attribution
from detaudit.record.boundaries import Boundaries
from detaudit.record.fingerprints import Fingerprints
from detaudit.record.journal import Journal, Lane, Mark
from detaudit.record.keeper import Keeper
from detaudit.record.modules import NO_OWNER
from detaudit.record.patching import transparent, wrap
from detaudit.record.plan import Depth
from detaudit.record.results import Results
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
        name_of: Callable[[torch.Tensor], str | None],
        after: Callable[[], None],
    ) -> None:
        self._journal, self._fingerprints, self._boundaries = journal, fingerprints, boundaries
        self._attribution, self._keeper, self._results = attribution, keeper, results
        self._name_of, self._after = name_of, after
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
            self._end(lane, roots, None if kwargs.get("accumulate_grad") else args, returned, sys._getframe())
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
        if self._journal.plan.depth is Depth.LAYERS:
            with lane.quietly():
                self._hook_graph(undo, lane, roots, args[0])

    def _end(
        self, lane: Lane, roots: Sequence[Any], args: tuple[Any, ...] | None, returned: Any, frame: FrameType
    ) -> None:
        """`args` is None after `backward`, which leaves its gradients on the leaves."""
        leaves = self._attribution.leaves
        if args is None:
            pairs = [(leaf, leaf.grad) for leaf in leaves.values()]
        else:
            pairs = list(zip(args[3], returned, strict=False))
        named = [
            (self._name_of(leaf) or f"#{index}", gradient)
            for index, (leaf, gradient) in enumerate(pairs)
            if gradient is not None
        ]
        leaves.clear()
        lane.phase = Phase.BACKWARD
        self._results.record("gradient", sorted(named, key=lambda pair: pair[0]), lane, frame)
        lane.phase = Phase.OPTIMIZER
        self._after()

    def _hook_graph(self, undo: ExitStack, lane: Lane, roots: Sequence[Any], gradients: Sequence[Any]) -> None:
        """Hook each node that sends a gradient out of the module that made it."""
        owner_of, leaves = lane.timeline().owner, self._attribution.leaves
        handles: list[Any] = []
        undo.callback(lambda: [handle.remove() for handle in handles])
        owners: dict[Any, int] = {}
        waiting = []

        def visit(node: Any) -> int:
            if type(node).__name__ == ACCUMULATE:
                leaves[id(node.variable)] = node.variable
                owner = _LEAF
            else:
                known = owner_of(internals.node_number(node))
                owner = NO_OWNER if known is None else known
                waiting.append(node)
            owners[node] = owner
            return owner

        starts = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
        leaves.update((id(root), root) for root, node in zip(roots, starts, strict=True) if node is None)
        first = tuple(_LEAF if node is None else owners[node] if node in owners else visit(node) for node in starts)
        self._send(lane, self._mark(lane, NO_OWNER, first), range(len(first)), gradients, ())
        while waiting:
            node = waiting.pop()
            owner, slots, targets = owners[node], [], []
            for slot, (target, _) in enumerate(node.next_functions):
                if target is not None:
                    other = owners[target] if target in owners else visit(target)
                    if other != owner:
                        slots.append(slot)
                        targets.append(other)
            if slots:
                mark = self._marks.get((owner, tuple(targets))) or self._mark(lane, owner, tuple(targets))
                handles.append(node.register_hook(partial(self._send, lane, mark, slots)))

    def _mark(self, lane: Lane, owner: int, targets: tuple[int, ...]) -> Mark:
        journal = self._journal
        names = tuple(journal.marks[target].site.module if target >= 0 else None for target in targets)
        base = journal.marks[owner] if owner >= 0 else journal.mark(Kind.EXIT, "", Phase.BACKWARD, lane, None)
        outside = {} if owner >= 0 else {"module": None, "module_type": None}
        mark = journal.vary(base, kind=Kind.GRADIENT, phase=Phase.BACKWARD, names=names, **outside)
        self._marks[owner, targets] = mark
        return mark

    def _send(self, lane: Lane, mark: Mark, slots: Sequence[int], gradients: Sequence[Any], _: object) -> None:
        lane.quiet += 1
        try:
            tensors = [gradients[slot] for slot in slots]
            values = [(0, 0, 0, 0) if tensor is None else self._fingerprints.of(tensor) for tensor in tensors]
            self._journal.emit(mark, 0, values, [])
            self._keeper.layer(mark, tensors, values)
        finally:
            lane.quiet -= 1
