"""Walks back from the *entry*, the line where a difference enters torch, to the statements that it comes from.

A visit is one execution of a statement. A differing input leads to the visit that made that very value, whichever name,
thread or process it passed through. So the walk never meets a difference that feeds nothing, such as a timer's. Where
visits went unrecorded, the walk goes on by variable names alone, and what it then meets is only a candidate for
holding.
"""

import ast
import functools
import re
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from detaudit.flow.pairs import RUNS, Pair, Pairs, Values
from detaudit.terms import Frame
from detaudit.trace.statements import COMPREHENSIONS, Statement, StatementKey, Statements
from detaudit.trace.visits import RETURNED, file_variable

MAX_STATEMENTS = 64
MAX_STARTS = 32


@dataclass
class Chain:
    """The statements that may feed one entry, nearest first."""

    # Each statement maps to the next one on the way to the entry.
    feeds: dict[StatementKey, StatementKey | None] = field(default_factory=dict)
    # A difference was first seen at these statements. Each maps to the name of an input that differed although no
    # statement had made it differ, or to "" if there is none.
    roots: dict[StatementKey, str] = field(default_factory=dict)
    # In a guess, nothing was seen to link the other statements to the entry. Only holding them can show a link.
    is_guess: bool = False

    def route(self, statement: StatementKey) -> list[StatementKey]:
        """Return the statements that follow this one, up to the entry."""
        following = self.feeds.get(statement)
        return [following, *self.route(following)] if following else []


