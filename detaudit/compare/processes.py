"""Pairs the processes of two runs. Their names and the order in which they wrote may both vary."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from detaudit.trace.notes import End
from detaudit.trace.reader import Trace

TracePair = tuple[Trace | None, Trace | None]


def _family(trace: Trace) -> str:
    """Return the process's name without the `+N` that tells it from others of that name."""
    return re.sub(r"\+\d+$", "", trace.process)


# The keys go from the surest to the loosest. Processes with one key pair up in the order in which they were started.
_KEYS: tuple[Callable[[Trace], Hashable], ...] = (
    lambda trace: (_family(trace), trace.header.launch, trace.rank),
    lambda trace: (trace.header.launch, trace.rank, trace.process.count(".")),
    lambda trace: (_family(trace), trace.rank),
    lambda trace: trace.process,
    lambda trace: (trace.rank, trace.process.count(".")),
)


def pair_processes(first: Iterable[Trace], second: Iterable[Trace]) -> list[TracePair]:
    """Return the pairs, parents before children. A process that only one run has is paired with None."""
    runs = [sorted(run, key=lambda trace: (trace.header.pid, trace.process)) for run in (first, second)]
    pairs: list[tuple[Trace, TracePair]] = []
    # A process that recorded nothing, such as a resource tracker, must not take the place of one that did.
    for busy in (True, False):
        left = [[trace for trace in run if trace.has_events() is busy] for run in runs]
        for key_of in _KEYS:
            groups: dict[Hashable, tuple[list[Trace], list[Trace]]] = defaultdict(lambda: ([], []))
            for index, run in enumerate(left):
                for trace in run:
                    groups[key_of(trace)][index].append(trace)
            matched = [pair for a, b in groups.values() if len(a) == len(b) for pair in zip(a, b, strict=True)]
            pairs += ((pair[0], pair) for pair in matched)
            taken = {trace for pair in matched for trace in pair}
            left = [[trace for trace in run if trace not in taken] for run in left]
        pairs += [*((trace, (trace, None)) for trace in left[0]), *((trace, (None, trace)) for trace in left[1])]
    return [pair for _, pair in sorted(pairs, key=lambda item: (len(item[0].process), item[0].process))]


def ends_differ(traces: Iterable[Trace], part: Callable[[End], object]) -> bool:
    """Return whether the processes that came to their end differ in this part of their closing note."""
    # The closing notes of revision 1 hold less, so they are left out.
    ends = (trace.end for trace in traces if trace.end and trace.header.revision > 1)
    return len(set(map(part, ends))) > 1
