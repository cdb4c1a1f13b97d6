"""Chooses the runs that are given the first run's clock.

Times, rates and dated names differ in every run. A difference that goes away once the clock is *replayed* was only a
label. But replaying would also hide a seed taken from the clock, or a loop that ends by it. So each round also has a
*free* run, with the real clock. A generator whose seed was seen to vary gets a new seed in a replayed run, and a loop
that was seen to end by the clock keeps the real clock.
"""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detaudit.causes.loops import ends_a_loop
from detaudit.causes.origin import Symptom
from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.trace.notes import End
from detaudit.trace.plan import Run
from detaudit.trace.sites import Line, Place, Seeded, SeedPlace

# This has the logged clock readings, as lines of JSON, by group of processes and then by key.
_Readings = dict[str, dict[str, list[str]]]


class Replays:
    """Learns, over a whole audit, when to replay the clock of one workload, and what to leave out of a replay."""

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

    def with_clock(self, run: Run, clock: Path) -> Run:
        """Return the run, given the readings in the folder `clock` wherever those can hide nothing."""
        return replace(run, clock_from=str(clock), reseeded=self.reseeded, unreplayed=self.unreplayed)

    def learn(self, round: Round, latest: Comparison) -> None:
        """Learn from the round's latest run, and settle what differed in its free runs if that can now be told."""
        self._note_seeds(round, latest)
        if latest.is_plain_repeat:
            self._note_loops(round.first_ends, latest.ends((1,)))
        _settle_free_runs(round)
        if latest.differs:
            self.comes_first = latest.differs_only_written and self._restores_files

    def _note_loops(self, first: list[End], second: list[End]) -> None:
        """Add to `unreplayed` the lines that end a loop, and that two runs have read the clock at unequally often."""
        first_counts = _counts_of_readings(first)
        second_counts = _counts_of_readings(second)
        for key in first_counts.keys() | second_counts.keys():
            if first_counts[key] != second_counts[key] and ends_a_loop(Line(*line) for line in json.loads(key)):
                self.unreplayed |= {key}

    def _note_seeds(self, round: Round, latest: Comparison) -> None:
        """Keep `reseeded` to the seeds that vary by themselves.

        A seed may only have been drawn from another generator, as that of a DataLoader's sampler is. It stops varying
        once that generator is held, and to vary it then would blame an innocent line.
        """
        varying = _varying_seeds(latest)
        agrees_throughout = latest.is_plain_repeat and not latest.differs and not round.is_long
        if round.plan.holds and agrees_throughout:
            held = {hold.place for hold in round.plan.holds}
            self.reseeded = frozenset(place for place in self.reseeded if place in held)
        self.reseeded |= varying


def _settle_free_runs(round: Round) -> None:
    """Use the round's replayed runs to decide whether the differences in its free runs were only labels."""
    has_agreed = False
    has_differed = False
    for comparison in round.comparisons:
        if not comparison.replayed:
            continue
        # A warm run may rightly print other things, so it counts only if its output is wholly equal.
        if not comparison.differs and (comparison.written.is_equal or not comparison.warm):
            has_agreed = True
        if comparison.written.mismatches and not comparison.warm:
            has_differed = True
    if not (has_agreed or has_differed):
        return
    for comparison in round.comparisons:
        if comparison.is_unsettled:
            comparison.settle(as_labels=not has_differed)
            round.has_labels |= not has_differed


def _counts_of_readings(ends: list[End]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for end in ends:
        counts.update(end.readings)
    return counts


def _varying_seeds(comparison: Comparison) -> set[SeedPlace | Place]:
    """Return the places at which the two runs gave a generator different seeds."""
    draws = [origin.first_draw for origin in comparison.origins if origin.symptom is Symptom.RESEEDED]
    if comparison.generator:
        draws.append(comparison.generator.site)
    return {draw.seed_place for draw in draws if draw and draw.seeding and draw.seeding.how is Seeded.VALUE}


def write_last_readings(whole: Path, resumed: Path, folder: Path) -> None:
    """Make a clock for a resumed run in `folder`: of each line's readings in `whole`, the last as many as it takes."""
    folder.mkdir()
    taken = _readings_in(resumed)
    for group, by_key in _readings_in(whole).items():
        kept = []
        for key, lines in by_key.items():
            kept += lines[-len(taken[group][key]) :]
        (folder / f"{group}-0").write_text("".join(f"{line}\n" for line in kept))


def _readings_in(folder: Path) -> _Readings:
    readings: _Readings = defaultdict(lambda: defaultdict(list))
    for path in sorted(folder.iterdir()):
        group = path.name.rpartition("-")[0]
        for line in path.read_text().splitlines():
            # The line is incomplete if its process was killed as it wrote.
            with suppress(ValueError):
                key = json.loads(line)[0]
                readings[group][key].append(line)
    return readings
