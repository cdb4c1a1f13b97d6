"""Tells a gap that is rounding from one that is not, and sorts those into the places that they come from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from detaudit.terms import Phase, Role
from detaudit.trace.sides import EPSILON_32, EPSILON_64, Edge, Gap, GapKey, Owner, Traits, rounding_bound

NOISE_64 = 1e-11  # below this, a difference in float64 is rounding whatever it was before
SHRINK = 1e-5  # rounding shrinks by about 2e-9 from float32 to float64
_CARRIED = (Edge.GENERATOR, Edge.SETTING, Edge.MOMENT)


class Judged(StrEnum):
    FLOAT64 = "float64"
    PRECISION = "precision"
    BITS = "bits"


def is_beyond(gap: Gap, epsilon: float = 0.0) -> bool:
    """Is it larger than rounding in its dtype, or in a coarser one that the run was seen to use, can make it?"""
    if gap.point.edge is Edge.SETTING:  # numbers of Python's, which no kernel has touched
        return gap.error > rounding_bound(gap.epsilon)
    return not gap.epsilon or bool(gap.size.non_finite) or gap.error > rounding_bound(max(gap.epsilon, epsilon))


def persists(gap: Gap, before: Gap | None) -> bool:
    """Has a gap of a run in float64 stayed, where `before` is the same one at the program's own precision?"""
    if gap.epsilon != EPSILON_64 or gap.size.non_finite:
        return is_beyond(gap)
    if gap.error <= NOISE_64:
        return False
    shrunk = before is not None and (gap.size.max_abs or 0) <= SHRINK * (before.size.max_abs or 0)
    return not shrunk or (gap.role is not None and gap.error > EPSILON_32)  # drift may have made `before` large


def is_slight(gap: Gap) -> bool:
    """Is it less than float32 can show, as when a constant is written with fewer digits? An update adds up."""
    exempt = gap.role is Role.PARAMETER or gap.point.edge in _CARRIED or gap.epsilon != EPSILON_64
    return not exempt and not gap.size.non_finite and gap.error <= EPSILON_32


def by_key(gaps: Iterable[Gap]) -> dict[GapKey, Gap]:
    return {gap.key: gap for gap in gaps}


@dataclass(eq=False)
class Source:
    """The gaps of one kind of module, or of one kind of state. They are held and let go together."""

    gaps: list[Gap]
    effects: list[Gap] = field(default_factory=list)  # that follow from those
    hidden: bool = False  # float64 does not show them

    @property
    def keys(self) -> frozenset[GapKey]:
        return frozenset(gap.key for gap in (*self.gaps, *self.effects))

    def firsts(self) -> list[Gap]:
        """The first gap of each module, or the largest of those in the same place."""
        found: dict[Owner | None, Gap] = {}
        for gap in self.gaps:
            first = found.setdefault(gap.owner, gap)
            if (gap.point, gap.name) == (first.point, first.name) and gap.error > 10 * first.error:
                found[gap.owner] = gap
        return list(found.values())


def sources_of(gaps: Sequence[Gap], modules: Mapping[Owner, Traits], *, is_script: bool) -> tuple[list[Source], bool]:
    """The sources in the order of their first gaps, and whether all that is put down to them is known to follow."""
    origins = {gap.owner for gap in gaps if gap.point.edge in (Edge.INPUT, Edge.OUTPUT)}
    gaps = [_with_owner(gap, origins) for gap in gaps]
    # A script may change a gradient anywhere before the update, and torch's own layers do not differ in backward alone.
    unclaimed = [gap for gap in gaps if _is_of_parameter(gap) and gap.owner not in origins]
    if is_script and any(gap.owner and modules[gap.owner].built_in for gap in unclaimed if gap.owner in modules):
        outside = set(map(id, unclaimed))
        gaps = [replace(gap, owner=None) if id(gap) in outside else gap for gap in gaps]
    by_kind: dict[object, Source] = {}
    for gap in gaps:
        by_kind.setdefault(_kind(gap, modules), Source([])).gaps.append(gap)
    sources, certain = list[Source](), True
    for source in _with_draws_joined(by_kind):
        if cause := next((other for other in sources if _may_follow(source, other)), None):
            cause.effects += source.gaps
            certain &= source.gaps[0].point.edge is Edge.GENERATOR
        else:
            sources.append(source)
    return sources, certain


def _is_of_parameter(gap: Gap) -> bool:
    return gap.role is Role.GRADIENT and gap.point.edge is Edge.RESULT


def _with_owner(gap: Gap, origins: set[Owner | None]) -> Gap:
    """Give the gradient of a tied parameter to whichever of its modules is an origin."""
    owner = next((each for each in (gap.owner, *gap.sharers) if each in origins), gap.owner)
    return gap if owner == gap.owner else replace(gap, owner=owner)


def _kind(gap: Gap, modules: Mapping[Owner, Traits]) -> object:
    if gap.owner is not None:
        traits = modules.get(gap.owner)
        return (traits.kind, traits.definition) if traits else gap.owner
    edge = gap.point.edge
    if edge in (Edge.INPUT, Edge.OUTPUT):
        return Edge.INPUT  # the code around the models, forward and backward
    if edge is Edge.GENERATOR:
        return edge, gap.name
    return (edge, gap.role) if edge is Edge.RESULT else edge


def _with_draws_joined(by_kind: dict[object, Source]) -> list[Source]:
    """Data that differ only until a generator is made equal were drawn from that generator."""
    data = by_kind.get(Edge.INPUT)
    generators = [source for source in by_kind.values() if source.gaps[0].point.edge is Edge.GENERATOR]
    if data and generators and data.gaps[0].phase is Phase.FORWARD:
        step = generators[0].gaps[0].point.step
        if all(gap.point.step == step for gap in data.gaps):
            generators[0].effects += by_kind.pop(Edge.INPUT).gaps
    return list(by_kind.values())


def _may_follow(source: Source, earlier: Source) -> bool:
    """Could these gaps come from an earlier source, by a way that holding it does not close?"""
    first, cause = source.gaps[0], earlier.gaps[0]
    if first.point.edge is Edge.GENERATOR:  # a module that draws differently leaves it in another state
        return cause.owner is not None and cause.phase is Phase.FORWARD
    if not all(gap.point.edge is Edge.RESULT for gap in source.gaps) or first.role is Role.PARAMETER:
        return False
    if first.owner is None:  # labels, for one, reach the loss without passing through a model
        return True
    around = {gap.owner.module for gap in earlier.gaps if gap.owner and gap.owner.model == first.owner.model}
    return any(not name or first.owner.module.startswith(f"{name}.") for name in around)
