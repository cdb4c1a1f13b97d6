"""Compares the lines that two runs have printed.

The lines of several processes and threads interleave by chance, so they are first split by writer and stream. If a
writer's lines differ, they are compared for each line of code that prints, and then for their order.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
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
_IS_ANIMATION = attrgetter("is_animation")
_TEXT = attrgetter("text")


class PrintedLines:
    def __init__(self, pairs: Sequence[TracePair], rules: WrittenRules, *, has_one_native_writer: bool) -> None:
        self._rules = rules
        self._is_native_shared = len(pairs) > 1 and not has_one_native_writer
        self._pairs = pairs
        self._traces = [{trace.header.pid: trace for pair in pairs if (trace := pair[run])} for run in (0, 1)]

    def compare(self, first: Lines, second: Lines) -> None:
        """Compare the lines of two runs, and add the outcome to the tally."""
        # The key is a process's number and a stream. Threads, workers and native code share the number None.
        by_writer: dict[tuple[int | None, str], tuple[Lines, Lines]] = defaultdict(lambda: ([], []))
        pids = [(a.header.pid, b.header.pid) for a, b in self._pairs if a and b and _has_own_work(a)]
        for run, lines in enumerate((first, second)):
            steady = {pair[run]: number for number, pair in enumerate(pids)}
            for line in itertools.filterfalse(_IS_ANIMATION, lines):
                is_steady = line.pid in steady and not line.thread and not line.site.pooled
                by_writer[steady[line.pid] if is_steady else None, line.site.op][run].append(line)
        self._rules.tally.add(Fate.DRAWN_OVER, Role.PRINTED, sum(map(_IS_ANIMATION, second)))
        for (process, stream), (ours, theirs) in by_writer.items():
            if len(ours) == len(theirs) and all(map(self._rules.are_equal, map(_TEXT, ours), map(_TEXT, theirs))):
                self._rules.tally.add(Fate.EQUAL, Role.PRINTED, len(ours))
            elif stream == UNRECORDED.op and self._is_native_shared and self._are_interleaved(ours, theirs):
                # Ranks surely run side by side. Other processes may only be beside a shell whose order does count.
                has_ranks = any(trace and trace.rank for pair in self._pairs for trace in pair)
                self._rules.tally.add(Fate.EQUAL if has_ranks else Fate.REORDERED, Role.PRINTED, len(theirs))
            elif self._by_line_of_code(ours, theirs) and not self._rules.does_other_work:
                (self._note_other_order if process is None else self._by_order)(ours, theirs)

    def _are_interleaved(self, first: Lines, second: Lines) -> bool:
        """Return whether both runs printed the same characters, in any order.

        Native code in several processes writes to one stream, and may do so in the middle of another's line.
        """
        ours, theirs = ("".join(self._rules.labels.out_of(line.text) for line in lines) for lines in (first, second))
        return Counter(ours) == Counter(theirs)

    def _by_line_of_code(self, first: Lines, second: Lines) -> bool:
        """Compare what each line of code has printed, tally it, and return whether all of it is equal."""
        is_equal = True
        for ours, theirs in grouped(first, second, _line_of_code):
            # Which of several workers takes a task is no result.
            has_one_writer = all(len({(line.pid, line.thread) for line in lines}) <= 1 for lines in (ours, theirs))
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
        moved = sum(not self._rules.are_equal(a.text, b.text) for a, b in zip(first, second, strict=False))
        # These lines were compared, so one stays equal. Otherwise the audit could seem to have compared nothing.
        moved = max(0, min(moved, tally.counts[Fate.EQUAL, Role.PRINTED] - 1))
        tally.add(Fate.EQUAL, Role.PRINTED, -moved)
        tally.add(Fate.REORDERED, Role.PRINTED, moved)

    def _by_order(self, first: Lines, second: Lines) -> None:
        """Report the first line that is out of order, in a process whose lines are otherwise equal."""
        rules = self._rules
        kept = [[line for line in lines if not rules.allowing(None, line.text)] for lines in (first, second)]
        for a, b in zip(*kept, strict=False):
            if not rules.are_equal(a.text, b.text):
                rules.tally.add(Fate.EQUAL, Role.PRINTED, -1)
                rules.differs(self._mismatch(a, b))
                return

    def _mismatch(self, a: PrintedLine | None, b: PrintedLine | None) -> Mismatch:
        line = b or a
        assert line is not None
        trace = self._traces[b is not None].get(line.pid)
        _, first, second = self._rules.shown(*(each and FilePart("", each.text) for each in (a, b)))
        return Mismatch(
            role=Role.PRINTED,
            name=line.site.op,
            first=first,
            second=second,
            site=line.site,
            step=line.step,
            process=trace.process if trace else "main",
            rank=trace.rank if trace else None,
        )


def _line_of_code(line: PrintedLine) -> Hashable:
    """Return a key for the code that printed the line. It is the source text, which survives a new commit."""
    frame = line.site.frame
    return frame.source.strip() if frame else line_of(line.site.stack)


def _has_own_work(trace: Trace) -> bool:
    """Return whether the process does the same work in each run, which `multiprocessing` workers may not."""
    return trace.rank is not None or "Process" not in trace.process
