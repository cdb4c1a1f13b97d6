"""Tells a delta that is rounding from one that is not, and groups deltas by where they come from.

The best test is to redo the run in float64: rounding shrinks by many orders of magnitude, and a different computation
does not. Where that is not possible, a delta is judged by its size against the dtype's precision.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from detaudit.ops.rounding import EPSILON_32, EPSILON_64, rounding_bound_across_setups
from detaudit.terms import Phase, Role, StrEnum
from detaudit.trace.plan import Plan
from detaudit.trace.sides import Delta, DeltaKey, ModuleKey, ModuleTraits, PointKind

# Below this, a difference in float64 is rounding, whatever its size was before.
NOISE_64 = 1e-11
# A delta that falls to this share of its size has shrunk. Rounding falls to about 2e-9 from float32 to float64.
SHRINK = 1e-5
# A later sample's delta is shown in place of the first sample's if it is this many times as large.
_FAR_LARGER = 10
# These are the kinds of state, beside a model's own, that carry over from step to step.
_CARRIED = (PointKind.GENERATOR, PointKind.SETTING, PointKind.OPTIMIZER_STATE)


class Judged(StrEnum):
    """How the differences were judged: by a run in float64, by the dtype's precision, or bit for bit."""

    FLOAT64 = "float64"
    PRECISION = "precision"
    BITS = "bits"
    # No tensor differs, so only the printed and written output was judged.
    OUTPUT = "output"


def is_beyond(delta: Delta, epsilon: float = 0.0) -> bool:
    """Return whether the delta is too large for rounding, in its own dtype or in a coarser one with `epsilon`."""
    # Settings are Python numbers, which no kernel has touched.
    if delta.point.kind is PointKind.SETTING:
        return delta.error > rounding_bound_across_setups(delta.epsilon)
    # Integers are not rounded.
    if not delta.epsilon or delta.size.non_finite:
        return True
    return delta.error > rounding_bound_across_setups(max(delta.epsilon, epsilon))


def persists(delta: Delta, before: Delta | None) -> bool:
    """Return whether a delta has stayed in float64. `before` is the same delta at the program's own precision."""
    if delta.epsilon != EPSILON_64 or delta.size.non_finite:
        return is_beyond(delta)
    if delta.error <= NOISE_64:
        return False
    if before is None or not _has_shrunk(delta, before):
        return True
    # Drift or a flipped choice may have made a result's `before` large. Adam blows up the noise of a zero gradient.
    most = EPSILON_32 if delta.role is Role.PARAMETER else 100 * NOISE_64
    return delta.role is not None and delta.error > most


def _has_shrunk(delta: Delta, before: Delta) -> bool:
    return (delta.size.max_abs or 0) <= SHRINK * (before.size.max_abs or 0)


def is_slight(delta: Delta) -> bool:
    """Return whether a float64 delta is less than float32 can show, as from a constant with fewer digits.

    Parameters and other carried state are never slight, since their errors add up over the steps.
    """
    if delta.role is Role.PARAMETER or delta.point.kind in _CARRIED:
        return False
    return delta.epsilon == EPSILON_64 and not delta.size.non_finite and delta.error <= EPSILON_32


def by_key(deltas: Iterable[Delta]) -> dict[DeltaKey, Delta]:
    return {delta.key: delta for delta in deltas}


@dataclass(eq=False)
class DeltaSource:
    """The deltas of one kind of module, or of one kind of state. They are held and let go together."""

    deltas: list[Delta]
    # These deltas follow from the source's own.
    effects: list[Delta] = field(default_factory=list)
    # The deltas are real, though the run in float64 does not show them.
    hidden: bool = False

    @property
    def keys(self) -> frozenset[DeltaKey]:
        return frozenset(delta.key for delta in (*self.deltas, *self.effects))

    @property
    def error(self) -> float:
        return max(delta.error for delta in self.deltas)

    def firsts(self) -> list[Delta]:
        """Return each module's first delta, or a larger one at the same point: of another result or padded sample."""
        found: dict[ModuleKey | None, Delta] = {}
        for delta in self.deltas:
            first = found.setdefault(delta.owner, delta)
            if _shows_more(delta, first):
                found[delta.owner] = delta
        return list(found.values())


def _shows_more(delta: Delta, first: Delta) -> bool:
    """Return whether a delta should be shown in place of its module's first."""
    if delta.point != first.point or (first.culprit and not delta.culprit):
        return False
    if delta.point.kind is PointKind.RESULT:
        return delta.error > first.error
    return delta.name == first.name and delta.error > _FAR_LARGER * first.error