class LineFlow:
    """Answers questions about how values moved between statements in two traced runs."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.file = functools.cache(Statements)
        self._branches = [pair for pair in pairs.all if pair.branches or self._is_extra_turn(pair)]
        # The statements that write a variable are indexed by the last part of its name.
        self._writers: dict[str, dict[StatementKey, None]] = defaultdict(dict)
        for pair in pairs.all:
            for name in (name for visit in pair.visits if visit for name in visit.outputs):
                self._writers[_last_part(name)][pair.statement] = None
        # These visits returned a differing value to a thread, a worker or detaudit's own loop.
        self.handed_back = [pair for pair in pairs.all if pair.caller is None and RETURNED in pair.outputs]

    def statement(self, key: StatementKey) -> Statement | None:
        return self.file(key.file).get(key)

    def _is_extra_turn(self, pair: Pair) -> bool:
        """Return whether this is a `while` test that a thread or worker reached in only one run.

        Such visits are paired in any order, so a loop that went on longer shows only in their number.
        """
        statement = self.statement(pair.statement) if pair.is_alone and pair.is_pooled else None
        return statement is not None and isinstance(statement.nodes[0], ast.While)

    def frame(self, key: StatementKey, line: int | None = None) -> Frame:
        return Frame(file=key.file, line=line or key.line, source=self.file(key.file).line(line or key.line))

    def sets_at(self, key: StatementKey) -> set[str]:
        """Return the names of the statement's inputs that were sets."""
        visits = (visit for pair in self.pairs.of.get(key, ()) for visit in pair.visits if visit)
        return {name for visit in visits for name, seen in visit.inputs.items() if seen.is_set}

    def loops_around(self, key: StatementKey) -> list[StatementKey]:
        """Return the loops around a statement, innermost first."""
        others = reversed(dict.fromkeys(self.file(key.file).by_line.values()))
        return [s.key for s in others if isinstance(s.nodes[0], ast.For | ast.While) and key.line in s.decides]

    def varies_in_python(self, key: StatementKey) -> bool:
        """Return whether the statement branched another way, or gave a differing value that is not just a tensor."""
        pairs = self.pairs.of.get(key, ())
        outputs = (seen for pair in pairs for values in pair.outputs.values() for seen in values if seen)
        return any(pair.branches for pair in pairs) or any(seen.parts or not seen.has_tensors for seen in outputs)

    def is_pooled(self, key: StatementKey) -> bool:
        return any(pair.is_pooled for pair in self.pairs.of.get(key, ()))

    def chain(self, stack: tuple[Frame, ...], *, differed: bool, is_written: bool = False) -> Chain:
        """Return the chain that feeds the user's innermost line in `stack`.

        `differed` says whether the traced runs differed. With `is_written`, what differs is not a tensor, but what that
        line prints or writes.
        """
        walk = _Backtrack(self)
        entry = self.statement_at(stack)
        pairs = self.pairs.of.get(entry, []) if entry else self.handed_back
        starts = [pair for pair in pairs if pair.inputs or pair.outputs or self.returns(pair)][:MAX_STARTS]
        if entry:
            walk.chain.feeds[entry] = None
        is_given = any(pair.inputs or self.returns(pair) for pair in pairs)
        has_unseen_input = differed and is_written and not is_given
        stores: list[Pair] = []
        if entry and has_unseen_input:
            stored = self._stored_for(entry)
            linked = self._set_inside(entry) or self._sharing_an_object(entry, stored)
            stores = linked or stored[:MAX_STARTS]
            walk.chain.is_guess = bool(stores) and not linked
        if stores:
            for pair in stores:
                walk.chain.feeds.setdefault(pair.statement, entry)
                walk.by_values(pair, tensors=True)
        elif entry and (not differed or (entry in self.pairs.cut and not starts)):
            walk.by_names(entry, None, everywhere=not differed)
        else:
            # Once one tensor differs most do, so only the first visit is followed through tensors.
            lazy = self._fed_lazily(stack)
            for index, pair in enumerate(starts or ([] if lazy else pairs[:1])):
                walk.by_values(pair, tensors=not index or not entry)
            for index, pair in enumerate(lazy):
                walk.chain.feeds.setdefault(pair.statement, entry)
                walk.by_values(pair, tensors=not index)
            # The entry may have run more often in one run.
            for pair in pairs[-1:] if entry else ():
                walk.by_branches(pair)
            # The traced runs may have agreed here by chance, while another fault made them differ.
            has_agreed = not starts and any(visit.outputs for pair in pairs for visit in pair.visits if visit)
            if entry and has_agreed and not is_written and len(walk.chain.feeds) == 1:
                walk.by_names(entry, None, everywhere=True)
        # The entry's loop may have ended after the last visit that was recorded.
        if entry and entry in self.pairs.cut and not starts:
            walk.by_loops(entry)
        return walk.finish()

    def _set_inside(self, entry: StatementKey) -> list[Pair]:
        """Return the assignments to an attribute or item of something that the entry reads.

        The entry's own inputs may not show them: a model is fingerprinted only by its first weight.
        """
        own = self.pairs.of.get(entry, [])
        names = {name for pair in own for visit in pair.visits if visit for name in visit.inputs}
        parts = tuple(name + joint for name in names for joint in ".[")
        setters = (pair for pair in self.pairs.all if any(name.startswith(parts) for name in pair.outputs))
        return [pair for pair in setters if pair.starts_by_end_of(own[-1])][:MAX_STARTS]

    def _stored_for(self, entry: StatementKey) -> list[Pair]:
        """Return the calls that left a differing value with a library, such as a progress bar's postfix."""
        own = self.pairs.of.get(entry, [])
        stores: dict[StatementKey, Pair] = {}
        for pair in self.pairs.all:
            statement = self.statement(pair.statement)
            is_bare_call = statement and isinstance(statement.nodes[0], ast.Expr) and not pair.callees
            is_in_time = own and pair.starts_by_end_of(own[-1])
            if is_bare_call and is_in_time and self._is_given_a_difference(pair):
                stores.setdefault(pair.statement, pair)
        return list(stores.values())

    def _sharing_an_object(self, entry: StatementKey, stored: list[Pair]) -> list[Pair]:
        """Return those of the `stored` calls that left the value in an object which the entry uses too."""
        objects = {maker for pair in self.pairs.of.get(entry, []) for maker in pair.opaque}
        return [pair for pair in stored if pair.opaque & objects][:MAX_STARTS]

    def _is_given_a_difference(self, pair: Pair) -> bool:
        """Return whether a differing input came from another statement, or from the caller.

        Other inputs do not count, since a library's own state may differ anyway.
        """
        statement = self.statement(pair.statement)
        parameters = statement.parameters - {"self"} if statement and pair.caller else frozenset()
        return any(name in parameters or self.pairs.makers(pair, values) for name, values in pair.inputs.items())

    def _fed_lazily(self, stack: tuple[Frame, ...]) -> list[Pair]:
        """Return the visits that hand a value to a generator expression, which runs when another statement asks."""
        users = [frame for frame in stack if frame.user]
        asking = self.statement_at(tuple(users[:-1])) if users and users[-1].function == "<genexpr>" else None
        if asking is None or asking == self.statement_at(stack):
            return []
        return [each for pair in self.pairs.of.get(asking, ()) for each in self.returns(pair)][:MAX_STARTS]

    def writer_of(self, path: str) -> Frame | None:
        """Return the first statement after which the file differed.

        Statements with differing inputs are preferred, since a file's bytes may differ anyway.
        """
        writers = [pair for pair in self.pairs.all if file_variable(path) in pair.outputs]
        writers.sort(key=lambda pair: (not pair.inputs, min(visit.end for visit in pair.visits if visit)))
        return self.frame(writers[0].statement) if writers else None

    def statement_at(self, stack: tuple[Frame, ...]) -> StatementKey | None:
        """Return the statement at the user's innermost line in the stack."""
        users = [frame for frame in stack if frame.user]
        if not users:
            return None
        owner = next((frame for frame in reversed(users) if frame.function not in COMPREHENSIONS), users[-1])
        statements, line = self.file(users[-1].file), users[-1].line
        found = (owner.function == "<lambda>" and statements.lambdas.get(owner.line)) or statements.by_line.get(line)
        return found.key if found else None

    def returns(self, pair: Pair) -> list[Pair]:
        """Return the visits in the user's own functions that returned a differing value to this one."""
        return [callee for callee in pair.callees if RETURNED in callee.outputs]

    def deciding(self, statement: StatementKey, before: Pair) -> list[Pair]:
        """Return the first visit to each branch that went another way, and that decides whether `statement` runs."""
        found: dict[StatementKey, Pair] = {}
        for pair in self._branches:
            branch = self.statement(pair.statement)
            is_over_it = branch and pair.statement.file == statement.file and statement.line in branch.decides
            if is_over_it and pair.statement != statement and (pair.is_before(before) or before.is_alone):
                found.setdefault(pair.statement, pair)
        return list(found.values())

    def writers(self, reader: StatementKey, name: str) -> list[StatementKey]:
        """Return the statements that were seen to write what may be the same variable."""
        own = self.statement(reader)
        found = []
        for part in dict.fromkeys(filter(None, re.split(r"[.\[\]]", name))):
            for key in self._writers.get(part, ()):
                other = self.statement(key)
                is_near = own and other and key.file == reader.file and other.scope in (0, own.scope)
                if part != "self" and (is_near or part != _first_part(name)):
                    found.append(key)
        return found

    def neighbours(self, key: StatementKey) -> list[StatementKey]:
        """Return the statements that passed this one's function an argument that it reads, or returned it a value."""
        own, found = self.statement(key), []
        for pair in self.pairs.of.get(key, ()):
            visits = [visit for visit in pair.visits if visit]
            names = {_first_part(name) for visit in visits for name in visit.inputs} - {"self"}
            found += [pair.caller.statement] if pair.caller and own and names & own.parameters else []
            found += (each.statement for each in pair.callees if any(v and RETURNED in v.outputs for v in each.visits))
        return list(dict.fromkeys(found))


