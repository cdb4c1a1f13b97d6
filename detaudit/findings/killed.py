"""Tells the processes that were killed with results unwritten from those that lost nothing by it."""

import collections
from pathlib import Path

from detaudit.compare.account import Fate
from detaudit.compare.round import Round
from detaudit.trace.notes import Writing
from detaudit.trace.reader import Trace, open_run


def killed_in_round(round: Round) -> list[str]:
    """Return the names of the processes that were killed, and whose traces may lack results.

    A worker that the program kills when it is done has lost none, if it wrote each at once and got as far in each run.
    """
    killed = []
    for comparison in round.comparisons:
        counts = comparison.account.counts
        got_as_far = not any(count for (fate, _), count in counts.items() if fate is Fate.CUT_OFF)
        for run in comparison.traces:
            program_ended = any(trace.end and trace.process.partition("+")[0] == "main" for trace in run)
            for trace in run:
                is_whole = program_ended and got_as_far and _wrote_at_once(trace)
                if _may_lack_results(trace) and not is_whole:
                    killed.append(trace.process)
    return killed


def killed_in_run(folder: Path) -> list[str]:
    """Return the same for a run by itself. With no other run to go by, no worker is known to have been done."""
    killed = []
    for trace in open_run(folder).values():
        if trace.peek_at_end() is None:
            collections.deque(trace.events(), maxlen=0)
            if _may_lack_results(trace):
                killed.append(trace.process)
    return killed


def _may_lack_results(trace: Trace) -> bool:
    """Return whether a process that had results did not come to its end. Its events must have been read."""
    return trace.end is None and (trace.has_main_results or bool(trace.notes.of(Writing)))


def _wrote_at_once(trace: Trace) -> bool:
    return {note.at_once for note in trace.notes.of(Writing)} == {True}
