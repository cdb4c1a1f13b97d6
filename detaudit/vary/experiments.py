"""The runs that a search between two sides makes, and what they have established."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from detaudit.errors import RunError
from detaudit.findings.gaps import failed_check
from detaudit.report.model import Failure
from detaudit.trace.sides import Delta, DeltaKey, Pinning, SideRun
from detaudit.vary.judge import DeltaSource, Judged, by_key, is_beyond, persists, sources_of
from detaudit.vary.launch import Sheets, Sides

PLAIN, TAPPED, WIDE = "plain", "tapped", "wide"  # the names of kept values
FADING = 1e-3  # amid the noise of ops without float64, a delta has cancelled if this share of it is left


@dataclass
class SideOutcome:
    """What the runs of two sides have established so far."""

    first: Sheets  # these two ran with nothing held fixed
    plain: Sheets
    pinned: Sheets | None = None  # each module was given the first side's inputs
    wide: tuple[Sheets, Sheets] | None = None  # both sides in float64, the one that kept its values first
    judged: Judged | None = None
    sources: list[DeltaSource] = field(default_factory=list)  # of more than rounding
    harmless: list[DeltaSource] = field(default_factory=list)  # they differ by more than rounding, and reach no result
    explained: bool = False
    full_at: int | None = None  # from this step on there was no room to keep values
    remarks: list[str] = field(default_factory=list)
    failed_checks: list[Failure] = field(default_factory=list)


class Experiments:
    def __init__(self, sides: Sides, task: SideRun, offset: int, outcome: SideOutcome) -> None:
        self.sides, self.task, self.offset, self.outcome = sides, task, offset, outcome
        self.epsilon = max(sheet.epsilon for sheets in (outcome.first, outcome.plain) for sheet in sheets.all)
        self.noise = 0.0  # that ops without float64 leave in the results
        self._plain, self._steps = by_key(outcome.plain.deltas), task.steps

    def keep(self, purpose: str, task: SideRun, *, keeps_output: bool = False) -> Sheets:
        kept = self.sides.run(purpose, self._within_room(task), keeps_output=keeps_output)
        if kept.full_at is not None:
            self.outcome.full_at, self._steps = kept.full_at, range(self._steps.start, kept.full_at)
        return kept

    def compare(self, purpose: str, task: SideRun, *, keeps_output: bool = False) -> Sheets:
        return self.sides.run(
            purpose, replace(self._within_room(task), second=True, offset=self.offset), keeps_output=keeps_output
        )

    def _within_room(self, task: SideRun) -> SideRun:
        return replace(task, steps=range(task.steps.start, min(task.steps.stop, self._steps.stop)))

    def stays(self, delta: Delta, judged: Judged) -> bool:
        if judged is Judged.FLOAT64:
            return persists(delta, self._plain.get(delta.key))
        return judged is Judged.BITS or is_beyond(delta, self.epsilon)

    def differs(self, sheets: Sheets, judged: Judged, noise: float = 0.0) -> bool:
        """Do the results differ by more than rounding? Raises RunError if they agree only by leaving some out."""
        if any(self.stays(delta, judged) and not 0 < delta.error <= noise for delta in sheets.differing):
            return True
        compared = sheets.differing or any(sheet.equal for sheet in sheets.all)
        if not compared or sheets.unmatched - self.outcome.plain.unmatched:
            raise RunError("some results could no longer be matched")
        return False

    def let_go(self, trial: Sequence[DeltaSource], judged: Judged, task: SideRun, held: Collection[DeltaKey]) -> None:
        """Set these aside as harmless, if the results agree with only the other sources, and `held`, corrected."""
        outcome = self.outcome
        others = [source for source in outcome.sources if source not in trial]
        keys = frozenset(held).union(*(source.keys for source in others))
        released = self.compare("letting one origin go", replace(task, pinning=Pinning.HELD, held=keys))
        largest = max(delta.error for source in trial for delta in source.deltas)
        if not self.differs(released, judged, min(self.noise, FADING * largest)):
            outcome.sources, outcome.harmless = others, [*outcome.harmless, *trial]

    def sources(self, deltas: Sequence[Delta]) -> list[DeltaSource]:
        return sources_of(deltas, self.outcome.plain.modules, is_script=self.sides.plan.is_script, steps=self._steps)

    def failed(self, check: str, error: RunError) -> None:
        """The search goes on without this check. It can then still find a fault, but no longer clear the sides."""
        self.outcome.failed_checks.append(failed_check(check, error))

    def give_up_float64(self, error: RunError) -> None:
        self.failed("the run in float64, which tells rounding from a small fault,", error)

    def finish(self, judged: Judged, *, certain: bool = True) -> None:
        self.outcome.judged, self.outcome.explained = judged, certain and self.outcome.full_at is None
