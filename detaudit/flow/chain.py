"""Finds the chain of statements that feed an *entry*, the line where a difference enters torch or is printed.

This file decides where the walk back starts. `backtrack.py` does the walking.
"""

import ast
from dataclasses import dataclass

from detaudit.flow.backtrack import MAX_STATEMENTS, Backtrack
from detaudit.flow.links import Links
from detaudit.flow.pairs import Pair, Pairs
from detaudit.terms import Frame
from detaudit.trace.statements import COMPREHENSIONS, StatementKey
from detaudit.trace.visits import file_variable

# A walk starts from at most this many visits.
MAX_STARTS = 32


@dataclass
class Chain:
    """The statements that may feed one entry, nearest first."""

    # Each statement maps to the next one on the way to the entry.
    feeds: dict[StatementKey, StatementKey | None]
    # A difference was first seen at these statements. Each maps to the name of an input that differed although no
    # statement had made it differ, or to "" if there is none.
    roots: dict[StatementKey, str]
    # In a guess, nothing was seen to link the other statements to the entry. Only holding them can show a link.
    is_guess: bool = False

    def route(self, statement: StatementKey) -> list[StatementKey]:
        """Return the statements that follow this one, up to the entry."""
        route = []
        following = self.feeds.get(statement)
        while following:
            route.append(following)
            following = self.feeds.get(following)
        return route


class LineFlow:
    """Answers the search's questions about two traced runs."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.links = Links(pairs)

    def chain(self, stack: tuple[Frame, ...], *, differed: bool, is_written: bool = False) -> Chain:
        """Return the chain that feeds the user's innermost line in `stack`.

        `differed` says whether the traced runs differed. With `is_written`, what differs is not a tensor, but what that
        line prints or writes.
        """
        entry = self.statement_at(stack)
        returns_to_generator = self._returns_to_generator(stack)
        if entry is None:
            return _shortened(self._chain_without_entry(returns_to_generator))
        finder = _ChainFinder(self.links, entry, returns_to_generator)
        return _shortened(finder.find(differed=differed, is_written=is_written))

    def frame(self, key: StatementKey, line: int | None = None) -> Frame:
        """Return a frame that shows the statement's first line, or another line of its file."""
        return self.links.file(key.file).frame(line or key.line)

    def statement_at(self, stack: tuple[Frame, ...]) -> StatementKey | None:
        """Return the statement at the user's innermost line in the stack."""
        user_frames = [frame for frame in stack if frame.user]
        if not user_frames:
            return None
        innermost = user_frames[-1]
        statements = self.links.file(innermost.file)
        functions = [frame for frame in user_frames if frame.function not in COMPREHENSIONS]
        statement = statements.by_line.get(innermost.line)
        if functions and functions[-1].function == "<lambda>":
            statement = statements.lambdas.get(functions[-1].line, statement)
        return statement.key if statement else None

    def writer_of(self, path: str) -> Frame | None:
        """Return the first statement after which the file differed.

        Statements with differing inputs are preferred, since a file's bytes may differ anyway.
        """
        writers = [pair for pair in self.pairs.all if file_variable(path) in pair.differing_outputs]
        if not writers:
            return None
        preferred = [pair for pair in writers if pair.differing_inputs] or writers
        first = min(preferred, key=lambda pair: min(visit.end for visit in pair.visits))
        return self.frame(first.statement)

    def _chain_without_entry(self, returns_to_generator: list[Pair]) -> Chain:
        """Return the chain for a value that enters torch in a library, as a batch does in a DataLoader's worker."""
        walk = Backtrack(self.links)
        for pair in self.links.outermost_returns[:MAX_STARTS] + returns_to_generator:
            walk.by_values(pair, through_tensors=True)
        return Chain(walk.feeds, walk.roots)

    def _returns_to_generator(self, stack: tuple[Frame, ...]) -> list[Pair]:
        """Return the visits that hand a differing value to a generator expression at the end of the stack.

        Such an expression runs when another statement asks for an item, so they count as that statement's callees.
        """
        user_frames = tuple(frame for frame in stack if frame.user)
        if not user_frames or user_frames[-1].function != "<genexpr>":
            return []
        asking = self.statement_at(user_frames[:-1])
        if asking is None or asking == self.statement_at(stack):
            return []
        returns = []
        for pair in self.pairs.of(asking):
            returns += pair.differing_returns
        return returns[:MAX_STARTS]


