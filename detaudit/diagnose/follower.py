"""Makes one run and watches it: shows its progress, reports its first difference, and ends it early if needed."""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from detaudit.diagnose.live import FirstDifference, LiveRun
from detaudit.diagnose.progress import Position, Progress
from detaudit.errors import OwnFailure, RunError
from detaudit.trace import signals
from detaudit.trace.notes import End
from detaudit.trace.plan import CompareRun, Run
from detaudit.trace.reader import closing_notes, own_failure_first, raise_own_failure
from detaudit.workloads.hash_seeds import with_chosen_seed
from detaudit.workloads.workload import Workload

LOOK_EVERY_S = 0.25
# Before `Limits.loop_seconds` count, a run gets this many times as long as it took to reach its steps.
START_UPS = 3
FORCED_RUN_FACTOR = 3
FORCED_RUN_GRACE_S = 20.0
# A run with less than this to go is left to finish, so that it shows everything that differs.
WORTH_ENDING_S = 3.0


class OutOfTime(KeyboardInterrupt):
    """Raised when the time budget is used up. It ends an audit as Ctrl-C does."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The conditions for ending a run early. It then ends after a step, as it does under `--steps`."""

    seconds: float = math.inf
    # This time comes on top of the allowance that `START_UPS` gives.
    loop_seconds: float = math.inf
    # If this is set, the run may be ended once it differs from the first run. The function is called before that.
    on_difference: Callable[[FirstDifference], None] | None = None


WHOLE = Limits()


class _LoopStart(NamedTuple):
    """The time and the step at which a run was first seen to make steps."""

    seconds: float
    step: int


class Follower:
    """Launches runs one at a time, and keeps the timings that predict how long the next will take."""

    def __init__(self, workload: Workload, progress: Progress, deadline: float) -> None:
        self._workload = workload
        self._progress = progress
        self._deadline = deadline
        # All of detaudit's own errors are kept, even from runs that the audit could do without.
        self.own_failures: list[OwnFailure] = []
        # The next two fields describe the latest run that was not ended early.
        self.whole_seconds: float | None = None
        self._whole_steps: int | None = None
        # This is the longest that any run has taken.
        self._longest_seconds = 0.0
        # The remaining fields describe the latest run.
        self.position = Position(purpose="starting", number=1, runs=1)
        self.seconds = 0.0
        self._loop_start: _LoopStart | None = None

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def launch(self, run: Run, position: Position, limits: Limits, first: Sequence[End]) -> list[End]:
        """Make the run, and return the closing note of each process. `first` has those of the round's first run."""
        self._check_budget()
        if self._workload.fresh or run.plan.fresh:
            run = with_chosen_seed(run)
        folder = Path(run.folder)
        started = time.monotonic()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        self.position = replace(position, steps=self._expected_steps(run))
        self.seconds = 0.0
        self._loop_start = None
        first_folder = folder.with_name("first") if limits.on_difference else None
        live = LiveRun(folder, first_folder, run.plan.infers_steps)
        patience = self._patience(run)

        def meanwhile() -> None:
            """Check on the run. The workload calls this repeatedly while it waits."""
            self._check_budget()
            if time.monotonic() - started > patience:
                raise RunError(f"run {run.number + 1} took over {patience:.0f} s")
            if time.monotonic() - started > self.seconds + LOOK_EVERY_S:
                raise_own_failure(folder)
                had_differed = live.first_difference is not None
                live.look()
                self._advance(live.step, time.monotonic() - started)
                new_difference = None if had_differed else live.first_difference
                if self._is_late(limits) or self._ends_for(new_difference, limits, first):
                    signals.send(run.folder, signals.STOP)

        self._advance(0, 0.0)
        self._run(run, meanwhile)
        self.seconds = time.monotonic() - started
        self._longest_seconds = max(self._longest_seconds, self.seconds)
        ends = closing_notes(folder)
        if not any(end.early for end in ends):
            self.whole_seconds = self.seconds
            self._whole_steps = _steps_made(ends, infers_steps=run.plan.infers_steps)
        return ends

    def _expected_steps(self, run: Run) -> int | None:
        if run.until:
            return run.until
        if stop := max(run.stops.values(), default=0):
            return stop
        return self._whole_steps or run.plan.setup.steps

    def _run(self, run: Run, meanwhile: Callable[[], None]) -> None:
        try:
            with own_failure_first(Path(run.folder)):
                self._workload.run(run, meanwhile)
        except OwnFailure as failure:
            self.own_failures.append(failure)
            raise

    def _patience(self, run: Run) -> float:
        """Return the seconds that the run may take. A forced draw may have given it an endless delay."""
        if run.plan.setup.forced is None or not isinstance(run.plan.kind, CompareRun) or self.whole_seconds is None:
            return math.inf
        return FORCED_RUN_GRACE_S + FORCED_RUN_FACTOR * self._longest_seconds

    def _check_budget(self) -> None:
        if self.seconds_left <= 0:
            raise OutOfTime

    def _advance(self, step: int, seconds: float) -> None:
        """Show the run's progress, with an estimate of the time that the round still needs."""
        self.seconds = seconds
        if step and self._loop_start is None:
            self._loop_start = _LoopStart(seconds, step)
        round_left = None
        run_seconds = self._expected_seconds(step)
        if run_seconds is not None:
            later_runs = self.position.runs - self.position.number
            round_left = max(0.0, run_seconds - seconds) + run_seconds * later_runs
        budget_left = self.seconds_left if math.isfinite(self._deadline) else None
        self.position = replace(self.position, step=step, seconds_left=round_left, budget_left=budget_left)
        self._progress.show(self.position)

    def _expected_seconds(self, step: int) -> float | None:
        """Estimate how long the current run takes in all: by its own pace if that is known, or else by earlier runs."""
        start = self._loop_start
        steps = self.position.steps
        if start is None or not steps or step <= start.step:
            return self.whole_seconds
        pace = (self.seconds - start.seconds) / (step - start.step)
        return self.seconds + max(0, steps - step) * pace

    def _is_late(self, limits: Limits) -> bool:
        start_up = self._loop_start.seconds if self._loop_start else math.inf
        return self.seconds > min(limits.seconds, START_UPS * start_up + limits.loop_seconds)

    def _ends_for(self, difference: FirstDifference | None, limits: Limits, first: Sequence[End]) -> bool:
        """Report a first difference, and return whether the run should be ended because of it."""
        # A run that was given an earlier run's files may have resumed, and so count its steps from another start.
        if difference is None or limits.on_difference is None or self._workload.is_warm():
            return False
        limits.on_difference(difference)
        seconds_to_go = ((end.seconds or 0) * (1 - self.position.step / end.steps) for end in first if end.steps)
        return _is_one_loop(first) and max(seconds_to_go, default=0) > WORTH_ENDING_S


def _steps_made(ends: Sequence[End], *, infers_steps: bool) -> int | None:
    """Return the steps of a whole run. A script's closing note has their number, and a model's its last step."""
    if not ends:
        return None
    steps = max(end.steps for end in ends)
    if not infers_steps:
        return steps + 1
    return steps or None


def _is_one_loop(ends: Sequence[End]) -> bool:
    """Return whether all the work is done by one process, or by one for each rank.

    Only then is it safe to end a run early. Any other process might go on with what an ended one left behind.
    """
    working = [end for end in ends if end.steps or end.module_calls]
    has_one_for_each_rank = len({end.rank for end in working}) == len(working)
    return has_one_for_each_rank and all(end.steps and "+" not in end.process for end in working)
