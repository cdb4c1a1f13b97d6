"""The words and the edit for a missing wait."""

from detaudit.causes.origin import Origin
from detaudit.causes.pattern import Sighting, Words, short
from detaudit.terms import Edit, Fix, Phase
from detaudit.trace.sites import Kind


def words(seen: Sighting) -> Words:
    race = seen.origin.race
    assert race is not None
    user = "a save" if race.site.kind is Kind.RESULT else f"`{seen.op}`"
    user = f"code behind {user}" if race.unseen else user
    other = f"`{short(race.earlier.op)}`"
    return Words(
        f"{user} uses memory that {other} may still be writing"
        if race.writes
        else f"{user} writes memory that {other} may still be reading",
        f"Nothing waits for {other}, so timing decides which comes first. Delaying it showed that this matters.",
        Fix(summary=f"Wait for it {'once it is queued' if race.unseen else 'first'}: `{race.wait}`."),
    )


def add_wait(origin: Origin) -> Fix:
    assert origin.race is not None
    site = origin.site
    where = f"before the backward pass through {site.where}" if site.phase is Phase.BACKWARD else f"before {site.where}"
    where = f"after {origin.race.earlier.where}" if origin.race.unseen else where
    return Fix(summary="Add the missing wait.", edits=(Edit(where=where, code=origin.race.wait),))
