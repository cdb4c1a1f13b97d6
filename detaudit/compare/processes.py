"""Pairs the processes of two runs. Their names and the order in which they wrote may both vary."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from detaudit.trace.reader import Trace

TracePair = tuple[Trace | None, Trace | None]


def _family(trace: Trace) -> str:
    """Return the process's name without the `+N` that tells it from others of that name."""
    return re.sub(r"\+\d+$", "", trace.process)


def _generation(trace: Trace) -> int:
    """Return how many ancestors the process has."""
    return trace.process.count(".")


# The keys go from the surest to the loosest. Processes with one key pair up in the order in which they were started.
_KEYS: tuple[Callable[[Trace], Hashable], ...] = (
    lambda trace: (_family(trace), trace.header.launch, trace.rank),
    lambda trace: (trace.header.launch, trace.rank, _generation(trace)),
    lambda trace: (_family(trace), trace.rank),
    lambda trace: trace.process,
    lambda trace: (trace.rank, _generation(trace)),
)


def pair_processes(first: Iterable[Trace], second: Iterable[Trace]) -> list[TracePair]:
    """Return the pairs, parents before children. A process that only one run has is paired with None."""
    # A process that recorded nothing, such as a resource tracker, must not take the place of one that did.
    first_busy, first_idle = _busy_and_idle(first)
    second_busy, second_idle = _busy_and_idle(second)
    pairs = [*_pairs(first_busy, second_busy), *_pairs(first_idle, second_idle)]
    return sorted(pairs, key=_parents_first)


def _busy_and_idle(traces: Iterable[Trace]) -> tuple[list[Trace], list[Trace]]:
    """Return the traces that have events and those that have none, each in the order in which they were started."""
    busy = []
    idle = []
    for trace in sorted(traces, key=lambda trace: (trace.header.pid, trace.process)):
        if trace.has_events():
            busy.append(trace)
        else:
            idle.append(trace)
    return busy, idle


def _pairs(first: list[Trace], second: list[Trace]) -> Iterator[TracePair]:
    """Pair the processes by each key in turn. A key pairs them only if both runs have equally many with it."""
    for key_of in _KEYS:
        second_groups = _grouped(second, key_of)
        paired: set[Trace] = set()
        for key, first_group in _grouped(first, key_of).items():
            second_group = second_groups[key]
            if len(first_group) == len(second_group):
                yield from zip(first_group, second_group, strict=True)
                paired.update(first_group, second_group)
        first = [trace for trace in first if trace not in paired]
        second = [trace for trace in second if trace not in paired]
    yield from ((trace, None) for trace in first)
    yield from ((None, trace) for trace in second)


def _grouped(traces: list[Trace], key_of: Callable[[Trace], Hashable]) -> defaultdict[Hashable, list[Trace]]:
    groups = defaultdict(list)
    for trace in traces:
        groups[key_of(trace)].append(trace)
    return groups


def _parents_first(pair: TracePair) -> tuple[int, str]:
    """Return a key for sorting. A child's name extends its parent's."""
    trace = pair[0] or pair[1]
    assert trace is not None
    return len(trace.process), trace.process
