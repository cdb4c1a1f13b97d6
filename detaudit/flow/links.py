"""Says which visits and statements may have fed another: through a branch, a name, a call or a shared object.

These links need the user's source as well as the visits. The link through an equal value is `Pairs.makers`.
"""

import ast
import functools
import re
from collections import Counter, defaultdict

from detaudit.flow.pairs import RUNS, Pair, Pairs
from detaudit.trace.statements import Statement, StatementKey, Statements
from detaudit.trace.visits import RETURNED, LineVisit


class Links:
    """The links between the visits of two traced runs."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.file = functools.cache(Statements)
        # These visits returned a differing value to a thread, a worker or detaudit's own loop.
        self.outermost_returns = [
            pair for pair in pairs.all if pair.caller is None and RETURNED in pair.differing_outputs
        ]
        self._branches = [pair for pair in pairs.all if pair.branches or self._is_extra_iteration(pair)]
        # The statements that write a variable are listed, once each, under the last part of its name.
        self._writers: dict[str, dict[StatementKey, None]] = defaultdict(dict)
        for pair in pairs.all:
            for visit in pair.visits:
                for name in visit.outputs:
                    self._writers[_last_part(name)][pair.statement] = None

    def statement(self, key: StatementKey) -> Statement | None:
        return self.file(key.file).get(key)

    def is_a(self, key: StatementKey, kind: type[ast.stmt]) -> bool:
        statement = self.statement(key)
        return statement is not None and isinstance(statement.nodes[0], kind)

    def parameters(self, key: StatementKey) -> frozenset[str]:
        """Return the names that hold what the caller passed to the statement's function. `self` does not count."""
        statement = self.statement(key)
        if statement is None:
            return frozenset()
        return statement.parameters - {"self"}

    def input_names(self, key: StatementKey) -> set[str]:
        """Return the names of all that the statement was seen to read, whether or not it differed."""
        names: set[str] = set()
        for visit in self.pairs.visits_of(key):
            names.update(visit.inputs)
        return names

    def loops_deciding(self, key: StatementKey) -> list[StatementKey]:
        """Return the loops that decide how often a statement runs, innermost first."""
        return [loop.key for loop in self.file(key.file).loops_deciding(key.line)]

    def branches_deciding(self, key: StatementKey, reader: Pair) -> list[Pair]:
        """Return the first visit to each branch that went another way, and that decides whether the statement runs.

        The branch must have come before `reader`, unless only one run has `reader`.
        """
        firsts: dict[StatementKey, Pair] = {}
        for branch in self._branches:
            if not self._decides(branch.statement, key):
                continue
            if reader.is_in_one_run or branch.starts_before(reader):
                firsts.setdefault(branch.statement, branch)
        return list(firsts.values())

    def writers(self, reader: StatementKey, name: str) -> list[StatementKey]:
        """Return the statements that were seen to write what may be the variable `name`, or any part of it.

        A plain variable must be written in the reader's scope. An attribute or a key may be written anywhere.
        """
        variable = first_part(name)
        writers = []
        for part in dict.fromkeys(re.split(r"[.\[\]]", name)):
            if part in ("", "self"):
                continue
            for writer in self._writers.get(part, ()):
                if part != variable or self._is_in_scope(writer, reader):
                    writers.append(writer)
        return writers

    def across_calls(self, key: StatementKey) -> list[StatementKey]:
        """Return the statements that passed this one's function an argument that it reads, or returned it a value."""
        parameters = self.parameters(key)
        linked = []
        for pair in self.pairs.of(key):
            if pair.caller and any(_reads_any(visit, parameters) for visit in pair.visits):
                linked.append(pair.caller.statement)
            for callee in pair.callees:
                if any(RETURNED in visit.outputs for visit in callee.visits):
                    linked.append(callee.statement)
        return list(dict.fromkeys(linked))

    def opaque_makers(self, reader: Pair) -> list[Pair]:
        """Return the latest visit to each statement that made one of the reader's opaque inputs."""
        latest = []
        for key in sorted(reader.opaque_makers):
            earlier = [pair for pair in self.pairs.of(key) if pair.starts_before(reader)]
            latest += earlier[-1:]
        return latest

    def unseen_feeders(self, reader: Pair) -> list[Pair]:
        """Return the visits that may have fed this one unseen, through a shared queue or as the tasks of a pool."""
        sharing = []
        if reader.opaque_makers:
            sharing = [pair for pair in self.pairs.all if pair.opaque_makers & reader.opaque_makers]
        # If the values only came in another order, the other visits that share the object only set the timing.
        if sharing and _is_only_reordered(self.pairs.of(reader.statement)):
            sharing = [pair for pair in sharing if pair.differing_inputs]
        tasks = [pair for pair in self.outermost_returns if self.pairs.is_pooled(pair.statement)]
        return [pair for pair in sharing + tasks if pair.starts_before_end_of(reader)]

    def _is_extra_iteration(self, pair: Pair) -> bool:
        """Return whether this is a `while` test that a thread or worker reached in only one run.

        Such visits are paired in any order, so a loop that went on longer shows only in their number.
        """
        return pair.is_in_one_run and pair.is_pooled and self.is_a(pair.statement, ast.While)

    def _decides(self, branch: StatementKey, key: StatementKey) -> bool:
        if branch == key or branch.file != key.file:
            return False
        statement = self.statement(branch)
        return statement is not None and key.line in statement.decides

    def _is_in_scope(self, writer: StatementKey, reader: StatementKey) -> bool:
        """Return whether `writer` is in the reader's function, or at the top level of its file."""
        if writer.file != reader.file:
            return False
        writing = self.statement(writer)
        reading = self.statement(reader)
        if writing is None or reading is None:
            return False
        return writing.scope in (0, reading.scope)


def first_part(name: str) -> str:
    """Return the variable with which a name begins, such as `a` for `a.b[0]`."""
    return re.split(r"[.\[]", name)[0]


def _last_part(name: str) -> str:
    return re.split(r"[.\[]", name)[-1].rstrip("]")


def _reads_any(visit: LineVisit, variables: frozenset[str]) -> bool:
    return any(first_part(name) in variables for name in visit.inputs)


def _is_only_reordered(pairs: list[Pair]) -> bool:
    """Return whether a statement gave the same values in both runs, one per visit or gathered by its last visit."""
    runs = [_visits_in_run(pairs, run) for run in RUNS]
    for count in (_count_outputs, _count_last_parts):
        one, other = map(count, runs)
        if one and one == other:
            return True
    return False


def _visits_in_run(pairs: list[Pair], run: int) -> list[LineVisit]:
    visits = [pair.by_run[run] for pair in pairs]
    return [visit for visit in visits if visit]


def _count_outputs(visits: list[LineVisit]) -> Counter[int | None]:
    counts: Counter[int | None] = Counter()
    for visit in visits:
        counts.update(variable.fingerprint for variable in visit.outputs.values())
    return counts


def _count_last_parts(visits: list[LineVisit]) -> Counter[int | None]:
    counts: Counter[int | None] = Counter()
    if visits:
        for variable in visits[-1].outputs.values():
            counts.update(variable.parts)
    return counts
