"""Says whether the differences of a round are within its tolerance."""

from detaudit.compare.round import Round
from detaudit.terms import Role
from detaudit.trace.notes import Measured

# A loss sums many tolerated differences, so it is not held to the tolerance itself.
_NOT_JUDGED = (Role.LOSS,)


def beyond_tolerance(round: Round) -> set[tuple[str, str]]:
    """Return the results, by role and name, with a difference not measured to be within the tolerance."""
    beyond = set()
    for comparison in round.comparisons:
        differences = comparison.differences
        measured = comparison.notes(Measured, (1,))
        within = {(id(note.site), note.step, note.slot, note.fingerprint) for note in measured if note.within}
        beyond |= {key for key, instance in differences.instances if instance not in within}
        beyond |= differences.unmeasurable
    return {(role, name) for role, name in beyond if role not in _NOT_JUDGED}


def is_tolerated(round: Round) -> bool:
    """Return whether every value is within the tolerance. Printed and written output is judged by its origins."""
    if not round.differs:
        return True
    return round.plan.tolerance is not None and not beyond_tolerance(round)
