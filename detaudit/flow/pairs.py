"""Pairs the statement visits of two runs, and finds the pair that made a differing value."""

import itertools
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from detaudit.trace.statements import StatementKey
from detaudit.trace.visits import RETURNED, LineVisit, Variable, VisitId

# Where either run could answer a question, the later one is asked first.
RUNS = (1, 0)
# A variable has one value in each run, or None in a run that lacks it.
Values = tuple[Variable | None, Variable | None]
Visits = tuple[LineVisit | None, LineVisit | None]


@dataclass(eq=False)
class Pair:
    """One visit to a statement in both runs, or in only one of them."""

    statement: StatementKey
    by_run: Visits
    callees: list["Pair"] = field(default_factory=list)
    caller: "Pair | None" = None

    @property
    def visits(self) -> list[LineVisit]:
        return [visit for visit in self.by_run if visit]

    @property
    def is_in_one_run(self) -> bool:
        return None in self.by_run

    @property
    def is_pooled(self) -> bool:
        return any(not visit.process for visit in self.visits)

    @cached_property
    def differing_inputs(self) -> dict[str, Values]:
        """The inputs that differ, or that are too large to compare."""
        first, second = self.by_run
        if first is None or second is None:
            return {}
        inputs = _side_by_side(first.inputs, second.inputs)
        return {name: values for name, values in inputs.items() if _differ(values) or is_too_large(values)}

    @cached_property
    def differing_outputs(self) -> dict[str, Values]:
        """The outputs that differ. If one run left a variable unchanged, its input value is used."""
        first, second = self.by_run
        if first is None or second is None:
            return {}
        names = first.outputs.keys() | second.outputs.keys()
        outputs = _side_by_side(_values_after(first, names), _values_after(second, names))
        return {name: values for name, values in outputs.items() if _differ(values)}

    @property
    def differing_returns(self) -> list["Pair"]:
        """The visits in the user's own functions that returned a differing value to this one."""
        return [callee for callee in self.callees if RETURNED in callee.differing_outputs]

    @property
    def branches(self) -> bool:
        """Whether the runs went on with different statements."""
        return len({visit.then for visit in self.visits}) > 1

    @cached_property
    def opaque_makers(self) -> set[StatementKey]:
        """The statements that made the inputs which cannot be looked into, such as iterators and queues."""
        makers = set()
        for visit in self.visits:
            makers |= {variable.maker for variable in visit.inputs.values() if variable.maker}
        return makers

    def starts_before(self, other: "Pair") -> bool:
        return any(ours.start < theirs.start for ours, theirs in self._in_same_run(other))

    def starts_before_end_of(self, other: "Pair") -> bool:
        return any(ours.start < theirs.end for ours, theirs in self._in_same_run(other))

    def _in_same_run(self, other: "Pair") -> Iterator[tuple[LineVisit, LineVisit]]:
        """Yield the visits of both pairs, for each run that has both. Only within a run can times be compared."""
        for ours, theirs in zip(self.by_run, other.by_run, strict=True):
            if ours and theirs:
                yield ours, theirs


