"""Turns what the runs of two sides have established into findings and figures."""

from collections.abc import Iterator
from dataclasses import replace

from detaudit.causes.table import Cause
from detaudit.files import shown_frame
from detaudit.report.model import Evidence, Finding, Layer, LayerError, Related, Result, Status
from detaudit.report.phrases import listing, module_label
from detaudit.terms import Frame, Phase, SizeKind
from detaudit.trace.sides import Delta, Edge, ModuleKey, Variant
from detaudit.trace.sites import user_frame
from detaudit.vary.experiments import SideOutcome
from detaudit.vary.judge import DeltaSource, by_key, is_beyond
from detaudit.vary.words import Case, rounding_words, words_of

_LayerKey = tuple[ModuleKey | None, Phase]


class SideFindings:
    """Builds the findings, the layer table and the remarks of a report from a `SideOutcome`."""

    def __init__(self, outcome: SideOutcome, variant: Variant, *, resumed: bool, swapped: bool) -> None:
        self._outcome, self._variant, self._resumed, self._swapped = outcome, variant, resumed, swapped
        self._modules = outcome.first.modules | outcome.plain.modules
        self._several = len({owner.model for owner in outcome.plain.modules if owner.has_weights}) > 1
        pinned = outcome.pinned.deltas if outcome.pinned and outcome.judged else []
        # These are the deltas at the program's own precision, whose sizes the report shows.
        self._narrow = by_key(pinned)
        self._origins = [(source, delta) for source in outcome.sources for delta in source.firsts()]
        self._rounding = self._rounding_deltas(pinned)

    def _rounding_deltas(self, pinned: list[Delta]) -> dict[_LayerKey, Delta]:
        """Return the largest delta of each layer that is not an origin of something more than rounding."""
        outcome = self._outcome
        others = {key for source in (*outcome.sources, *outcome.harmless) for key in source.keys}
        origins = {delta.owner for _, delta in self._origins if delta.owner}
        # Under compile, only the whole model was seen at the program's own precision.
        if self._variant.key == "compile":
            pinned = [] if outcome.sources else [replace(delta, owner=ModuleKey("", "")) for delta in pinned]
        deltas = [delta for delta in pinned if delta.key not in others and delta.owner not in origins]
        # Float64 may have called the parts of a module that is otherwise run as a whole.
        deltas = [d for d in deltas if not (is_beyond(d) and d.owner and any(_holds(d.owner, o) for o in origins))]
        deltas = [delta for delta in deltas if delta.epsilon and delta.point.edge is not Edge.SETTING]
        # No layer shows rounding, so what cancels must have left its rounding behind in the results.
        if not deltas and not outcome.sources:
            deltas = [replace(delta, role=None) for delta in outcome.plain.differing] if outcome.judged else []
        largest: dict[_LayerKey, Delta] = {}
        for delta in deltas:
            key = delta.owner, delta.phase
            largest[key] = max(largest.get(key, delta), delta, key=lambda each: each.error)
        return largest

    def findings(self) -> list[Finding]:
        """Return one finding for each place: different computations first, then rounding by its size."""
        found = [self._finding(self._cause(delta), source, delta) for source, delta in self._origins]
        ranked = sorted(self._rounding.values(), key=lambda delta: -delta.error)
        found += [self._finding(Cause.ROUNDING, DeltaSource([delta]), delta) for delta in ranked]
        places: dict[object, Finding] = {}
        for finding in found:
            key = finding.place, finding.model, finding.module_type, finding.module is None and finding.headline
            first = places.setdefault(key, finding)
            places[key] = replace(first, modules=tuple(dict.fromkeys(first.modules + finding.modules)))
        return list(places.values())

    def _cause(self, delta: Delta) -> Cause:
        return Cause.LOST_STATE if self._resumed or self._is_recomputed(delta) else Cause.COMPUTATION

    def _is_recomputed(self, delta: Delta) -> bool:
        """Return whether the delta comes from a recomputation.

        A recomputation stops at the last value that backward needs, so it may show only in the gradient.
        """
        first, second = self._outcome.first.main.recomputed, self._outcome.plain.main.recomputed
        return delta.again or (delta.phase is Phase.BACKWARD and delta.owner in second - first)

    def _finding(self, cause: Cause, source: DeltaSource, delta: Delta) -> Finding:
        outcome, owner = self._outcome, delta.owner
        traits = self._modules.get(owner) if owner else None
        strangers = (name for name in outcome.plain.main.strangers if owner and self._holder(name) == owner.module)
        firsts = (each.deltas[0] for each in (*outcome.sources, *outcome.harmless))
        case = Case(
            delta=delta,
            source=source,
            variant=self._variant,
            judged=outcome.judged,
            resumed=self._resumed,
            recomputed=self._is_recomputed(delta),
            traits=traits,
            other=outcome.first.modules.get(owner) if owner else None,
            at=self._label(delta.at),
            padded=all(each.trimmed for each in source.deltas if each.owner == owner),
            swapped=self._swapped,
            strangers=tuple(strangers),
            generators=tuple(each.name for each in firsts if each.point.edge is Edge.GENERATOR),
        )
        words = rounding_words(case) if cause is Cause.ROUNDING else words_of(case)
        stack = tuple(map(shown_frame, self._stack(delta)))
        frame = user_frame(stack)
        others = delta.culprit.others if delta.culprit else ()
        size = self._narrow.get(delta.key, delta).size
        if size.kind is not SizeKind.SHAPE:
            size = replace(size, kind=SizeKind.ROUNDING if cause is Cause.ROUNDING else SizeKind.GROSS)
        return Finding(
            evidence=Evidence.OBSERVED,
            cause=cause,
            headline=words.headline,
            why=words.why,
            confirmed=outcome.judged is not None,
            module=owner and owner.module,
            module_type=traits.kind if traits else None,
            model=self._model(owner),
            modules=(owner.module,) if owner else (),
            phase=delta.phase,
            step=delta.point.step,
            op=delta.culprit.op if delta.culprit else None,
            file=frame.file if frame else None,
            line=frame.line if frame else None,
            source=frame.source if frame else None,
            stack=stack,
            related=tuple(Related(label="or here", frame=shown_frame(each)) for each in others[:3]),
            notes=words.notes,
            size=None if delta.point.edge in (Edge.GENERATOR, Edge.SETTING) or delta.missing else size,
            fix=words.fix,
        )

    def _stack(self, delta: Delta) -> tuple[Frame, ...]:
        """Return the stack to show. With no op to blame, a user's module is named by its `def`: any line may be it."""
        if delta.culprit:
            return delta.culprit.stack
        traits = self._modules.get(delta.owner) if delta.owner else None
        if traits is None:
            return delta.stack
        return traits.called_from + (() if traits.built_in else traits.definition)

    def _holder(self, weight: str) -> str:
        """Return the innermost module around a weight that both sides call."""
        shared = self._outcome.first.modules.keys() & self._outcome.plain.modules.keys()
        while (weight := weight.rpartition(".")[0]) and ModuleKey("", weight) not in shared:
            pass
        return weight

    def _model(self, owner: ModuleKey | None) -> str | None:
        """Return the name of the module's model, unless that is the only one."""
        if owner is None or owner not in self._modules:
            return None
        return self._modules[owner].model if self._several or not owner.has_weights else None

    def _label(self, owner: ModuleKey | None) -> str:
        if owner is None or owner not in self._modules:
            return "the model"
        traits = self._modules[owner]
        name = ".".join(filter(None, [self._model(owner), owner.module]))
        return f"`{name}` ({traits.kind})" if name else "the model"

    def errors(self) -> list[LayerError]:
        """Return a row for each layer in the order in which they return, then rows for origins in other phases."""
        totals: dict[ModuleKey, float] = {}
        for delta in self._outcome.plain.deltas:
            if delta.at and delta.point.edge is Edge.OUTPUT:
                totals[delta.at] = max(totals.get(delta.at, 0.0), delta.error)
        added = {key: (Cause.ROUNDING, delta.error) for key, delta in self._rounding.items()}
        for _, delta in self._origins:
            added[delta.owner, delta.phase] = self._cause(delta), self._narrow.get(delta.key, delta).error
        called = [owner for owner in self._outcome.plain.modules if owner in self._outcome.first.modules]
        order = list(_ends_first(called))
        keys: list[_LayerKey] = [(owner, Phase.FORWARD) for owner in order]
        keys += [(owner, Phase.BACKWARD) for owner in reversed(order) if (owner, Phase.BACKWARD) in added]
        rows = []
        for owner, phase in dict.fromkeys([*keys, *added]):
            traits, (cause, error) = self._modules.get(owner) if owner else None, added.get((owner, phase), (None, 0.0))
            rows.append(
                LayerError(
                    module=owner and owner.module,
                    module_type=traits.kind if traits else None,
                    model=self._model(owner),
                    phase=phase,
                    cause=cause,
                    added=error,
                    total=totals.get(owner, 0.0) if owner and phase is Phase.FORWARD else None,
                )
            )
        return rows

    def results(self) -> list[Result]:
        """Return each differing result once, with its first difference."""
        firsts: dict[tuple[str, str], Result] = {}
        for delta in self._outcome.plain.differing:
            name = delta.name or (
                f"at line {frame.line}" if (frame := user_frame(delta.stack)) and not delta.at else ""
            )
            result = Result(
                role=str(delta.role), name=name, step=delta.point.step, size=delta.size, tolerated=delta.within
            )
            known = firsts.setdefault((result.role, name), result)
            firsts[result.role, name] = replace(known, tolerated=known.tolerated and delta.within)
        return list(firsts.values())

    def remarks(self) -> list[str]:
        owners = {delta.owner: None for source in self._outcome.harmless for delta in source.deltas if delta.owner}
        forward = {
            delta.owner for source in self._outcome.harmless for delta in source.deltas if delta.phase is Phase.FORWARD
        }
        names = [module_label(owner.module) for owner in owners if owner in forward]
        return [f"values inside {listing(names, 3)} differ, but that cancels or reaches no result"] if names else []


def layer_table(errors: list[LayerError]) -> list[Layer]:
    return [
        Layer(
            module=row.module,
            module_type=row.module_type or "",
            model=row.model,
            phase=row.phase,
            status=Status.ORIGIN if row.cause else Status.INHERITED if row.total else Status.IDENTICAL,
        )
        for row in errors
        if row.module is not None
    ]


def _ends_first(owners: list[ModuleKey]) -> Iterator[ModuleKey]:
    """Reorder modules from the order in which they are entered to that in which they return."""
    entered: list[ModuleKey] = []
    for owner in owners:
        while entered and not _holds(entered[-1], owner):
            yield entered.pop()
        entered.append(owner)
    yield from reversed(entered)


def _holds(outer: ModuleKey, inner: ModuleKey) -> bool:
    return outer.model == inner.model and (not outer.module or inner.module.startswith(f"{outer.module}."))
