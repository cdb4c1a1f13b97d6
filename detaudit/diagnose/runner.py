"""Makes the runs of an audit. Most belong to a round, in which each is compared with the first."""

import collections
import itertools
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from detaudit.causes.origin import Mismatch
from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.compare.traces import WrittenPair, compare
from detaudit.diagnose import zoom
from detaudit.diagnose.announcer import Announcer
from detaudit.diagnose.follower import WHOLE, Follower, Limits, OutOfTime
from detaudit.diagnose.progress import Position, Progress
from detaudit.diagnose.replays import Replays
from detaudit.diagnose.sizes import Sizes
from detaudit.diagnose.warm import WarmRuns
from detaudit.errors import OwnFailure, RunError
from detaudit.findings.varied import owes_outcome
from detaudit.record.log.kept import kept_folder
from detaudit.report.model import Failure
from detaudit.trace.notes import End, N, SeveralStreams
from detaudit.trace.plan import CompareRun, MeasureRun, Plan, Run, SearchRun
from detaudit.trace.reader import open_run
from detaudit.workloads.hash_seeds import mark_listed_sets_visible, seed_for_first_run, with_first_seed
from detaudit.workloads.workload import Workload
from detaudit.written.record import Written

# The first look lasts about this long, and each further one `NEXT_LOOK` times as long as the one before.
FIRST_LOOK_S = 20.0
NEXT_LOOK = 10
# A job that is known to last no longer than this many looks is run to its end at once.
SHORT_JOB_LOOKS = 4
# A first run may use this share of the time that is left, so that a second run fits too.
BUDGET_SHARE = 0.45
# This returns whether a round has shown enough to stop early.
Until = Callable[[Round], bool]


def _differs(round: Round) -> bool:
    return round.differs


