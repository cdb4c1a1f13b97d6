"""Records each call of a torch.compile graph: as one event, or from inside if the plan asks for that."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from detaudit.features import COMPILED, INSIDE
from detaudit.record import internals
from detaudit.record.compiled.callers import Callers
from detaudit.record.compiled.generated_code import GeneratedCode, parse_generated_code
from detaudit.record.compiled.hiding import hide_from_dynamo
from detaudit.record.compiled.inside import GraphCall, Inside
from detaudit.record.compiled.provenance import Provenance, recompile_unless
from detaudit.record.compiled.repeats import GraphRepeater
from detaudit.record.compiled.scratch import scratch_values, with_scratch_values, without_scratch
from detaudit.record.compiled.traits import code_of, traits_of
from detaudit.record.compiled.trees import GraphTrees
from detaudit.record.device.order import now
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import Work, span_of, spans_of
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import hook, when_imported, wrap
from detaudit.record.random.torch_generators import TorchGenerators
from detaudit.record.signatures import tensors_in
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.record.values.reclaimed import TREES_MODULE
from detaudit.record.watch.ops import Ops
from detaudit.terms import GRAPH
from detaudit.trace.notes import NotCompared
from detaudit.trace.plan import ForecastRun, HoldKind
from detaudit.trace.sites import Kind

Tensors = list[torch.Tensor]
# These holds add a wait, and do not need the graph's event.
_WAIT_HOLDS = (HoldKind.WAIT, HoldKind.FINISH)


class GraphCalls:
    """Wraps the call of each graph that Inductor has compiled."""

    def __init__(
        self,
        log: EventLog,
        fingerprints: Fingerprints,
        generators: TorchGenerators,
        streams: Streams,
        ops: Ops,
        inside: Inside,
    ) -> None:
        self._log = log
        self._fingerprints = fingerprints
        self._generators = generators
        self._streams = streams
        self._ops = ops
        self._inside = inside
        self._looks_inside = log.plan.has_hold(HoldKind.INSIDE)
        self._held_places = {hold.place for hold in log.plan.holds if hold.kind not in _WAIT_HOLDS}
        # The key is the graph's cache key. None means that its code cannot be followed.
        self._parsed_code: dict[str, GeneratedCode | None] = {}
        self._callers = Callers()
        self._repeater = GraphRepeater(log, streams, ops)
        self._trees = GraphTrees(log, streams, ops.attribution, inside, self._callers)

    def install(self, undo: ExitStack) -> None:
        if COMPILED.missing():
            wrap(undo, torch, "compile", self._refuse)
        else:
            hide_from_dynamo()
        when_imported(undo, "torch._inductor.compile_fx", lambda _: self._log.need(COMPILED))
        hook(undo, "torch._inductor.output_code", "CompiledFxGraph.__call__", self._call)
        recompile_unless(annotated=self._looks_inside)
        if self._looks_inside:
            Provenance(self._log).install(undo)
            self._callers.install(undo)
        elif self._log.plan.records_ops:
            when_imported(undo, TREES_MODULE, lambda _: self._callers.install(undo))
        self._trees.install(undo)

    def _refuse(self, *args: object, **kwargs: object) -> None:
        """Stand in for `torch.compile` where torch lacks what recording it needs, and report that lack."""
        self._log.need(COMPILED)

    def _call(self, original: Callable[..., Any], graph: Any, inputs: list[Any], /) -> Any:
        thread = self._log.thread()
        if thread.paused or internals.compiling():
            return original(graph, inputs)
        if not thread.depth.records_ops:
            with thread.pause(), internals.modes_off():
                return self._repeater.run(original, graph, inputs, None)
        site = self._ops.attribution.op(Kind.COMPILED, GRAPH, thread, sys._getframe())
        # The call empties `inputs`. No variable may keep any but the written ones during the call, since CUDA graph
        # trees share out memory by what is still alive.
        written = tensors_in(inputs[index] for index in graph.mutated_input_idxs if index < len(inputs))
        with thread.pause(), internals.modes_off():
            work = self._before_launch(graph, site, tensors_in(inputs), written)
            if work in self._streams.delayed:
                original = partial(self._run_delayed, original, work)
            code = self._code_to_follow(graph, site)
            if code is None:
                return self._record_whole(original, graph, inputs, written, site, thread, work)
        call = GraphCall(site, graph.cache_key, code, self._callers.of(site.phase), thread)
        result = self._inside.run(call, partial(original, graph), inputs)
        with thread.pause():
            self._after_launch(work, written + tensors_in([result]))
        return result

    def _before_launch(self, graph: Any, site: LoggedSite, read: Tensors, written: Tensors) -> Work | None:
        """Check for missing waits, with the graph as one piece of work on the caller's stream."""
        if self._streams.backend is None or traits_of(graph).picks_streams:
            return None
        if "cuda" not in graph.device_types:
            return self._ops.races.before(site, read, written)
        # It cannot be told from outside whether a CPU tensor is used by the host or by a copy, so those are left out.
        read = [tensor for tensor in read if not tensor.is_cpu]
        written = [tensor for tensor in written if not tensor.is_cpu]
        return self._ops.races.before(site, read, written, torch.device("cuda"))

    def _after_launch(self, work: Work | None, made: Tensors) -> None:
        """Note the tensors that the graph's queued work will write."""
        if work is None:
            return
        # The work gets a new time, since a wait during the call does not cover what was queued after that wait.
        work.time = now()
        written_by_device = [tensor for tensor in made if not tensor.is_cpu or internals.is_pinned(tensor)]
        copies_to_host = any(tensor.is_cpu for tensor in written_by_device)
        self._ops.races.after(work, written_by_device, (), copies=copies_to_host)

    def _run_delayed(self, original: Callable[..., Any], work: Work, graph: Any, inputs: list[Any]) -> Any:
        """Run a delayed graph, and swap its outputs for tensors that hold a filler until the work is done.

        A read that comes too soon then cannot find the right values by chance. An output that shares its memory stays
        as it is, and so does that of a CUDA graph, which owns its memory.
        """
        input_storages = {span.storage for span in spans_of(tensors_in(inputs))}
        result = original(graph, inputs)
        outputs_in_storage = Counter(span.storage for span in spans_of(tensors_in([result])))

        def with_filler(output: Any) -> Any:
            if not isinstance(output, torch.Tensor) or output.is_cpu:
                return output
            span = span_of(output)
            if span is None or span.storage in input_storages:
                return output
            may_swap = outputs_in_storage[span.storage] == 1 and not traits_of(graph).uses_cuda_graphs
            if may_swap:
                copy = self._ops.races.delays.late_copy(work, output, like=output)
                # Later graphs assert the strides of their inputs.
                if copy is not None and copy.stride() == output.stride():
                    return copy
            work.unfilled = {*work.unfilled, span.storage}
            return output

        with self._log.thread().pause(), internals.modes_off():
            if isinstance(result, list | tuple):
                return type(result)(map(with_filler, result))
            return with_filler(result)

    def _code_to_follow(self, graph: Any, site: LoggedSite) -> GeneratedCode | None:
        """Return the graph's parsed code if this call is to be recorded from inside, and otherwise None.

        A graph that is held as a whole is not, since the hold needs the event of the whole graph.
        """
        if not self._looks_inside or site.place in self._held_places or traits_of(graph).picks_streams:
            return None
        if graph.cache_key not in self._parsed_code:
            self._parsed_code[graph.cache_key] = None if INSIDE.missing() else parse_generated_code(code_of(graph))
        return self._parsed_code[graph.cache_key]

    def _record_whole(
        self,
        original: Callable[..., Any],
        graph: Any,
        inputs: list[Any],
        written: Tensors,
        site: LoggedSite,
        thread: ThreadState,
        work: Work | None,
    ) -> Any:
        """Record a graph as one event. No dispatch mode is on, so that the graph's own races stay as they are.

        The recorder works only before and after the call, since Inductor may warm up or capture a CUDA graph during it.
        """
        traits = traits_of(graph)
        called_ops = traits.called_ops
        input_values = self._fingerprints.of_all(without_scratch(inputs, called_ops.scratch_inputs))
        scratch_inputs = scratch_values(inputs, called_ops.scratch_inputs)
        draw = self._generators.before(site, tuple(tensors_in(inputs)), {})
        capture = self._streams.capturing()
        if capture and traits.draws:
            capture.draws.append((site, None))
        if isinstance(self._log.plan.kind, ForecastRun):
            self._log.note_once(NotCompared(text="the forecast does not look inside torch.compile graphs"))

        result = self._repeater.run(original, graph, inputs, site)

        self._after_launch(work, written + tensors_in([result]))
        returned = result if isinstance(result, list | tuple) else [result]
        # The event's outputs are the written inputs, followed by what the graph returns.
        made = written + without_scratch(returned, called_ops.scratch_outputs)
        scratch_positions = {len(written) + position for position in called_ops.scratch_outputs}
        scratch_outputs = scratch_values([*written, *returned], scratch_positions)
        states = self._generators.after(draw, thread) if draw else None
        if states:
            site = states.site
            input_values = [*input_values, states.before]
        # The place goes into the key of the pin, since two graphs may be given the same inputs.
        pin_constants = digest(site.place) if site.pin else 0
        result, made = self._ops.hold(site, thread, pin_constants, input_values, result, made)
        output_values = with_scratch_values(self._fingerprints.of_all(made), scratch_outputs)
        if states:
            output_values.append(states.after)
        self._log.emit(site, 0, with_scratch_values(input_values, scratch_inputs), output_values)
        return result
