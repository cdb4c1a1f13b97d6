"""Pairs the statement visits of two runs, and finds the pair that made a differing value."""

import itertools
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from detaudit.trace.statements import StatementKey
from detaudit.trace.visits import LineVisit, Variable, VisitId

RUNS = (1, 0)
# A variable has one value in each run.
Values = tuple[Variable | None, Variable | None]


@dataclass(eq=False)
class Pair:
    """One visit to a statement in both runs, or in only one of them."""

    statement: StatementKey
    visits: tuple[LineVisit | None, LineVisit | None]
    callees: list["Pair"] = field(default_factory=list)
    caller: "Pair | None" = None

    @property
    def is_alone(self) -> bool:
        return None in self.visits

    @property
    def is_pooled(self) -> bool:
        return any(not visit.process for visit in self.visits if visit)

    @cached_property
    def inputs(self) -> dict[str, Values]:
        """The inputs that differ, or are too large to compare."""
        return self._differing(lambda visit: visit.inputs, unknown=True)

    @cached_property
    def outputs(self) -> dict[str, Values]:
        """The outputs that differ. If one run left a variable unchanged, its input value is used."""
        names = {name for visit in self.visits if visit for name in visit.outputs}
        return self._differing(lambda visit: {n: s for n, s in (visit.inputs | visit.outputs).items() if n in names})

    @property
    def branches(self) -> bool:
        """Whether the runs went on with different statements."""
        return len({visit.then for visit in self.visits if visit}) > 1

    def is_before(self, other: "Pair") -> bool:
        return any(a and b and a.start < b.start for a, b in zip(self.visits, other.visits, strict=True))

    def starts_by_end_of(self, other: "Pair") -> bool:
        return any(a and b and a.start < b.end for a, b in zip(self.visits, other.visits, strict=True))

    @cached_property
    def opaque(self) -> set[StatementKey]:
        """The statements that made the inputs which cannot be looked into, such as iterators and queues."""
        return {seen.maker for visit in self.visits if visit for seen in visit.inputs.values() if seen.maker}

    def _differing(self, part: Callable[[LineVisit], dict[str, Variable]], unknown: bool = False) -> dict[str, Values]:
        first, second = self.visits
        if first is None or second is None:
            return {}
        ours, theirs = part(first), part(second)
        both = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs}
        return {
            name: (a, b)
            for name, (a, b) in both.items()
            if not (a and b) or a.fingerprint != b.fingerprint or (unknown and a.fingerprint is None)
        }


