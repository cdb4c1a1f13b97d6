"""Compares all that two runs have printed and written, and how they ended."""

import itertools
from collections.abc import Iterator, Sequence

from detaudit.causes.origin import Mismatch
from detaudit.compare.account import Fate
from detaudit.compare.processes import TracePair
from detaudit.compare.written.files import LeftFiles
from detaudit.compare.written.printed import PrintedLines
from detaudit.compare.written.tally import WrittenRules, WrittenTally
from detaudit.terms import Phase, Role
from detaudit.trace.notes import End
from detaudit.trace.plan import Plan
from detaudit.trace.sites import Kind, Site
from detaudit.written.labels import Labels
from detaudit.written.record import PrintedLine, Written

_EXIT = Site(kind=Kind.WRITTEN, op="the exit status", phase=Phase.SETUP)


def compare_written(
    first: Written, second: Written, pairs: Sequence[TracePair], plan: Plan, *, does_other_work: bool
) -> WrittenTally:
    """Compare the printed lines, files and exit status of two runs.

    With `does_other_work`, the comparison is looser; see `WrittenRules`. If it finds nothing, a strict one follows, to
    tell whether the output is really equal.
    """
    labels = Labels(first, second)
    tally = _compare(first, second, pairs, WrittenRules(plan, labels, does_other_work=does_other_work))
    if does_other_work and tally.is_equal:
        strict = _compare(first, second, pairs, WrittenRules(plan, labels, does_other_work=False))
        tally.is_only_alike = not strict.is_equal
    return tally


def _compare(first: Written, second: Written, pairs: Sequence[TracePair], rules: WrittenRules) -> WrittenTally:
    ends = list(_closing_notes(pairs))
    last_step = max((end.steps for end in ends), default=0)
    cut_at = min((end.steps for end in ends if end.early), default=None)
    has_one_writer = first.has_one_native_writer and second.has_one_native_writer
    printed = PrintedLines(pairs, rules, has_one_native_writer=has_one_writer)
    if cut_at is not None:
        second_lines = _before(cut_at, second.lines)
        printed.compare(_before(cut_at, first.lines), second_lines)
        rules.tally.add(Fate.CUT_OFF, Role.PRINTED, len(second.lines) - len(second_lines))
        rules.tally.add(Fate.CUT_OFF, Role.FILE, len(second.files))
        return rules.tally
    printed.compare(first.lines, second.lines)
    LeftFiles(rules, last_step).compare(first.files, second.files)
    if first.status == second.status:
        rules.tally.add(Fate.EQUAL, Role.STATUS)
    else:
        mismatch = Mismatch(
            role=Role.STATUS, name="", first=str(first.status), second=str(second.status), site=_EXIT, step=last_step
        )
        rules.differs(mismatch)
    return rules.tally


def _closing_notes(pairs: Sequence[TracePair]) -> Iterator[End]:
    for trace in itertools.chain.from_iterable(pairs):
        if trace is None:
            continue
        if end := trace.peek_at_end():
            yield end


def _before(step: int, lines: list[PrintedLine]) -> list[PrintedLine]:
    """Return the lines that were surely printed before `step`. Only a recorded main thread knows its step."""
    return [line for line in lines if line.is_from_main_thread and line.step < step]
