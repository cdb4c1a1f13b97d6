"""Reads from a graph's generated code what the graph may do besides computing its outputs."""

import functools
import re
from typing import Any, NamedTuple

from detaudit.record.compiled.called_ops import CalledOps, find_called_ops

_DRAWS = re.compile(r"\baten\.\w*(rand|bernoulli|normal|uniform|multinomial|dropout|exponential)|_rng_")
_COMMENT = re.compile(r"^ *#.*", re.MULTILINE)
# A Triton kernel's metadata has `atomic_add_found`, which must not match.
_ATOMIC = re.compile(r"atomic_add(?!_found)")
_STREAMS = re.compile(r"torch\.ops\.streams\.|get_external_object_by_index\(")
# Every graph's header names `_distributed_c10d`, whether or not it communicates.
_COMMUNICATES_OR_PRINTS = re.compile(r"(?<!_distributed_)c10d|empty_strided_p2p\(|\bprint\(")


class Traits(NamedTuple):
    # The graph may draw random numbers.
    draws: bool
    # The graph has waits or streams of its own, so it is not one piece of work on the caller's stream.
    picks_streams: bool
    # Inductor may warm the graph up, capture it as a CUDA graph and replay it.
    uses_cuda_graphs: bool
    # The graph adds atomically or calls an op that races, and it has no effect other than its outputs.
    worth_repeating: bool
    called_ops: CalledOps


def code_of(graph: Any) -> str:
    return getattr(graph, "source_code", None) or ""


def traits_of(graph: Any) -> Traits:
    uses_cuda_graphs = graph.cudagraph_info is not None
    writes_inputs = bool(graph.mutated_input_idxs)
    return _traits(code_of(graph), uses_cuda_graphs, writes_inputs)


@functools.lru_cache(1024)
def _traits(whole_file: str, uses_cuda_graphs: bool, writes_inputs: bool) -> Traits:
    code = _without_benchmark(whole_file)
    called_ops = find_called_ops(code)
    picks_streams = bool(_STREAMS.search(code))
    may_race = called_ops.may_race or bool(_ATOMIC.search(whole_file))
    is_pure = not (writes_inputs or picks_streams or _has_effects(code, called_ops))
    return Traits(
        draws=called_ops.draws or bool(_DRAWS.search(code)),
        picks_streams=picks_streams,
        uses_cuda_graphs=uses_cuda_graphs,
        worth_repeating=may_race and is_pure and not uses_cuda_graphs,
        called_ops=called_ops,
    )


def _without_benchmark(code: str) -> str:
    """Cut off the benchmark at the end of a generated file, since it makes up random inputs."""
    for start in ("def get_args(", "def benchmark_compiled_module("):
        code, _, _ = code.partition(start)
    return code


def _has_effects(code: str, called_ops: CalledOps) -> bool:
    """Return whether the code draws random numbers, calls a custom op, communicates or prints."""
    if called_ops.draws or called_ops.has_custom_op:
        return True
    # The comments of a backward graph name the dropout whose mask it only reads.
    without_comments = _COMMENT.sub("", code)
    return bool(_DRAWS.search(without_comments) or _COMMUNICATES_OR_PRINTS.search(code))
