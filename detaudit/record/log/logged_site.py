"""A site as the recorder holds it while the program runs."""

from dataclasses import dataclass

from detaudit.trace.plan import Hold, HoldKind
from detaudit.trace.sites import SITE_FIELDS, Site


@dataclass(frozen=True, kw_only=True, eq=False)
class LoggedSite(Site):
    """A site together with the holds that apply to it, worked out once so that each event need only look."""

    # Equal inputs get the outputs that they first gave.
    pin: bool = False
    # The allocation is zeroed.
    fill: bool = False
    # The site has a generator of its own.
    draws: bool = False
    # The values at these positions get the first run's value for the same visit to the site.
    slots: tuple[int, ...] = ()

    # The log makes each site only once, and sites are keys on the hot path, so identity is enough.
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