class Pairs:
    """All visits of two runs, paired in order for each statement and process. Pooled work is paired by value."""

    def __init__(self, first: Iterable[LineVisit], second: Iterable[LineVisit]) -> None:
        self._by_statement: dict[StatementKey, list[Pair]] = defaultdict(list)
        # These statements reached a limit of the tracer's, so their later visits were not recorded.
        self.cut_short: set[StatementKey] = set()
        for (statement, process), runs in _grouped(first, second).items():
            self._add_pairs(statement, process, runs)
        self.all = list(itertools.chain(*self._by_statement.values()))
        self._link_callers()
        # `_made` lists each differing output under its own fingerprint, and `_containing` under those of its parts.
        self._made = _OutputIndex()
        self._containing = _OutputIndex()
        for pair in self.all:
            self._index_outputs(pair)
        self._made.sort()
        self._containing.sort()

    def of(self, statement: StatementKey) -> list[Pair]:
        return self._by_statement.get(statement, [])

    def visits_of(self, statement: StatementKey) -> Iterator[LineVisit]:
        for pair in self.of(statement):
            yield from pair.visits

    def is_pooled(self, statement: StatementKey) -> bool:
        return any(pair.is_pooled for pair in self.of(statement))

    def makers(self, reader: Pair, values: Values, *, by_its_end: bool = False) -> list[Pair]:
        """Return the latest pair that made these very values, or else the pairs that made their parts.

        A pair that made the values of both runs is preferred. It must have ended before `reader` started, or with
        `by_its_end`, before `reader` ended.
        """
        outputs: list[_Output] = []
        for run in RUNS:
            if variable := values[run]:
                outputs += self._made.before(reader, run, variable.fingerprint, by_its_end=by_its_end)
        for output in outputs:
            made = output.pair.differing_outputs.get(output.name)
            if made and are_same(made, values):
                return [output.pair]
        for output in outputs:
            if not output.pair.is_in_one_run:
                return [output.pair]
        if makers := self._makers_of_parts(reader, values, by_its_end):
            return makers
        return [output.pair for output in outputs[:1]]

    def container_maker(self, reader: Pair, values: Values) -> Pair | None:
        """Return the latest pair that made a differing container with this value inside it."""
        for run in RUNS:
            if variable := values[run]:
                for output in self._containing.before(reader, run, variable.fingerprint):
                    return output.pair
        return None

    def _makers_of_parts(self, reader: Pair, values: Values, by_its_end: bool) -> list[Pair]:
        """Return a pair for each statement that made a part which only one run's value has."""
        makers = {}
        for run in RUNS:
            for part in _parts(values[run]) - _parts(values[1 - run]):
                for output in self._made.before(reader, run, part, by_its_end=by_its_end):
                    if not output.pair.is_in_one_run:
                        makers[output.pair.statement] = output.pair
                        break
        return list(makers.values())

    def _add_pairs(self, statement: StatementKey, process: str, runs: tuple[list[LineVisit], list[LineVisit]]) -> None:
        is_cut_short = any(visit.is_last for visit in itertools.chain(*runs))
        if is_cut_short:
            self.cut_short.add(statement)
        paired = itertools.zip_longest(*runs) if process else _paired_by_value(*runs)
        for by_run in paired:
            pair = Pair(statement, by_run)
            # Once recording has stopped, a visit that one run lacks may only have gone unrecorded.
            if not (is_cut_short and pair.is_in_one_run):
                self._by_statement[statement].append(pair)

    def _link_callers(self) -> None:
        by_id: dict[tuple[int, VisitId | None], Pair] = {}
        for pair in self.all:
            for run, visit in enumerate(pair.by_run):
                if visit:
                    by_id[run, visit.id] = pair
        for pair in self.all:
            for run in RUNS:
                visit = pair.by_run[run]
                if visit and (run, visit.caller) in by_id:
                    pair.caller = by_id[run, visit.caller]
                    pair.caller.callees.append(pair)
                    break

    def _index_outputs(self, pair: Pair) -> None:
        for run, visit in enumerate(pair.by_run):
            if visit is None:
                continue
            for name, variable in visit.outputs.items():
                if variable.fingerprint is None:
                    continue
                if pair.is_in_one_run:
                    self._made.add(run, variable.fingerprint, _Output(visit.end, pair, name))
                elif name in pair.differing_outputs:
                    output = _Output(visit.end, pair, name)
                    self._made.add(run, variable.fingerprint, output)
                    for part in set(variable.parts):
                        self._containing.add(run, part, output)


class _Output(NamedTuple):
    """One variable that a visit assigned, changed or returned, and the time at which that visit ended."""

    end: int
    pair: Pair
    name: str


