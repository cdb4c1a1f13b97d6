"""Judges what two sides have printed and written: does a difference follow from their tensors, or begin there?

Output that agrees once every origin is held, or in float64, follows from those origins and takes their status.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from detaudit.causes.origin import Mismatch
from detaudit.causes.table import Cause
from detaudit.compare.written.tally import WrittenTally
from detaudit.errors import RunError
from detaudit.files import shown_frame
from detaudit.findings.gaps import failed_check
from detaudit.findings.written import allow_note, written_results
from detaudit.report.model import Evidence, Failure, Finding, LayerError, Result
from detaudit.terms import READ_OR_SAVED, Fix, Role
from detaudit.trace.sides import Delta, SideRun
from detaudit.trace.sites import user_frame
from detaudit.vary.align import Alignment
from detaudit.vary.clocks import SideClocks
from detaudit.vary.experiments import SideOutcome
from detaudit.vary.launch import Sheets
from detaudit.vary.output.comparison import ComparedOutput, Discrepancy, OutputComparer, OutputDifference
from detaudit.vary.output.kept import KeptOutput
from detaudit.vary.output.pairs import CommonGround
from detaudit.vary.output.setting import VariedSetting
from detaudit.vary.output.work import SidesWork


@dataclass(kw_only=True)
class OutputOutcome:
    """What differs in the output of two sides."""

    tally: WrittenTally = field(default_factory=WrittenTally)
    # No origin among the tensors explains the `own` differences. The `inherited` ones follow from such an origin.
    own: list[OutputDifference] = field(default_factory=list)
    inherited: list[OutputDifference] = field(default_factory=list)
    failed_checks: list[Failure] = field(default_factory=list)
    last_step: int = 0
    tensors_differ: bool = False

    def findings(self, *, resumed: bool) -> list[Finding]:
        """Return one finding for each line of code and each file, from its first difference beyond rounding if any."""
        firsts: dict[object, OutputDifference] = {}
        for difference in sorted(self.own, key=lambda each: each.is_rounding):
            firsts.setdefault(difference.second.site.place, difference)
        return [self._finding(difference, resumed=resumed) for difference in firsts.values()]

    def _finding(self, difference: OutputDifference, *, resumed: bool) -> Finding:
        mismatch = difference.mismatch(self.last_step)
        (shown,) = written_results([mismatch], tolerated=False)
        stack = tuple(map(shown_frame, mismatch.site.stack))
        frame = user_frame(stack)
        side = "the resumed run" if resumed else "the variant"
        if mismatch.role is Role.FILE:
            headline = f"{side} writes something else to `{mismatch.name}`"
        else:
            headline = f"{side} prints something else" + (f" at line {frame.line}" if frame else "")
        place = f"At {shown.where}, the" if shown.where else "The"
        tensors = "It stays with every origin held fixed" if self.tensors_differ else "The sides' tensors agree"
        cause = Cause.LOST_STATE if resumed else Cause.COMPUTATION
        advice = "Follow the value back from this line." if frame else "Look at the code that makes this output."
        advice += " Save any running sum, moving average or best value." if resumed else ""
        if difference.is_rounding:
            cause, advice = Cause.ROUNDING, "Accept it with `--allow rounding`."
        return Finding(
            evidence=Evidence.OBSERVED,
            cause=cause,
            headline=headline,
            why=f"{place} first side has `{shown.first}`, and {side} `{shown.second}`. {tensors}.",
            phase=mismatch.site.phase,
            step=difference.second.step,
            op=mismatch.site.op,
            file=frame.file if frame else None,
            line=frame.line if frame else None,
            source=frame.source if frame else None,
            stack=stack,
            notes=tuple(
                filter(None, [allow_note(replace(mismatch, first=shown.first or "", second=shown.second or ""))])
            ),
            fix=Fix(summary=advice),
        )

    def errors(self) -> list[LayerError]:
        """Return the row of the rounding table for what the program computes outside torch, if it has one."""
        rounded = [each for each in self.own if each.is_rounding]
        if not rounded:
            return []
        largest = max(rounded, key=lambda each: each.error)
        return [LayerError(module=None, phase=largest.second.site.phase, cause=Cause.ROUNDING, added=largest.error)]

    def results(self, *, tolerated: bool) -> list[Result]:
        return written_results(self._mismatches(), tolerated=tolerated)

    def _mismatches(self) -> Iterator[Mismatch]:
        return (each.mismatch(self.last_step) for each in (*self.own, *self.inherited))


def judge_output(
    clocks: SideClocks, alignment: Alignment, outcome: SideOutcome, setting: VariedSetting, base: SideRun
) -> OutputOutcome:
    """Compare the output of the sides, and sort its differences into own and inherited ones.

    This may take more runs: one with the first side's clock, and one that follows the variant's own.
    """
    first, variant = clocks.references
    work = SidesWork(first.main, variant.main, steps=first.end.steps, offset=alignment.offset)
    comparer = OutputComparer(
        clocks.sides.plan, setting, work, _span(first, variant, alignment, work, base), base.tolerance
    )
    for side, others in enumerate(clocks.others):
        for other in others:
            comparer.learn_times(_output(clocks.references[side]), _output(other), variant=bool(side))
    trials = _OutputTrials(comparer, outcome, first, variant, swapped=clocks.sides.swapped)
    judged = trials.judge()
    if judged.own and clocks.is_read_by_both:
        try:
            replayed = clocks.with_first_clock(base, is_resumed=bool(alignment.offset))
        except RunError as error:
            failure = failed_check("the run with the first side's clock, which tells times from results,", error)
            return replace(judged, own=[], inherited=[*judged.own, *judged.inherited], failed_checks=[failure])
        # A clock that changes the tensors has changed more than labels.
        if replayed.main.results == variant.main.results:
            comparer.learn_times(_output(variant), _output(replayed), variant=True)
            judged = trials.judge()
    if _may_show_run_numbers(judged, first, variant):
        # A program may well refuse to write over its earlier output. The differences then stand.
        with suppress(RunError):
            following = clocks.with_next_number(base)
            if following.main.results == variant.main.results:
                comparer.learn_run_numbers(_output(variant), _output(following))
                judged = trials.judge()
    return judged


def _may_show_run_numbers(judged: OutputOutcome, first: Sheets, variant: Sheets) -> bool:
    """Return whether the variant has a file of its own, and shows a number that is one above the first side's."""
    has_own_file = bool(_output(variant).written.files.keys() - _output(first).written.files.keys())
    numbers = (each.numbers for difference in judged.own for each in difference.discrepancies if each.numbers)
    return has_own_file and any(theirs.number == (ours.number or 0) + 1 for ours, theirs in numbers)


