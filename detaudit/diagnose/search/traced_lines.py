"""Traces two runs line by line, to find the statements that feed an *entry*, where a value enters torch.

Tracing is slow, so the runs are usually made once in a search, and serve every entry.
"""

import glob
from dataclasses import replace
from typing import NamedTuple

from detaudit.causes.origin import Mismatch, Origin
from detaudit.diagnose import zoom
from detaudit.diagnose.search.state import Search
from detaudit.errors import RunError
from detaudit.flow.chain import Chain, LineFlow
from detaudit.flow.pairs import Pairs
from detaudit.record.store import Store
from detaudit.trace.plan import Hold, HoldKind, Holds, LineRun
from detaudit.trace.sites import Place
from detaudit.trace.statements import StatementKey
from detaudit.trace.visits import visits_folder
from detaudit.written.lines import UNRECORDED

MOST_TRACED_RUNS = 5
# NumPy's empty arrays are usually filled with zeros while lines are traced, since each would look like a source.
_FILL_ARRAYS: Holds = frozenset([Hold(HoldKind.ARRAYS)])
_PURPOSE = "following a value back through Python"


class Traced(NamedTuple):
    """What two traced runs did."""

    flow: LineFlow
    # Their results differed. Otherwise a difference between their lines may be harmless.
    differed: bool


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

    def runs_for(self, entry: Origin, holds: Holds, *, fills_arrays: bool = True) -> Traced | None:
        """Return the traced runs, making them under `holds` if there are none yet. Return None if that failed."""
        only_output_differs = self._search.last.differs_only_written
        if only_output_differs in self._traced:
            return self._traced[only_output_differs]
        if fills_arrays:
            holds |= _FILL_ARRAYS
        traced = None
        try:
            traced = self._trace(entry, holds)
        except RunError as error:
            self._search.remarks.append(f"values are named where they enter torch, since a traced run failed: {error}")
        self._traced[only_output_differs] = traced
        return traced

    def _trace(self, entry: Origin, holds: Holds) -> Traced:
        runner = self._search.runner
        last = self._search.last
        files = {origin.site.place: self._glob_of(origin.mismatch) for origin in last.origins if origin.mismatch}
        self._watched_files |= files
        plan = replace(self._search.plan_with(holds), kind=LineRun(files=tuple(filter(None, files.values()))))
        until = None
        if last.is_long:
            until = zoom.end_after(max(origin.step for origin in (entry, *last.origins)))
        replayed = last.differs_only_written and last.reads_clock
        clock_of = last if replayed else None
        round = runner.begin(_PURPOSE, plan, until=until, like=clock_of)
        try:
            # Two traced runs may agree by chance, as when tracing leaves a timed loop only a few turns.
            while round.runs < max(runner.runs, MOST_TRACED_RUNS) and not round.differs:
                round.comparisons.append(runner.against(round, _PURPOSE, round.plan, replayed=replayed))
            store = round.folder / "store"
            first_run = Store(visits_folder(store, 0)).records()
            last_run = Store(visits_folder(store, round.runs - 1)).records()
            return Traced(LineFlow(Pairs(first_run, last_run)), round.differs)
        finally:
            runner.discard(round)

    def _glob_of(self, mismatch: Mismatch) -> str:
        """Return a glob for the file that has the mismatch, or "" if it is in a line that Python printed."""
        if mismatch.pattern:
            return mismatch.pattern
        written = self._search.runner.workload.written
        if written and mismatch.site is UNRECORDED:
            # What native code prints is in the run's log.
            return glob.escape(written.log)
        return ""
