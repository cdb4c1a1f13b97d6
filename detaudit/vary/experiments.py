"""The runs that a search between two sides makes, and what they have established."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from detaudit.errors import RunError
from detaudit.findings.gaps import failed_check
from detaudit.ops.rounding import EPSILON_32
from detaudit.report.model import Failure
from detaudit.trace.sides import Delta, DeltaKey, Pinning, SideRun
from detaudit.vary.judge import NOISE_64, DeltaSource, Judged, by_key, is_beyond, persists, sources_of
from detaudit.vary.records import SideRecord
from detaudit.vary.sides import Side, Sides

# These name the sets of saved values: from the first comparison, with gradients as well, and in float64.
PLAIN = "plain"
WITH_GRADIENTS = "gradients"
FLOAT64 = "float64"
# Amid the noise of ops without float64, a delta counts as cancelled if at most this share of it is left.
CANCELLED_SHARE = 1e-3


@dataclass(kw_only=True)
class SideOutcome:
    """What the runs of two sides have established so far."""

    # In the first comparison, one run `saved` its values and the other `compared` with them. Nothing was held fixed.
    task: SideRun
    saved: SideRecord
    compared: SideRecord
    # The values have been saved with their gradients already.
    has_gradients: bool = False
    # In this run, each module was given the saved inputs.
    pinned: SideRecord | None = None
    # These are both sides in float64. The one that saved its values comes first.
    in_float64: tuple[SideRecord, SideRecord] | None = None
    judged: Judged | None = None
    # These sources differ by more than rounding, and are reported.
    sources: list[DeltaSource] = field(default_factory=list)
    # These differ by more than rounding too, but reach no result.
    harmless: list[DeltaSource] = field(default_factory=list)
    explained: bool = False
    # From this step on there was no room to save values.
    full_at: int | None = None
    remarks: list[str] = field(default_factory=list)
    failed_checks: list[Failure] = field(default_factory=list)


class MayBeNoise(Exception):
    """Raised at a delta that the float32 convolutions of a run in float64 may have made."""


class Experiments:
    """Makes the runs of a search, and records in `outcome` what they show."""

    def __init__(self, sides: Sides, task: SideRun, offset: int, outcome: SideOutcome) -> None:
        self.sides = sides
        self.task = task
        self.offset = offset
        self.outcome = outcome
        self.epsilon = max(process.epsilon for process in (*outcome.saved.processes, *outcome.compared.processes))
        # Ops without float64 leave this much relative error in the results.
        self.noise = 0.0
        # Some layer has differed by more than rounding at the program's own precision.
        self.expects_gross = False
        self._has_narrowed = False
        self._plain_deltas = by_key(outcome.compared.deltas)
        self._steps = task.steps

    def save(self, purpose: str, task: SideRun, *, keeps_output: bool = False, replays: bool = False) -> SideRecord:
        """Run the side that saves its values."""
        saved = self._run(self.sides.saving, purpose, task, keeps_output, replays)
        if saved.full_at is not None:
            self.outcome.full_at = saved.full_at
            self._steps = range(self._steps.start, saved.full_at)
        return saved

    def compare(self, purpose: str, task: SideRun, *, keeps_output: bool = False, replays: bool = False) -> SideRecord:
        """Run the side that compares its values with the saved ones."""
        return self._run(self.sides.comparing, purpose, replace(task, offset=self.offset), keeps_output, replays)

    def _run(self, side: Side, purpose: str, task: SideRun, keeps_output: bool, replays: bool) -> SideRecord:
        """Make a run in the steps that there is room for. One that `replays` is given a clock if that is awaited."""
        task = replace(task, steps=range(task.steps.start, min(task.steps.stop, self._steps.stop)))
        clock = self.sides.awaited_clock(side) if replays else None
        run = self.sides.run(side, purpose, task, keeps_output=keeps_output, clock=clock)
        self._has_narrowed |= run.main.has_narrowed_convolutions
        is_narrowed = self._has_narrowed and task.in_float64 and task.narrows_convolutions
        if is_narrowed and not task.ops_in and any(map(self._may_be_noise, run.deltas)):
            raise MayBeNoise
        return run

    def _may_be_noise(self, delta: Delta) -> bool:
        if delta.size.non_finite:
            return True
        is_clearly_real = self.expects_gross and is_beyond(delta, EPSILON_32)
        return delta.error > NOISE_64 and not is_clearly_real

    def start_over(self) -> None:
        """Forget what the runs in float64 have established."""
        outcome = self.outcome
        outcome.in_float64 = None
        outcome.judged = None
        outcome.explained = False
        outcome.sources = []
        outcome.harmless = []
        outcome.remarks = []
        self.noise = 0.0

    def stays(self, delta: Delta, judged: Judged) -> bool:
        """Return whether a delta is more than rounding, by this way of judging."""
        if judged is Judged.FLOAT64:
            return persists(delta, self._plain_deltas.get(delta.key))
        return judged is Judged.BITS or is_beyond(delta, self.epsilon)

    def differs(self, run: SideRecord, judged: Judged, noise: float = 0.0) -> bool:
        """Return whether the results differ by more than rounding and `noise`.

        Raises RunError if they agree only because some were left out.
        """
        for delta in run.differing:
            is_noise = 0 < delta.error <= noise
            if self.stays(delta, judged) and not is_noise:
                return True
        if not run.has_compared or run.unmatched - self.outcome.compared.unmatched:
            raise RunError("some results could no longer be matched")
        return False

    def let_go(self, trial: Sequence[DeltaSource], judged: Judged, task: SideRun, held: Collection[DeltaKey]) -> None:
        """Run with the sources in `trial` let go, and set them aside as harmless if the results still agree.

        All other sources, and the deltas in `held`, are corrected in that run.
        """
        outcome = self.outcome
        others = [source for source in outcome.sources if source not in trial]
        keys = frozenset(held).union(*(source.keys for source in others))
        released = self.compare("letting one origin go", replace(task, pinning=Pinning.HELD, held=keys))
        largest = max(source.error for source in trial)
        if not self.differs(released, judged, min(self.noise, CANCELLED_SHARE * largest)):
            outcome.sources = others
            outcome.harmless = [*outcome.harmless, *trial]

    def sources(self, deltas: Sequence[Delta]) -> list[DeltaSource]:
        return sources_of(deltas, self.outcome.compared.modules, self.sides.plan, steps=self._steps)

    def failed(self, check: str, error: RunError) -> None:
        """Note a check that failed. The search goes on, and can still find a fault, but cannot clear the sides."""
        self.outcome.failed_checks.append(failed_check(check, error))

    def give_up_float64(self, error: RunError) -> None:
        self.failed("the run in float64, which tells rounding from a small fault,", error)

    def finish(self, judged: Judged, *, certain: bool = True) -> None:
        self.outcome.judged = judged
        self.outcome.explained = certain and self.outcome.full_at is None