class _ChainFinder:
    """Chooses the starts of the walk for one entry, by what the entry's own visits show."""

    def __init__(self, links: Links, entry: StatementKey, returns_to_generator: list[Pair]) -> None:
        self._links = links
        self._entry = entry
        self._returns_to_generator = returns_to_generator
        self._entry_pairs = links.pairs.of(entry)
        self._differing = [pair for pair in self._entry_pairs if _is_given_a_difference(pair) or pair.differing_outputs]
        self._walk = Backtrack(links)

    def find(self, *, differed: bool, is_written: bool) -> Chain:
        walk = self._walk
        walk.add(self._entry, feeding=None)
        stores: list[Pair] = []
        is_guess = False
        if differed and is_written and not any(map(_is_given_a_difference, self._entry_pairs)):
            stores, is_guess = self._stores_behind_output()
        may_differ_unrecorded = self._entry in self._links.pairs.cut_short and not self._differing
        if stores:
            for pair in stores:
                walk.add(pair.statement, feeding=self._entry)
                walk.by_values(pair, through_tensors=True)
        elif not differed:
            walk.by_names(self._entry, also_equal=True)
        elif may_differ_unrecorded:
            walk.by_names(self._entry)
        else:
            self._walk_from_visits()
            # The traced runs may have agreed here by chance, while another fault made them differ.
            if not is_written and self._has_agreed():
                walk.by_names(self._entry, also_equal=True)
        if may_differ_unrecorded:
            # The entry's loop may have ended after the last visit that was recorded.
            walk.by_loops(self._entry)
        return Chain(walk.feeds, walk.roots, is_guess)

    def _walk_from_visits(self) -> None:
        walk = self._walk
        starts = self._differing[:MAX_STARTS]
        if not starts and not self._returns_to_generator:
            starts = self._entry_pairs[:1]
        for pairs in (starts, self._returns_to_generator):
            for index, pair in enumerate(pairs):
                walk.add(pair.statement, feeding=self._entry)
                # Once one tensor differs most do, so only the first visit is followed through tensors.
                walk.by_values(pair, through_tensors=index == 0)
        if self._entry_pairs:
            # The entry may have run more often in one run.
            walk.by_branches(self._entry_pairs[-1])

    def _has_agreed(self) -> bool:
        """Return whether the entry gave equal outputs in both runs, and the walk has found nothing that feeds it."""
        if self._differing or len(self._walk.feeds) > 1:
            return False
        return any(visit.outputs for visit in self._links.pairs.visits_of(self._entry))

    def _stores_behind_output(self) -> tuple[list[Pair], bool]:
        """Return the visits that may have stored what the entry prints or writes, although its inputs look equal.

        The second result says whether they are a guess, since nothing was seen to link them to the entry.
        """
        if not self._entry_pairs:
            return [], False
        earlier = [pair for pair in self._links.pairs.all if pair.starts_before_end_of(self._entry_pairs[-1])]
        if assignments := self._assignments_inside_inputs(earlier):
            return assignments[:MAX_STARTS], False
        calls = self._storing_calls(earlier)
        if linked_calls := self._sharing_an_object(calls):
            return linked_calls[:MAX_STARTS], False
        return calls[:MAX_STARTS], bool(calls)

    def _assignments_inside_inputs(self, pairs: list[Pair]) -> list[Pair]:
        """Return the visits that gave a differing value to an attribute or item of something that the entry reads.

        The entry's own inputs may not show them: a model is fingerprinted only by its first weight.
        """
        prefixes: tuple[str, ...] = ()
        for name in self._links.input_names(self._entry):
            prefixes += (f"{name}.", f"{name}[")
        return [pair for pair in pairs if any(name.startswith(prefixes) for name in pair.differing_outputs)]

    def _storing_calls(self, pairs: list[Pair]) -> list[Pair]:
        """Return the first visit to each call that left a differing value with a library, as a bar's postfix is."""
        firsts: dict[StatementKey, Pair] = {}
        for pair in pairs:
            is_bare_library_call = self._links.is_a(pair.statement, ast.Expr) and not pair.callees
            if is_bare_library_call and self._has_input_from_user(pair):
                firsts.setdefault(pair.statement, pair)
        return list(firsts.values())

    def _has_input_from_user(self, pair: Pair) -> bool:
        """Return whether a differing input came from another statement, or from the caller.

        Other inputs do not count, since a library's own state may differ anyway.
        """
        for name, values in pair.differing_inputs.items():
            is_argument = pair.caller is not None and name in self._links.parameters(pair.statement)
            if is_argument or self._links.pairs.makers(pair, values):
                return True
        return False

    def _sharing_an_object(self, calls: list[Pair]) -> list[Pair]:
        """Return those calls that left their value in an opaque object which the entry uses too."""
        entry_objects: set[StatementKey] = set()
        for pair in self._entry_pairs:
            entry_objects |= pair.opaque_makers
        return [call for call in calls if call.opaque_makers & entry_objects]


def _is_given_a_difference(pair: Pair) -> bool:
    return bool(pair.differing_inputs or pair.differing_returns)


def _shortened(chain: Chain) -> Chain:
    """Return the chain with only its nearest statements, its roots, and the routes from those to the entry."""
    kept = set(list(chain.feeds)[:MAX_STATEMENTS])
    for root in chain.roots:
        kept.update([root, *chain.route(root)])
    feeds = {key: following for key, following in chain.feeds.items() if key in kept}
    return Chain(feeds, chain.roots, chain.is_guess)
