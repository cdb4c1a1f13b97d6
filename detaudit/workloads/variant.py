"""Runs the variant of a workload: the second of the two setups that `--vary` compares."""

import shutil
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from detaudit.errors import OwnFailure, RunError
from detaudit.trace.plan import Depth, Plan, Run, Zoom
from detaudit.trace.reader import own_failure_first
from detaudit.trace.sides import SideRun, Variant
from detaudit.workloads.failures import CodeRaised
from detaudit.workloads.workload import FilesOfRun, Workload
from detaudit.written.record import Written


class VariantWorkload:
    """Another workload, the "first side", with one change. Its plan carries the change to where it is applied.

    A variant may resume from a checkpoint that the first side writes. So its first run starts from the first side's
    files. If it uses them, each later run is preceded by a run of the first side, unless one has just been made.
    """

    def __init__(self, first: Workload, variant: Variant, folder: Path) -> None:
        """The runs of the first side that this workload makes leave their traces in `folder`."""
        self.plan = replace(first.plan, setup=replace(first.plan.setup, variant=variant))
        self.leftover_state = first.leftover_state
        self.reads_first_files = False
        # The first side's runs are given the clock readings in this folder, so that its files hold the same times.
        self.clock_of_first: Path | None = None
        self._first = first
        self._variant = variant
        self._folder = folder
        self._adds_to_first_files = False
        self._starts_from_latest_run = False
        self._has_completed_a_run = False

    @property
    def fresh(self) -> bool:
        return self._first.fresh

    @property
    def restores_files(self) -> bool:
        return self._first.restores_files

    @property
    def files(self) -> FilesOfRun:
        """What the latest run did with files. Those of the first side are its input, and no leftovers."""
        if self.reads_first_files:
            return FilesOfRun(caches=self._first.files.caches)
        return self._first.files

    @property
    def written(self) -> Written | None:
        return self._first.written

    @property
    def needs_first_files(self) -> bool:
        """Whether a run that is compared with the first side's must start from that side's files."""
        # A file that the variant only adds to cannot change its results, but is compared with the first side's.
        return self.reads_first_files or self._adds_to_first_files

    def is_warm(self) -> bool:
        return not self.reads_first_files and self._first.is_warm()

    def start_from_latest_run(self) -> None:
        """Let the next run find all the files as the latest run of either side has left them."""
        self._starts_from_latest_run = True

    def rewind(self, keep: Collection[str] = ()) -> None:
        if not self._starts_from_latest_run:
            self._first.rewind(keep)

    def run(self, run: Run, meanwhile: Callable[[], None] = lambda: None) -> None:
        # Any other kind of run is part of an audit of the variant by itself.
        is_compared_with_first = isinstance(run.plan.kind, SideRun)
        needs_first_files = self.needs_first_files if is_compared_with_first else self.reads_first_files
        has_its_files = self._starts_from_latest_run
        self._starts_from_latest_run = False
        if needs_first_files and not has_its_files:
            self._run_first_side(meanwhile)
        self._run_variant(run, meanwhile)
        if is_compared_with_first:
            self._note_use_of_files()

    def _run_first_side(self, meanwhile: Callable[[], None]) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        plan = plan_of_side(self._first, SideRun())
        run = Run(plan=plan, folder=str(self._folder), store=str(self._folder))
        # Where files are not put back, those of a run with a given clock still are, and so would not be found.
        if self.clock_of_first and self.restores_files:
            run = replace(run, clock_from=str(self.clock_of_first))
        try:
            with own_failure_first(self._folder):
                self._first.run(run, meanwhile)
        except OwnFailure:
            raise
        except RunError as error:
            raise RunError(f"the run of the first side that makes its files failed: {error}", error.details) from None

    def _run_variant(self, run: Run, meanwhile: Callable[[], None]) -> None:
        try:
            self._first.run(run, meanwhile)
        except CodeRaised as error:
            if self._variant.key != "batch" or self._has_completed_a_run:
                raise
            hint = f"it does not take one sample alone, so axis {self._variant.value} may be no batch axis"
            raise RunError(f"{error}; {hint}", error.details) from None
        self._has_completed_a_run = True

    def _note_use_of_files(self) -> None:
        if self._first.files.found:
            self.reads_first_files = True
        if self.written and not all(left.is_whole for left in self.written.files.values()):
            self._adds_to_first_files = True


def plan_of_side(side: Workload, task: SideRun) -> Plan:
    """Return the plan of a run of either side. The task says what it keeps or compares, so no op is recorded."""
    return Plan(setup=side.plan.setup, kind=task, depth=Depth.STEPS, zoom=Zoom(first=False))
