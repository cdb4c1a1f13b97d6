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
from detaudit.diagnose.replays import write_last_readings
from detaudit.errors import RunError
from detaudit.findings.gaps import failed_check
from detaudit.findings.written import allow_note, written_results
from detaudit.report.model import Evidence, Failure, Finding, LayerError, Result
from detaudit.terms import READ_OR_SAVED, Fix, Role
from detaudit.trace.sides import Delta
from detaudit.trace.sites import user_frame
from detaudit.vary.align import Alignment
from detaudit.vary.experiments import SideOutcome
from detaudit.vary.findings import placed_at
from detaudit.vary.output.comparison import ComparedOutput, Discrepancy, OutputComparer, OutputDifference
from detaudit.vary.output.pairs import CommonGround
from detaudit.vary.output.setting import VariedSetting
from detaudit.vary.output.work import SidesWork
from detaudit.vary.records import SideRecord
from detaudit.vary.repeats import do_tensors_repeat
from detaudit.vary.sides import Sides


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
        for difference in sorted(self.own, key=lambda difference: difference.is_rounding):
            firsts.setdefault(difference.second.site.place, difference)
        return [self._finding(difference, resumed=resumed) for difference in firsts.values()]

    def _finding(self, difference: OutputDifference, *, resumed: bool) -> Finding:
        mismatch = difference.mismatch(self.last_step)
        side = "the resumed run" if resumed else "the variant"
        place = f"At {mismatch.where}, the" if mismatch.where else "The"
        tensors = "It stays with every origin held fixed" if self.tensors_differ else "The sides' tensors agree"
        cause, advice = _cause_and_advice(difference, resumed=resumed)
        note = allow_note(mismatch)
        notes = (note,) if note else ()
        finding = Finding(
            evidence=Evidence.OBSERVED,
            cause=cause,
            headline=_headline(mismatch, side),
            why=f"{place} first side has `{mismatch.first}`, and {side} `{mismatch.second}`. {tensors}.",
            phase=mismatch.site.phase,
            step=difference.second.step,
            op=mismatch.site.op,
            notes=notes,
            fix=Fix(summary=advice),
        )
        return placed_at(finding, mismatch.site.stack)

    def errors(self) -> list[LayerError]:
        """Return the row of the rounding table for what the program computes outside torch, if it has one."""
        rounded = [difference for difference in self.own if difference.is_rounding]
        if not rounded:
            return []
        largest = max(rounded, key=lambda difference: difference.error)
        return [LayerError(module=None, phase=largest.second.site.phase, cause=Cause.ROUNDING, added=largest.error)]

    def results(self, *, tolerated: bool) -> list[Result]:
        mismatches = (difference.mismatch(self.last_step) for difference in (*self.own, *self.inherited))
        return written_results(mismatches, tolerated=tolerated)


def _headline(mismatch: Mismatch, side: str) -> str:
    if mismatch.role is Role.FILE:
        return f"{side} writes something else to `{mismatch.name}`"
    if frame := user_frame(mismatch.site.stack):
        return f"{side} prints something else at line {frame.line}"
    return f"{side} prints something else"


def _cause_and_advice(difference: OutputDifference, *, resumed: bool) -> tuple[Cause, str]:
    if difference.is_rounding:
        return Cause.ROUNDING, "Accept it with `--allow rounding`."
    has_line = user_frame(difference.second.site.stack) is not None
    advice = "Follow the value back from this line." if has_line else "Look at the code that makes this output."
    if resumed:
        return Cause.LOST_STATE, f"{advice} Save any running sum, moving average or best value."
    return Cause.COMPUTATION, advice


def judge_output(sides: Sides, alignment: Alignment, outcome: SideOutcome, setting: VariedSetting) -> OutputOutcome:
    """Compare the output of the sides, and sort its differences into own and inherited ones.

    This may take more runs: one with the first side's clock, and one that follows the variant's own.
    """
    first = sides.first.first_run
    variant = sides.variant.first_run
    comparer = _comparer(sides, alignment, setting)
    trials = _OutputTrials(comparer, sides, outcome)
    judged = trials.judge()

    do_both_read_clock = all(run.output.written.lines_before_clock is not None for run in (first, variant))
    if judged.own and do_both_read_clock:
        try:
            replayed = _variant_with_first_clock(sides, is_resumed=bool(alignment.offset))
        except RunError as error:
            failure = failed_check("the run with the first side's clock, which tells times from results,", error)
            return replace(judged, own=[], inherited=[*judged.own, *judged.inherited], failed_checks=[failure])
        # A clock that changes the tensors has changed more than labels.
        if replayed.main.results == variant.main.results:
            comparer.learn_times(variant.output, replayed.output, variant=True)
            judged = trials.judge()

    if _may_show_run_numbers(judged, first, variant):
        # A program may well refuse to write over its earlier output. The differences then stand.
        with suppress(RunError):
            following = sides.run_variant_after_itself("telling run numbers from results")
            if following.main.results == variant.main.results:
                comparer.learn_run_numbers(variant.output, following.output)
                judged = trials.judge()
    return judged


