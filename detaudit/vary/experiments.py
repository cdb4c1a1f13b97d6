"""The runs that a search between two sides makes, and what they have established."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from detaudit.errors import RunError
from detaudit.findings.gaps import failed_check
from detaudit.report.model import Failure
from detaudit.trace.sides import Delta, DeltaKey, Pinning, SideRun
from detaudit.vary.judge import DeltaSource, Judged, by_key, is_beyond, persists, sources_of
from detaudit.vary.records import SideRecord
from detaudit.vary.sides import Sides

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
        self._plain_deltas = by_key(outcome.compared.deltas)
        self._steps = task.steps

    def save(self, purpose: str, task: SideRun, *, keeps_output: bool = False) -> SideRecord:
        """Run the side that saves its values."""
        saved = self.sides.run(self.sides.saving, purpose, self._within_room(task), keeps_output=keeps_output)
        if saved.full_at is not None:
            self.outcome.full_at = saved.full_at
            self._steps = range(self._steps.start, saved.full_at)
        return saved

    def compare(self, purpose: str, task: SideRun, *, keeps_output: bool = False) -> SideRecord:
        """Run the side that compares its values with the saved ones."""
        task = replace(self._within_room(task), offset=self.offset)
        return self.sides.run(self.sides.comparing, purpose, task, keeps_output=keeps_output)

    def _within_room(self, task: SideRun) -> SideRun:
        return replace(task, steps=range(task.steps.start, min(task.steps.stop, self._steps.stop)))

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
