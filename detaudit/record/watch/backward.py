"""Records backward passes: the gradients that cross from one module to another, and those that result."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, is_not
from types import FrameType
from typing import Any

import torch

from detaudit.features import LEADERS, SAFE_LEADERS
from detaudit.record import autograd_engine, internals
from detaudit.record.autograd_engine import ACCUMULATE, node_number
from detaudit.record.device.engine import EngineWaits
from detaudit.record.device.order import now
from detaudit.record.device.streams import Streams
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import BackwardPass, Scope, ThreadState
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
from detaudit.trace.sites import Kind

# This stands for a leaf tensor among the owners of nodes, which are otherwise site numbers.
_LEAF = -2
# These are positions among the engine's arguments that follow the roots.
_ROOT_GRADIENTS = 0
_CREATE_GRAPH = 2
_INPUTS = 3
_gradient_of = attrgetter("grad")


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
        self._log = log
        self._streams = streams
        self._fingerprints = fingerprints
        self._boundaries = boundaries
        self._attribution = attribution
        self._measurements = measurements
        self._results = results
        self._names = names
        self._after = after
        self._optimized = optimized
        self._paths = paths
        # The key has the numbers of the site that sends gradients, and of the sites that get them.
        self._sites: dict[tuple[int, tuple[int, ...]], LoggedSite] = {}
        # The leader of an autograd thread is the program's thread whose backward pass it works on.
        self._torch_tells_leader = not LEADERS.missing() and not SAFE_LEADERS.missing()
        self._first_leader: ThreadState | None = None

    def install(self, undo: ExitStack) -> None:
        wrap(undo, *internals.ENGINE, self._run)
        if self._torch_tells_leader:
            self._log.backward_starter = autograd_engine.backward_starter

    @transparent
    def _run(self, original: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = self._log.thread()
        if thread.paused or internals.compiling():
            return original(roots, *args, **kwargs)
        is_outermost = thread.backward is None and not thread.modules
        context = thread.scope.context
        scope = self._boundaries.scope(thread, sys._getframe(), context.module, context.module_type)
        outer = thread.backward, thread.phase, thread.pooled, thread.team
        outer_starter = self._log.backward_starter()
        self._log.in_backward.append(thread)
        try:
            self._begin(thread, scope, roots, bool(args[_CREATE_GRAPH]))
            with ExitStack() as undo:
                self._watch_graph(undo, thread, roots, args[_ROOT_GRADIENTS])
                returned = original(roots, *args, **kwargs)
            if is_outermost and thread.depth.records_ops and _was_shared(thread):
                thread.leaves = _in_steady_order(thread.leaves, roots)
        finally:
            thread.backward, thread.phase, thread.pooled, thread.team = outer
            self._log.in_backward.remove(thread)
            self._boundaries.leave(thread, scope)
            if self._torch_tells_leader:
                autograd_engine.set_backward_starter(outer_starter)
        if is_outermost:
            # `backward` leaves the gradients on the leaves, and `grad` returns them.
            if kwargs.get("accumulate_grad"):
                leaves = list(thread.leaves.values())
                # Another optimizer's gradients may be left from an earlier pass, and their memory be gone.
                gradients = without_reclaimed(list(map(_gradient_of, leaves)))
            else:
                leaves = args[_INPUTS]
                gradients = returned
            self._end(thread, leaves, gradients, sys._getframe())
        return returned

    def _begin(self, thread: ThreadState, scope: Scope, roots: Sequence[Any], create_graph: bool) -> None:
        """Put the thread into a backward pass, and let autograd's threads find its state while they work on that."""
        if thread.backward is None:
            thread.leaves.clear()
        self._attribution.before_backward(thread, roots)
        began = thread.backward.began if thread.backward else now()
        thread.backward = BackwardPass(scope, create_graph, thread.pooled, began)
        thread.phase = Phase.BACKWARD
        thread.scope = scope
        thread.lead_team()
        if self._torch_tells_leader:
            autograd_engine.set_backward_starter(thread.root)
        elif self._first_leader is None:
            self._first_leader = thread.root
        elif self._first_leader is not thread.root:
            # With a second thread that starts passes, an autograd thread's leader is only a guess.
            lack = SAFE_LEADERS.lack()
            if lack:
                self._log.note_once(Remark(text=lack))

    def _watch_graph(
        self, undo: ExitStack, thread: ThreadState, roots: Sequence[Any], root_gradients: Sequence[Any]
    ) -> None:
        """Hook the graph, and find its leaves unless the recorded ops will show them."""
        if self._streams.tracks and self._streams.has_second_stream():
            EngineWaits(self._streams, _nodes_of(roots)).install(undo)
        self._paths.before_backward(undo, roots)
        if thread.depth.records_ops:
            return
        if thread.depth.records_layers:
            with thread.pause():
                self._hook_layers(undo, thread, roots, root_gradients)
        elif parameters := self._optimized():
            # Any other leaf's gradient matters only through the results that it goes into.
            thread.leaves.update(_by_id(parameters))
        else:
            thread.leaves.update(_leaves_of(roots))

    def _end(self, thread: ThreadState, leaves: Sequence[Any], gradients: Sequence[Any], frame: FrameType) -> None:
        """Record the gradients of a finished pass as results. There is one for each leaf, which may be None."""
        are_present = list(map(is_not, gradients, repeat(None)))
        named = self._names.by_leaf(list(compress(leaves, are_present)), list(compress(gradients, are_present)))
        thread.leaves.clear()
        thread.phase = Phase.BACKWARD
        self._results.record(Role.GRADIENT, named, thread, frame)
        thread.phase = Phase.OPTIMIZER
        self._after()

    def _hook_layers(
        self, undo: ExitStack, thread: ThreadState, roots: Sequence[Any], root_gradients: Sequence[Any]
    ) -> None:
        """Walk the graph, note its leaves, and hook each node that sends a gradient out of the module that made it."""
        timeline_of = self._attribution.timeline_of
        leaves = thread.leaves
        leaves.update(_by_id(_leaves_among(roots)))
        handles: list[Any] = []
        undo.callback(_remove_hooks, handles)
        owners: dict[Any, int] = {}
        # The walk starts at no node, since the roots' gradients are sent from outside any module.
        edges_to_roots = [(_node_of(root), 0) for root in roots]
        to_visit: list[tuple[Any, int, Any]] = [(None, NO_OWNER, edges_to_roots)]
        while to_visit:
            node, owner, edges = to_visit.pop()
            # These are the positions of the edges that lead to another owner, and those owners.
            slots: tuple[int, ...] = ()
            receivers: tuple[int, ...] = ()
            for slot, (target, _) in enumerate(edges):
                if target is None:
                    continue
                receiver = owners.get(target)
                if receiver is None:
                    if type(target) is ACCUMULATE:
                        receiver = _LEAF
                        leaf = target.variable
                        leaves[id(leaf)] = leaf
                    else:
                        receiver = timeline_of(target).owner(node_number(target))
                        to_visit.append((target, receiver, target.next_functions))
                    owners[target] = receiver
                if receiver != owner:
                    slots += (slot,)
                    receivers += (receiver,)
            if not slots:
                continue
            site = self._sites.get((owner, receivers))
            if site is None:
                site = self._new_site(thread, owner, receivers)
                self._sites[owner, receivers] = site
            if node is None:
                self._send(thread, site, slots, root_gradients, ())
            else:
                handles.append(node.register_hook(partial(self._send, thread, site, slots)))

    def _new_site(self, thread: ThreadState, owner: int, receivers: tuple[int, ...]) -> LoggedSite:
        """Return the site for gradients that go from the site numbered `owner` to the sites numbered `receivers`."""
        log = self._log
        names = tuple(map(self._module_of, receivers))
        if owner != NO_OWNER:
            return log.vary(log.sites[owner], kind=Kind.GRADIENT, phase=Phase.BACKWARD, names=names)
        here = log.site(Kind.EXIT, "", Phase.BACKWARD, thread, None)
        return log.vary(
            here, kind=Kind.GRADIENT, phase=Phase.BACKWARD, names=names, module=None, module_type=None, model=None
        )

    def _module_of(self, owner: int) -> str | None:
        if owner in (NO_OWNER, _LEAF):
            return None
        return self._log.sites[owner].module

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