class Runner:
    """Plays rounds: it starts their runs, and compares each run with the round's first.

    A long job first gets *looks*, which are pairs of runs that are ended early. A look is returned only if it differs.
    `WarmRuns` chooses the files that each run starts from, and `Replays` chooses its clock.
    """

    def __init__(
        self, workload: Workload, folder: Path, runs: int, progress: Progress, deadline: float = math.inf
    ) -> None:
        self.workload = workload
        self.runs = runs
        self.announcer = Announcer(progress)
        self.follower = Follower(workload, progress, deadline)
        self._folder = folder
        self._progress = progress
        self._deadline = deadline
        self._numbers = itertools.count()
        self._look_s = FIRST_LOOK_S
        self.warm = WarmRuns(workload)
        # This is the latest run's round, provided that the run followed its plan and started from the original files.
        self._last_cold_run: Round | None = None
        self.replays = Replays(restores_files=workload.restores_files)
        self.sizes = Sizes()
        # Every difference in printed or written output is collected here.
        self.mismatches: list[Mismatch] = []
        # This is set if the latest run was the first of its round, or had that run's clock.
        self._has_first_clock = False
        # This is set once a first run has been repeated because it filled a cache.
        self._has_made_again = False
        # Any failed check blocks a pass.
        self.failed_checks: list[Failure] = []
        # A verdict may rest on these rounds. They are listed as soon as their first run is made.
        self.judged: list[Round] = []

    def for_workload(self, workload: Workload) -> "Runner":
        """Return a new runner for another workload. It has the same settings, and shares the recorder's failures."""
        runner = Runner(workload, self._folder, self.runs, self._progress, self._deadline)
        runner._numbers = self._numbers
        runner.follower.own_failures = self.follower.own_failures
        return runner

    def unused_path(self, name: str) -> Path:
        """Return a path in the audit's temporary folder that has not been given out before."""
        return self._folder / f"{name}{next(self._numbers)}"

    def launch(
        self,
        run: Run,
        position: Position,
        limits: Limits = WHOLE,
        first_ends: Sequence[End] = (),
        keep: Sequence[str] = (),
    ) -> list[End]:
        """Put the files back, except for the created ones in `keep`, make a run, and return its closing notes.

        Every run of an audit is made here. `first_ends` are the closing notes of the run that it is compared with.
        """
        self._last_cold_run = None
        self._has_first_clock = not run.number or bool(run.clock_from)
        self.workload.rewind(keep)
        ends = self.follower.launch(run, position, limits, first_ends)
        self.warm.after_run()
        return ends

    def play(self, purpose: str, plan: Plan, until: Until = _differs, times: int = 1) -> Round:
        """Play a round with `times` the usual number of runs. It may stop early on a difference, never on agreement."""
        return self.complete(self.look(purpose, plan, until), purpose, until, times)

    def complete(self, round: Round, purpose: str, until: Until = _differs, times: int = 1) -> Round:
        """Add the runs that a round lacks. If that leaves a doubt, play another round with the ops that settle it."""
        self._extend_until(round, purpose, lambda round: round.is_doubtful or until(round), times)
        leaves_doubt = round.is_doubtful or _has_unfollowed_streams(round)
        if round.plan.is_all_ops or not leaves_doubt:
            return round
        return self.play("looking closer", zoom.settling(round), until, times)

    def look(self, purpose: str, plan: Plan, until: Until = _differs) -> Round:
        """Begin a round, unless a look at the first part of the job already shows what `until` asks for."""
        share = BUDGET_SHARE
        while True:
            limits = self._limits_of_look(share)
            round = self.begin(purpose, plan, limits)
            if not round.is_cut:
                return round
            if self.follower.seconds > limits.seconds:
                # The budget has cut this look short. The next one may use all that is left.
                share = math.inf
            self.extend(round, purpose)
            while round.awaits_replay:
                self.extend(round, purpose)
            if _has_shown_enough(round, until):
                return round
            self.discard(round)
            if self.follower.seconds_left < self.follower.seconds:
                # No further run could get as far as the last one did.
                raise OutOfTime
            self._look_s *= NEXT_LOOK

    def _limits_of_look(self, share: float) -> Limits:
        """Return the limits of a first run that may use this share of the time that is left."""
        seconds = share * self.follower.seconds_left
        whole_seconds = self.follower.whole_seconds
        if whole_seconds is not None and whole_seconds <= SHORT_JOB_LOOKS * self._look_s:
            return Limits(seconds=seconds)
        return Limits(seconds=seconds, loop_seconds=self._look_s)

    def up_to(self, purpose: str, plan: Plan, steps: int | None) -> Round:
        """Play a round that stops at the first run that differs, and whose runs end after this many steps."""
        round = self.begin(purpose, plan, until=steps)
        self._extend_until(round, purpose, _differs)
        return round

    def _extend_until(self, round: Round, purpose: str, until: Until, times: int = 1) -> None:
        """Add runs until the round has them all or `until` says so, but never stop while a replay is awaited."""
        while round.awaits_replay or (self.lacks_runs(round, times) and not until(round)):
            self.extend(round, purpose)

    def lacks_runs(self, round: Round, times: int = 1) -> bool:
        if round.runs < self.runs * times or not round.has_free_run:
            return True
        return bool(self.warm.files_for(round)) or owes_outcome(round)

    def extend(self, round: Round, purpose: str) -> None:
        """Add the next run. The run that is given earlier files comes last, right after an ordinary run."""
        replayed = self.replays.is_next(round)
        keep = self._files_for_next_run(round)
        if keep and replayed and self._has_first_clock:
            # With the same clock, the run would find its own dated folder taken. So a run with the real clock goes
            # first.
            keep = []
            replayed = False
        if keep:
            comparison = self._against_warm(round, purpose, keep, replayed=replayed)
        else:
            comparison = self.against(round, purpose, round.plan, replayed=replayed, may_end=True)
        if comparison is None:
            return
        if self._may_be_cache_at_work(round, comparison):
            self._has_made_again = True
            self._run_first(purpose, round, WHOLE)
            return
        round.comparisons.append(comparison)
        self.replays.learn(round, comparison)
        if isinstance(round.plan.kind, CompareRun | SearchRun):
            self.mismatches += comparison.mismatches
        if round.differs and all(comparison.warm for comparison in round.comparisons):
            # Only a run from the original files can tell whether the leftover files caused the difference.
            self.extend(round, purpose)
        self.announcer.run_compared(round)

    def _files_for_next_run(self, round: Round) -> list[str]:
        is_due = round.runs >= self.runs - 1 and self._last_cold_run is round
        must_settle_first = round.awaits_replay and round.differs
        if not is_due or must_settle_first:
            return []
        return self.warm.files_for(round)

    def _may_be_cache_at_work(self, round: Round, comparison: Comparison) -> bool:
        """Return whether to repeat the first run, because it filled a cache and only its output differs.

        A run that downloads or compiles something often prints that it does. A first run is repeated only once.
        """
        if self._has_made_again or round.comparisons or round.is_cut or round.is_borrowed:
            return False
        if round.written is None or not round.written.filled_cache:
            return False
        return comparison.differs_only_written or _may_differ_only_in_times(comparison)

    def _against_warm(self, round: Round, purpose: str, keep: Sequence[str], *, replayed: bool) -> Comparison | None:
        """Make a run that is given the files in `keep`. Return None if it failed, or is not to be compared."""

        def once_more(files: Sequence[str]) -> Comparison:
            return self.against(round, purpose, round.plan, keep=files, replayed=False)

        try:
            comparison = self.against(round, purpose, round.plan, keep=keep, replayed=replayed)
        except RunError as error:
            if failure := self.warm.failed(keep, error):
                self.failed_checks.append(failure)
            return None
        if comparison.warm and _may_differ_only_in_times(comparison):
            # A run without the files could not tell labels from the files' effect, so this run is tried again.
            round.has_labels = True
            return None
        round.tried_warm = self.warm.counts(comparison, once_more)
        return comparison if round.tried_warm else None

    def begin(
        self,
        purpose: str,
        plan: Plan,
        limits: Limits = WHOLE,
        until: int | None = None,
        like: Round | None = None,
        repeating: Round | None = None,
    ) -> Round:
        """Make the first run of a round.

        With `like`, it gets the clock of that round's first run. With `repeating`, it gets that round's added holds,
        and the hash seed and the depths of its first run.
        """
        round = Round(zoom.for_holds(plan), self.unused_path("round"))
        if repeating:
            round.plan = replace(plan, zoom=repeating.plan.zoom)
            round.added = repeating.added
        self._run_first(purpose, round, limits, until, like, repeating)
        if isinstance(plan.kind, CompareRun) and not plan.holds:
            self.judged.append(round)
        return round

    def _run_first(
        self,
        purpose: str,
        round: Round,
        limits: Limits,
        until: int | None = None,
        like: Round | None = None,
        repeating: Round | None = None,
    ) -> None:
        self.discard(round)
        round.clock.mkdir(parents=True)
        _kept_by(round).mkdir()
        run = Run(
            plan=round.plan,
            folder=str(round.folder / "first"),
            store=str(round.folder / "store"),
            until=until,
            unreplayed=self.replays.unreplayed,
            added=round.added,
            kept=str(_kept_by(repeating or round)),
        )
        round.first_plan = round.plan
        round.kept_holds = None
        round.hash_seed = repeating.hash_seed if repeating else seed_for_first_run(run)
        run = self.sizes.for_first_run(with_first_seed(run, round.hash_seed), round)
        compares_output = not isinstance(round.plan.kind, MeasureRun)
        if compares_output:
            run = replace(run, clock_to=str(round.clock))
        if like:
            run = replace(run, clock_from=str(like.clock))
        round.first_ends = self._launch_in_round(purpose, run, limits, round, keep=())
        round.written = self.workload.written if compares_output else None
        if round.written:
            mark_listed_sets_visible(run.store, round.written)
        self._last_cold_run = round

    def against(
        self,
        round: Round,
        purpose: str,
        plan: Plan,
        *,
        keep: Sequence[str] = (),
        replayed: bool | None = None,
        may_end: bool = False,
    ) -> Comparison:
        """Make one more run, perhaps under another plan, and compare it with the round's first.

        `keep` lists the files of the previous run that this one is given. With `may_end`, a long run is ended once it
        differs from the first.
        """
        if replayed is None:
            replayed = self.replays.comes_first and round.reads_clock
        run = self._later_run(round, plan, replayed=replayed)
        # A run that measures differences also needs the steps after the first difference.
        if plan.tolerance or isinstance(plan.kind, MeasureRun):
            may_end = False
        limits = Limits(on_difference=partial(self.announcer.run_differs, round)) if may_end else WHOLE
        try:
            ends = self._launch_in_round(purpose, run, limits, round, keep)
            if plan == round.plan and not keep:
                self._last_cold_run = round
            comparison = self._compare(round, run, keep, self.workload.written)
            self.sizes.learn(run, comparison)
        except RunError as error:
            if replayed and not isinstance(error, OwnFailure):
                raise RunError(f"with the first run's clock, {error}", error.details) from None
            raise
        except KeyboardInterrupt:
            self._keep_unfinished(round, run, keep)
            raise
        finally:
            shutil.rmtree(run.folder, ignore_errors=True)
        was_ended = any(end.early and end.steps != run.stops.get(end.process) for end in ends)
        # The run was ended for a difference that the full comparison does not confirm, so it is made again in full.
        if may_end and was_ended and not comparison.differs_for_sure:
            return self.against(round, purpose, plan, keep=keep, replayed=replayed)
        if any(not earlier.warm for earlier in round.comparisons) and not comparison.differs:
            comparison.slim()
        return comparison

    def _later_run(self, round: Round, plan: Plan, *, replayed: bool) -> Run:
        run = Run(
            plan=zoom.for_run(plan, round, is_last=round.runs == self.runs - 1),
            number=round.runs,
            folder=str(round.folder / "other"),
            store=str(round.folder / "store"),
            stops={end.process.partition("+")[0]: end.steps for end in round.first_ends if end.early},
            unreplayed=self.replays.unreplayed,
            added=round.added,
            kept=str(_kept_by(round)),
        )
        run = self.sizes.for_later_run(with_first_seed(run, round.hash_seed), round)
        return self.replays.with_clock(run, round.clock) if replayed else run

    def add_first_run_of(self, round: Round, other: Round, *, replayed: bool) -> None:
        """Count the first run of another round as the next run of this one. `replayed` says that it had its clock."""
        pair = _written_pair(round, other.written, replayed=replayed)
        round.comparisons.append(compare(round.folder / "first", other.folder / "first", round.plan, written=pair))

    def _compare(self, round: Round, run: Run, keep: Sequence[str], written: Written | None) -> Comparison:
        warm = bool(keep) and (bool(self.workload.files.found) or _has_mixed_file(written))
        pair = _written_pair(round, written, replayed=bool(run.clock_from))
        return compare(round.folder / "first", Path(run.folder), run.plan, warm=warm, written=pair)

    def _keep_unfinished(self, round: Round, run: Run, keep: Sequence[str]) -> None:
        """Compare what an interrupted run has recorded, unless it may have resumed and so cannot be lined up."""
        folder = Path(run.folder)
        if round not in self.judged or not folder.is_dir() or not open_run(folder):
            return
        # What the run printed is not known, so no read or save is assumed to have shown in its output.
        nothing = Written() if round.written else None
        comparison = self._compare(replace(round, written=nothing), run, keep, nothing)
        if comparison.compared and not comparison.warm and run.plan.provoke == round.plan.provoke:
            comparison.unfinished = True
            round.comparisons.append(comparison)

    def notes_of_one_run(self, purpose: str, plan: Plan, kind: type[N]) -> list[N]:
        round = self.begin(purpose, plan)
        notes = []
        for trace in open_run(round.folder / "first").values():
            # Reading a trace to its end collects its notes.
            collections.deque(trace.events(), maxlen=0)
            notes += trace.notes.of(kind)
        self.discard(round)
        return notes

    def _launch_in_round(self, purpose: str, run: Run, limits: Limits, round: Round, keep: Sequence[str]) -> list[End]:
        runs = 2 if round.is_cut else self.runs
        position = Position(purpose=purpose, number=run.number + 1, runs=max(runs, run.number + 1))
        ends = self.launch(run, position, limits, round.first_ends, keep)
        if any(end.early for end in ends):
            # The run was cut short, and no real run of the program would have left these files.
            self.workload.rewind()
        return ends

    @staticmethod
    def discard(round: Round) -> None:
        shutil.rmtree(round.folder, ignore_errors=True)


