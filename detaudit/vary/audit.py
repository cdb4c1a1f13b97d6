"""One audit of two sides: see that each repeats, line them up, find the origins, and give the verdict.

The first run of each side, its "survey", only notes fingerprints. If those differ, one side is run again to save its
tensors, and the other to compare with them. The search then starts from that comparison.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from detaudit.audit import Options, audit
from detaudit.causes.table import Cause
from detaudit.diagnose.follower import OutOfTime
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.gaps import gap_in
from detaudit.gate.verdict import are_accepted, decide, no_answer, owning_up
from detaudit.report.model import Failure, Finding, Report, Unfinished, Variation, Verdict
from detaudit.report.phrases import listing
from detaudit.report.wording import ENDINGS
from detaudit.trace.sides import SideRun, Variant
from detaudit.vary.account import account_of, changes_of, coverage_of, grounds_of_sides, has_compared
from detaudit.vary.align import Alignment, align
from detaudit.vary.clocks import SideClocks
from detaudit.vary.compiled import search_compiled
from detaudit.vary.experiments import PLAIN, Experiments, SideOutcome
from detaudit.vary.findings import SideFindings, layer_table
from detaudit.vary.judge import Judged
from detaudit.vary.launch import Sheets, Sides
from detaudit.vary.output.setting import VariedSetting
from detaudit.vary.search import search
from detaudit.vary.written import OutputOutcome, judge_output


def audit_sides(
    runner: Runner, options: Options, variant: Variant, folder: Path, command: Sequence[str] = ()
) -> Report:
    """Compare the workload with its variant, and return the report. `command` is a script's, on the first side."""
    started = time.monotonic()
    under_way = _TwoSides(runner, options, Sides(runner, variant, folder), command)
    try:
        report = under_way.run()
    except RunError as error:
        report = under_way.report(Failure(message=_with_hint(str(error), variant), details=error.details))
    except KeyboardInterrupt as ending:
        if not (isinstance(ending, OutOfTime) or options.reports_on_interrupt):
            raise
        why = Unfinished.BUDGET if isinstance(ending, OutOfTime) else Unfinished.INTERRUPTED
        report = replace(under_way.report(Failure(message=f"{ENDINGS[why]} before the answer")), unfinished=why)
    report = owning_up(report, runner.follower.own_failures)
    vary = report.vary or Variation(change=variant.text)
    return replace(report, name=options.name, vary=vary, timings={"total": round(time.monotonic() - started, 3)})


def _with_hint(message: str, variant: Variant) -> str:
    if variant.key == "batch" and message.startswith("in the variant, the model's code raised"):
        return f"{message}; it does not take one sample alone, so axis {variant.value} may be no batch axis"
    return message


