"""Records each call of a torch.compile graph: as one event, or from inside if the plan asks for that."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from detaudit.features import COMPILED, INSIDE
from detaudit.record import internals
from detaudit.record.compiled.callers import Callers
from detaudit.record.compiled.inside import GraphCall, Inside
from detaudit.record.compiled.listing import Listing, listing_of
from detaudit.record.compiled.provenance import Provenance, recompile_unless
from detaudit.record.compiled.traits import code_of, traits_of
from detaudit.record.compiled.trees import GraphTrees
from detaudit.record.device.order import now
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import Work, span_of
from detaudit.record.intervene.provoke import CALLS_TO_PROVOKE
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import hook, when_imported, wrap
from detaudit.record.random.torch_generators import TorchGenerators, default_states
from detaudit.record.signatures import tensors_in
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.record.values.reclaimed import TREES_MODULE
from detaudit.record.watch.ops import Ops
from detaudit.terms import GRAPH
from detaudit.trace.events import Value, unread_value
from detaudit.trace.notes import NotCompared, Provoked, Remark
from detaudit.trace.plan import Depth, ForecastRun, HoldKind
from detaudit.trace.sites import Kind

Tensors = list[torch.Tensor]
_NO_ROOM = "a compiled graph that may race was not repeated, since copies of its inputs would not fit on the device"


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
        self._held = {hold.place for hold in log.plan.holds if hold.kind not in (HoldKind.WAIT, HoldKind.FINISH)}
        # The key is the graph's cache key. None means that its code cannot be followed.
        self._listings: dict[str, Listing | None] = {}
        self._callers = Callers()
        self._trees = GraphTrees(log, streams, ops.attribution, inside, self._callers)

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
            self._callers.install(undo)
        elif self._log.plan.depth is Depth.OPS:
            when_imported(undo, TREES_MODULE, lambda _: self._callers.install(undo))
        self._trees.install(undo)

    def _refuse(self, *args: object, **kwargs: object) -> None:
        """Stand in for `torch.compile` where torch lacks what recording it needs, and report that lack."""
        self._log.need(COMPILED)

    def _call(self, original: Callable[..., Any], graph: Any, inputs: list[Any], /) -> Any:
        thread = self._log.thread()
        if thread.paused or internals.compiling():
            return original(graph, inputs)
        if thread.depth is not Depth.OPS:
            with thread.pause(), internals.modes_off():
                return self._run(original, graph, inputs, None)
        site = self._ops.attribution.op(Kind.COMPILED, GRAPH, thread, sys._getframe())
        # The call empties `inputs`. Only the written ones may be kept here, since CUDA graph trees share out memory by
        # what is still alive.
        written = tensors_in(inputs[index] for index in graph.mutated_input_idxs if index < len(inputs))
        with thread.pause(), internals.modes_off():
            work = self._queue(graph, site, tensors_in(inputs), written)
            if work in self._streams.delayed:
                original = partial(self._without_old_values, original, work)
            if not (listing := self._listing(graph, site)):
                return self._whole(original, graph, inputs, written, site, thread, work)
        call = GraphCall(site, graph.cache_key, listing, self._callers.of(site.phase), thread)
        result = self._inside.run(call, partial(original, graph), inputs)
        with thread.pause():
            self._queued(work, written + tensors_in([result]))
        return result

    def _queue(self, graph: Any, site: LoggedSite, read: Tensors, written: Tensors) -> Work | None:
        """Check for missing waits, with the graph as one piece of work on the caller's stream."""
        if self._streams.backend is None or traits_of(graph).picks_streams:
            return None
        if "cuda" not in graph.device_types:
            return self._ops.races.before(site, read, written)
        # It cannot be told from outside whether a CPU tensor is used by the host or by a copy, so those are left out.
        read, written = ([tensor for tensor in tensors if not tensor.is_cpu] for tensors in (read, written))
        return self._ops.races.before(site, read, written, torch.device("cuda"))

    def _without_old_values(self, original: Callable[..., Any], work: Work, graph: Any, inputs: list[Any]) -> Any:
        """Run a delayed graph, and swap its outputs for tensors that hold a filler until the work is done.

        A read that comes too soon then cannot find the right values by chance. An output that shares its memory stays
        as it is, and so does that of a CUDA graph, which owns its memory.
        """
        given = {span.storage for span in map(span_of, tensors_in(inputs)) if span}
        result = original(graph, inputs)
        owners = Counter(span.storage for span in map(span_of, tensors_in([result])) if span)

        def late(output: Any) -> Any:
            span = span_of(output) if isinstance(output, torch.Tensor) else None
            if span is None or span.storage in given or output.is_cpu:
                return output
            may_move = owners[span.storage] == 1 and not traits_of(graph).graphed
            copy = self._ops.races.delays.late_copy(work, output, like=output) if may_move else None
            # Later graphs assert the strides of their inputs.
            if copy is not None and copy.stride() == output.stride():
                return copy
            work.unfilled = {*work.unfilled, span.storage}
            return output

        with self._log.thread().pause(), internals.modes_off():
            return type(result)(map(late, result)) if isinstance(result, list | tuple) else late(result)

    def _queued(self, work: Work | None, made: Tensors) -> None:
        if work:
            # The work gets a new time, since a wait during the call does not cover what was queued after that wait.
            work.time = now()
            late = [tensor for tensor in made if not tensor.is_cpu or internals.is_pinned(tensor)]
            self._ops.races.after(work, late, (), copies=any(tensor.is_cpu for tensor in late))

    def _listing(self, graph: Any, site: LoggedSite) -> Listing | None:
        """Return the graph's listing if this call is to be recorded from inside, and otherwise None.

        A graph that is held as a whole is not, since the hold needs the event of the whole graph.
        """
        if not self._looks_inside or site.place in self._held or traits_of(graph).picks_streams:
            return None
        if graph.cache_key not in self._listings:
            self._listings[graph.cache_key] = None if INSIDE.missing() else listing_of(code_of(graph))
        return self._listings[graph.cache_key]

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
        """Record a graph as one event. No dispatch mode is on, so that the graph's own races stay as they are.

        The recorder works only before and after the call, since Inductor may warm up or capture a CUDA graph during it.
        """
        externs = traits_of(graph).externs
        values = self._fingerprints.of_all(_compared(inputs, externs.scratch_inputs))
        unread_inputs = _unread(inputs, externs.scratch_inputs)
        draw = self._generators.before(site, tuple(tensors_in(inputs)), {})
        if (capture := self._streams.capturing()) and traits_of(graph).draws:
            capture.draws.append((site, None))
        if isinstance(self._log.plan.kind, ForecastRun):
            self._log.note_once(NotCompared(text="the forecast does not look inside torch.compile graphs"))
        result = self._run(original, graph, inputs, site)
        self._queued(work, written + tensors_in([result]))
        returned = result if isinstance(result, list | tuple) else [result]
        made = written + _compared(returned, externs.scratch_outputs)
        unread_outputs = _unread([*written, *returned], {len(written) + place for place in externs.scratch_outputs})
        states = self._generators.after(draw, thread) if draw else None
        site, values = (states.site, [*values, states.before]) if states else (site, values)
        # The place goes into the key of the pin, since two graphs may be given the same inputs.
        which = digest(site.place) if site.pin else 0
        result, made = self._ops.hold(site, thread, which, values, result, made)
        outputs = _with_unread(self._fingerprints.of_all(made), unread_outputs)
        self._log.emit(site, 0, _with_unread(values, unread_inputs), [*outputs, states.after] if states else outputs)
        return result

    def _run(self, original: Callable[..., Any], graph: Any, inputs: list[Any], site: LoggedSite | None) -> Any:
        """Run a graph, and repeat its first calls if it may race, as is done for an op.

        `site` is None unless ops are being recorded.
        """
        traits = traits_of(graph)
        if traits.graphed:
            with self._streams.left_alone():
                return original(graph, inputs)
        if not (self._ops.provokes and traits.worth_repeating and self._streams.may_wait()):
            return original(graph, inputs)
        self._calls[id(graph)] += 1
        if self._calls[id(graph)] > CALLS_TO_PROVOKE:
            return original(graph, inputs)
        if not _has_room_to_repeat(inputs):
            self._log.note_once(Remark(text=_NO_ROOM))
            return original(graph, inputs)
        # The repeats need copies, since a graph may write over any of its inputs.
        kept = internals.copies(inputs)
        states = default_states()
        result = original(graph, inputs)
        # If the graph has drawn random numbers after all, a repeat would draw other ones.
        if default_states() != states:
            return result
        thread, scratch = self._log.thread(), traits.externs.scratch_outputs
        site = site or self._log.site(Kind.COMPILED, GRAPH, thread.phase, thread, sys._getframe())

        def again() -> Tensors:
            return _compared(original(graph, internals.copies(kept)), scratch)

        read = _compared(kept, traits.externs.scratch_inputs)
        constants = digest(graph.cache_key, [each for each in kept if isinstance(each, int | float)])
        if self._ops.outcomes.provoke(site, read, constants, again, _compared(result, scratch)):
            self._log.note(Provoked(site=site, varied=True))
        return result