class _OutputIndex:
    """Finds outputs by their run and a fingerprint."""

    def __init__(self) -> None:
        self._outputs: dict[tuple[int, int | None], list[_Output]] = defaultdict(list)

    def add(self, run: int, fingerprint: int, output: _Output) -> None:
        self._outputs[run, fingerprint].append(output)

    def sort(self) -> None:
        """Put the outputs in the order in which their visits ended. `before` relies on that."""
        for outputs in self._outputs.values():
            outputs.sort(key=lambda output: output.end)

    def before(self, reader: Pair, run: int, fingerprint: int | None, *, by_its_end: bool = False) -> Iterator[_Output]:
        """Yield the outputs from before `reader` started, latest first.

        With `by_its_end`, yield those that other statements made before it ended.
        """
        visit = reader.by_run[run]
        if visit is None:
            return
        outputs = self._outputs.get((run, fingerprint), [])
        deadline = visit.end if by_its_end else visit.start
        count = bisect_right(outputs, deadline, key=lambda output: output.end)
        for output in reversed(outputs[:count]):
            if not (by_its_end and output.pair.statement == reader.statement):
                yield output


def are_same(one: Values, other: Values) -> bool:
    """Return whether two variables have the same value as each other, in each of the runs."""
    return list(map(_fingerprint, one)) == list(map(_fingerprint, other))


def is_too_large(values: Values) -> bool:
    return any(variable.fingerprint is None for variable in values if variable)


def has_tensors(values: Values) -> bool:
    return any(variable.has_tensors for variable in values if variable)


def is_small(values: Values) -> bool:
    """Return whether the values are so common that another statement may have given the same by chance."""
    return all(variable.is_small for variable in values if variable)


def _fingerprint(variable: Variable | None) -> int | None:
    return variable.fingerprint if variable else None


def _parts(variable: Variable | None) -> set[int]:
    return set(variable.parts) if variable else set()


def _differ(values: Values) -> bool:
    first, second = values
    return first is None or second is None or first.fingerprint != second.fingerprint


def _side_by_side(first: dict[str, Variable], second: dict[str, Variable]) -> dict[str, Values]:
    return {name: (first.get(name), second.get(name)) for name in first | second}


def _values_after(visit: LineVisit, names: set[str]) -> dict[str, Variable]:
    variables = visit.inputs | visit.outputs
    return {name: variable for name, variable in variables.items() if name in names}


def _grouped(
    first: Iterable[LineVisit], second: Iterable[LineVisit]
) -> dict[tuple[StatementKey, str], tuple[list[LineVisit], list[LineVisit]]]:
    """Return the visits of each run in order, for each statement and process."""
    groups: dict[tuple[StatementKey, str], tuple[list[LineVisit], list[LineVisit]]] = defaultdict(lambda: ([], []))
    for run, visits in enumerate((first, second)):
        for visit in _in_order(visits):
            groups[visit.statement, visit.process][run].append(visit)
    return groups


def _in_order(visits: Iterable[LineVisit]) -> list[LineVisit]:
    return sorted(visits, key=lambda visit: visit.start)


def _paired_by_value(first: list[LineVisit], second: list[LineVisit]) -> Iterator[Visits]:
    """Pair the visits of pooled work: identical ones first, then those with equal inputs, then the rest in order."""
    keys: list[Callable[[LineVisit], Hashable]] = [_key_of_whole_visit, _key_of_inputs]
    for key in keys:
        partners: dict[Hashable, deque[LineVisit]] = defaultdict(deque)
        for visit in second:
            partners[key(visit)].append(visit)
        without_partner = []
        for visit in first:
            if candidates := partners[key(visit)]:
                yield visit, candidates.popleft()
            else:
                without_partner.append(visit)
        first = without_partner
        second = _in_order(itertools.chain(*partners.values()))
    yield from itertools.zip_longest(first, second)


def _key_of_whole_visit(visit: LineVisit) -> Hashable:
    return _key_of_variables(visit.inputs), _key_of_variables(visit.outputs), visit.then


def _key_of_inputs(visit: LineVisit) -> Hashable:
    return _key_of_variables(visit.inputs)


def _key_of_variables(variables: dict[str, Variable]) -> Hashable:
    return frozenset((name, variable.fingerprint) for name, variable in variables.items())