def _span(first: Sheets, variant: Sheets, alignment: Alignment, work: SidesWork, base: SideRun) -> CommonGround:
    common = alignment.common
    return CommonGround(
        offset=alignment.offset,
        steps=range(common.start + (alignment.resumed_at is not None), common.stop),
        has_files=not (first.end.stopped or variant.end.stopped or alignment.left_over),
        has_same_rows=work.is_alike,
        is_one_program=base.same_program,
    )


def _output(run: Sheets) -> KeptOutput:
    assert run.output is not None
    return run.output


class _OutputTrials:
    """Compares the output of the plain runs, and checks whether each difference remains in the runs of the search."""

    def __init__(
        self, comparer: OutputComparer, outcome: SideOutcome, first: Sheets, variant: Sheets, *, swapped: bool
    ) -> None:
        self._comparer = comparer
        self._first = first
        self._variant = variant
        self._tensors_differ = bool(outcome.plain.differing)
        self._read = [delta for delta in outcome.pinned.deltas if delta.role in READ_OR_SAVED] if outcome.pinned else []
        self._swapped = swapped
        # In each pair, the side that saved its values comes first.
        self._runs = [(variant if swapped else first, outcome.pinned)] if outcome.pinned else []
        self._runs += [outcome.wide] if outcome.wide else []

    def judge(self) -> OutputOutcome:
        plain = self._comparer.compare(_output(self._first), _output(self._variant))
        own = plain.differences
        for runs in self._runs:
            if own:
                first, variant = map(_output, runs[::-1] if self._swapped else runs)
                own = list(self._remaining(own, self._comparer.compare(first, variant, knows_times=False)))
        remaining = {each.first.key for each in own}
        return OutputOutcome(
            tally=plain.tally,
            own=own,
            inherited=[each for each in plain.differences if each.first.key not in remaining],
            last_step=self._first.end.steps,
            tensors_differ=self._tensors_differ,
        )

    def _remaining(self, differences: Sequence[OutputDifference], trial: ComparedOutput) -> Iterator[OutputDifference]:
        """Yield each difference without the places that agree in the trial, or differ there only as a tensor does."""
        staying = {each.first.key: each for each in trial.differences}
        for difference in differences:
            item = difference.first
            if item.key not in trial.paired and not (item.path and item.site.op in trial.equal_files):
                yield difference
                continue
            if (again := staying.get(item.key)) is None:
                continue
            places = {each.place for each in again.discrepancies if not each.is_rounding and not self._is_read(each)}
            if places and again.length != difference.length:
                yield difference
            elif left := [each for each in difference.discrepancies if each.place in places]:
                yield replace(difference, discrepancies=left)

    def _is_read(self, discrepancy: Discrepancy) -> bool:
        """Return whether the discrepancy only shows a tensor that was read or saved, and was seen to differ."""
        return any(self._is_same(discrepancy, delta) for delta in self._read)

    def _is_same(self, discrepancy: Discrepancy, delta: Delta) -> bool:
        if discrepancy.numbers is None:
            return math.isclose(discrepancy.max_abs or 0.0, delta.size.max_abs or -1.0, rel_tol=1e-5)
        if delta.values is None:
            return False
        values = delta.values[::-1] if self._swapped else delta.values
        return all(token.shows(value) for token, value in zip(discrepancy.numbers, values, strict=True))
