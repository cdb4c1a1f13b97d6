"""Tells a delta that is rounding from one that is not, and groups deltas by where they come from.

The best test is to redo the run in float64: rounding shrinks by many orders of magnitude, and a different computation
does not. Where that is not possible, a delta is judged by its size against the dtype's precision.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from detaudit.terms import Phase, Role, StrEnum
from detaudit.trace.sides import EPSILON_32, EPSILON_64, Delta, DeltaKey, Edge, ModuleKey, ModuleTraits, rounding_bound

# Below this, a difference in float64 is rounding, whatever its size was before.
NOISE_64 = 1e-11
# A delta that falls to this share of its size has shrunk. Rounding falls to about 2e-9 from float32 to float64.
SHRINK = 1e-5
# These are the kinds of state, beside a model's own, that carry over from step to step.
_CARRIED = (Edge.GENERATOR, Edge.SETTING, Edge.MOMENT)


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
    if delta.point.edge is Edge.SETTING:
        return delta.error > rounding_bound(delta.epsilon)
    return not delta.epsilon or bool(delta.size.non_finite) or delta.error > rounding_bound(max(delta.epsilon, epsilon))


def persists(delta: Delta, before: Delta | None) -> bool:
    """Return whether a delta has stayed in float64. `before` is the same delta at the program's own precision."""
    if delta.epsilon != EPSILON_64 or delta.size.non_finite:
        return is_beyond(delta)
    if delta.error <= NOISE_64:
        return False
    shrunk = before is not None and (delta.size.max_abs or 0) <= SHRINK * (before.size.max_abs or 0)
    if not shrunk:
        return True
    # Drift or a flipped choice may have made a result's `before` large. Adam blows up the noise of a zero gradient.
    most = EPSILON_32 if delta.role is Role.PARAMETER else 100 * NOISE_64
    return delta.role is not None and delta.error > most


def is_slight(delta: Delta) -> bool:
    """Return whether a float64 delta is less than float32 can show, as from a constant with fewer digits.

    Parameters and other carried state are never slight, since their errors add up over the steps.
    """
    exempt = delta.role is Role.PARAMETER or delta.point.edge in _CARRIED or delta.epsilon != EPSILON_64
    return not exempt and not delta.size.non_finite and delta.error <= EPSILON_32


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

    def firsts(self) -> list[Delta]:
        """Return each module's first delta, or a larger one at the same point: of another result or padded sample."""
        found: dict[ModuleKey | None, Delta] = {}
        for delta in self.deltas:
            first = found.setdefault(delta.owner, delta)
            times = 1 if delta.point.edge is Edge.RESULT else 10 if delta.name == first.name else math.inf
            if (
                delta.point == first.point
                and delta.error > times * first.error
                and (delta.culprit or not first.culprit)
            ):
                found[delta.owner] = delta
        return list(found.values())


def sources_of(
    deltas: Sequence[Delta], modules: Mapping[ModuleKey, ModuleTraits], *, is_script: bool, steps: range
) -> list[DeltaSource]:
    """Group the deltas into sources, in the order of their first deltas."""
    origins = {delta.owner for delta in deltas if delta.point.edge in (Edge.INPUT, Edge.OUTPUT)}
    deltas = [_with_owner(delta, origins) for delta in deltas]
    # A script may change a gradient anywhere before the update, and torch's own layers do not differ in backward alone.
    # So if one of those seems to, all such gradients are put down to the code outside the modules.
    unclaimed = [delta for delta in deltas if _is_of_parameter(delta) and delta.owner not in origins]
    if is_script and any(
        delta.owner and modules[delta.owner].built_in for delta in unclaimed if delta.owner in modules
    ):
        outside = set(map(id, unclaimed))
        deltas = [replace(delta, owner=None) if id(delta) in outside else delta for delta in deltas]
    by_kind: dict[object, DeltaSource] = {}
    for delta in deltas:
        by_kind.setdefault(_kind(delta, modules), DeltaSource([])).deltas.append(delta)
    return _with_draws_joined(by_kind, steps)


def without_effects(sources: Sequence[DeltaSource]) -> tuple[list[DeltaSource], bool]:
    """Return the sources that cannot be put down to an earlier one, and whether the rest surely follow from them."""
    causes, certain = list[DeltaSource](), True
    for source in sources:
        if cause := next((other for other in causes if _may_follow(source, other)), None):
            cause.effects += source.deltas
            certain &= source.deltas[0].point.edge is Edge.GENERATOR
        else:
            causes.append(source)
    return causes, certain


def _is_of_parameter(delta: Delta) -> bool:
    return delta.role is Role.GRADIENT and delta.point.edge is Edge.RESULT


def _with_owner(delta: Delta, origins: set[ModuleKey | None]) -> Delta:
    """Give the gradient of a tied parameter to whichever of its modules is an origin."""
    owner = next((each for each in (delta.owner, *delta.sharers) if each in origins), delta.owner)
    return delta if owner == delta.owner else replace(delta, owner=owner)


def _kind(delta: Delta, modules: Mapping[ModuleKey, ModuleTraits]) -> object:
    """Return the key by which deltas are grouped into sources."""
    if delta.owner is not None:
        traits = modules.get(delta.owner)
        return (traits.kind, traits.definition) if traits else delta.owner
    edge = delta.point.edge
    if edge in (Edge.INPUT, Edge.OUTPUT):
        # This stands for the code around the models, both forward and backward.
        return Edge.INPUT
    if edge is Edge.GENERATOR:
        return edge, delta.name
    return (edge, delta.role) if edge is Edge.RESULT else edge


def _with_draws_joined(by_kind: dict[object, DeltaSource], steps: range) -> list[DeltaSource]:
    """Return the sources, with data that differ only until a generator is made equal as that generator's effect."""
    data = by_kind.get(Edge.INPUT)
    generators = [source for source in by_kind.values() if source.deltas[0].point.edge is Edge.GENERATOR]
    if data and generators and data.deltas[0].phase is Phase.FORWARD:
        step = generators[0].deltas[0].point.step
        # A later step must show equal data, and the very last step has no data.
        if step + 2 < steps.stop and all(delta.point.step == step for delta in data.deltas):
            generators[0].effects += by_kind.pop(Edge.INPUT).deltas
    return list(by_kind.values())


def _may_follow(source: DeltaSource, earlier: DeltaSource) -> bool:
    """Return whether these deltas could come from an earlier source, by a way that holding it does not close."""
    first, cause = source.deltas[0], earlier.deltas[0]
    # A module that draws differently leaves the generator in another state.
    if first.point.edge is Edge.GENERATOR:
        return cause.owner is not None
    if not all(delta.point.edge is Edge.RESULT for delta in source.deltas) or first.role is Role.PARAMETER:
        return False
    # Some values, such as labels, reach the loss without passing through a model.
    if first.owner is None:
        return True
    around = {delta.owner.module for delta in earlier.deltas if delta.owner and delta.owner.model == first.owner.model}
    return any(not name or first.owner.module.startswith(f"{name}.") for name in around)
