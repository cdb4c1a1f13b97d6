"""Makes the runs of two sides, each with the files that it should find."""

import collections
import itertools
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from detaudit.diagnose.follower import WHOLE
from detaudit.diagnose.progress import Position
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.gaps import killed_among
from detaudit.terms import Role
from detaudit.trace.notes import End
from detaudit.trace.plan import Depth, Plan, Run, Zoom
from detaudit.trace.reader import open_run, unrecorded
from detaudit.trace.sides import Delta, LeftOut, ModuleKey, ModuleTraits, Pinning, Sheet, SideRun, Variant, read_sheets
from detaudit.trace.sites import Place, SeedPlace
from detaudit.vary.output.kept import KeptOutput, OutputKeeper
from detaudit.workloads.script import ScriptWorkload
from detaudit.workloads.workload import FilesOfRun, Workload
from detaudit.written.appends import EarlierEnds
from detaudit.written.record import Written

MAX_KEPT = 20 * 10**9
# Saved values may take this share of the free space. Layers and float64 each take several times as much as the first
# values.
DISK_SHARE = 0.1


@dataclass
class Sheets:
    """What one run of a side has reported, with a sheet for each of its processes."""

    all: list[Sheet]
    ends: list[End]
    # These are the commands that ran without the recorder, and the names of the processes that were killed.
    unrecorded: Sequence[str] = ()
    killed: Sequence[str] = ()
    # This folder has the run's traces, if its output is kept.
    folder: Path = Path()
    output: KeptOutput | None = None

    @cached_property
    def main(self) -> Sheet:
        """The sheet of the process that did the most."""
        return max(self.all, key=lambda sheet: len(sheet.results) + sheet.calls, default=Sheet())

    @cached_property
    def end(self) -> End:
        return max(self.ends, key=lambda end: (end.steps, end.module_calls or 0), default=End())

    @cached_property
    def deltas(self) -> list[Delta]:
        return [delta for sheet in self.all for delta in sheet.deltas]

    @cached_property
    def differing(self) -> list[Delta]:
        """The deltas in results."""
        return [delta for delta in self.deltas if delta.role]

    @property
    def full_at(self) -> int | None:
        return min((sheet.full_at for sheet in self.all if sheet.full_at is not None), default=None)

    @property
    def nan(self) -> set[tuple[str, str]]:
        """The results that held a NaN, by role and name."""
        return {result for end in self.ends for result in end.nan}

    @property
    def unmatched(self) -> set[Role]:
        """The roles of the results whose shapes could not be matched."""
        return {role for sheet in self.all for role, reason in sheet.unpaired if reason is LeftOut.SHAPE}

    @cached_property
    def modules(self) -> dict[ModuleKey, ModuleTraits]:
        return {owner: traits for sheet in self.all for owner, traits in sheet.modules.items()}


@dataclass(frozen=True, kw_only=True)
class RunClock:
    """The folders of clock readings that a run logs to, or is given."""

    logged: str = ""
    given: str = ""
    # This is given to the run of the first side that precedes a variant's run.
    before: str = ""
    reseeded: frozenset[SeedPlace | Place] = frozenset()
    unreplayed: frozenset[str] = frozenset()


# A run with this clock reads the real time, and logs nothing.
FREE = RunClock()


