"""What a graph may do besides computing its outputs, as its generated code shows."""

import functools
import re
from typing import Any, NamedTuple

_DRAWS = re.compile(r"\baten\.\w*(rand|bernoulli|normal|uniform|multinomial|dropout|exponential)|_rng_")
_ATOMIC = re.compile(r"atomic_add(?!_found)")  # a Triton kernel's metadata has `atomic_add_found`
_STREAMS = re.compile(r"torch\.ops\.streams\.|get_external_object_by_index\(")


class Traits(NamedTuple):
    draws: bool
    picks_streams: bool  # it has waits or streams of its own, so it is no one piece of work on the caller's
    graphed: bool  # Inductor may warm it up, capture it and replay it
    worth_repeating: bool  # it adds atomically, and has no effect but its outputs


def code_of(graph: Any) -> str:
    return getattr(graph, "source_code", None) or ""


def traits_of(graph: Any) -> Traits:
    return _traits(code_of(graph), graph.cudagraph_info is not None, bool(graph.mutated_input_idxs))


@functools.lru_cache(1024)
def _traits(code: str, graphed: bool, mutates: bool) -> Traits:
    calls = code.partition("def get_args(")[0].partition("def benchmark_compiled_module(")[0]  # they make up inputs
    draws, picks_streams = bool(_DRAWS.search(calls)), bool(_STREAMS.search(calls))
    has_effects = mutates or graphed or draws or picks_streams or "c10d" in calls
    return Traits(draws, picks_streams, graphed, bool(_ATOMIC.search(code)) and not has_effects)
