"""Turns the differing tensors of two sides into findings and figures."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from detaudit.causes.table import Cause
from detaudit.files import shown_frame
from detaudit.report.model import Evidence, Finding, Layer, LayerError, Related, Result, Status
from detaudit.report.phrases import listing, module_label, qualified
from detaudit.terms import Frame, Phase, Size, SizeKind
from detaudit.trace.sides import Delta, ModuleKey, ModuleTraits, PointKind, Variant
from detaudit.trace.sites import user_frame
from detaudit.vary.experiments import SideOutcome
from detaudit.vary.judge import DeltaSource, by_key, is_around, is_beyond
from detaudit.vary.words import Case, rounding_words, words_of

_MOST_RELATED = 3
# The module is None for the code outside any module.
_LayerKey = tuple[ModuleKey | None, Phase]


class SideFindings:
    """Builds the findings, the layer table and the remarks of a report from a `SideOutcome`."""

    def __init__(self, outcome: SideOutcome, variant: Variant, *, resumed: bool, swapped: bool) -> None:
        self._outcome = outcome
        self._variant = variant
        self._resumed = resumed
        self._swapped = swapped
        self._modules = outcome.saved.modules | outcome.compared.modules
        self._has_several_models = len({key.model for key in outcome.compared.modules if key.has_weights}) > 1
        # These are the deltas at the program's own precision, whose sizes the report shows.
        self._pinned: list[Delta] = []
        if outcome.pinned and outcome.judged:
            self._pinned = outcome.pinned.deltas
        self._pinned_by_key = by_key(self._pinned)
        self._origins: list[tuple[DeltaSource, Delta]] = []
        for source in outcome.sources:
            self._origins += [(source, delta) for delta in source.firsts()]
        # This has the largest rounding error of each layer.
        self._rounding: dict[_LayerKey, Delta] = {}
        for delta in self._rounding_deltas():
            largest = self._rounding.setdefault((delta.owner, delta.phase), delta)
            if delta.error > largest.error:
                self._rounding[delta.owner, delta.phase] = delta

    def _rounding_deltas(self) -> list[Delta]:
        """Return the deltas of the layers that are not origins of something more than rounding."""
        outcome = self._outcome
        pinned = self._pinned
        # Under compile, only the whole model was seen at the program's own precision.
        if self._variant.key == "compile":
            if outcome.sources:
                return []
            pinned = [replace(delta, owner=ModuleKey("", "")) for delta in pinned]
        of_sources = frozenset().union(*(source.keys for source in (*outcome.sources, *outcome.harmless)))
        origins = {delta.owner for _, delta in self._origins if delta.owner}
        deltas = [delta for delta in pinned if delta.key not in of_sources and _is_rounding(delta, origins)]
        # If no layer shows rounding, what cancels must have left its rounding behind in the results.
        if outcome.judged and not deltas and not outcome.sources:
            return [replace(delta, role=None) for delta in outcome.compared.differing]
        return deltas

    def findings(self) -> list[Finding]:
        """Return one finding for each place: different computations first, then rounding by its size."""
        found = [self._finding(self._cause(delta), source, delta) for source, delta in self._origins]
        ranked = sorted(self._rounding.values(), key=lambda delta: -delta.error)
        found += [self._finding(Cause.ROUNDING, DeltaSource([delta]), delta) for delta in ranked]
        by_place: dict[object, Finding] = {}
        for finding in found:
            # Outside any module, several kinds of state may differ at one line, and only the headline tells which.
            kind = finding.headline if finding.module is None else None
            key = finding.place, finding.model, finding.module_type, kind
            first = by_place.setdefault(key, finding)
            by_place[key] = replace(first, modules=tuple(dict.fromkeys(first.modules + finding.modules)))
        return list(by_place.values())

    def _cause(self, delta: Delta) -> Cause:
        if self._resumed or self._is_recomputed(delta):
            return Cause.LOST_STATE
        return Cause.COMPUTATION

    def _is_recomputed(self, delta: Delta) -> bool:
        """Return whether the delta comes from a recomputation.

        A recomputation stops at the last value that backward needs, so it may show only in the gradient.
        """
        by_one_side = self._outcome.compared.main.recomputed - self._outcome.saved.main.recomputed
        return delta.recomputed or (delta.phase is Phase.BACKWARD and delta.owner in by_one_side)

    def _finding(self, cause: Cause, source: DeltaSource, delta: Delta) -> Finding:
        case = self._case(source, delta)
        words = rounding_words(case) if cause is Cause.ROUNDING else words_of(case)
        finding = Finding(
            evidence=Evidence.OBSERVED,
            cause=cause,
            headline=words.headline,
            why=words.why,
            confirmed=self._outcome.judged is not None,
            module_type=self._module_type(delta.owner),
            model=self._model(delta.owner),
            phase=delta.phase,
            step=delta.point.step,
            notes=words.notes,
            size=self._size(cause, delta),
            fix=words.fix,
        )
        if delta.owner:
            finding = replace(finding, module=delta.owner.module, modules=(delta.owner.module,))
        if delta.culprit:
            other_lines = delta.culprit.others[:_MOST_RELATED]
            related = tuple(Related(label="or here", frame=shown_frame(frame)) for frame in other_lines)
            finding = replace(finding, op=delta.culprit.op, related=related)
        return placed_at(finding, self._stack(delta))

    def _case(self, source: DeltaSource, delta: Delta) -> Case:
        outcome = self._outcome
        owner = delta.owner
        saved_traits = None
        unmatched_weights = []
        if owner:
            saved_traits = outcome.saved.modules.get(owner)
            unmatched_weights = [
                name for name in outcome.compared.main.unmatched_weights if self._holder(name) == owner.module
            ]
        firsts = [other.deltas[0] for other in (*outcome.sources, *outcome.harmless)]
        return Case(
            delta=delta,
            source=source,
            variant=self._variant,
            judged=outcome.judged,
            resumed=self._resumed,
            recomputed=self._is_recomputed(delta),
            traits=self._traits(owner),
            saved_traits=saved_traits,
            at=self._label(delta.at),
            padded=all(other.trimmed for other in source.deltas if other.owner == owner),
            swapped=self._swapped,
            unmatched_weights=tuple(unmatched_weights),
            generators=tuple(first.name for first in firsts if first.point.kind is PointKind.GENERATOR),
        )

    def _size(self, cause: Cause, delta: Delta) -> Size | None:
        if delta.missing or delta.point.kind in (PointKind.GENERATOR, PointKind.SETTING):
            return None
        size = self._at_own_precision(delta).size
        if size.kind is SizeKind.SHAPE:
            return size
        kind = SizeKind.ROUNDING if cause is Cause.ROUNDING else SizeKind.GROSS
        return replace(size, kind=kind)

    def _at_own_precision(self, delta: Delta) -> Delta:
        return self._pinned_by_key.get(delta.key, delta)

    def _stack(self, delta: Delta) -> tuple[Frame, ...]:
        """Return the stack to show. With no op to blame, a user's module is named by its `def`: any line may be it."""
        if delta.culprit:
            return delta.culprit.stack
        traits = self._traits(delta.owner)
        if traits is None:
            return delta.stack
        if traits.built_in:
            return traits.called_from
        return traits.called_from + traits.definition

    def _holder(self, weight: str) -> str:
        """Return the innermost module around a weight that both sides call."""
        shared = self._outcome.saved.modules.keys() & self._outcome.compared.modules.keys()
        module = weight.rpartition(".")[0]
        while module and ModuleKey("", module) not in shared:
            module = module.rpartition(".")[0]
        return module

    def _traits(self, module: ModuleKey | None) -> ModuleTraits | None:
        return self._modules.get(module) if module else None

    def _module_type(self, module: ModuleKey | None) -> str | None:
        traits = self._traits(module)
        return traits.kind if traits else None

    def _model(self, module: ModuleKey | None) -> str | None:
        """Return the name of the module's model, unless that is the only one."""
        if module is None or module not in self._modules:
            return None
        if module.has_weights and not self._has_several_models:
            return None
        return self._modules[module].model

    def _label(self, module: ModuleKey | None) -> str:
        if module is None or module not in self._modules:
            return "the model"
        name = qualified(module.module, self._model(module))
        return f"`{name}` ({self._modules[module].kind})" if name else "the model"

    def errors(self) -> list[LayerError]:
        """Return a row for each layer in the order in which they return, then rows for origins in other phases."""
        outcome = self._outcome
        totals: dict[ModuleKey, float] = {}
        for delta in outcome.compared.deltas:
            if delta.at and delta.point.kind is PointKind.OUTPUT:
                totals[delta.at] = max(totals.get(delta.at, 0.0), delta.error)
        added = {key: (Cause.ROUNDING, delta.error) for key, delta in self._rounding.items()}
        for _, delta in self._origins:
            added[delta.owner, delta.phase] = self._cause(delta), self._at_own_precision(delta).error

        called_by_both = [module for module in outcome.compared.modules if module in outcome.saved.modules]
        order = list(_in_order_of_return(called_by_both))
        keys: list[_LayerKey] = [(module, Phase.FORWARD) for module in order]
        keys += [(module, Phase.BACKWARD) for module in reversed(order) if (module, Phase.BACKWARD) in added]
        rows = []
        for module, phase in dict.fromkeys([*keys, *added]):
            cause, error = added.get((module, phase), (None, 0.0))
            row = LayerError(module=None, phase=phase, cause=cause, added=error)
            if module:
                row = replace(
                    row, module=module.module, module_type=self._module_type(module), model=self._model(module)
                )
            if module and phase is Phase.FORWARD:
                row = replace(row, total=totals.get(module, 0.0))
            rows.append(row)
        return rows

    def results(self) -> list[Result]:
        """Return each differing result once, with its first difference."""
        firsts: dict[tuple[str, str], Result] = {}
        for delta in self._outcome.compared.differing:
            role = str(delta.role)
            name = _name_of_result(delta)
            result = Result(role=role, name=name, step=delta.point.step, size=delta.size, tolerated=delta.within)
            first = firsts.setdefault((role, name), result)
            firsts[role, name] = replace(first, tolerated=first.tolerated and delta.within)
        return list(firsts.values())

    def remarks(self) -> list[str]:
        """Return a remark on the modules whose values differ harmlessly in forward, if there are any."""
        deltas = []
        for source in self._outcome.harmless:
            deltas += source.deltas
        modules = dict.fromkeys(delta.owner for delta in deltas if delta.owner)
        in_forward = {delta.owner for delta in deltas if delta.phase is Phase.FORWARD}
        names = [module_label(module.module) for module in modules if module in in_forward]
        if not names:
            return []
        return [f"values inside {listing(names, 3)} differ, but that cancels or reaches no result"]


