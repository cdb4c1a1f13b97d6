"""Walks back from a visit to the statements that its difference comes from.

A differing input leads to the visit that made that very value, whichever name, thread or process it passed through. So
the walk never meets a difference that feeds nothing, such as a timer's. Where visits went unrecorded, the walk goes on
by variable names alone, and what it then meets is only a candidate for holding.
"""

from collections import deque

from detaudit.flow.links import Links, first_part
from detaudit.flow.pairs import Pair, Values, are_same, has_tensors, is_small, is_too_large
from detaudit.trace.statements import StatementKey

# The walk by names stops once it has reached this many statements.
MAX_STATEMENTS = 64


class Backtrack:
    """One walk. Each `by_` method follows one kind of link, and adds the statements that it reaches."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._pairs = links.pairs
        # Each statement that was reached maps to the one that it was reached from.
        self.feeds: dict[StatementKey, StatementKey | None] = {}
        # No other statement explained a visit to these. Each maps to the name of its unexplained input, or to "".
        self._unexplained: dict[StatementKey, str] = {}
        # These statements may only pass a difference on, in at least one of their visits.
        self._inheriting: set[StatementKey] = set()
        self._followed_pairs: set[Pair] = set()
        self._followed_names: set[tuple[StatementKey, str | None]] = set()

    @property
    def roots(self) -> dict[StatementKey, str]:
        """The statements at which a difference was first seen, as in `Chain.roots`."""
        return {key: name for key, name in self._unexplained.items() if key not in self._inheriting}

    def add(self, statement: StatementKey, *, feeding: StatementKey | None) -> None:
        self.feeds.setdefault(statement, feeding)

    def by_values(self, start: Pair, *, through_tensors: bool) -> None:
        """Walk back from `start`, breadth first, to the visits that made each differing value."""
        self.add(start.statement, feeding=None)
        # A visit that was reached as a caller comes with the callee to which it passed a differing argument.
        waiting: deque[tuple[Pair, Pair | None]] = deque([(start, None)])
        while waiting:
            pair, callee = waiting.popleft()
            if pair in self._followed_pairs and callee is None:
                continue
            self._followed_pairs.add(pair)
            feeders, unexplained_input = self._feeders(pair, callee, through_tensors)
            # The start may differ only in the tensors that were left out, and then shows nothing of its own.
            may_differ_only_in_tensors = pair is start and not through_tensors
            shows_difference = not may_differ_only_in_tensors or bool(unexplained_input) or pair.branches
            if any(feeder.statement != pair.statement for feeder in feeders):
                self._inheriting.add(pair.statement)
            elif shows_difference and not pair.is_in_one_run:
                self._add_root(pair, unexplained_input)
            for feeder in feeders:
                self.add(feeder.statement, feeding=pair.statement)
                called = pair if feeder is pair.caller else None
                waiting.append((feeder, called))

    def by_branches(self, pair: Pair) -> None:
        """Walk back from the branches that went another way, and that decide whether the pair's statement runs."""
        for branch in self._links.branches_deciding(pair.statement, pair):
            self._inheriting.add(pair.statement)
            self.add(branch.statement, feeding=pair.statement)
            self.by_values(branch, through_tensors=False)

    def by_loops(self, inner: StatementKey) -> None:
        """Walk back by names from the loops around a statement."""
        for loop in self._links.loops_deciding(inner):
            self.add(loop, feeding=inner)
            self.by_names(loop)

    def by_names(self, start: StatementKey, name: str | None = None, *, also_equal: bool = False) -> None:
        """Walk back to the statements that write the variable `name`, or else any variable that `start` reads.

        A statement whose outputs were equal in all its visits is left out, unless `also_equal` is set.
        """
        waiting = deque([(start, name)])
        while waiting and len(self.feeds) < MAX_STATEMENTS:
            reader, name = waiting.popleft()
            if (reader, name) in self._followed_names:
                continue
            self._followed_names.add((reader, name))
            for writer in self._linked_by_name(reader, name):
                if also_equal or self._may_differ(writer):
                    self.add(writer, feeding=reader)
                    waiting.append((writer, None))

    def _linked_by_name(self, reader: StatementKey, only_name: str | None) -> list[StatementKey]:
        names = [only_name] if only_name else sorted(self._links.input_names(reader))
        linked = []
        for name in names:
            linked += self._links.writers(reader, name)
        return linked + self._links.across_calls(reader)

    def _may_differ(self, statement: StatementKey) -> bool:
        if statement in self._pairs.cut_short:
            return True
        return any(pair.differing_outputs for pair in self._pairs.of(statement))

    def _add_root(self, root: Pair, unexplained_input: str) -> None:
        """Note a root, and add the statements that may have fed it unseen. Holding them will tell whether they did."""
        self._unexplained.setdefault(root.statement, unexplained_input)
        for maker in self._links.opaque_makers(root):
            self.add(maker.statement, feeding=root.statement)
        for feeder in self._links.unseen_feeders(root):
            if feeder.statement not in self.feeds:
                self.add(feeder.statement, feeding=root.statement)
                self.by_names(feeder.statement)

    def _feeders(self, pair: Pair, callee: Pair | None, through_tensors: bool) -> tuple[list[Pair], str]:
        """Return the visits that this one's difference comes from, and the name of an input that none explains.

        With `callee`, the difference is in the arguments of that call, so the visit's own outputs do not matter.
        """
        feeders = self._links.branches_deciding(pair.statement, pair)
        returns = pair.differing_returns
        if callee:
            returns = [returned for returned in returns if returned.starts_before(callee)]
        else:
            makers, is_only_passed_on = self._makers_of_outputs(pair, through_tensors)
            feeders += makers
            if is_only_passed_on:
                # The value may also have been computed anew, from a number that has a source of its own.
                return feeders + self._makers_of_scalar_inputs(pair), ""
        makers, unexplained_input = self._makers_of_inputs(pair, through_tensors)
        feeders += makers
        feeders += [maker for maker in self._links.opaque_makers(pair) if maker.differing_inputs]
        return feeders + returns, unexplained_input

    def _makers_of_outputs(self, pair: Pair, through_tensors: bool) -> tuple[list[Pair], bool]:
        """Return the other visits that had made this one's outputs, and whether they had made every one of them whole.

        A value that came through a function, a queue or a file is the one that was put in.
        """
        outputs = _followed(pair.differing_outputs, through_tensors)
        all_makers = []
        are_all_made = bool(outputs)
        for values in outputs.values():
            makers = []
            if not is_small(values):
                makers = self._pairs.makers(pair, values, by_its_end=True)
            all_makers += [maker for maker in makers if not maker.is_in_one_run]
            if not any(_has_output(maker, values) for maker in makers):
                are_all_made = False
        return all_makers, are_all_made

    def _makers_of_scalar_inputs(self, pair: Pair) -> list[Pair]:
        makers = []
        for values in pair.differing_inputs.values():
            if _is_distinctive_scalar(values):
                makers += self._pairs.makers(pair, values)
        return makers

    def _makers_of_inputs(self, pair: Pair, through_tensors: bool) -> tuple[list[Pair], str]:
        """Return the visits that made this one's inputs differ, and the name of the first input that none explains."""
        all_makers = []
        unexplained_input = ""
        for name, values in _followed(pair.differing_inputs, through_tensors).items():
            makers = self._makers_of_input(pair, name, values)
            if makers is None:
                continue
            all_makers += makers
            if pair.is_pooled:
                # Threads that take turns at one line explain nothing to each other.
                makers = [maker for maker in makers if maker.statement != pair.statement]
            if not makers and not unexplained_input:
                unexplained_input = name
        return all_makers, unexplained_input

    def _makers_of_input(self, pair: Pair, name: str, values: Values) -> list[Pair] | None:
        """Return the visits that made one input differ, or None if they may not have been recorded."""
        key = pair.statement
        makers = self._pairs.makers(pair, values)
        if not makers and first_part(name) in self._links.parameters(key):
            if pair.caller:
                makers = [pair.caller]
            elif has_tensors(values):
                # A pool handed this tensor over, and its ops tell where it came from.
                self._inheriting.add(key)
                return None
        writers = self._links.writers(key, name)
        if not makers:
            makers = self._indirect_makers(pair, name, values, writers)
        has_unrecorded_maker = not makers and not self._pairs.cut_short.isdisjoint(writers)
        if has_unrecorded_maker or is_too_large(values):
            self._inheriting.add(key)
            self.by_names(key, name, also_equal=is_too_large(values))
            return makers or None
        return makers

    def _indirect_makers(self, reader: Pair, name: str, values: Values, writers: list[StatementKey]) -> list[Pair]:
        """Return the visits that explain an input whose very value no visit made."""
        # A visit may have assigned a differing value to the variable, or to the object that it is part of.
        assignments = []
        for writer in writers:
            earlier = [pair for pair in self._pairs.of(writer) if pair.starts_before(reader)]
            assignments += [pair for pair in earlier if name.startswith(tuple(pair.differing_outputs))]
        if assignments:
            return assignments[-1:]
        # A branch may have let only one run assign it.
        branches = []
        for writer in writers:
            branches += self._links.branches_deciding(writer, reader)
        if branches or is_small(values):
            return branches
        # It may have been taken out of a differing container.
        if maker := self._pairs.container_maker(reader, values):
            return [maker]
        return []


def _followed(variables: dict[str, Values], through_tensors: bool) -> dict[str, Values]:
    """Return the variables that a walk follows."""
    if through_tensors:
        return variables
    return {name: values for name, values in variables.items() if not has_tensors(values)}


def _has_output(pair: Pair, values: Values) -> bool:
    return any(are_same(made, values) for made in pair.differing_outputs.values())


def _is_distinctive_scalar(values: Values) -> bool:
    """Return whether each run has a value without parts, such as a number, that is unlikely to recur by chance."""
    for variable in values:
        if variable is None or not variable.fingerprint:
            return False
        if variable.parts or variable.has_tensors or variable.is_small:
            return False
    return True
