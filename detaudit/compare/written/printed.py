"""Compares the lines that two runs have printed.

The lines of several processes and threads interleave by chance, so they are first split by writer and stream. If a
writer's lines differ, they are compared for each line of code that prints, and then for their order.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from operator import attrgetter

from detaudit.causes.origin import Mismatch
from detaudit.compare.account import Fate
from detaudit.compare.processes import TracePair
from detaudit.compare.written.tally import WrittenRules
from detaudit.compare.written.texts import grouped, unequal_lines
from detaudit.contents.parts import FilePart
from detaudit.terms import Role
from detaudit.trace.reader import Trace
from detaudit.trace.sites import line_of
from detaudit.written.lines import UNRECORDED
from detaudit.written.record import PrintedLine

Lines = list[PrintedLine]
_TEXT = attrgetter("text")
_WRITER = attrgetter("pid", "thread", "site.op", "site.pooled")


class PrintedLines:
    """Compares the printed lines of two runs, and adds the outcome to the tally of `rules`."""

    def __init__(self, pairs: Sequence[TracePair], rules: WrittenRules, *, has_one_native_writer: bool) -> None:
        self._rules = rules
        self._is_native_shared = len(pairs) > 1 and not has_one_native_writer
        self._pairs = pairs
        self._first_traces = {trace.header.pid: trace for trace, _ in pairs if trace}
        self._second_traces = {trace.header.pid: trace for _, trace in pairs if trace}

    def compare(self, first: Lines, second: Lines) -> None:
        rules = self._rules
        by_writer = self._by_writer(first, second)
        animations = len(second) - sum(len(theirs) for _, theirs in by_writer.values())
        rules.tally.add(Fate.DRAWN_OVER, Role.PRINTED, animations)
        for (process, stream), (ours, theirs) in by_writer.items():
            if len(ours) == len(theirs) and all(map(rules.labels.are_equal, map(_TEXT, ours), map(_TEXT, theirs))):
                rules.tally.add(Fate.EQUAL, Role.PRINTED, len(ours))
            elif stream == UNRECORDED.op and self._is_native_shared and self._are_interleaved(ours, theirs):
                # Ranks surely run side by side. Other processes may only be beside a shell whose order does count.
                fate = Fate.EQUAL if self._has_ranks() else Fate.REORDERED
                rules.tally.add(fate, Role.PRINTED, len(theirs))
            elif self._by_line_of_code(ours, theirs) and not rules.does_other_work:
                if process is None:
                    self._note_other_order(ours, theirs)
                else:
                    self._by_order(ours, theirs)

    def _by_writer(self, first: Lines, second: Lines) -> dict[tuple[int | None, str], tuple[Lines, Lines]]:
        """Group the lines by a process's number and a stream. Threads, workers and native code have None."""
        steady_pids = [(a.header.pid, b.header.pid) for a, b in self._pairs if a and b and _has_own_work(a)]
        by_writer: dict[tuple[int | None, str], tuple[Lines, Lines]] = defaultdict(lambda: ([], []))
        for run, lines in enumerate((first, second)):
            numbers = {pids[run]: number for number, pids in enumerate(steady_pids)}
            # Most lines follow another from the same writer, so the writer is looked up once for all of those.
            for _, in_a_row in itertools.groupby(lines, _WRITER):
                kept = [line for line in in_a_row if not line.thread or not line.is_animation]
                if kept:
                    process = numbers.get(kept[0].pid) if kept[0].is_from_main_thread else None
                    by_writer[process, kept[0].site.op][run].extend(kept)
        return by_writer

    def _has_ranks(self) -> bool:
        return any(trace.rank for trace in (*self._first_traces.values(), *self._second_traces.values()))

    def _are_interleaved(self, first: Lines, second: Lines) -> bool:
        """Return whether both runs printed the same characters, in any order.

        Native code in several processes writes to one stream, and may do so in the middle of another's line.
        """
        return self._characters(first) == self._characters(second)

    def _characters(self, lines: Lines) -> Counter[str]:
        return Counter("".join(self._rules.labels.out_of(line.text) for line in lines))

    def _by_line_of_code(self, first: Lines, second: Lines) -> bool:
        """Compare what each line of code has printed, tally it, and return whether all of it is equal."""
        is_equal = True
        for ours, theirs in grouped(first, second, _line_of_code):
            # Which of several workers takes a task is no result.
            has_one_writer = _has_one_writer(ours) and _has_one_writer(theirs)
            example = (ours or theirs)[0]
            is_shared = example.site.pooled or (not example.pid and self._is_native_shared)
            is_ordered = has_one_writer and not is_shared
            if unequal := unequal_lines(ours, theirs, _TEXT, self._rules, Role.PRINTED, is_ordered=is_ordered):
                self._rules.differs(self._mismatch(*unequal[0]), len(unequal))
                is_equal = False
        return is_equal

    def _note_other_order(self, first: Lines, second: Lines) -> None:
        """Recount as reordered the equal lines that threads or workers printed in another order."""
        tally = self._rules.tally
        moved = sum(1 for a, b in zip(first, second, strict=False) if not self._rules.are_equal(a.text, b.text))
        # These lines were compared, so one stays equal. Otherwise the audit could seem to have compared nothing.
        moved = max(0, min(moved, tally.counts[Fate.EQUAL, Role.PRINTED] - 1))
        tally.add(Fate.EQUAL, Role.PRINTED, -moved)
        tally.add(Fate.REORDERED, Role.PRINTED, moved)

    def _by_order(self, first: Lines, second: Lines) -> None:
        """Report the first line that is out of order, in a process whose lines are otherwise equal."""
        rules = self._rules
        first = [line for line in first if not rules.allowing(None, line.text)]
        second = [line for line in second if not rules.allowing(None, line.text)]
        for ours, theirs in zip(first, second, strict=False):
            if not rules.are_equal(ours.text, theirs.text):
                rules.tally.add(Fate.EQUAL, Role.PRINTED, -1)
                rules.differs(self._mismatch(ours, theirs))
                return

    def _mismatch(self, first: PrintedLine | None, second: PrintedLine | None) -> Mismatch:
        line = second or first
        assert line is not None
        _, first_text, second_text = self._rules.shown(_as_part(first), _as_part(second))
        mismatch = Mismatch(
            role=Role.PRINTED, name=line.site.op, first=first_text, second=second_text, site=line.site, step=line.step
        )
        traces = self._second_traces if second else self._first_traces
        if trace := traces.get(line.pid):
            return replace(mismatch, process=trace.process, rank=trace.rank)
        return mismatch


def _as_part(line: PrintedLine | None) -> FilePart | None:
    return FilePart("", line.text) if line else None


def _has_one_writer(lines: Lines) -> bool:
    return len({(line.pid, line.thread) for line in lines}) <= 1


def _line_of_code(line: PrintedLine) -> Hashable:
    """Return a key for the code that printed the line. It is the source text, which survives a new commit."""
    frame = line.site.frame
    return frame.source.strip() if frame else line_of(line.site.stack)


def _has_own_work(trace: Trace) -> bool:
    """Return whether the process does the same work in each run, which `multiprocessing` workers may not."""
    return trace.rank is not None or "Process" not in trace.process