def _kept_by(round: Round) -> Path:
    return kept_folder(round.folder / "store")


def _written_pair(round: Round, written: Written | None, *, replayed: bool) -> WrittenPair | None:
    if not (round.written and written):
        return None
    return WrittenPair(round.written, written, replayed, may_hold_times=round.reads_clock and not replayed)


def _has_shown_enough(look: Round, until: Until) -> bool:
    """Return whether a look is worth returning. A doubtful one is, if recording its ops can settle the doubt."""
    if look.is_doubtful:
        return not look.plan.is_all_ops
    return until(look)


def _may_differ_only_in_times(comparison: Comparison) -> bool:
    return comparison.is_unsettled and not comparison.differs


def _has_mixed_file(written: Written | None) -> bool:
    """Return whether a run has left a file in which its own part cannot be told from an earlier run's."""
    if written is None:
        return False
    return any(not left.is_whole and not left.appended_at for left in written.files.values())


def _has_unfollowed_streams(round: Round) -> bool:
    """Return whether code that ran without its ops recorded may lack a stream wait. Only ops can show that."""
    plan = round.plan
    if round.differs or not (plan.follows_python and plan.provoke):
        return False
    has_new_code = bool(round.new_steps) or plan.records_layers
    return has_new_code and any(round.notes(SeveralStreams))
