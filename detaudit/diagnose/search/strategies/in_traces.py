"""Strategies that hold an origin just where the traces show it. The table of causes says which holds it gets."""

from detaudit.causes.table import from_found_files
from detaudit.diagnose.search.state import Search
from detaudit.diagnose.search.strategy import Clues, Proposal
from detaudit.findings.suspects import Suspect, last_file_test, races, recent_draws


def hold_recent_draws(search: Search, clues: Clues) -> Proposal | None:
    """Seed a generator of Python's that first drew just before the runs parted. That saves recording the ops."""
    unlocated = search.last.first_unlocated
    if unlocated is None:
        return None
    return _propose(recent_draws(clues.origins, unlocated))


def hold_missing_waits(search: Search, clues: Clues) -> Proposal | None:
    """Add each wait that is missing between two streams."""
    return _propose(races(clues.origins, suppose=True))


def hold_leftover_files(search: Search, clues: Clues) -> Proposal | None:
    """Start every run from the original files, if only a run that found an earlier run's files differs."""
    if clues.effect is None or not search.last.differs_only_warm:
        return None
    origin = last_file_test(clues.earlier, clues.effect) or clues.effect
    return Proposal([Suspect.of(origin, from_found_files(origin), clues.effect)])


def hold_likeliest_cause(search: Search, clues: Clues) -> Proposal | None:
    """Hold the likeliest cause of the effect. This is the last resort, and serves every symptom that is not direct."""
    return _propose(clues.suspects)


def _propose(suspects: list[Suspect]) -> Proposal | None:
    return Proposal(suspects) if suspects else None
