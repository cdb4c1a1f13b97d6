"""Sums up the missing waits of a round that did not show as a difference.

The recorder tests a missing wait by delaying the earlier work. Each note's `Trial` says how that went.
"""

from collections import defaultdict

from detaudit.compare.round import Round
from detaudit.compare.tolerance import is_tolerated
from detaudit.trace.notes import MissingWait, Trial

MAX_REMARKS = 5


def untried_waits(round: Round) -> list[MissingWait]:
    """Return the missing waits that no trial has shown to be harmless. A recording tries none.

    The recorder may have made up for the wait every time, or the memory may have held the right values by chance.
    """
    judged = {(note.site.place, note.earlier.place) for note in round.notes(MissingWait) if _tells(note, round)}
    pairs = [*_trials(round), *_trials(round, supposed=True)]
    return [note for note, _ in pairs if (note.site.place, note.earlier.place) not in judged]


def _tells(note: MissingWait, round: Round) -> bool:
    """Return whether this trial is evidence. It is not if the runs agree and the memory held no filler."""
    is_blind = note.trial is Trial.RACED and note.unfilled and is_tolerated(round)
    return note.trial is not Trial.UNTRIED and not is_blind


def harmless_waits(round: Round) -> list[str]:
    """Return remarks on the missing waits that were tried in runs that agree."""
    untried = untried_waits(round)
    return [
        f"{note.sentence}, but a delay changed no result"
        if Trial.RACED in trials
        else f"{note.sentence} as far as detaudit can see, but that was done in time even when it was delayed"
        for note, trials in _trials(round)
        if not round.differs and note not in untried and trials & {Trial.RACED, Trial.OUTLASTED}
    ][:MAX_REMARKS]


def may_need_patience(round: Round) -> bool:
    """Return whether a delay that ended too soon may have hidden a missing wait."""
    too_short = any(Trial.RACED not in trials for _, trials in _trials(round, supposed=True))
    return not round.differs and (too_short or bool(harmless_waits(round)))


def _trials(round: Round, *, supposed: bool = False) -> list[tuple[MissingWait, set[Trial]]]:
    """Return each missing wait once, with the outcomes of all its trials."""
    pairs: dict[object, list[MissingWait]] = defaultdict(list)
    for note in round.notes(MissingWait):
        if note.supposed == supposed:
            pairs[note.site.place, note.earlier.place].append(note)
    return [(notes[0], {note.trial for note in notes}) for notes in pairs.values()]
