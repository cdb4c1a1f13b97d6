"""The ways of keeping an origin fixed. Each gives no hold if the origin offers nothing to hold."""

from collections.abc import Callable

from detaudit.causes.origin import Origin, Symptom
from detaudit.trace.plan import OUTPUTS, Hold, HoldKind
from detaudit.trace.sites import in_process_pool


def outputs(origin: Origin) -> list[Hold]:
    """Equal inputs give the outputs that they gave first."""
    return [Hold(HoldKind.OUTPUTS, origin.site.place), *([Hold(HoldKind.INSIDE)] if origin.site.graph else [])]


def inputs(origin: Origin) -> list[Hold]:
    """The inputs that differ get the values that they had first."""
    values = [Hold(HoldKind.VALUES, origin.site.place, slot) for slot in origin.slots]
    return values + _in_turn(origin) if values else []


def entry(origin: Origin) -> list[Hold]:
    """What the event makes of Python's data gets the value that it had first."""
    made = [Hold(HoldKind.VALUES, origin.site.place, OUTPUTS)]
    return made if origin.symptom is Symptom.CONSTANT else made + _in_turn(origin)


def seed(origin: Origin) -> list[Hold]:
    """The generator gets a fixed seed: where it was seeded, or at its first draw if that was not seen."""
    draw = origin.first_draw
    if draw is None or draw.seeding is None:
        return []
    return [Hold(HoldKind.SEED, draw.seed_place)]


def wait(origin: Origin) -> list[Hold]:
    """The missing wait is added: before the later use, or after the earlier if the later has no line for it."""
    race = origin.race
    assert race is not None
    if race.waits_after_work:
        return [Hold(HoldKind.FINISH, race.earlier.place)]
    return [Hold(HoldKind.WAIT, race.site.place)]


def here(kind: HoldKind) -> Callable[[Origin], list[Hold]]:
    """A hold of this kind at the origin's place."""
    return lambda origin: [Hold(kind, origin.site.place)]


def everywhere(kind: HoldKind) -> Callable[[Origin], list[Hold]]:
    """A hold of this kind on the whole run."""
    return lambda origin: [Hold(kind)]


def _in_turn(origin: Origin) -> list[Hold]:
    """A value with no inputs is known by its turn, which is the same in each run only if a pool has one worker."""
    return [Hold(HoldKind.ONE_WORKER)] if in_process_pool(origin.site.stack) else []