def sources_of(
    deltas: Sequence[Delta], modules: Mapping[ModuleKey, ModuleTraits], plan: Plan, *, steps: range
) -> list[DeltaSource]:
    """Group the deltas into sources, in the order of their first deltas."""
    origins = {delta.owner for delta in deltas if delta.point.kind in (PointKind.INPUT, PointKind.OUTPUT)}
    deltas = [_with_owner(delta, origins) for delta in deltas]
    if plan.infers_steps:
        deltas = _with_gradients_outside(deltas, origins, modules)
    by_kind: dict[object, DeltaSource] = {}
    for delta in deltas:
        by_kind.setdefault(_kind(delta, modules), DeltaSource([])).deltas.append(delta)
    return _with_draws_joined(by_kind, steps)


def without_effects(sources: Sequence[DeltaSource]) -> tuple[list[DeltaSource], bool]:
    """Return the sources that cannot be put down to an earlier one, and whether the rest surely follow from them."""
    causes: list[DeltaSource] = []
    certain = True
    for source in sources:
        cause = next((earlier for earlier in causes if _may_follow(source, earlier)), None)
        if cause is None:
            causes.append(source)
            continue
        cause.effects += source.deltas
        if source.deltas[0].point.kind is not PointKind.GENERATOR:
            certain = False
    return causes, certain


def _with_owner(delta: Delta, origins: set[ModuleKey | None]) -> Delta:
    """Give the gradient of a tied parameter to whichever of its modules is an origin."""
    if delta.owner in origins:
        return delta
    for sharer in delta.sharers:
        if sharer in origins:
            return replace(delta, owner=sharer)
    return delta


def _with_gradients_outside(
    deltas: Sequence[Delta], origins: set[ModuleKey | None], modules: Mapping[ModuleKey, ModuleTraits]
) -> Sequence[Delta]:
    """Put the differing gradients of a script's parameters down to the code outside the modules, if that is likely.

    A script may change a gradient anywhere before the update, and torch's own layers do not differ in backward alone.
    So if one of those seems to, no gradient stays with a module that is not an origin anyway.
    """

    def is_unexplained(delta: Delta) -> bool:
        return delta.role is Role.GRADIENT and delta.point.kind is PointKind.RESULT and delta.owner not in origins

    built_in = {key for key, traits in modules.items() if traits.built_in}
    if not any(is_unexplained(delta) and delta.owner in built_in for delta in deltas):
        return deltas
    moved = []
    for delta in deltas:
        if is_unexplained(delta):
            delta = replace(delta, owner=None)
        moved.append(delta)
    return moved


def _kind(delta: Delta, modules: Mapping[ModuleKey, ModuleTraits]) -> object:
    """Return the key by which deltas are grouped into sources."""
    if delta.owner is not None:
        traits = modules.get(delta.owner)
        return (traits.kind, traits.definition) if traits else delta.owner
    point_kind = delta.point.kind
    if point_kind in (PointKind.INPUT, PointKind.OUTPUT):
        # This stands for the code around the models, both forward and backward.
        return PointKind.INPUT
    if point_kind is PointKind.GENERATOR:
        return point_kind, delta.name
    if point_kind is PointKind.RESULT:
        return point_kind, delta.role
    return point_kind


def _with_draws_joined(by_kind: dict[object, DeltaSource], steps: range) -> list[DeltaSource]:
    """Return the sources, with data that differ only until a generator is made equal as that generator's effect."""
    data = by_kind.get(PointKind.INPUT)
    generators = [source for source in by_kind.values() if source.deltas[0].point.kind is PointKind.GENERATOR]
    if data and generators and data.deltas[0].phase is Phase.FORWARD:
        step = generators[0].deltas[0].point.step
        # A later step must show equal data, and the very last step has no data.
        if step + 2 < steps.stop and all(delta.point.step == step for delta in data.deltas):
            generators[0].effects += by_kind.pop(PointKind.INPUT).deltas
    return list(by_kind.values())


def _may_follow(source: DeltaSource, earlier: DeltaSource) -> bool:
    """Return whether these deltas could come from an earlier source, by a way that holding it does not close."""
    first = source.deltas[0]
    # A module that draws differently leaves the generator in another state.
    if first.point.kind is PointKind.GENERATOR:
        return earlier.deltas[0].owner is not None
    if not all(delta.point.kind is PointKind.RESULT for delta in source.deltas) or first.role is Role.PARAMETER:
        return False
    # Some values, such as labels, reach the loss without passing through a model.
    if first.owner is None:
        return True
    return any(delta.owner and is_around(delta.owner, first.owner) for delta in earlier.deltas)


def is_around(outer: ModuleKey, inner: ModuleKey) -> bool:
    """Return whether `inner` is a part of `outer`. A whole model is around all of its modules, and around itself."""
    return outer.model == inner.model and (not outer.module or inner.module.startswith(f"{outer.module}."))
