"""Compares what the autotuners chose in the runs of a round."""

from collections import defaultdict
from collections.abc import Iterable

from detaudit.compare.round import Round
from detaudit.trace.notes import Chose


def differing_choices(round: Round) -> list[Chose]:
    """Return the notes of each autotuner choice that was not the same in all runs."""
    return [note for notes in _by_tuning(round.notes(Chose)) if len({n.choice for n in notes}) > 1 for note in notes]


def _by_tuning(notes: Iterable[Chose]) -> Iterable[list[Chose]]:
    found = defaultdict(list)
    for note in notes:
        found[note.process, note.site.op, note.turn].append(note)
    return found.values()
