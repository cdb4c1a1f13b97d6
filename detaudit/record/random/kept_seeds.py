"""Keeps the seeds that a first run's generators got, and gives them to a later run that holds those generators."""

from collections import defaultdict
from numbers import Integral
from typing import Any

from xxhash import xxh3_64_intdigest

from detaudit.record.log.event_log import EventLog
from detaudit.trace.plan import Hold, HoldKind
from detaudit.trace.sites import Place, SeedPlace

MOST_SEEDS_OF_A_PLACE = 100_000
_PLAIN_SEEDS = (int, float, str, bytes)


def plain_seed(seed: object) -> object:
    """Return a seed as it is kept, or None if it cannot be."""
    if isinstance(seed, Integral):
        return int(seed)
    return seed if type(seed) in _PLAIN_SEEDS else None


class KeptSeeds:
    """The seeds of one process, in the order in which each place gave them."""

    def __init__(self, log: EventLog) -> None:
        self._kept = log.kept
        self._key = xxh3_64_intdigest(repr(("seeds", log.identity.guess_name(), log.identity.launch)).encode())
        self._own: dict[Place | SeedPlace, list[Any]] = defaultdict(list)
        self._first: dict[Place | SeedPlace, list[Any]] = {}
        if log.run.added:
            self._first = self._kept.first.get(self._key) or {}
        # In a process that is used again, a generator goes on from the last run, so its seed would not repeat it.
        self.is_on = self._kept.is_on and log.plan.owns_process

    def keep(self, place: Place | SeedPlace, seed: object) -> None:
        """Keep the seed that a generator has just got. It is None if it is not known."""
        if not self.is_on:
            return
        seed = plain_seed(seed)
        seeds = self._own[place]
        if seed is not None and len(seeds) < MOST_SEEDS_OF_A_PLACE:
            seeds.append(seed)
        else:
            self._kept.list(Hold(HoldKind.SEED, place), is_whole=False)

    def of_first_run(self, place: Place | SeedPlace, earlier_visits: int) -> Any:
        """Return the seed that the first run had at this visit to the place, or None if it made no such visit."""
        seeds = self._first.get(place, ())
        return seeds[earlier_visits] if earlier_visits < len(seeds) else None

    def forked(self) -> None:
        """Workers share out their tasks anew in each run, so a forked process neither keeps seeds nor repeats them."""
        self.is_on = False
        self._first = {}

    def finish(self) -> None:
        if not self.is_on:
            return
        own = dict(self._own)
        self._kept.own.put(self._key, own)
        for place in own:
            self._kept.list(Hold(HoldKind.SEED, place))
