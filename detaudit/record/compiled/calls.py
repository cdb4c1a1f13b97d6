"""Records each call of a torch.compile graph: as one event, or from inside if the plan asks for that."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from detaudit.features import COMPILED, INSIDE
from detaudit.record import internals
from detaudit.record.compiled.callers import Caller, caller_of
from detaudit.record.compiled.inside import GraphCall, Inside
from detaudit.record.compiled.listing import Listing, listing_of
from detaudit.record.compiled.provenance import Provenance, recompile_unless
from detaudit.record.compiled.traits import code_of, traits_of
from detaudit.record.device.order import now
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import Work, span_of
from detaudit.record.intervene.provoke import CALLS_TO_PROVOKE
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import hook, when_imported, wrap
from detaudit.record.random.torch_generators import TorchGenerators
from detaudit.record.signatures import tensors_in
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.record.watch.ops import Ops
from detaudit.terms import GRAPH, Phase
from detaudit.trace.notes import NotCompared
from detaudit.trace.plan import Depth, ForecastRun, HoldKind
from detaudit.trace.sites import Kind

Tensors = list[torch.Tensor]


class GraphCalls:
    def __init__(
        self,
        log: EventLog,
        fingerprints: Fingerprints,
        generators: TorchGenerators,
        streams: Streams,
        ops: Ops,
        inside: Inside,
    ) -> None:
        self._log, self._fingerprints, self._generators = log, fingerprints, generators
        self._streams, self._ops, self._inside = streams, ops, inside
        self._calls: Counter[int] = Counter()
        self._looks_inside = log.plan.has_hold(HoldKind.INSIDE)
        self._held = {hold.place for hold in log.plan.holds if hold.kind is not HoldKind.WAIT}
        self._listings: dict[str, Listing | None] = {}
        self._callers: weakref.WeakKeyDictionary[Any, Caller | None] = weakref.WeakKeyDictionary()  # by autograd node

    def install(self, undo: ExitStack) -> None:
        if COMPILED.missing():
            wrap(undo, torch, "compile", self._refuse)
        else:
            internals.hide_from_dynamo()
        when_imported(undo, "torch._inductor.compile_fx", lambda _: self._log.need(COMPILED))
        hook(undo, "torch._inductor.output_code", "CompiledFxGraph.__call__", self._call)
        recompile_unless(marked=self._looks_inside)
        if self._looks_inside:
            Provenance(self._log).install(undo)
            wrap(undo, torch.autograd.function.FunctionCtx, "save_for_backward", self._keep_caller)

    def _refuse(self, *args: object, **kwargs: object) -> None:
        self._log.need(COMPILED)

    def _keep_caller(self, original: Callable[..., None], node: object, /, *tensors: object) -> None:
        """By the backward pass, the compiled function has returned."""
        if type(node).__name__ == "CompiledFunctionBackward":
            self._callers[node] = caller_of(sys._getframe())
        original(node, *tensors)

    def _call(self, original: Callable[..., Any], graph: Any, inputs: list[Any], /) -> Any:
        thread = self._log.thread()
        if thread.paused or internals.compiling():
            return original(graph, inputs)
        if thread.depth is not Depth.OPS:
            with thread.pause(), internals.modes_off():
                return self._run(original, graph, inputs)
        site = self._ops.attribution.op(Kind.COMPILED, GRAPH, thread, sys._getframe())
        # The call empties `inputs`. No other may be kept: CUDA graph trees share out memory by what is still alive.
        written = tensors_in(inputs[index] for index in graph.mutated_input_idxs if index < len(inputs))
        with thread.pause(), internals.modes_off():
            work = self._queue(graph, site, tensors_in(inputs), written)
            if work in self._streams.delayed and not traits_of(graph).graphed:
                original = partial(self._without_old_values, original, work)
            if not (listing := self._listing(graph, site)):
                return self._whole(original, graph, inputs, written, site, thread, work)
        call = GraphCall(site, graph.cache_key, listing, self._caller(site), thread)
        result = self._inside.run(call, partial(original, graph), inputs)
        with thread.pause():
            self._queued(work, written + tensors_in([result]))
        return result

    def _queue(self, graph: Any, site: LoggedSite, read: Tensors, written: Tensors) -> Work | None:
        """Check for missing waits, with the graph as one piece of work on the caller's stream."""
        if self._streams.backend is None or traits_of(graph).picks_streams:
            return None
        if (name := self._streams.backend.name) not in graph.device_types:
            return self._ops.races.before(site, read, written)
        # Whether the host or a copy uses a tensor of the host's cannot be told from outside.
        read, written = ([tensor for tensor in tensors if not tensor.is_cpu] for tensors in (read, written))
        return self._ops.races.before(site, read, written, torch.device(name))

    def _without_old_values(self, original: Callable[..., Any], work: Work, graph: Any, inputs: list[Any]) -> Any:
        """Run a delayed graph, with outputs in which a read that comes too soon cannot find the right values by chance.

        An output that shares its memory with an input or with another output stays as it is.
        """
        owners = Counter(span.storage for span in map(span_of, tensors_in(inputs)) if span)
        result = original(graph, inputs)
        owners.update(span.storage for span in map(span_of, tensors_in([result])) if span)

        def late(output: Any) -> Any:
            span = span_of(output) if isinstance(output, torch.Tensor) else None
            if span is None or owners[span.storage] > 1 or output.is_cpu:
                return output
            copy = self._ops.races.delays.late_copy(work, output, like=output)
            has_same_strides = copy is not None and copy.stride() == output.stride()  # Later graphs assert them.
            return copy if has_same_strides else output

        with self._log.thread().pause(), internals.modes_off():
            return type(result)(map(late, result)) if isinstance(result, list | tuple) else late(result)

    def _queued(self, work: Work | None, made: Tensors) -> None:
        if work:
            work.time = now()  # a wait during the call does not cover what was queued after it
            late = [tensor for tensor in made if not tensor.is_cpu or internals.is_pinned(tensor)]
            self._ops.races.after(work, late, (), copies=any(tensor.is_cpu for tensor in late))

    def _listing(self, graph: Any, site: LoggedSite) -> Listing | None:
        """The graph's lines, if this call is to be recorded from inside. A hold on the whole graph needs its event."""
        if not self._looks_inside or site.place in self._held or traits_of(graph).picks_streams:
            return None
        if graph.cache_key not in self._listings:
            self._listings[graph.cache_key] = None if INSIDE.missing() else listing_of(code_of(graph))
        return self._listings[graph.cache_key]

    def _caller(self, site: LoggedSite) -> Caller | None:
        if site.phase is not Phase.BACKWARD:
            return caller_of(sys._getframe())
        node = internals.current_node()
        return self._callers.get(node) if type(node).__name__ == "CompiledFunctionBackward" else None

    def _whole(
        self,
        original: Callable[..., Any],
        graph: Any,
        inputs: list[Any],
        written: Tensors,
        site: LoggedSite,
        thread: ThreadState,
        work: Work | None,
    ) -> Any:
        """Record a graph as one event, with no mode on, so that its own races stay as they are.

        All is done before and after the call, since Inductor may warm up or capture a CUDA graph during it.
        """
        values = self._fingerprints.of_all(tensors_in(inputs))
        draw = self._generators.before(site, tuple(tensors_in(inputs)), {})
        if (capture := self._streams.capturing()) and traits_of(graph).draws:
            capture.draws.append((site, None))
        if isinstance(self._log.plan.kind, ForecastRun):
            self._log.note_once(NotCompared(text="the forecast does not look inside torch.compile graphs"))
        result = self._run(original, graph, inputs)
        made = written + tensors_in([result])
        self._queued(work, made)
        states = self._generators.after(draw, thread) if draw else None
        site, values = (states.site, [*values, states.before]) if states else (site, values)
        which = digest(site.place) if site.pin else 0  # two graphs may be given the same inputs
        result, made = self._ops.hold(site, thread, which, values, result, made)
        outputs = self._fingerprints.of_all(made)
        self._log.emit(site, 0, values, [*outputs, states.after] if states else outputs)
        return result

    def _run(self, original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        """Run a graph. One with atomic adds is repeated, as an op that is known to race is."""
        traits = traits_of(graph)
        if traits.graphed:
            with self._streams.left_alone():
                return original(graph, inputs)
        if not (self._ops.provokes and traits.worth_repeating and self._streams.may_wait()):
            return original(graph, inputs)
        self._calls[id(graph)] += 1
        if self._calls[id(graph)] > CALLS_TO_PROVOKE:
            return original(graph, inputs)
        kept = internals.copies(inputs)  # a graph may write over any of its inputs
        result = original(graph, inputs)
        self._ops.repeater.prefer_other(
            lambda: tensors_in([original(graph, internals.copies(kept))]), tensors_in([result])
        )
        return result