class Pairs:
    """All visits of two runs, paired in order for each statement and process. Pooled work is paired by value."""

    def __init__(self, first: Iterable[LineVisit], second: Iterable[LineVisit]) -> None:
        groups: dict[tuple[StatementKey, str], tuple[list[LineVisit], list[LineVisit]]] = defaultdict(lambda: ([], []))
        for run, visits in enumerate((first, second)):
            for visit in sorted(visits, key=lambda visit: visit.start):
                groups[visit.statement, visit.process][run].append(visit)
        self.of: dict[StatementKey, list[Pair]] = defaultdict(list)
        # These statements have visits that were not recorded.
        self.cut: set[StatementKey] = set()
        by_id: dict[tuple[int, VisitId], Pair] = {}
        for (statement, process), runs in groups.items():
            if is_cut := any(visit.is_last for visits in runs for visit in visits):
                self.cut.add(statement)
            for both in itertools.zip_longest(*runs) if process else _unordered(*runs):
                if None not in both or not is_cut:
                    self.of[statement].append(pair := Pair(statement, both))
                    by_id |= {(run, visit.id): pair for run, visit in enumerate(both) if visit}
        self.all = [pair for pairs in self.of.values() for pair in pairs]
        # Both indexes go by run and fingerprint, and list visits in the order in which they ended. `_made` has those
        # that made a differing value, and `_holding` those that made a container with that value inside.
        self._made: dict[tuple[int, int | None], list[tuple[int, Pair, str]]] = defaultdict(list)
        self._holding: dict[tuple[int, int | None], list[tuple[int, Pair, str]]] = defaultdict(list)
        for pair in self.all:
            callers = (by_id.get((run, v.caller)) for run in RUNS if (v := pair.visits[run]) and v.caller)
            if caller := next(filter(None, callers), None):
                pair.caller = caller
                caller.callees.append(pair)
            self._index(pair)
        for made in (*self._made.values(), *self._holding.values()):
            made.sort(key=lambda each: each[0])

    def _index(self, pair: Pair) -> None:
        for run, visit in enumerate(pair.visits):
            for name, seen in visit.outputs.items() if visit else ():
                if visit and seen.fingerprint is not None and (pair.is_alone or name in pair.outputs):
                    self._made[run, seen.fingerprint].append((visit.end, pair, name))
                    for part in () if pair.is_alone else set(seen.parts):
                        self._holding[run, part].append((visit.end, pair, name))

    def makers(self, reader: Pair, values: Values, *, by_its_end: bool = False) -> list[Pair]:
        """Return the latest pair that made these very values, or else the pairs that made their parts.

        A pair that made the values of both runs is preferred. It must have ended before `reader` started, or with
        `by_its_end`, before `reader` ended.
        """
        whole = [
            found
            for run in RUNS
            if (seen := values[run])
            for found in self._before(self._made, reader, run, seen.fingerprint, by_its_end)
        ]
        prints = [seen and seen.fingerprint for seen in values]
        for pair, name in whole:
            if [seen and seen.fingerprint for seen in pair.outputs.get(name, ())] == prints:
                return [pair]
        if paired := [pair for pair, _ in whole if not pair.is_alone]:
            return paired[:1]
        found = {}
        for run in RUNS:
            ours, theirs = (set(seen.parts) if seen else set() for seen in (values[run], values[1 - run]))
            for part in ours - theirs:
                latest = (pair for pair, _ in self._before(self._made, reader, run, part, by_its_end))
                if maker := next((each for each in latest if not each.is_alone), None):
                    found[maker.statement] = maker
        return list(found.values()) or [pair for pair, _ in whole[:1]]

    def holders(self, reader: Pair, values: Values) -> list[Pair]:
        """Return the latest pair that made a differing value with this one inside it."""
        for run in RUNS:
            if seen := values[run]:
                for pair, _ in self._before(self._holding, reader, run, seen.fingerprint, False):
                    return [pair]
        return []

    @staticmethod
    def _before(
        index: dict[tuple[int, int | None], list[tuple[int, Pair, str]]],
        reader: Pair,
        run: int,
        fingerprint: int | None,
        by_its_end: bool,
    ) -> Iterator[tuple[Pair, str]]:
        visit, made = reader.visits[run], index.get((run, fingerprint), [])
        count = bisect_right(made, visit.end if by_its_end else visit.start, key=lambda each: each[0]) if visit else 0
        for _, pair, name in reversed(made[:count]):
            if not (by_its_end and pair.statement == reader.statement):
                yield pair, name


def _unordered(first: list[LineVisit], second: list[LineVisit]) -> Iterator[tuple[LineVisit | None, LineVisit | None]]:
    """Pair the visits of pooled work: identical ones first, then those with equal inputs, then the rest in order."""

    def prints(values: dict[str, Variable]) -> Hashable:
        return frozenset((name, seen.fingerprint) for name, seen in values.items())

    keys: tuple[Callable[[LineVisit], Hashable], ...] = (
        lambda visit: (prints(visit.inputs), prints(visit.outputs), visit.then),
        lambda visit: prints(visit.inputs),
    )
    for key in keys:
        waiting: dict[Hashable, deque[LineVisit]] = defaultdict(deque)
        for visit in second:
            waiting[key(visit)].append(visit)
        matched = [(visit, found.popleft() if (found := waiting[key(visit)]) else None) for visit in first]
        yield from (both for both in matched if both[1])
        first = [visit for visit, partner in matched if partner is None]
        second = sorted(itertools.chain(*waiting.values()), key=lambda visit: visit.start)
    yield from itertools.zip_longest(first, second)
