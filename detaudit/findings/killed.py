"""Tells the processes that were killed with results unwritten from those that lost nothing by it."""

from collections.abc import Iterator

from detaudit.compare.account import Fate
from detaudit.compare.round import Round
from detaudit.trace.notes import Writing
from detaudit.trace.reader import Trace


def cut_short(round: Round) -> Iterator[Trace]:
    """Yield the traces that have no closing note and may lack results.

    A worker that the program kills when it is done has lost none, if it wrote each at once and got as far in each run.
    """
    for comparison in round.comparisons:
        got_as_far = not any(count for (fate, _), count in comparison.account.counts.items() if fate is Fate.CUT_OFF)
        for run in comparison.traces:
            program_ended = any(trace.end and trace.process.partition("+")[0] == "main" for trace in run)
            for trace in run:
                ways = {note.at_once for note in trace.notes.of(Writing)}
                is_whole = program_ended and got_as_far and ways == {True}
                if trace.end is None and (trace.own_results or ways) and not is_whole:
                    yield trace
