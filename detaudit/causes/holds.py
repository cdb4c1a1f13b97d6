"""Chooses the holds for an origin.

A hold tells the recorder to keep one thing the same in every run, so that differences behind it can show. Each function
here gives an empty list if the origin offers nothing to hold.
"""

from collections.abc import Callable

from detaudit.causes.origin import Origin, Symptom
from detaudit.trace.plan import OUTPUTS, Hold, HoldKind
from detaudit.trace.sites import in_process_pool


def outputs(origin: Origin) -> list[Hold]:
    """Hold an op, so that equal inputs give the outputs that they first gave."""
    holds = [Hold(HoldKind.OUTPUTS, origin.site.place)]
    if origin.site.graph:
        # An op of a compiled graph is an event only while the recorder looks inside graphs.
        holds.append(Hold(HoldKind.INSIDE))
    return holds


def inputs(origin: Origin) -> list[Hold]:
    """Hold the inputs that differ at the values that they had in the first run."""
    if not origin.slots:
        return []
    holds = [Hold(HoldKind.VALUES, origin.site.place, slot) for slot in origin.slots]
    return holds + _one_worker(origin)


def entry(origin: Origin) -> list[Hold]:
    """Hold what the event makes from Python data at the value that it had in the first run."""
    holds = [Hold(HoldKind.VALUES, origin.site.place, OUTPUTS)]
    if origin.symptom is not Symptom.CONSTANT:
        holds += _one_worker(origin)
    return holds


def seed(origin: Origin) -> list[Hold]:
    """Give the generator a fixed seed: where it was seeded, or at its first draw if the seeding was not seen."""
    draw = origin.first_draw
    if draw is None or draw.seeding is None:
        return []
    return [Hold(HoldKind.SEED, draw.seed_place)]


def wait(origin: Origin) -> list[Hold]:
    """Add the missing wait: before the later use, or after the earlier one if the later has no line to put it on."""
    race = origin.race
    assert race is not None
    if race.waits_after_work:
        return [Hold(HoldKind.FINISH, race.earlier.place)]
    return [Hold(HoldKind.WAIT, race.site.place)]


def here(kind: HoldKind) -> Callable[[Origin], list[Hold]]:
    """Return a function that gives a hold of this kind at the origin's place."""
    return lambda origin: [Hold(kind, origin.site.place)]


def everywhere(kind: HoldKind) -> Callable[[Origin], list[Hold]]:
    """Return a function that gives a hold of this kind on the whole run."""
    return lambda origin: [Hold(kind)]


def _one_worker(origin: Origin) -> list[Hold]:
    """Limit a process pool to one worker, if the origin is inside one.

    A held value with no inputs is identified by how often its line has been reached. That count is the same in each run
    only with one worker.
    """
    if in_process_pool(origin.site.stack):
        return [Hold(HoldKind.ONE_WORKER)]
    return []
