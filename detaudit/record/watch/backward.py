"""Records backward passes: the gradients that cross from one module to another, and those that result."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch

from detaudit.features import LEADERS, SAFE_LEADERS
from detaudit.record import internals
from detaudit.record.device.engine import EngineWaits
from detaudit.record.device.order import now
from detaudit.record.device.streams import Streams
from detaudit.record.internals import ACCUMULATE, node_number
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import BackwardPass, ThreadState
from detaudit.record.log.timeline import NO_OWNER
from detaudit.record.patching import transparent, wrap
from detaudit.record.plain_paths import PlainPaths
from detaudit.record.values.fingerprints import Fingerprints
from detaudit.record.values.measurements import Measurements
from detaudit.record.values.reclaimed import without_reclaimed
from detaudit.record.watch.attribution import Attribution
from detaudit.record.watch.boundaries import Boundaries
from detaudit.record.watch.names import Names
from detaudit.record.watch.results import Results
from detaudit.terms import Phase, Role
from detaudit.trace.notes import Remark
from detaudit.trace.plan import Depth
from detaudit.trace.sites import Kind

# This stands for a leaf tensor among the owners of nodes, which are otherwise site numbers.
_LEAF = -2


class Backward:
    """Wraps autograd's engine. `after` is called after each outermost pass; `optimized` lists trained parameters."""

    def __init__(
        self,
        log: EventLog,
        streams: Streams,
        fingerprints: Fingerprints,
        boundaries: Boundaries,
        attribution: Attribution,
        measurements: Measurements,
        results: Results,
        names: Names,
        after: Callable[[], None],
        optimized: Callable[[], list[torch.Tensor]],
        paths: PlainPaths,
    ) -> None:
        self._log, self._fingerprints, self._boundaries = log, fingerprints, boundaries
        self._attribution, self._measurements, self._results = attribution, measurements, results
        self._names, self._after, self._optimized = names, after, optimized
        self._streams, self._paths = streams, paths
        self._sites: dict[tuple[int, tuple[int, ...]], LoggedSite] = {}
        # With this, torch can tell each autograd thread whose backward pass it works on.
        self._leads = not (LEADERS.missing() or SAFE_LEADERS.missing())
        self._first_root: ThreadState | None = None

    def install(self, undo: ExitStack) -> None:
        wrap(undo, *internals.ENGINE, self._run)
        if self._leads:
            self._log.leader = internals.leader

    @transparent
    def _run(self, original: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = self._log.thread()
        if thread.paused or internals.compiling():
            return original(roots, *args, **kwargs)
        outermost = thread.backward is None and not thread.modules
        with ExitStack() as undo:
            self._begin(undo, thread, roots, args, sys._getframe())
            returned = original(roots, *args, **kwargs)
            if outermost and thread.depth is Depth.OPS and _was_shared(thread):
                thread.leaves = _in_steady_order(thread.leaves, roots)
        if outermost:
            self._end(thread, None if kwargs.get("accumulate_grad") else args, returned, sys._getframe())
        return returned

    def _begin(
        self, undo: ExitStack, thread: ThreadState, roots: Sequence[Any], args: tuple[Any, ...], frame: FrameType
    ) -> None:
        """Put the thread into a backward pass. `args` are the root gradients, retain_graph, create_graph and inputs."""
        context = thread.scope.context
        scope = self._boundaries.scope(thread, frame, context.module, context.module_type)
        undo.callback(setattr, thread, "backward", thread.backward)
        undo.callback(setattr, thread, "phase", thread.phase)
        undo.callback(setattr, thread, "pooled", thread.pooled)
        undo.callback(self._boundaries.leave, thread, scope)
        undo.callback(self._log.in_backward.remove, thread)
        if thread.backward is None:
            thread.leaves.clear()
        self._attribution.before_backward(thread, roots)
        self._log.in_backward.append(thread)
        began = thread.backward.began if thread.backward else now()
        thread.backward = BackwardPass(scope, create_graph=bool(args[2]), pooled=thread.pooled, began=began)
        thread.phase, thread.scope = Phase.BACKWARD, scope
        undo.callback(setattr, thread, "team", thread.team)
        thread.lead_team()
        if self._leads:
            undo.enter_context(internals.leading(thread.root))
        elif self._first_root is None:
            self._first_root = thread.root
        elif self._first_root is not thread.root and (lack := SAFE_LEADERS.lack()):
            self._log.note_once(Remark(text=lack))
        if self._streams.tracks and self._streams.has_second_stream():
            EngineWaits(self._streams, [node for node in _starts(roots) if node is not None]).install(undo)
        self._paths.before_backward(undo, roots)
        if thread.depth is Depth.LAYERS:
            with thread.pause():
                self._hook_graph(undo, thread, roots, args[0])
        elif thread.depth is not Depth.OPS:
            # Any other leaf's gradient matters only through the results that it goes into.
            optimized = self._optimized()
            thread.leaves.update(zip(map(id, optimized), optimized, strict=True) if optimized else _leaves_of(roots))

    def _end(self, thread: ThreadState, args: tuple[Any, ...] | None, returned: Any, frame: FrameType) -> None:
        """Record the gradients as results. `args` is None after `backward`, which leaves them on the leaves."""
        leaves = thread.leaves
        if args is None:
            # Another optimizer's gradients may be left from an earlier pass, and their memory be gone.
            gradients = without_reclaimed([leaf.grad for leaf in leaves.values()])
            pairs = list(zip(leaves.values(), gradients, strict=True))
        else:
            pairs = list(zip(args[3], returned, strict=False))
        named = self._names.by_leaf([(leaf, gradient) for leaf, gradient in pairs if gradient is not None])
        leaves.clear()
        thread.phase = Phase.BACKWARD
        self._results.record(Role.GRADIENT, named, thread, frame)
        thread.phase = Phase.OPTIMIZER
        self._after()

    def _hook_graph(self, undo: ExitStack, thread: ThreadState, roots: Sequence[Any], gradients: Sequence[Any]) -> None:
        """Hook each node that sends a gradient out of the module that made it."""
        timeline_of, leaves = self._attribution.timeline_of, thread.leaves
        handles: list[Any] = []
        undo.callback(lambda: [handle.remove() for handle in handles])
        owners: dict[Any, int] = {}
        # The roots' gradients are sent from outside any module.
        starts = _starts(roots)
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
                        other = timeline_of(target).owner(node_number(target))
                        waiting.append((target, other, target.next_functions))
                    owners[target] = other
                if other != owner:
                    slots, targets = (*slots, slot), (*targets, other)
            if slots:
                site = self._sites.get((owner, targets)) or self._site(thread, owner, targets)
                if node is None:
                    self._send(thread, site, slots, gradients, ())
                else:
                    handles.append(node.register_hook(partial(self._send, thread, site, slots)))

    def _site(self, thread: ThreadState, owner: int, targets: tuple[int, ...]) -> LoggedSite:
        """Return the site for gradients that go from the site numbered `owner` to the sites numbered `targets`."""
        log = self._log
        names = tuple(log.sites[target].module if target >= 0 else None for target in targets)
        base = log.sites[owner] if owner >= 0 else log.site(Kind.EXIT, "", Phase.BACKWARD, thread, None)
        outside = {} if owner >= 0 else {"module": None, "module_type": None, "model": None}
        site = log.vary(base, kind=Kind.GRADIENT, phase=Phase.BACKWARD, names=names, **outside)
        self._sites[owner, targets] = site
        return site

    def _send(
        self, thread: ThreadState, site: LoggedSite, slots: Sequence[int], gradients: Sequence[Any], _: object
    ) -> None:
        """Record the gradients that leave a module. This is a hook on an autograd node."""
        thread = thread.of_this_thread()
        thread.paused += 1
        try:
            tensors = [gradients[slot] for slot in slots]
            values = self._fingerprints.of_all(tensors)
            self._log.emit(site, 0, values, [])
            self._measurements.layer(site, tensors, values)
        finally:
            thread.paused -= 1


def _starts(roots: Sequence[Any]) -> list[Any]:
    """Return the node of each root, or None for a leaf."""
    return [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]


def _leaves_of(roots: Sequence[Any]) -> dict[int, Any]:
    """Return the tensors that get a gradient from these roots, by id."""
    starts = _starts(roots)
    leaves = [root for root, node in zip(roots, starts, strict=True) if node is None]
    nodes = internals.nodes_behind([node for node in starts if node is not None])
    leaves += [node.variable for node in nodes if type(node) is ACCUMULATE]
    return {id(leaf): leaf for leaf in leaves}


def _was_shared(thread: ThreadState) -> bool:
    """Return whether several threads worked on the pass that `thread` started. It does CPU leaves itself."""
    assert thread.team is not None
    start, members = thread.team
    workers = {member for member in members.values() if member.ops > start.ops}
    if any(leaf.is_cpu for leaf in thread.leaves.values()):
        workers.add(thread)
    return len(workers) > 1


def _in_steady_order(leaves: dict[int, Any], roots: Sequence[Any]) -> dict[int, Any]:
    """Return the leaves in an order that does not depend on which thread was faster.

    The order matters because an unnamed leaf is known by its position. Leaves of a nested pass, as a reentrant
    checkpoint makes, are not in the graph. They are sorted by device.
    """
    in_graph = {key: leaf for key, leaf in _leaves_of(roots).items() if key in leaves}
    return in_graph | dict(sorted(leaves.items(), key=lambda item: str(item[1].device)))
