"""Makes the runs of two sides. Each side is a workload with a runner of its own.

The first run of a side begins a round, as in any audit, and so logs the clock. Its later runs are not added to that
round, since most have another task and share a store of values with the other side.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from detaudit.compare.round import Round
from detaudit.diagnose.progress import Position
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.killed import killed_in_run
from detaudit.terms import Tolerance
from detaudit.trace.notes import End
from detaudit.trace.plan import Run
from detaudit.trace.reader import unrecorded
from detaudit.trace.sides import Pinning, SideRun, Variant, read_process_records
from detaudit.vary.output.kept import OutputKeeper
from detaudit.vary.records import SideRecord
from detaudit.workloads.variant import VariantWorkload, plan_of_side

MAX_KEPT = 20 * 10**9
# Saved values may take this share of the free space. Layers and float64 each take several times as much as the first
# values.
DISK_SHARE = 0.1


@dataclass(eq=False)
class Side:
    """One of the two setups, with the runs in which nothing was changed or held."""

    name: str
    runner: Runner
    # The first run begins this round. Its results are aligned with the other side's, and its output is compared.
    round: Round = field(init=False)
    first_run: SideRecord = field(init=False)
    repeats: list[SideRecord] = field(default_factory=list)
    # The output of these runs differs, and only a run with the first one's clock can tell whether that is in times.
    awaits_replay: bool = False


class Sides:
    """Runs either side. Both work in one folder, since the variant may resume from what the first side writes."""

    def __init__(self, runner: Runner, change: Variant, tolerance: Tolerance | None) -> None:
        self.change = change
        self.plan = runner.workload.plan
        self._runner = runner
        self._folder = runner.unused_path("sides")
        self._store = self._folder / "store"
        self._store.mkdir(parents=True)
        self._variant_workload = VariantWorkload(runner.workload, change, self._folder / "before")
        self.first = Side("first side", runner.for_workload(runner.workload))
        self.variant = Side("variant", runner.for_workload(self._variant_workload))
        self.both = self.first, self.variant
        # One side saves its values, and the other compares its own with those.
        self.saving = self.first
        self.comparing = self.variant
        limit = min(MAX_KEPT, int(DISK_SHARE * shutil.disk_usage(self._store).free))
        # A run with this task only notes the fingerprints of its results. Every other task is derived from it.
        self.plain_task = SideRun(same_program=change.key != "script", limit=limit, tolerance=tolerance)
        self._keeper = OutputKeeper(self._folder / "output", limit, restores_files=runner.workload.restores_files)
        # The latest run was the first side's, and its files are still there. They may be those of a replay.
        self._has_files_of_first = False
        self._are_files_replayed = False

    @property
    def variant_needs_first_files(self) -> bool:
        """Whether each run of the variant must come right after one of the first side."""
        return self._variant_workload.needs_first_files

    @property
    def swapped(self) -> bool:
        """Whether it is the variant that saves its values."""
        return self.saving is self.variant

    def swap(self) -> None:
        """Let the variant save its values, unless it reads the first side's files and so must run after that side."""
        if not self._variant_workload.reads_first_files:
            self.saving = self.variant
            self.comparing = self.first

    def begin(self, side: Side) -> None:
        """Make the side's first run, or make it again."""
        plan = plan_of_side(side.runner.workload, self._task_of(side, self.plain_task))
        with self._running(side, clock=None):
            side.round = side.runner.begin(f"comparing, {side.name}", plan)
        side.first_run = self._record(side.round.folder / "first", side.round.first_ends, keeps_output=True)
        # The round keeps the run's files by hard links, through which the variant could still write to them.
        shutil.rmtree(side.round.folder / "store" / "files", ignore_errors=True)
        if side.first_run.kept_output:
            side.round.written = side.first_run.output.written

    def repeat(self, side: Side, task: SideRun) -> SideRecord:
        """Make one of the runs that show whether the side repeats. The task may save or compare, but holds nothing."""
        position = Position(purpose="comparing", number=len(side.repeats) + 2, runs=self._runner.runs)
        side.repeats.append(self._launch(side, position, task, keeps_output=True))
        return side.repeats[-1]

    def run(
        self, side: Side, purpose: str, task: SideRun, *, keeps_output: bool = False, clock: Path | None = None
    ) -> SideRecord:
        """Make a run for an experiment. If there is a `clock`, the run is given the readings in that folder."""
        position = Position(purpose=purpose, number=1, runs=1)
        return self._launch(side, position, task, keeps_output=keeps_output, clock=clock, until=_steps_needed(task))

    def awaited_clock(self, side: Side) -> Path | None:
        """Return the side's own clock if a side awaits a replay, so that a run of the search can serve as that too.

        Where files are not put back, those of a replayed run still are, and the variant would not find them.
        """
        if self._runner.workload.restores_files and any(each.awaits_replay for each in self.both):
            return side.round.clock
        return None

    def run_variant_after_itself(self, purpose: str) -> SideRecord:
        """Run the variant twice, so that the second run finds the variant's own files, as a user's next run would."""
        self.run(self.variant, purpose, self.plain_task)
        self._variant_workload.start_from_latest_run()
        position = Position(purpose=purpose, number=2, runs=2)
        return self._launch(self.variant, position, self.plain_task, keeps_output=True)

    def runner_for_audit_of(self, side: Side) -> Runner:
        """Return a new runner, for an audit of one side by itself."""
        self._has_files_of_first = False
        self._variant_workload.clock_of_first = self.first.round.clock
        return side.runner.for_workload(side.runner.workload)

    def forget(self, values: str) -> None:
        """Delete a set of saved values."""
        for folder in self._store.glob(f"{values}-*"):
            shutil.rmtree(folder)

    def _launch(
        self,
        side: Side,
        position: Position,
        task: SideRun,
        *,
        keeps_output: bool,
        clock: Path | None = None,
        until: int | None = None,
    ) -> SideRecord:
        folder = self._folder / "run"
        if keeps_output and self.plan.follows_io:
            folder = self._runner.unused_path("side run")
        plan = plan_of_side(side.runner.workload, self._task_of(side, task))
        run = Run(plan=plan, folder=str(folder), store=str(self._store), until=until)
        if clock:
            run = side.runner.replays.with_clock(run, clock)
        with self._running(side, clock):
            ends = side.runner.launch(run, replace(position, purpose=f"{position.purpose}, {side.name}"))
        record = self._record(folder, ends, keeps_output=keeps_output)
        record.is_replayed = clock is not None
        return record

    def _task_of(self, side: Side, task: SideRun) -> SideRun:
        return replace(task, second=side is self.comparing)

    @contextmanager
    def _running(self, side: Side, clock: Path | None) -> Iterator[None]:
        """Around a run, tell the variant which files to start from, and name the side in an error."""
        variant = self._variant_workload
        # To repeat its first run exactly, the variant needs the files of the first side's first run.
        replays_own_clock = clock is not None and clock == side.round.clock
        do_files_fit = replays_own_clock if self._are_files_replayed else clock is None
        if side is self.variant and self._has_files_of_first and do_files_fit:
            variant.start_from_latest_run()
        variant.clock_of_first = self.first.round.clock if replays_own_clock else None
        self._has_files_of_first = False
        try:
            yield
        except RunError as error:
            raise RunError(f"in the {side.name}, {error}", error.details) from None
        # The files of a run with a given clock may be put back at once, even where others stay.
        do_files_stay = clock is None or self._runner.workload.restores_files
        self._has_files_of_first = side is self.first and do_files_stay
        self._are_files_replayed = clock is not None

    def _record(self, folder: Path, ends: list[End], *, keeps_output: bool) -> SideRecord:
        """Gather what the latest run has reported."""
        processes = read_process_records(folder)
        record = SideRecord(
            processes=processes, ends=ends, unrecorded=unrecorded(folder), killed=killed_in_run(folder), folder=folder
        )
        written = self._runner.workload.written
        if keeps_output and written:
            record.kept_output = self._keeper.keep(written, processes)
        return record


def _steps_needed(task: SideRun) -> int | None:
    """Return after how many steps a run can end. One that only serves the search ends with the steps it is about."""
    holds_values = task.pinning is not Pinning.NONE
    looks_closer = task.in_float64 or task.gradients or bool(task.ops_in)
    if holds_values or looks_closer:
        return task.steps.stop - task.offset
    return None
