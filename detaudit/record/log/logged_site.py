"""A site as the recorder holds it while the program runs."""

from dataclasses import dataclass

from detaudit.trace.plan import Hold, HoldKind
from detaudit.trace.sites import SITE_FIELDS, Site


@dataclass(frozen=True, kw_only=True, eq=False)
class LoggedSite(Site):
    """A site with what the plan holds there, worked out once so that each event need only look."""

    pin: bool = False  # its outputs, for equal inputs
    fill: bool = False
    draws: bool = False
    slots: tuple[int, ...] = ()  # of the values that are pinned by their turn

    # The log makes each site once, and they are keys on the hot path.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @classmethod
    def of(cls, site: Site, number: int, holds: frozenset[Hold]) -> "LoggedSite":
        here = [hold for hold in holds if hold.place == site.place]
        kinds = {hold.kind for hold in here}
        return cls(
            **{name: getattr(site, name) for name in SITE_FIELDS},
            number=number,
            pin=HoldKind.OUTPUTS in kinds,
            fill=HoldKind.FILL in kinds,
            draws=HoldKind.DRAWS in kinds,
            slots=tuple(sorted(hold.number for hold in here if hold.kind is HoldKind.VALUES)),
        )
