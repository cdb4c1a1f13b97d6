"""Traces two runs line by line, to find the statements that feed an *entry*, where a value enters torch.

Tracing is slow, so the runs are usually made once in a search, and serve every entry. The first of them does two more
jobs. It keeps the values of the statements that seem to feed an entry, so that it can be the first run of the round
that holds them. And it has the hash seed of the audit's first run, so it shows which differences that seed causes.
"""

import glob
from dataclasses import replace
from typing import NamedTuple

from detaudit.causes.feeding import lines_feeding
from detaudit.causes.origin import Mismatch, Origin
from detaudit.causes.table import from_traces, holds_of
from detaudit.compare.round import Round
from detaudit.diagnose import zoom
from detaudit.diagnose.search.first_runs import kept_holds, may_come_from_tracing
from detaudit.diagnose.search.state import Search
from detaudit.errors import OwnFailure, RunError
from detaudit.findings.suspects import recurs
from detaudit.flow.chain import Chain, LineFlow
from detaudit.flow.pairs import Pairs
from detaudit.record.store import Store
from detaudit.trace.notes import ByAddress, EmptyArray
from detaudit.trace.plan import Hold, HoldKind, Holds, LineRun, Plan
from detaudit.trace.sites import Place
from detaudit.trace.statements import StatementKey, Statements
from detaudit.trace.visits import visits_folder
from detaudit.written.lines import UNRECORDED

MOST_TRACED_RUNS = 5
# The first traced run keeps the values of this many entries, and of this many statements before each.
MOST_PREPARED_ENTRIES = 8
MOST_PREPARED_STATEMENTS = 40
# NumPy's empty arrays are usually filled with zeros while lines are traced, since each would look like a source.
_FILL_ARRAYS: Holds = frozenset([Hold(HoldKind.ARRAYS)])
_PURPOSE = "following a value back through Python"


class Traced(NamedTuple):
    """What two traced runs did."""

    flow: LineFlow
    # Their results differed. Otherwise a difference between their lines may be harmless.
    differed: bool
    # The runs had the holds of these suspects.
    holds: Holds
    # The user's code hashed objects by their address.
    hashes_by_address: bool
    # This compares the first traced run with the audit's first run, if they have the same hash seed and held values.
    same_seed: Round | None

    def is_current(self, search: Search) -> bool:
        return self.holds == search.holds


class Feed(NamedTuple):
    """The chain of statements that feeds one entry, and the traced runs in which it was found."""

    flow: LineFlow
    chain: Chain


