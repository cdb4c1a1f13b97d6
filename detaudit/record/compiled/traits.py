"""Reads from a graph's generated code what the graph may do besides computing its outputs."""

import functools
import re
from typing import Any, NamedTuple

from detaudit.record.compiled.externs import Externs, externs_of

_DRAWS = re.compile(r"\baten\.\w*(rand|bernoulli|normal|uniform|multinomial|dropout|exponential)|_rng_")
_COMMENT = re.compile(r"^ *#.*", re.MULTILINE)
# A Triton kernel's metadata has `atomic_add_found`, which must not match.
_ATOMIC = re.compile(r"atomic_add(?!_found)")
_STREAMS = re.compile(r"torch\.ops\.streams\.|get_external_object_by_index\(")
# Every graph's header names `_distributed_c10d`, whether or not it communicates.
_REACHES_OUT = re.compile(r"(?<!_distributed_)c10d|empty_strided_p2p\(|\bprint\(")


class Traits(NamedTuple):
    draws: bool
    # The graph has waits or streams of its own, so it is not one piece of work on the caller's stream.
    picks_streams: bool
    # Inductor may warm the graph up, capture it as a CUDA graph and replay it.
    graphed: bool
    # The graph adds atomically or calls an op that races, and it has no effect other than its outputs.
    worth_repeating: bool
    externs: Externs


def code_of(graph: Any) -> str:
    return getattr(graph, "source_code", None) or ""


def traits_of(graph: Any) -> Traits:
    return _traits(code_of(graph), graph.cudagraph_info is not None, bool(graph.mutated_input_idxs))


@functools.lru_cache(1024)
def _traits(code: str, graphed: bool, mutates: bool) -> Traits:
    # The benchmark at the end of the file is cut off, since it makes up random inputs.
    calls = code.partition("def get_args(")[0].partition("def benchmark_compiled_module(")[0]
    externs = externs_of(calls)
    draws = externs.draws or bool(_DRAWS.search(calls))
    picks_streams = bool(_STREAMS.search(calls))
    may_race = externs.may_race or bool(_ATOMIC.search(code))
    # The comments of a backward graph name the dropout whose mask it only reads.
    calls_random_op = externs.draws or bool(_DRAWS.search(_COMMENT.sub("", calls)))
    reaches_out = externs.calls_foreign_op or bool(_REACHES_OUT.search(calls))
    has_effects = mutates or graphed or calls_random_op or picks_streams or reaches_out
    return Traits(draws, picks_streams, graphed, may_race and not has_effects, externs)