def _has_room_to_repeat(inputs: list[Any]) -> bool:
    """Return whether each device has room for a repeat: two copies of the inputs, and more for the work.

    The inputs of a backward graph are all the activations of a step, so they can be large.
    """
    sizes: Counter[torch.device] = Counter()
    for tensor in tensors_in(inputs):
        if tensor.is_cuda:
            sizes[tensor.device] += tensor.untyped_storage().nbytes()
    return all(3 * size < _free_bytes(device) for device, size in sizes.items())


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _compared(values: Sequence[Any], scratch: Collection[int]) -> Tensors:
    """Return the tensors among a graph's inputs or outputs, except those at the `scratch` positions."""
    return tensors_in(value for place, value in enumerate(values) if place not in scratch)


def _unread(values: Sequence[Any], scratch: Collection[int]) -> dict[int, Value]:
    """Return a value with no fingerprint for each scratch tensor, by its position among the tensors."""
    if not scratch:
        return {}
    tensors = [(place, tensor) for place, value in enumerate(values) for tensor in tensors_in([value])]
    return {
        slot: unread_value(internals.storage_id(tensor))
        for slot, (place, tensor) in enumerate(tensors)
        if place in scratch
    }


def _with_unread(values: list[Any], unread: dict[int, Value]) -> list[Any]:
    """Put the values of scratch tensors in their slots, so that the event lines up with that of an older recording."""
    values = list(values)
    for slot, value in unread.items():
        values.insert(slot, value)
    return values
