"""Sums up the missing waits of a round that did not show as a difference.

The recorder tests a missing wait by delaying the earlier work. Each note's `Trial` says how that went.
"""

from collections import defaultdict
from typing import NamedTuple

from detaudit.compare.round import Round
from detaudit.compare.tolerance import is_tolerated
from detaudit.trace.notes import MissingWait, Trial
from detaudit.trace.sites import Place

MAX_REMARKS = 5


class _Tried(NamedTuple):
    """One missing wait, with the outcomes of all its trials."""

    wait: MissingWait
    trials: set[Trial]


def untried_waits(round: Round) -> list[MissingWait]:
    """Return the missing waits that no trial has shown to be harmless. A recording tries none.

    The recorder may have made up for the wait every time, or the memory may have held the right values by chance.
    """
    judged = {_places(note) for note in round.notes(MissingWait) if _is_evidence(note, round)}
    waits = _missing_waits(round, supposed=False) + _missing_waits(round, supposed=True)
    return [wait for wait, _ in waits if _places(wait) not in judged]


def harmless_waits(round: Round) -> list[str]:
    """Return remarks on the missing waits that were tried in runs that agree."""
    if round.differs:
        return []
    untried = untried_waits(round)
    remarks = []
    for wait, trials in _missing_waits(round, supposed=False):
        if wait in untried:
            continue
        if Trial.RACED in trials:
            remarks.append(f"{wait.sentence}, but a delay changed no result")
        elif Trial.OUTLASTED in trials:
            remarks.append(
                f"{wait.sentence} as far as detaudit can see, but that was done in time even when it was delayed"
            )
    return remarks[:MAX_REMARKS]


def may_need_longer_delay(round: Round) -> bool:
    """Return whether a delay that ended too soon may have hidden a missing wait."""
    if round.differs:
        return False
    has_never_raced = any(Trial.RACED not in trials for _, trials in _missing_waits(round, supposed=True))
    return has_never_raced or bool(harmless_waits(round))


def _is_evidence(note: MissingWait, round: Round) -> bool:
    """Return whether this trial shows anything. It does not if the runs agree and the memory held no filler."""
    if note.trial is Trial.UNTRIED:
        return False
    may_agree_by_chance = note.trial is Trial.RACED and note.unfilled and is_tolerated(round)
    return not may_agree_by_chance


def _missing_waits(round: Round, *, supposed: bool) -> list[_Tried]:
    """Return each missing wait once: those that were seen, or those that are only supposed."""
    by_places: dict[tuple[Place, Place], list[MissingWait]] = defaultdict(list)
    for note in round.notes(MissingWait):
        if note.supposed == supposed:
            by_places[_places(note)].append(note)
    return [_Tried(notes[0], {note.trial for note in notes}) for notes in by_places.values()]


def _places(note: MissingWait) -> tuple[Place, Place]:
    """Return the places of the two uses, which identify a missing wait."""
    return note.site.place, note.earlier.place