class TracedLines:
    """Makes the traced runs of one search when they are first needed, and keeps them."""

    def __init__(self, search: Search) -> None:
        self._search = search
        # These statements have already been named as sources, and so begin no further chain.
        self.named_sources: set[StatementKey] = set()
        # A traced first run has kept the values of these statements.
        self.prepared: set[object] = set()
        # The key says whether only printed or written output differed, in which case the clock is replayed. The value
        # is None if tracing failed.
        self._traced: dict[bool, Traced | None] = {}
        # The latest traced runs watched these globs, one for each file. A dated path changes in every round.
        self._watched_files: dict[Place, str] = {}

    def feed_of(self, entry: Origin, *, fills_arrays: bool = True) -> Feed | None:
        """Return the statements that feed the entry. A differing file without a line gets that of its writer here."""
        is_output = entry.mismatch is not None
        lacks_line = is_output and not entry.site.stack
        if lacks_line and entry.site.place not in self._watched_files:
            # The earlier traced runs did not note which lines write this file.
            self._traced.pop(self._search.last.differs_only_written, None)
        traced = self.runs_for(entry, self._search.holds, fills_arrays=fills_arrays)
        if traced is None:
            return None
        if lacks_line:
            writer = traced.flow.writer_of(self._watched_files.get(entry.site.place, ""))
            if not writer:
                return None
            entry.site = replace(entry.site, stack=(writer,))
        chain = traced.flow.chain(entry.site.stack, differed=traced.differed, is_written=is_output)
        chain.roots = {key: name for key, name in chain.roots.items() if key not in self.named_sources}
        return Feed(traced.flow, chain) if chain.feeds else None

    def own_feed_of(self, entry: Origin, earlier: list[Origin]) -> Feed | None:
        """Return what feeds the entry, without the roots of earlier entries. A tensor may lead the walk to those."""
        feed = self.feed_of(entry)
        if feed is None:
            return None
        for other in filter(None, map(self.feed_of, earlier)):
            feed.chain.roots = {key: name for key, name in feed.chain.roots.items() if key not in other.chain.roots}
        return feed

    def runs_for(self, entry: Origin, holds: Holds, *, fills_arrays: bool = True) -> Traced | None:
        """Return the traced runs, making them under `holds` if there are none yet. Return None if that failed."""
        only_output_differs = self._search.last.differs_only_written
        if only_output_differs in self._traced:
            return self._traced[only_output_differs]
        traced = None
        try:
            traced = self._trace(entry, holds, _FILL_ARRAYS if fills_arrays else frozenset())
        except RunError as error:
            self._search.remarks.append(f"values are named where they enter torch, since a traced run failed: {error}")
        self._traced[only_output_differs] = traced
        return traced

    def _trace(self, entry: Origin, holds: Holds, fills: Holds) -> Traced:
        search = self._search
        last = search.last
        files = {origin.site.place: self._glob_of(origin.mismatch) for origin in last.origins if origin.mismatch}
        self._watched_files |= files
        kind = LineRun(files=tuple(filter(None, files.values())))
        plan = replace(search.plan_with(holds | fills), kind=kind, followed=())
        entries = _entries_to_prepare(entry, search)
        try:
            return self._trace_under(plan, entry, holds, entries)
        except RunError as error:
            # The program may not bear the code that keeps a statement's values.
            if not entries or isinstance(error, OwnFailure):
                raise
            return self._trace_under(plan, entry, holds, [])

    def _trace_under(self, plan: Plan, entry: Origin, holds: Holds, entries: list[Origin]) -> Traced:
        search = self._search
        runner = search.runner
        last = search.last
        assert isinstance(plan.kind, LineRun)
        plan = replace(plan, kind=replace(plan.kind, prepared=_statements_before(entries)))
        until = None
        if last.is_long:
            until = zoom.end_after(max(origin.step for origin in (entry, *last.origins)))
        replayed = last.differs_only_written and last.reads_clock
        clock_of = last if replayed else None
        repeated = None if last.is_long else self._start_under(holds)
        # A pin changes no first run. The later runs go without, since their entries must be seen to differ.
        pins = frozenset(pin for origin in entries for pin in holds_of(origin) if pin.kind is HoldKind.VALUES)
        with_pins = replace(plan, holds=plan.holds | pins)
        round = runner.begin(_PURPOSE, with_pins, until=until, like=clock_of, repeating=repeated)
        round.plan = replace(round.plan, holds=plan.holds)
        # Two traced runs may agree by chance, as when tracing leaves a timed loop only a few turns.
        while round.runs < max(runner.runs, MOST_TRACED_RUNS) and not round.differs:
            round.comparisons.append(runner.against(round, _PURPOSE, round.plan, replayed=replayed))
        if round.differs and recurs(entry, round):
            search.differed_under.add(holds)
        store = round.folder / "store"
        first_run = Store(visits_folder(store, 0)).records()
        last_run = Store(visits_folder(store, round.runs - 1)).records()
        same_seed = None
        has_clock_of_start = not replayed or last.folder == search.start.folder
        if repeated and has_clock_of_start:
            same_seed = self._with_same_seed(round, holds, replayed=replayed)
        if entries and search.first_runs.may_serve(round):
            self.prepared = {hold.place for hold in kept_holds(round)}
            search.first_runs.add(round)
        return Traced(
            flow=LineFlow(Pairs(first_run, last_run)),
            differed=round.differs,
            holds=holds,
            hashes_by_address=any(round.notes(ByAddress)),
            same_seed=same_seed,
        )

    def _start_under(self, holds: Holds) -> Round | None:
        """Return a round under these holds that has the first run of the search's start, if that can serve."""
        search = self._search
        if not search.start.plan.owns_process or search.start.first_plan.holds:
            return None
        return search.first_runs.borrow_from(search.start, search.plan_with(holds))

    def _with_same_seed(self, traced: Round, holds: Holds, *, replayed: bool) -> Round | None:
        """Count the first traced run as a later run of a round that holds the hash seed, and offer that round."""
        round = self._start_under(holds | {Hold(HoldKind.HASH_SEED)})
        if round is None or any(traced.notes(EmptyArray)):
            return None
        search = self._search
        search.runner.add_first_run_of(round, traced, replayed=replayed)
        if may_come_from_tracing(round, search.last):
            return None
        search.first_runs.add_begun(round)
        return round

    def _glob_of(self, mismatch: Mismatch) -> str:
        """Return a glob for the file that has the mismatch, or "" if it is in a line that Python printed."""
        if mismatch.pattern:
            return mismatch.pattern
        written = self._search.runner.workload.written
        if written and mismatch.site is UNRECORDED:
            # What native code prints is in the run's log.
            return glob.escape(written.log)
        return ""


def _entries_to_prepare(entry: Origin, search: Search) -> list[Origin]:
    """Return the entries whose sources the search may hold next. A long job's traced runs are too short to serve."""
    if search.last.is_long or not search.start.plan.owns_process or not from_traces(entry).pattern.from_python:
        return []
    others = [origin for origin in search.open_origins() if origin.relevant and from_traces(origin).pattern.from_python]
    # In a pool, a pin may change a first run too.
    in_order = [origin for origin in dict.fromkeys([entry, *others]) if not origin.site.pooled]
    return in_order[:MOST_PREPARED_ENTRIES]


def _statements_before(entries: list[Origin]) -> frozenset[StatementKey]:
    """Return the statements that seem, from the source alone, to feed the user's lines on the way to these entries."""
    files: dict[str, Statements] = {}
    found: set[StatementKey] = set()
    frames = {(frame.file, frame.line) for entry in entries for frame in entry.site.stack if frame.user}
    for file, line in frames:
        if file not in files:
            files[file] = Statements(file)
        statements = files[file]
        feeding = filter(None, map(statements.by_line.get, lines_feeding(statements, line)))
        keys = list(dict.fromkeys(statement.key for statement in feeding))
        found.update(keys[:MOST_PREPARED_STATEMENTS])
    return frozenset(found)
