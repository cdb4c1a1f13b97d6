"""Compares all that two runs have printed and written, and how they ended."""

from collections.abc import Sequence

from detaudit.causes.origin import Mismatch
from detaudit.compare.account import Fate
from detaudit.compare.processes import TracePair
from detaudit.compare.written.files import LeftFiles
from detaudit.compare.written.printed import PrintedLines
from detaudit.compare.written.tally import WrittenRules, WrittenTally
from detaudit.terms import Phase, Role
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
    ends = [end for pair in pairs for trace in pair if trace and (end := trace.peek_at_end())]
    last_step = max((end.steps for end in ends), default=0)
    cut_at = min((end.steps for end in ends if end.early), default=None)
    has_one_writer = first.has_one_native_writer and second.has_one_native_writer
    printed = PrintedLines(pairs, rules, has_one_native_writer=has_one_writer)
    if cut_at is not None:
        lines = [_before(cut_at, run.lines) for run in (first, second)]
        printed.compare(*lines)
        rules.tally.add(Fate.CUT_OFF, Role.PRINTED, len(second.lines) - len(lines[1]))
        rules.tally.add(Fate.CUT_OFF, Role.FILE, len(second.files))
        return rules.tally
    printed.compare(first.lines, second.lines)
    LeftFiles(rules, last_step).compare(first.files, second.files)
    if first.status == second.status:
        rules.tally.add(Fate.EQUAL, Role.STATUS)
    else:
        ours, theirs = str(first.status), str(second.status)
        rules.differs(Mismatch(role=Role.STATUS, name="", first=ours, second=theirs, site=_EXIT, step=last_step))
    return rules.tally


def _before(step: int, lines: list[PrintedLine]) -> list[PrintedLine]:
    """Return the lines that were surely printed before `step`. Only a recorded main thread knows its step."""
    return [line for line in lines if line.pid and not line.thread and not line.site.pooled and line.step < step]