class Sides:
    """Runs either side. The variant runs after the first side, in the same folder, since it may resume from it."""

    def __init__(self, runner: Runner, variant: Variant, folder: Path) -> None:
        self.variant, self._runner, self._folder = variant, runner, folder / "sides"
        self.plan = runner.workload.plan
        # Each side has a follower of its own, which learns how long its runs are.
        self._followers = [runner.for_workload(runner.workload).follower for _ in range(2)]
        for follower in self._followers:
            follower.own_failures = runner.follower.own_failures
        self._store = self._folder / "store"
        self._store.mkdir(parents=True, exist_ok=True)
        self.limit = min(MAX_KEPT, int(DISK_SHARE * shutil.disk_usage(self._store).free))
        # The variant reads a file that the first side wrote.
        self.second_reads_first = False
        # If the roles are swapped, the variant saves its values and the first side compares.
        self.swapped = False
        self._first_ran_last = False
        # The variant appends to a file, so what it writes depends on the first side's file being there.
        self._second_adds_to_first = False
        self._keeper = OutputKeeper(self._folder / "output", self.limit)
        self._numbers = itertools.count()
        # If files are not put back, these are the ones that the runs have written.
        self._lasting: set[str] = set()
        # This is how those files ended before the latest run.
        self._earlier = EarlierEnds(())

    def new_folder(self) -> Path:
        folder = self._folder / str(next(self._numbers))
        folder.mkdir()
        return folder

    def clock_of(self, *, variant: bool) -> Path:
        """Return the folder with the clock readings of a side's first run."""
        folder = self._folder / ("clock of the variant" if variant else "clock")
        folder.mkdir(exist_ok=True)
        return folder

    def run(
        self,
        purpose: str,
        task: SideRun,
        number: int = 1,
        runs: int = 1,
        *,
        keeps_output: bool = False,
        clock: RunClock = FREE,
    ) -> Sheets:
        """Run the side that `task` is for. If the variant needs the first side's files, that side runs first."""
        workload, is_variant = self._runner.workload, task.second != self.swapped
        if not is_variant:
            workload.rewind()
        elif not self._first_ran_last or clock.given:
            workload.rewind()
            if self.second_reads_first or self._second_adds_to_first:
                position = Position(purpose=f"{purpose}, first side", number=1, runs=1)
                # Where files are not put back, those of a run with a given clock are, and would not be found.
                self._launch(position, SideRun(), None, RunClock(given=clock.before if workload.restores_files else ""))
        side = "variant" if is_variant else "first side"
        position = Position(purpose=f"{purpose}, {side}", number=number, runs=max(runs, number))
        self._first_ran_last = False
        try:
            sheets = self._launch(
                position, task, self.variant if is_variant else None, clock, keeps_output=keeps_output
            )
        except RunError as error:
            raise RunError(f"in the {side}, {error}", error.details) from None
        self._first_ran_last = not is_variant and not clock.given
        if is_variant:
            written = self._written()
            files = written.files.values() if written else ()
            self.second_reads_first |= bool(workload.files.found)
            self._second_adds_to_first |= not all(file.is_whole for file in files)
        return sheets

    def variant_after_itself(self, purpose: str, task: SideRun) -> Sheets:
        """Run the variant twice, so that the second run finds the variant's own files, as a user's next run would."""
        self.run(purpose, task)
        return self._launch(Position(purpose=purpose, number=2, runs=2), task, self.variant, FREE, keeps_output=True)

    def _launch(
        self, position: Position, task: SideRun, variant: Variant | None, clock: RunClock, *, keeps_output: bool = False
    ) -> Sheets:
        setup = replace(self.plan.setup, variant=variant)
        plan = Plan(setup=setup, kind=task, depth=Depth.STEPS, zoom=Zoom(first=False))
        # A run that only serves the search ends with the steps that it is about.
        searches = task.wide or task.gradients or task.inside or task.pinning is not Pinning.NONE
        keeps_output &= self.plan.is_script
        folder = self.new_folder() if keeps_output else self._folder / "run"
        run = Run(
            plan=plan,
            folder=str(folder),
            store=str(self._store),
            until=task.steps.stop - task.offset if searches else None,
            clock_to=clock.logged,
            clock_from=clock.given,
            reseeded=clock.reseeded,
            unreplayed=clock.unreplayed,
        )
        self._earlier = EarlierEnds(self._lasting)
        ends = self._followers[variant is not None].launch(run, position, WHOLE, ())
        sheets = Sheets(read_sheets(folder), ends, unrecorded(folder), _killed(folder), folder)
        if written := self._written():
            if keeps_output:
                sheets.output = self._keeper.keep(written, sheets.all)
            if self._runner.workload.restores_files:
                self._keeper.run_ended(written)
            else:
                self._lasting |= written.files.keys()
            # The workload keeps a file by a hard link, through which the next run's would be written.
            shutil.rmtree(self._store / "files", ignore_errors=True)
        return sheets

    def _written(self) -> Written | None:
        """Return what the latest run printed and wrote, or None if the workload is not a script."""
        workload = self._runner.workload
        if not isinstance(workload, ScriptWorkload) or workload.written is None:
            return None
        added_to = {path for path, left in workload.written.files.items() if not left.is_whole}
        added_to.update(filter(self._earlier.appended_at, workload.written.files))
        files = {path: left._replace(is_whole=path not in added_to) for path, left in workload.written.files.items()}
        return replace(workload.written, files=files)

    def forget(self, values: str) -> None:
        """Delete a set of saved values."""
        for path in self._store.glob(f"{values}-*"):
            path.unlink()

    def alone(self, *, variant: bool) -> Runner:
        """Return a runner for an audit of one side by itself."""
        self._runner.workload.rewind()
        self._first_ran_last = False
        workload = self._runner.workload
        if variant:
            folder = self._folder if self.second_reads_first else None
            workload = _SecondSide(workload, self.variant, folder, self.clock_of(variant=False))
        return self._runner.for_workload(workload)


def _killed(folder: Path) -> list[str]:
    """Return the names of the run's processes that were killed, and whose results matter."""
    unfinished = [trace for trace in open_run(folder).values() if trace.peek_at_end() is None]
    for trace in unfinished:
        collections.deque(trace.events(), maxlen=0)
    return killed_among(unfinished)


class _SecondSide:
    """The variant as a workload of its own. If it is given a folder, each run follows one of the first side."""

    def __init__(self, workload: Workload, variant: Variant, folder: Path | None, clock: Path) -> None:
        # The first side's files are its input, so they must hold the same times for each run.
        self._clock = str(clock) if workload.restores_files else ""
        self._workload, self._folder = workload, folder
        self.fresh, self.leftover_state = workload.fresh, workload.leftover_state
        self.plan = replace(workload.plan, setup=replace(workload.plan.setup, variant=variant))
        self.restores_files = workload.restores_files
        self.rewind = workload.rewind

    @property
    def files(self) -> FilesOfRun:
        """The files of the latest run. What it finds of the first side's files is its input, and no leftover."""
        files = self._workload.files
        return FilesOfRun(caches=files.caches) if self._folder else files

    @property
    def written(self) -> Written | None:
        return self._workload.written

    def is_warm(self) -> bool:
        return not self._folder and self._workload.is_warm()

    def run(self, run: Run, meanwhile: Callable[[], None] = lambda: None) -> None:
        if self._folder:
            self._workload.rewind()
            shutil.rmtree(before := self._folder / "before", ignore_errors=True)
            before.mkdir()
            plan = Plan(setup=self._workload.plan.setup, depth=Depth.STEPS, zoom=Zoom(first=False))
            self._workload.run(Run(plan=plan, folder=str(before), store=str(before), clock_from=self._clock), meanwhile)
        self._workload.run(run, meanwhile)