def _remove_hooks(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


def _node_of(root: Any) -> Any:
    """Return the node of a root, which is a tensor or an edge of the graph. A leaf has None."""
    if isinstance(root, torch.Tensor):
        return root.grad_fn
    return root.node


def _nodes_of(roots: Sequence[Any]) -> list[Any]:
    return [node for node in map(_node_of, roots) if node is not None]


def _leaves_among(roots: Sequence[Any]) -> list[Any]:
    return [root for root in roots if _node_of(root) is None]


def _by_id(tensors: list[Any]) -> dict[int, Any]:
    return dict(zip(map(id, tensors), tensors, strict=True))


def _leaves_of(roots: Sequence[Any]) -> dict[int, Any]:
    """Return the tensors that get a gradient from these roots, by id."""
    leaves = _leaves_among(roots)
    nodes = autograd_engine.nodes_behind(_nodes_of(roots))
    leaves += [node.variable for node in nodes if type(node) is ACCUMULATE]
    return _by_id(leaves)


def _was_shared(thread: ThreadState) -> bool:
    """Return whether several threads worked on the pass that `thread` started."""
    assert thread.team is not None
    start, members = thread.team
    workers = {member for member in members.values() if member.ops > start.ops}
    # The thread that starts a pass does the work for CPU leaves itself.
    if any(leaf.is_cpu for leaf in thread.leaves.values()):
        workers.add(thread)
    return len(workers) > 1


def _in_steady_order(leaves: dict[int, Any], roots: Sequence[Any]) -> dict[int, Any]:
    """Return the leaves in an order that does not depend on which thread was faster.

    The order matters because an unnamed leaf is known by its position. Leaves of a nested pass, as a reentrant
    checkpoint makes, are not in the graph. They are sorted by device.
    """
    in_graph = {key: leaf for key, leaf in _leaves_of(roots).items() if key in leaves}
    by_device = sorted(leaves.values(), key=lambda leaf: str(leaf.device))
    return in_graph | _by_id(by_device)
