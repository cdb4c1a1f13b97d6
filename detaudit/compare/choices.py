"""Compares what the autotuners chose in the runs of a round."""

from collections import defaultdict

from detaudit.compare.round import Round
from detaudit.trace.notes import Chose


def differing_choices(round: Round) -> list[Chose]:
    """Return the notes of each autotuner choice that was not the same in all runs."""
    by_decision = defaultdict(list)
    for note in round.notes(Chose):
        by_decision[note.process, note.site.op, note.turn].append(note)
    differing = []
    for notes in by_decision.values():
        if len({note.choice for note in notes}) > 1:
            differing += notes
    return differing
