"""Tells whether runs that agree have tried both outcomes of each op that was seen to vary."""

from collections import Counter
from collections.abc import Iterator, Sequence

from detaudit.causes.pattern import op_name
from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.compare.tolerance import is_tolerated
from detaudit.trace.notes import Provoked
from detaudit.trace.plan import HoldKind
from detaudit.trace.sites import Place


def varied_calls(comparison: Comparison) -> Counter[Place]:
    """Count, for each place, the calls that gave two outcomes when they were repeated in the second run."""
    return Counter(note.site.place for note in comparison.notes(Provoked, (1,)) if note.varied)


def owes_outcome(round: Round) -> bool:
    """Return whether a call varied only in the latest run, so that one more run must try its other outcome."""
    if not round.comparisons:
        return False
    *earlier, latest = round.comparisons
    new = varied_calls(latest)
    if not new:
        return False
    for comparison in earlier:
        known = varied_calls(comparison)
        new = Counter({place: calls for place, calls in new.items() if calls > known[place]})
    return any(not round.plan.has_hold(HoldKind.OUTPUTS, place) for place in new) and is_tolerated(round)


def lost_race(rounds: Sequence[Round], last: Round) -> str | None:
    """Return why it is no pass that the `last` round agrees, or None.

    That is so if an op varied in earlier runs that differed, but did not vary again in the last round.
    """
    if last.differs:
        return None
    varied_again: set[Place] = set()
    for comparison in last.comparisons:
        varied_again.update(varied_calls(comparison))
    for note in _varied_where_runs_differed(rounds):
        if note.site.place not in varied_again:
            return (
                f"`{op_name(note.site.op)}` at {note.site.where} gave two outcomes in a run whose results differed, "
                "but not in the runs that were to show whether the program uses those; audit with more --runs"
            )
    return None


def _varied_where_runs_differed(rounds: Sequence[Round]) -> Iterator[Provoked]:
    for round in rounds:
        for comparison in round.comparisons:
            if comparison.differs:
                yield from (note for note in comparison.notes(Provoked) if note.varied)
