"""Chooses the runs that are given the first run's clock.

Times, rates and dated names differ in every run. A difference that goes away once the clock is *replayed* was only a
label. But replaying would also hide a seed taken from the clock, or a loop that ends by it. So each round also has a
*free* run, with the real clock. A generator whose seed was seen to vary gets a new seed in a replayed run, and a loop
that was seen to end by the clock keeps the real clock.
"""

import json
from collections import Counter

from detaudit.causes.loops import ends_a_loop
from detaudit.causes.origin import Symptom
from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.trace.notes import End
from detaudit.trace.sites import Line, Place, Seeded, SeedPlace


class Replays:
    def __init__(self, *, restores_files: bool) -> None:
        # If files are not restored, it takes a free run to tell which of them have dated names.
        self._restores_files = restores_files
        # The readings at these lines end a loop, so they are never replayed.
        self.unreplayed: frozenset[str] = frozenset()
        # These places get a new seed in a replayed run.
        self.reseeded: frozenset[SeedPlace | Place] = frozenset()
        # A round starts with a replayed run if the latest difference was only in what is printed or written. A free run
        # could not tell whether that difference is gone.
        self.comes_first = False

    def is_next(self, round: Round) -> bool:
        """Return whether the round's next run should get the first run's clock."""
        if not round.reads_clock:
            return False
        if not round.comparisons:
            return self.comes_first
        return round.has_free_run and (round.has_labels or round.awaits_replay)

    def learn(self, round: Round, latest: Comparison) -> None:
        """Use the round's replayed runs to decide whether the differences in its free runs were only labels."""
        self._note_seeds(round, latest)
        if latest.is_free:
            self._note_loops(round.first_ends, latest.ends((1,)))
        replayed = [comparison for comparison in round.comparisons if comparison.replayed]
        has_agreed = any(not each.differs and (each.written.is_equal or not each.warm) for each in replayed)
        has_differed = any(each.written.mismatches and not each.warm for each in replayed)
        for comparison in round.comparisons:
            if comparison.is_unsettled and (has_agreed or has_differed):
                comparison.settle(as_labels=not has_differed)
                round.has_labels |= not has_differed
        if latest.differs:
            self.comes_first = latest.differs_only_written and self._restores_files

    def _note_loops(self, first: list[End], second: list[End]) -> None:
        ours, theirs = (sum((Counter(end.readings) for end in ends), Counter[str]()) for ends in (first, second))
        unequal = (lines for lines in ours.keys() | theirs.keys() if ours[lines] != theirs[lines])
        self.unreplayed |= {lines for lines in unequal if ends_a_loop(Line(*each) for each in json.loads(lines))}

    def _note_seeds(self, round: Round, latest: Comparison) -> None:
        """Keep `reseeded` to the seeds that vary by themselves.

        A seed may only have been drawn from another generator, as that of a DataLoader's sampler is. It stops varying
        once that generator is held, and to vary it then would blame an innocent line.
        """
        varying = _varying_seeds(latest)
        if latest.is_free and round.plan.holds and not latest.differs and not round.is_long:
            held = {hold.place for hold in round.plan.holds}
            self.reseeded = frozenset(place for place in self.reseeded if place in held)
        self.reseeded |= varying


def _varying_seeds(comparison: Comparison) -> set[SeedPlace | Place]:
    """Return the places at which the two runs gave a generator different seeds."""
    draws = [origin.first_draw for origin in comparison.origins if origin.symptom is Symptom.RESEEDED]
    draws += [comparison.generator.site] if comparison.generator else []
    return {draw.seed_place for draw in draws if draw and draw.seeding and draw.seeding.how is Seeded.VALUE}