class _Backtrack:
    """Builds one chain. Each `by_` method walks back along one kind of link."""

    def __init__(self, flow: LineFlow) -> None:
        self._flow, self._pairs = flow, flow.pairs
        self.chain = Chain()
        self._seen: set[Pair] = set()
        self._named: set[tuple[StatementKey, str | None]] = set()
        # These statements may only pass a difference on, so they are not roots.
        self._inherits: set[StatementKey] = set()

    def finish(self) -> Chain:
        roots = {key: name for key, name in self.chain.roots.items() if key not in self._inherits}
        kept = {*list(self.chain.feeds)[:MAX_STATEMENTS], *roots}
        kept |= {each for key in roots for each in self.chain.route(key)}
        feeds = {key: following for key, following in self.chain.feeds.items() if key in kept}
        return Chain(feeds, roots, self.chain.is_guess)

    def by_branches(self, pair: Pair) -> None:
        for branch in self._flow.deciding(pair.statement, pair):
            self._inherits.add(pair.statement)
            self._add(branch.statement, pair.statement)
            self.by_values(branch, tensors=False)

    def by_loops(self, inner: StatementKey) -> None:
        for loop in self._flow.loops_around(inner):
            self._add(loop, inner)
            self.by_names(loop, None, everywhere=False)

    def by_values(self, start: Pair, *, tensors: bool) -> None:
        """Walk back from `start`, breadth first, to the visits that made each differing value.

        Values that hold tensors are followed only if `tensors` is set.
        """
        self._add(start.statement, None)
        waiting: deque[tuple[Pair, Pair | None]] = deque([(start, None)])
        while waiting:
            pair, callee = waiting.popleft()
            if pair in self._seen and callee is None:
                continue
            self._seen.add(pair)
            key, (causes, unexplained) = pair.statement, self._causes(pair, callee, tensors)
            if any(cause.statement != key for cause in causes):
                self._inherits.add(key)
            elif not pair.is_alone and (pair is not start or tensors or unexplained or pair.branches):
                self.chain.roots.setdefault(key, unexplained)
                self._add_candidates(pair)
            for cause in causes:
                self._add(cause.statement, key)
                waiting.append((cause, pair if cause is pair.caller else None))

    def _causes(self, pair: Pair, callee: Pair | None, tensors: bool) -> tuple[list[Pair], str]:
        """Return the visits that this one's difference comes from, and the name of an input that none explains.

        With `callee`, the difference is in the arguments of that call.
        """
        flow, pairs = self._flow, self._pairs
        causes = flow.deciding(pair.statement, pair)
        outputs = [] if callee else [each for each in pair.outputs.values() if tensors or not _has_tensors(each)]
        returns = [each for each in flow.returns(pair) if not callee or each.is_before(callee)]
        returns = [each for each in returns if each is not callee]
        # A value that came through a function, a queue or a file is the one that was put in.
        passed = [[] if _is_small(each) else pairs.makers(pair, each, by_its_end=True) for each in outputs]
        causes += (maker for makers in passed for maker in makers if not maker.is_alone)
        if outputs and all(_is_made_by(values, makers) for values, makers in zip(outputs, passed, strict=True)):
            # The value may also have been computed anew, from a number that has a source of its own.
            numbers = (values for values in pair.inputs.values() if _is_single(values))
            return [*causes, *(maker for values in numbers for maker in pairs.makers(pair, values))], ""
        unexplained = ""
        for name, values in pair.inputs.items():
            if tensors or not _has_tensors(values):
                found = self._makers(pair, name, values)
                causes += found or ()
                # Threads that take turns at one line explain nothing to each other.
                own = pair.statement if pair.is_pooled else None
                if found is not None and all(each.statement == own for each in found):
                    unexplained = unexplained or name
        for maker in self._opaque_makers(pair):
            causes += [maker] if maker.inputs else []
        return causes + returns, unexplained

    def _makers(self, pair: Pair, name: str, values: Values) -> list[Pair] | None:
        """Return the visits that made an input differ, or None if they may not have been recorded."""
        flow, pairs, key = self._flow, self._pairs, pair.statement
        found = pairs.makers(pair, values)
        statement, writers = flow.statement(key), flow.writers(key, name)
        if not found and statement and _first_part(name) in statement.parameters - {"self"}:
            # A pool handed this tensor over, and its ops tell where it came from.
            if pair.caller is None and _has_tensors(values):
                self._inherits.add(key)
                return None
            found = [pair.caller] if pair.caller else []
        if not found:
            earlier = [each for writer in writers for each in pairs.of[writer] if each.is_before(pair)]
            found = [each for each in earlier if any(name.startswith(made) for made in each.outputs)][-1:]
            found = found or [branch for writer in writers for branch in flow.deciding(writer, pair)]
            found = found or ([] if _is_small(values) else pairs.holders(pair, values))
        is_large = any(seen and seen.fingerprint is None for seen in values)
        if is_large or (not found and not pairs.cut.isdisjoint(writers)):
            self._inherits.add(key)
            self.by_names(key, name, everywhere=is_large)
            return found or None
        return found

    def _opaque_makers(self, pair: Pair) -> list[Pair]:
        """Return the latest visit to each statement that made one of this visit's opaque inputs."""
        earlier = (
            [each for each in self._pairs.of.get(key, ()) if each.is_before(pair)] for key in sorted(pair.opaque)
        )
        return [found[-1] for found in earlier if found]

    def _add_candidates(self, root: Pair) -> None:
        """Add the statements that may have fed a root unseen, as through a queue or a pool. Holding them will tell."""
        flow, key = self._flow, root.statement
        for maker in self._opaque_makers(root):
            self._add(maker.statement, key)
        sharing = [pair for pair in self._pairs.all if pair.opaque & root.opaque] if root.opaque else []
        # If the values only came in another order, the other visits that share the object only set the timing.
        if sharing and _is_reordered(self._pairs.of[key]):
            sharing = [pair for pair in sharing if pair.inputs]
        for pair in (*sharing, *(each for each in flow.handed_back if flow.is_pooled(each.statement))):
            if pair.statement not in self.chain.feeds and pair.starts_by_end_of(root):
                self._add(pair.statement, key)
                self.by_names(pair.statement, None, everywhere=False)

    def by_names(self, start: StatementKey, name: str | None, *, everywhere: bool) -> None:
        """Add the statements that write the names which `start` reads.

        Unless `everywhere` is set, a statement whose outputs were equal in all its visits is left out.
        """
        flow, waiting = self._flow, deque([(start, name)])
        while waiting and len(self.chain.feeds) < MAX_STATEMENTS:
            key, name = waiting.popleft()
            if (key, name) in self._named:
                continue
            self._named.add((key, name))
            visits = [visit for pair in self._pairs.of.get(key, ()) for visit in pair.visits if visit]
            names = [name] if name else sorted({each for visit in visits for each in visit.inputs})
            found = [writer for each in names for writer in flow.writers(key, each)] + flow.neighbours(key)
            for other in found:
                if everywhere or other in self._pairs.cut or any(pair.outputs for pair in self._pairs.of[other]):
                    self._add(other, key)
                    waiting.append((other, None))

    def _add(self, statement: StatementKey, following: StatementKey | None) -> None:
        self.chain.feeds.setdefault(statement, following)


