"""Goes from two sides whose results differ to the origins, and tells which of those are only rounding."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from detaudit.errors import RunError
from detaudit.terms import Phase, Role
from detaudit.trace.sides import EPSILON_32, Culprit, Delta, DeltaKey, Edge, ModuleKey, Pinning, SideRun
from detaudit.vary.judge import NOISE_64, DeltaSource, Judged, by_key, is_beyond, is_slight, persists, sources_of
from detaudit.vary.launch import Sheets, Sides

PLAIN, TAPPED, WIDE = "plain", "tapped", "wide"
FADING = 1e-3  # amid the noise of ops without float64, a delta has cancelled if this share of it is left
MAX_FOR_PAIRS = 4  # sources, among which two that cancel each other are looked for


@dataclass
class SideOutcome:
    """What the runs of two sides have established so far."""

    first: Sheets  # these two ran with nothing held fixed
    plain: Sheets
    pinned: Sheets | None = None  # each module was given the first side's inputs
    judged: Judged | None = None
    sources: list[DeltaSource] = field(default_factory=list)  # of more than rounding
    harmless: list[DeltaSource] = field(default_factory=list)  # they differ by more than rounding, and reach no result
    explained: bool = False
    full_at: int | None = None  # from this step on there was no room to keep values
    remarks: list[str] = field(default_factory=list)


class SideSearch:
    """The first side keeps its values. The second is given them at every point, so each delta is an origin.

    The same in float64 shows which deltas stay. Each of those is then let go while the others are corrected by the
    difference that was measured, which unlike a replacement lets an earlier difference pass through.
    """

    def __init__(self, sides: Sides, task: SideRun, offset: int, outcome: SideOutcome) -> None:
        self._sides, self._task, self._offset, self._outcome = sides, task, offset, outcome
        self._plain = by_key(outcome.plain.deltas)
        self._narrow = dict(self._plain)
        self._epsilon = max(sheet.epsilon for sheets in (outcome.first, outcome.plain) for sheet in sheets.all)
        self._noise = 0.0  # that ops without float64 leave in the results
        self._is_script = sides.plan.is_script

    def run(self) -> None:
        outcome = self._outcome
        self._task = replace(self._task, gradients=self._task.layers and Role.GRADIENT in outcome.first.main.counts)
        if self._task.gradients:
            self._sides.forget(PLAIN)
            self._task = replace(self._task, values=TAPPED)
            self._keep("keeping gradients", self._task)
        outcome.pinned = self._compare("giving each layer equal inputs", replace(self._task, pinning=Pinning.ALL))
        self._narrow = by_key(outcome.pinned.deltas)
        if self._offset and all(
            delta.owner is None or delta.point.edge is Edge.STATE for delta in outcome.pinned.deltas
        ):
            self._settle(Judged.BITS, outcome.pinned.deltas, replace(self._task, exact=True))
            return
        try:
            self._in_float64()
        except RunError as error:
            self._give_up_float64(error)
            deltas = [delta for delta in outcome.pinned.deltas if is_beyond(delta, self._epsilon)]
            self._settle(Judged.PRECISION, deltas, self._task)

    def _give_up_float64(self, error: RunError) -> None:
        reason = str(error).partition("\n")[0]
        self._outcome.remarks.append(f"float64 could not run ({reason}), so each difference was judged by its size")

    def _keep(self, purpose: str, task: SideRun) -> Sheets:
        kept = self._sides.run(purpose, replace(task, steps=self._task.steps))
        if full := [sheet.full_at for sheet in kept.all if sheet.full_at is not None]:
            self._outcome.full_at = min(full)
            self._task = replace(self._task, steps=range(self._task.steps.start, min(full)))
        return kept

    def _compare(self, purpose: str, task: SideRun) -> Sheets:
        return self._sides.run(purpose, replace(task, second=True, offset=self._offset, steps=self._task.steps))

    def _in_float64(self) -> None:
        outcome, modules = self._outcome, self._outcome.plain.modules
        gross = [delta for delta in self._narrow.values() if is_beyond(delta, self._epsilon)]
        own_code = frozenset(
            delta.owner for delta in gross if delta.owner in modules and not modules[delta.owner].built_in
        )
        wide = replace(self._task, values=WIDE, wide=True, tolerance=None)
        results_only = replace(wide, layers=False, gradients=False)
        kept = self._keep("redoing it in float64", replace(wide, trails=own_code) if gross else results_only)
        free = self._compare("redoing it in float64", replace(results_only, pinning=Pinning.HELD))
        self._check_whole(free)
        if ops := ", ".join(dict.fromkeys(f"`{op}`" for sheet in free.all for op in sheet.narrow.values())):
            self._noise = 32 * EPSILON_32
            outcome.remarks.append(f"{ops} has no float64, so its layers were judged by the dtype's precision")
        differs = self._differs(free, Judged.FLOAT64)
        if not (differs or gross):
            self._finish(Judged.FLOAT64, certain=True)
            return
        if not gross:
            self._keep("keeping layers in float64", wide)
        pinned = self._compare("finding what stays in float64", replace(wide, pinning=Pinning.ALL, trails=own_code))
        staying = [g for g in pinned.deltas if g.key in self._narrow and persists(g, self._narrow[g.key])]
        real = [delta for delta in staying if not is_slight(delta)]
        if differs:
            rest = {delta.key for delta in pinned.deltas if delta.error > NOISE_64} - {delta.key for delta in real}
            self._settle(Judged.FLOAT64, real, wide, frozenset(rest))
        else:
            outcome.harmless = self._sources(real)[0]
            self._finish(Judged.FLOAT64, certain=True)
        owners = {delta.owner for delta in real}
        self._add_what_float64_hides(
            [delta for delta in gross if delta.owner not in owners], own_code - owners, kept, pinned
        )

    def _add_what_float64_hides(self, gone: list[Delta], owners: frozenset[ModuleKey], *wide: Sheets) -> None:
        """Large deltas that went away are no rounding if they are overflows, or if float64 took another branch."""
        outcome, results = self._outcome, self._outcome.plain.differing
        hidden = [delta for delta in gone if delta.size.non_finite and any(each.size.non_finite for each in results)]
        if owners:
            task = replace(self._task, trails=owners)
            narrow = self._keep("checking the branches", task), self._compare("checking the branches", task)
            for before, after in reversed(list(zip(narrow, wide, strict=True))):
                for owner, calls in before.main.trails.items():
                    stack = next((s for call, s in calls.items() if call not in after.main.trails.get(owner, ())), None)
                    if stack and all(delta.owner != owner for delta in hidden):
                        hidden += [delta for delta in gone if delta.owner == owner]
                        next(g for g in hidden if g.owner == owner).culprit = Culprit(op=None, stack=stack, sure=True)
        for source in self._sources(hidden)[0]:
            outcome.sources.append(replace(source, hidden=True))

    def _check_whole(self, wide: Sheets) -> None:
        """Agreement in float64 says nothing of a result that it did not compare."""
        if not wide.differing and not any(sheet.equal for sheet in wide.all):
            raise RunError("it compared no result")

    def _differs(self, sheets: Sheets, judged: Judged, noise: float = 0.0) -> bool:
        return any(self._stays(delta, judged) and not 0 < delta.error <= noise for delta in sheets.differing)

    def _stays(self, delta: Delta, judged: Judged) -> bool:
        if judged is Judged.FLOAT64:
            return persists(delta, self._plain.get(delta.key))
        return judged is Judged.BITS or is_beyond(delta, self._epsilon)

    def _sources(self, deltas: Sequence[Delta]) -> tuple[list[DeltaSource], bool]:
        return sources_of(deltas, self._outcome.plain.modules, is_script=self._is_script)

    def _settle(
        self, judged: Judged, deltas: Sequence[Delta], task: SideRun, slight: frozenset[DeltaKey] = frozenset()
    ) -> None:
        """Keep the sources that reach a result, and find their lines. What is `slight` is held in every trial."""
        outcome = self._outcome
        sources, certain = self._sources(deltas)
        outcome.sources, outcome.harmless = sources, []
        # If results differ and nothing else could have made them, a lone source needs no trial.
        is_known = not (slight or self._noise) and (
            judged is not Judged.PRECISION or self._differs(outcome.plain, judged)
        )
        may_cancel = judged is not Judged.BITS and 2 + is_known <= len(sources) <= MAX_FOR_PAIRS
        trials = [*zip(sources), *(itertools.combinations(sources, 2) if may_cancel else ())]
        for trial in trials if len(sources) > is_known else ():
            if any(source in outcome.harmless for source in trial):
                continue
            others = [source for source in outcome.sources if source not in trial]
            held = slight.union(*(source.keys for source in others))
            released = self._compare("letting one origin go", replace(task, pinning=Pinning.HELD, held=held))
            largest = max(delta.error for source in trial for delta in source.deltas)
            if not self._differs(released, judged, min(self._noise, FADING * largest)):
                outcome.sources, outcome.harmless = others, [*outcome.harmless, *trial]
        self._finish(judged, certain)
        self._find_lines(task)

    def _finish(self, judged: Judged, certain: bool) -> None:
        self._outcome.judged, self._outcome.explained = judged, certain and self._outcome.full_at is None

    def _find_lines(self, task: SideRun) -> None:
        """Compare the ops of the modules that differ. torch's own layers have no line but the one that calls them."""
        modules = self._outcome.plain.modules
        firsts = [delta for source in self._outcome.sources for delta in source.firsts()]
        firsts = [g for g in firsts if g.owner and g.call and g.point.edge is not Edge.STATE]
        firsts = [delta for delta in firsts if delta.owner in modules and not modules[delta.owner].built_in]
        if not firsts:
            return
        steps, inside = self._task.steps, frozenset((delta.point.step, delta.call, delta.piece) for delta in firsts)
        self._task = replace(self._task, steps=range(steps.start, max(delta.point.step for delta in firsts) + 1))
        gradients = any(delta.phase is Phase.BACKWARD or delta.again for delta in firsts)
        last = frozenset((delta.point, delta.piece) for delta in firsts if not gradients)
        task = replace(task, inside=inside, last=last, gradients=task.gradients and (gradients or self._is_script))
        try:
            self._keep("finding the lines", task)
            found = by_key(self._compare("finding the lines", replace(task, pinning=Pinning.ALL)).deltas)
        except RunError as error:
            self._outcome.remarks.append(f"the lines were not found: {error}")
            return
        finally:
            self._task = replace(self._task, steps=steps)
        for delta in firsts:
            delta.culprit = found[delta.key].culprit if delta.key in found else None
