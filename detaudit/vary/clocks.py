"""Tells by experiment which of a side's output follows the clock, and whether the rest repeats."""

import json
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detaudit.compare.processes import pair_processes
from detaudit.compare.round import Round
from detaudit.compare.traces import Outside, compare
from detaudit.compare.written.runs import compare_written
from detaudit.diagnose.replays import Replays
from detaudit.trace.plan import Depth
from detaudit.trace.reader import open_run
from detaudit.trace.sides import SideRun
from detaudit.vary.launch import FREE, RunClock, Sheets, Sides
from detaudit.written.record import Written

# This has the logged clock readings, as lines of JSON, by group of processes and then by key.
_Readings = dict[str, dict[str, list[str]]]


class SideClocks:
    """Makes the runs that tell times from results. Its lists have the first side's entry, and then the variant's."""

    def __init__(self, sides: Sides) -> None:
        self.sides = sides
        # This is the run of each side whose output is compared with the other side's.
        self.references: list[Sheets] = []
        # These further runs of each side differ from its reference at most in labels, such as times and ids.
        self.others: tuple[list[Sheets], list[Sheets]] = [], []

    def first_run(self, base: SideRun, runs: int, *, variant: bool) -> Sheets:
        self.references.append(self._logged_run(base, runs, variant=variant))
        return self.references[-1]

    def _logged_run(self, base: SideRun, runs: int, *, variant: bool) -> Sheets:
        """Run a side. A script's clock readings are logged, so that they can be replayed."""
        shutil.rmtree(self.sides.clock_of(variant=variant))
        clock = RunClock(logged=str(self.sides.clock_of(variant=variant))) if self.sides.plan.is_script else FREE
        return self.sides.run("comparing", self._task(base, variant), 1, runs, keeps_output=True, clock=clock)

    def _task(self, base: SideRun, variant: bool) -> SideRun:
        return replace(base, second=variant != self.sides.swapped)

    def output_repeats(self, repeats: list[Sheets], base: SideRun, *, variant: bool) -> bool:
        """Return whether a side's runs have equal output, or else a run with the first one's clock has its output."""
        if self.references[variant].output is None:
            return True
        differing = [each for each in repeats if self._differs(each, variant)]
        if differing and _written(self.references[variant]).filled_cache:
            self.references[variant] = self._logged_run(base, 1, variant=variant)
            differing = [each for each in repeats if self._differs(each, variant)]
        self.others[variant].extend(repeats)
        if not differing:
            return True
        if not any(self.sides.clock_of(variant=variant).iterdir()):
            return False
        reference, plan = self.references[variant], replace(self.sides.plan, kind=base, depth=Depth.STEPS)
        # The replayed clock would hide a seed that is taken from it, or a loop that ends by it.
        replays = Replays(restores_files=True)
        outside = Outside(_written(reference), _written(differing[0]), may_hold_times=True)
        replays.learn(
            Round(plan, reference.folder, first_ends=reference.ends),
            compare(reference.folder, differing[0].folder, plan, outside=outside),
        )
        clock = RunClock(
            given=str(self.sides.clock_of(variant=variant)),
            before=str(self.sides.clock_of(variant=False)),
            reseeded=replays.reseeded,
            unreplayed=replays.unreplayed,
        )
        replayed = self.sides.run("replaying the clock", self._task(base, variant), keeps_output=True, clock=clock)
        return not self._differs(replayed, variant)

    def _differs(self, run: Sheets, variant: bool) -> bool:
        first = self.references[variant]
        pairs = pair_processes(*(list(open_run(each.folder).values()) for each in (first, run)))
        tally = compare_written(_written(first), _written(run), pairs, self.sides.plan, does_other_work=False)
        return bool(tally.mismatches)

    @property
    def is_read_by_both(self) -> bool:
        return all(_written(each).lines_before_clock is not None for each in self.references)

    def with_first_clock(self, base: SideRun, *, is_resumed: bool) -> Sheets:
        """Run the variant with the first side's clock readings. A slower side may well show other times in each run."""
        given = self.sides.clock_of(variant=False)
        if is_resumed:
            given = _from_the_end(given, self.sides.clock_of(variant=True), self.sides.new_folder())
        task = self._task(base, True)
        return self.sides.run(
            "replaying the first side's clock", task, keeps_output=True, clock=RunClock(given=str(given))
        )

    def with_next_number(self, base: SideRun) -> Sheets:
        """Run the variant so that it numbers its folder one higher, as from `version_1` to `version_2`."""
        return self.sides.variant_after_itself("telling run numbers from results", self._task(base, True))


def _written(run: Sheets) -> Written:
    assert run.output is not None
    return run.output.written


def _from_the_end(first: Path, resumed: Path, folder: Path) -> Path:
    """Fill the folder with the first side's readings, less those of the steps that the resumed run does not make."""
    taken = _readings_in(resumed)
    for group, by_key in _readings_in(first).items():
        kept = (line for key, lines in by_key.items() for line in lines[-len(taken[group][key]) :])
        (folder / f"{group}-0").write_text("".join(f"{line}\n" for line in kept))
    return folder


def _readings_in(folder: Path) -> _Readings:
    readings: _Readings = defaultdict(lambda: defaultdict(list))
    for path in sorted(folder.iterdir()):
        for line in path.read_text().splitlines():
            # The line is incomplete if its process was killed as it wrote.
            with suppress(ValueError):
                readings[path.name.rpartition("-")[0]][json.loads(line)[0]].append(line)
    return readings