def placed_at(finding: Finding, stack: Sequence[Frame]) -> Finding:
    """Return the finding with this stack, and with the user's innermost line in it as its own."""
    shown = tuple(map(shown_frame, stack))
    frame = user_frame(shown)
    if frame is None:
        return replace(finding, stack=shown)
    return replace(finding, stack=shown, file=frame.file, line=frame.line, source=frame.source)


def layer_table(errors: list[LayerError]) -> list[Layer]:
    layers = []
    for row in errors:
        if row.module is not None:
            kind = row.module_type or ""
            layers.append(
                Layer(module=row.module, module_type=kind, model=row.model, phase=row.phase, status=_status(row))
            )
    return layers


def _status(row: LayerError) -> Status:
    if row.cause:
        return Status.ORIGIN
    return Status.INHERITED if row.total else Status.IDENTICAL


def _is_rounding(delta: Delta, origins: set[ModuleKey]) -> bool:
    """Return whether a delta that is part of no source is put down to rounding."""
    if not delta.epsilon or delta.point.kind is PointKind.SETTING or delta.owner in origins:
        return False
    if delta.owner is None or not is_beyond(delta):
        return True
    # Float64 may have called the parts of a module that is otherwise run as a whole, and found the origin in one.
    return not any(is_around(delta.owner, origin) for origin in origins)


def _name_of_result(delta: Delta) -> str:
    """Return the result's name, or its line if it has no name and is no module's output."""
    if delta.name or delta.at:
        return delta.name
    frame = user_frame(delta.stack)
    return f"at line {frame.line}" if frame else ""


def _in_order_of_return(modules: list[ModuleKey]) -> Iterator[ModuleKey]:
    """Reorder modules from the order in which they are entered to that in which they return."""
    entered: list[ModuleKey] = []
    for module in modules:
        while entered and not is_around(entered[-1], module):
            yield entered.pop()
        entered.append(module)
    yield from reversed(entered)
