"""Runs a compiled graph, and repeats its first calls if it may race, as is done for an op."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.compiled.scratch import without_scratch
from detaudit.record.compiled.traits import traits_of
from detaudit.record.device.streams import Streams
from detaudit.record.intervene.provoke import CALLS_TO_PROVOKE
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.random.torch_generators import default_states
from detaudit.record.signatures import tensors_in
from detaudit.record.values.fingerprints import digest
from detaudit.record.watch.ops import Ops
from detaudit.terms import GRAPH
from detaudit.trace.notes import Provoked, Remark
from detaudit.trace.sites import Kind

_NO_ROOM = "a compiled graph that may race was not repeated, since copies of its inputs would not fit on the device"


class GraphRepeater:
    def __init__(self, log: EventLog, streams: Streams, ops: Ops) -> None:
        self._log = log
        self._streams = streams
        self._ops = ops
        # This counts the calls that could have been repeated, by the graph's id.
        self._calls: Counter[int] = Counter()

    def run(self, original: Callable[..., Any], graph: Any, inputs: list[Any], site: LoggedSite | None) -> Any:
        """Call the graph and return its result. `site` is None unless ops are being recorded."""
        traits = traits_of(graph)
        if traits.uses_cuda_graphs:
            with self._streams.suspended():
                return original(graph, inputs)
        may_repeat = self._ops.provokes and traits.worth_repeating and self._streams.may_wait()
        if not may_repeat:
            return original(graph, inputs)
        self._calls[id(graph)] += 1
        if self._calls[id(graph)] > CALLS_TO_PROVOKE:
            return original(graph, inputs)
        if not _has_room_to_repeat(inputs):
            self._log.note_once(Remark(text=_NO_ROOM))
            return original(graph, inputs)
        # The repeats need copies, since a graph may write over any of its inputs.
        saved_inputs = internals.strided_copies(inputs)
        generator_states = default_states()
        result = original(graph, inputs)
        # If the graph has drawn random numbers after all, a repeat would draw other ones.
        if default_states() == generator_states:
            self._repeat(original, graph, saved_inputs, result, site)
        return result

    def _repeat(
        self, original: Callable[..., Any], graph: Any, inputs: list[Any], result: Any, site: LoggedSite | None
    ) -> None:
        """Run the graph again on copies of `inputs`, and note it if the outputs vary."""
        called_ops = traits_of(graph).called_ops
        if site is None:
            thread = self._log.thread()
            site = self._log.site(Kind.COMPILED, GRAPH, thread.phase, thread, sys._getframe())

        def run_again() -> list[torch.Tensor]:
            return without_scratch(original(graph, internals.strided_copies(inputs)), called_ops.scratch_outputs)

        read = without_scratch(inputs, called_ops.scratch_inputs)
        made = without_scratch(result, called_ops.scratch_outputs)
        numbers = [value for value in inputs if isinstance(value, int | float)]
        if self._ops.outcomes.provoke(site, read, digest(graph.cache_key, numbers), run_again, made):
            self._log.note(Provoked(site=site, varied=True))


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
    free, _ = torch.cuda.mem_get_info(device)
    return free + cached