class _TwoSides:
    """An audit of two sides in progress. It keeps what is known, so that there is a report wherever it ends."""

    def __init__(self, runner: Runner, options: Options, sides: Sides, command: Sequence[str]) -> None:
        self._command = command
        self._clocks = SideClocks(sides)
        self._output = OutputOutcome()
        self._runner, self._options, self._sides = runner, options, sides
        self._variant, self._is_script = sides.variant, sides.plan.is_script
        self._known: tuple[list[Sheets], Alignment, SideOutcome] | None = None
        # These are the allowed findings of a side that does not repeat.
        self._own: list[Finding] = []

    def run(self) -> Report:
        sides, runs = self._sides, self._runner.runs
        base = SideRun(same_program=self._variant.key != "script", limit=sides.limit, tolerance=self._options.tolerance)
        surveys = [self._clocks.first_run(base, runs, variant=variant) for variant in (False, True)]
        repeats: list[list[Sheets]] = [[], []]
        try:
            alignment = align(*surveys, is_script=self._is_script)
        except RunError:
            self._repeat(repeats, base)
            # An unseeded side has no step in common with any run, so first see whether each side repeats.
            if unsteady := self._unsteady(surveys, repeats, base):
                return unsteady
            raise
        task = replace(alignment.task(base), wide_at_once=not surveys[0].main.calls)
        outcome = SideOutcome(surveys[0], Sheets([], []))
        if alignment.differing:
            sides.swapped = alignment.swap and not sides.second_reads_first
            task = replace(task, values=PLAIN, layers=self._variant.key != "compile")
            outcome.first = sides.run("comparing", task, 2, runs, keeps_output=True)
            outcome.full_at = outcome.first.full_at
            task = replace(task, steps=range(task.steps.start, outcome.full_at or task.steps.stop))
            outcome.plain = sides.run(
                "comparing", replace(task, second=True, offset=alignment.offset), 2, runs, keeps_output=True
            )
            repeats[sides.swapped].append(outcome.first)
            repeats[not sides.swapped].append(outcome.plain)
        self._repeat(repeats, base)
        if unsteady := self._unsteady(surveys, repeats, base):
            return unsteady
        self._known = surveys, alignment, outcome
        if outcome.plain.differing:
            find_origins = search_compiled if self._variant.key == "compile" else search
            states = [(a.main.generators, b[0].main.generators) for a, b in zip(surveys, repeats, strict=True)]
            unseeded = frozenset(name for a, b in states for name in a if a[name] != b.get(name))
            find_origins(Experiments(sides, replace(task, unseeded=unseeded), alignment.offset, outcome))
        if self._is_script:
            setting = VariedSetting(self._variant, self._command, sides.plan.setup.user_paths)
            self._output = judge_output(self._clocks, alignment, outcome, setting, base)
        return self.report()

    def _repeat(self, repeats: list[list[Sheets]], base: SideRun) -> None:
        """Run both sides until each has made as many runs as were asked for."""
        sides, runs = self._sides, self._runner.runs
        for number in range(len(repeats[0]) + 2, runs + 1):
            for variant in (False, True):
                task = replace(base, second=variant != sides.swapped)
                repeats[variant].append(sides.run("comparing", task, number, runs, keeps_output=True))

    def _unsteady(self, surveys: list[Sheets], repeats: list[list[Sheets]], base: SideRun) -> Report | None:
        """If a side's runs differ from each other, audit it alone and return that report, unless all is allowed."""
        for variant, survey in enumerate(surveys):
            has_same_results = all(_results(each) == _results(survey) for each in repeats[variant])
            if has_same_results and self._clocks.output_repeats(repeats[variant], base, variant=bool(variant)):
                continue
            report = audit(self._sides.alone(variant=bool(variant)), self._options)
            side = "variant" if variant else "first"
            if report.verdict is Verdict.IDENTICAL:
                name = "the variant" if variant else "the first side"
                raise RunError(f"two runs of {name} differed, but no more did when that was audited; try more --runs")
            if report.verdict is not Verdict.TOLERATED:
                return replace(report, vary=Variation(change=self._variant.text, unsteady=side))
            self._own += [each for each in report.findings if each.place not in {own.place for own in self._own}]
        return None

    def report(self, failure: Failure | None = None) -> Report:
        """Build the report from what is known so far."""
        if self._known is None:
            assert failure is not None
            return no_answer(failure, runs=self._runner.runs)
        (surveys, alignment, outcome), is_script = self._known, self._is_script
        output, differing, resumed = self._output, outcome.plain.differing, bool(alignment.offset)
        wording = SideFindings(outcome, self._variant, resumed=resumed, swapped=self._sides.swapped)
        of_tensors, policy = wording.findings(), self._options.policy
        # Holding the values that enter the models does not hold an origin outside them. So a difference in the output
        # may only be an echo of such an origin.
        outside = [each for each in of_tensors if each.module is None and each.cause is not Cause.ROUNDING]
        may_echo = bool(output.own) and not all(each.allowed for each in policy.apply(outside)[0])
        of_output = [] if may_echo else output.findings(resumed=resumed)
        findings, warnings = policy.apply([*of_tensors, *of_output, *self._own])
        account = account_of(outcome.plain, alignment, output.tally, is_script=is_script)
        are_within = all(each.within for each in differing) and all(each.within for each in output.own)
        tolerated = bool(self._options.tolerance) and are_within
        # Differences within the tolerance pass whatever their cause.
        failed_checks = [*([] if tolerated else outcome.failed_checks), *output.failed_checks]
        grounds = grounds_of_sides(
            surveys,
            alignment,
            account,
            self._sides.plan.setup.workload,
            is_compared=has_compared(surveys, outcome.plain, alignment, output.tally),
            full_at=outcome.full_at,
            failed_checks=failed_checks,
        )
        gap = gap_in(grounds)
        is_explained = (outcome.explained or not differing) and not may_echo
        # An origin that is allowed, with a gap behind it, is no answer rather than a failure.
        is_searched = is_explained or (outcome.judged is not None and outcome.full_at is not None)
        has_origins = bool(differing or output.own)
        excused = not has_origins or tolerated or are_accepted(findings, explained=is_searched)
        differs = has_origins or bool(output.tally.allowed_by)
        verdict, failure = decide(differs=differs, excused=excused, gap=gap, failure=failure)
        untold = [each.message for each in dict.fromkeys([gap, *outcome.failed_checks]) if each and each != failure]
        errors = [*(wording.errors() if differing else []), *([] if may_echo else output.errors())]
        remarks, fresh = [*self._remarks(surveys), *untold], self._runner.workload.fresh
        return Report(
            verdict=verdict,
            runs=self._runner.runs,
            explained=has_origins and is_explained and gap is None,
            findings=findings,
            layers=tuple(layer_table(errors)),
            first_step=alignment.differing.start if differing else None,
            results=(*wording.results(), *output.results(tolerated=tolerated)),
            tolerance=self._options.tolerance,
            vary=Variation(
                change=self._variant.text,
                judged_by=Judged.OUTPUT if output.own and not differing else outcome.judged,
                error=max([0.0, *(each.error for each in differing), *(row.added for row in output.errors())]),
                resumed_at=alignment.offset or None,
                layers=tuple(errors),
            ),
            coverage=coverage_of(surveys[0], alignment, account, fresh=fresh, is_script=is_script),
            environment=dict(surveys[0].end.environment or {}),
            changes=changes_of(*surveys),
            remarks=(
                *remarks,
                *wording.remarks(),
                *outcome.remarks,
                *warnings,
            ),
            failure=failure,
        )

    def _remarks(self, surveys: list[Sheets]) -> list[str]:
        remarks = list(dict.fromkeys(text for sheets in surveys for sheet in sheets.all for text in sheet.remarks))
        if strangers := surveys[1].main.strangers:
            remarks.append(f"weights that found no namesake of their shape: {listing(strangers, 20)}")
        if self._variant.text.startswith(("device", "flags.threads")) and not changes_of(*surveys):
            remarks.append(f"the first side already has {self._variant.text}, so the variant changes nothing")
        if self._own:
            remarks.append("a side does not repeat, at origins that are allowed; the comparison includes their noise")
        if any(sheets.end.stopped for sheets in surveys):
            remarks.append("the programs were stopped by --steps; what they do later was not compared")
        return remarks


def _results(sheets: Sheets) -> object:
    return {sheet.process: sheet.results for sheet in sheets.all if sheet.results}
