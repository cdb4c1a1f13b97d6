"""Records each call of a torch.compile graph: as one event, or from inside if the plan asks for that."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.compiled.callers import Caller, caller_of
from detaudit.record.compiled.inside import GraphCall, Inside
from detaudit.record.compiled.listing import Listing, listing_of
from detaudit.record.compiled.provenance import Provenance
from detaudit.record.intervene.provoke import CALLS_TO_PROVOKE
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import wrap
from detaudit.record.random.torch_generators import TorchGenerators
from detaudit.record.signatures import tensors_in
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.record.watch.ops import Ops
from detaudit.terms import GRAPH, Phase
from detaudit.trace.notes import NotCompared
from detaudit.trace.plan import Depth, ForecastRun, HoldKind
from detaudit.trace.sites import Kind


class GraphCalls:
    def __init__(
        self, log: EventLog, fingerprints: Fingerprints, generators: TorchGenerators, ops: Ops, inside: Inside
    ) -> None:
        self._log, self._fingerprints, self._generators = log, fingerprints, generators
        self._ops, self._inside = ops, inside
        self._calls: Counter[int] = Counter()
        self._looks_inside = log.plan.has_hold(HoldKind.INSIDE)
        self._held = {hold.place for hold in log.plan.holds}
        self._listings: dict[str, Listing | None] = {}
        self._callers: weakref.WeakKeyDictionary[Any, Caller | None] = weakref.WeakKeyDictionary()  # by autograd node

    def install(self, undo: ExitStack) -> None:
        internals.watch_compiled_graphs(undo, self._call)
        if self._looks_inside:
            Provenance(self._log).install(undo)
            wrap(undo, torch.autograd.function.FunctionCtx, "save_for_backward", self._keep_caller)

    def _keep_caller(self, original: Callable[..., None], node: object, /, *tensors: object) -> None:
        """By the backward pass, the compiled function has returned."""
        if type(node).__name__ == "CompiledFunctionBackward":
            self._callers[node] = caller_of(sys._getframe())
        original(node, *tensors)

    def _call(self, original: Callable[..., Any], graph: Any, inputs: list[Any], /) -> Any:
        thread = self._log.thread()
        if thread.paused or internals.compiling():
            return original(graph, inputs)
        if self._log.plan.depth is not Depth.OPS:
            with thread.pause(), internals.modes_off():
                return self._run(original, graph, inputs)
        site = self._ops.attribution.op(Kind.COMPILED, GRAPH, thread, sys._getframe())
        if listing := self._listing(graph, site):
            call = GraphCall(site, graph.cache_key, listing, self._caller(site), thread)
            return self._inside.run(call, partial(original, graph), inputs)
        with thread.pause(), internals.modes_off():
            return self._whole(original, graph, inputs, site, thread)

    def _listing(self, graph: Any, site: LoggedSite) -> Listing | None:
        """The graph's lines, if this call is to be recorded from inside. A hold on the whole graph needs its event."""
        if not self._looks_inside or site.place in self._held or internals.capturing():
            return None
        if graph.cache_key not in self._listings:
            self._listings[graph.cache_key] = listing_of(getattr(graph, "source_code", None) or "")
        return self._listings[graph.cache_key]

    def _caller(self, site: LoggedSite) -> Caller | None:
        if site.phase is not Phase.BACKWARD:
            return caller_of(sys._getframe())
        node = internals.current_node()
        return self._callers.get(node) if type(node).__name__ == "CompiledFunctionBackward" else None

    def _whole(
        self, original: Callable[..., Any], graph: Any, inputs: list[Any], site: LoggedSite, thread: ThreadState
    ) -> Any:
        """Record a graph as one event, with no mode on, so that its own races stay as they are.

        All is done before and after the call, since Inductor may warm up or capture a CUDA graph during it.
        """
        tensors = tensors_in(inputs)  # the call empties `inputs`
        written = tensors_in(inputs[index] for index in graph.mutated_input_idxs if index < len(inputs))
        values = self._fingerprints.of_all(tensors)
        draw = self._generators.before(site, tuple(tensors), {})
        del tensors  # CUDA graph trees share out their memory by which tensors are still alive
        if isinstance(self._log.plan.kind, ForecastRun):
            self._log.note_once(NotCompared(text="the forecast does not look inside torch.compile graphs"))
        result = self._run(original, graph, inputs)
        states = self._generators.after(draw, thread) if draw else None
        site, values = (states.site, [*values, states.before]) if states else (site, values)
        which = digest(site.place) if site.pin else 0  # two graphs may be given the same inputs
        result, made = self._ops.hold(site, thread, which, values, result, written + tensors_in([result]))
        outputs = self._fingerprints.of_all(made)
        self._log.emit(site, 0, values, [*outputs, states.after] if states else outputs)
        return result

    def _run(self, original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        """Run a graph. One with atomic adds is repeated, as an op that is known to race is."""
        self._calls[id(graph)] += 1
        wanted = self._ops.provokes and self._calls[id(graph)] <= CALLS_TO_PROVOKE
        if not wanted or not internals.may_repeat_racy_graph(graph):
            return original(graph, inputs)
        kept = internals.copies(inputs)  # a graph may write over any of its inputs
        result = original(graph, inputs)
        self._ops.repeater.prefer_other(
            lambda: tensors_in([original(graph, internals.copies(kept))]), tensors_in([result])
        )
        return result