def _comparer(sides: Sides, alignment: Alignment, setting: VariedSetting) -> OutputComparer:
    """Return a comparer that has learned from the repeats of each side where its output holds times."""
    first = sides.first.first_run
    variant = sides.variant.first_run
    work = SidesWork(first.main, variant.main, steps=first.end.steps, offset=alignment.offset)
    # What is printed in the step at which the variant resumes may have come before the checkpoint.
    steps = alignment.common if alignment.resumed_at is None else alignment.common[1:]
    common = CommonGround(
        offset=alignment.offset,
        steps=steps,
        has_files=not (first.end.stopped or variant.end.stopped or alignment.left_over),
        has_same_rows=work.is_alike,
        is_one_program=sides.plain_task.same_program,
    )
    comparer = OutputComparer(sides.plan, setting, work, common, sides.plain_task.tolerance)
    for side in sides.both:
        # Where a side's tensors vary, its output may differ in more than times.
        if do_tensors_repeat(side):
            for run in side.repeats:
                comparer.learn_times(side.first_run.output, run.output, variant=side is sides.variant)
    return comparer


def _variant_with_first_clock(sides: Sides, *, is_resumed: bool) -> SideRecord:
    """Run the variant with the first side's clock readings. A slower side may well show other times in each run."""
    clock = sides.first.round.clock
    if is_resumed:
        clock = sides.variant.runner.unused_path("clock")
        write_last_readings(sides.first.round.clock, sides.variant.round.clock, clock)
    purpose = "replaying the first side's clock"
    return sides.run(sides.variant, purpose, sides.plain_task, keeps_output=True, clock=clock)


def _may_show_run_numbers(judged: OutputOutcome, first: SideRecord, variant: SideRecord) -> bool:
    """Return whether the variant has a file of its own, and shows a number that is one above the first side's."""
    if variant.output.written.files.keys() <= first.output.written.files.keys():
        return False
    for difference in judged.own:
        for discrepancy in difference.discrepancies:
            if discrepancy.numbers:
                ours, theirs = discrepancy.numbers
                if theirs.number == (ours.number or 0) + 1:
                    return True
    return False


class _OutputTrials:
    """Compares the output of the first runs, and checks whether each difference remains in the runs of the search."""

    def __init__(self, comparer: OutputComparer, sides: Sides, outcome: SideOutcome) -> None:
        self._comparer = comparer
        self._first = sides.first.first_run
        self._variant = sides.variant.first_run
        self._swapped = sides.swapped
        self._tensors_differ = bool(outcome.compared.differing)
        self._read_or_saved: list[Delta] = []
        # In each pair, the side that saved its values comes first.
        self._trials: list[tuple[SideRecord, SideRecord]] = []
        if outcome.pinned:
            self._read_or_saved = [delta for delta in outcome.pinned.deltas if delta.role in READ_OR_SAVED]
            self._trials.append((sides.saving.first_run, outcome.pinned))
        if outcome.in_float64:
            self._trials.append(outcome.in_float64)

    def judge(self) -> OutputOutcome:
        plain = self._comparer.compare(self._first.output, self._variant.output)
        own = plain.differences
        for runs in self._trials:
            if not own:
                break
            first, variant = reversed(runs) if self._swapped else runs
            trial = self._comparer.compare(first.output, variant.output, knows_times=False)
            own = list(self._remaining(own, trial))
        remaining = {difference.first.key for difference in own}
        return OutputOutcome(
            tally=plain.tally,
            own=own,
            inherited=[difference for difference in plain.differences if difference.first.key not in remaining],
            last_step=self._first.end.steps,
            tensors_differ=self._tensors_differ,
        )

    def _remaining(self, differences: Sequence[OutputDifference], trial: ComparedOutput) -> Iterator[OutputDifference]:
        """Yield each difference without the places that agree in the trial, or differ there only as a tensor does."""
        in_trial = {difference.first.key: difference for difference in trial.differences}
        for difference in differences:
            if not trial.has_compared(difference.first):
                yield difference
                continue
            again = in_trial.get(difference.first.key)
            if again is None:
                continue
            places = {discrepancy.place for discrepancy in again.discrepancies if self._is_own(discrepancy)}
            remaining = [discrepancy for discrepancy in difference.discrepancies if discrepancy.place in places]
            if places and again.length != difference.length:
                yield difference
            elif remaining:
                yield replace(difference, discrepancies=remaining)

    def _is_own(self, discrepancy: Discrepancy) -> bool:
        """Return whether a discrepancy is more than rounding, and shows no read or saved tensor that differs."""
        return not discrepancy.is_rounding and not any(self._shows(discrepancy, delta) for delta in self._read_or_saved)

    def _shows(self, discrepancy: Discrepancy, delta: Delta) -> bool:
        if discrepancy.numbers is None:
            if not delta.size.max_abs:
                return False
            return math.isclose(discrepancy.max_abs or 0.0, delta.size.max_abs, rel_tol=1e-5)
        if delta.values is None:
            return False
        values = reversed(delta.values) if self._swapped else delta.values
        return all(token.shows(value) for token, value in zip(discrepancy.numbers, values, strict=True))