def _is_made_by(values: Values, makers: list[Pair]) -> bool:
    prints = [seen and seen.fingerprint for seen in values]
    return any(
        [seen and seen.fingerprint for seen in made] == prints for each in makers for made in each.outputs.values()
    )


def _is_reordered(pairs: list[Pair]) -> bool:
    """Return whether a statement gave the same values in both runs, one per visit or gathered by its last visit."""
    runs = [[visit for pair in pairs if (visit := pair.visits[run])] for run in RUNS]
    given = [Counter(seen.fingerprint for visit in visits for seen in visit.outputs.values()) for visits in runs]
    gathered = [
        Counter(part for v in visits[-1:] for seen in v.outputs.values() for part in seen.parts) for visits in runs
    ]
    return any(first and first == second for first, second in (given, gathered))


def _has_tensors(values: Values) -> bool:
    return any(seen and seen.has_tensors for seen in values)


def _is_single(values: Values) -> bool:
    return all(seen and seen.fingerprint and not (seen.parts or seen.has_tensors or seen.is_small) for seen in values)


def _is_small(values: Values) -> bool:
    return all(seen is None or seen.is_small for seen in values)


def _first_part(name: str) -> str:
    return re.split(r"[.\[]", name)[0]


def _last_part(name: str) -> str:
    return re.split(r"[.\[]", name)[-1].rstrip("]")
