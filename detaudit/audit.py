"""One audit: repeat the runs, find the origins of any difference, try remedies, and give the verdict."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from detaudit.compare.comparison import Comparison
from detaudit.diagnose.diagnosis import Diagnosis, device_type, diagnose
from detaudit.diagnose.remedies import try_remedies
from detaudit.diagnose.runner import Round, Runner
from detaudit.diagnose.uncover import narrow_holds, uncover
from detaudit.errors import RunError
from detaudit.findings import coverage, figures
from detaudit.findings.forecast import predictions
from detaudit.gate.policy import Policy
from detaudit.gate.verdict import beyond_tolerance, is_tolerated, weaknesses, why_no_pass
from detaudit.report.model import Evidence, Failure, Finding, Report, Verdict
from detaudit.terms import Tolerance
from detaudit.trace.plan import Depth, Keep


@dataclass(frozen=True, kw_only=True)
class Options:
    name: str
    policy: Policy
    tolerance: Tolerance | None = None
    depth: str = "auto"
    max_rounds: int = 10
    forecast: str | None = None
    fix: bool = False
    repro: Path | None = None


def audit(runner: Runner, options: Options) -> Report:
    started = time.monotonic()
    try:
        first, failure = _repeat(runner, options)
        predicted, remarks = _forecast(runner, first) if options.forecast else ([], [])
    except RunError as error:
        failure = Failure(message=str(error), details=error.details)
        return Report(verdict=Verdict.INCONCLUSIVE, runs=runner.runs, name=options.name, failure=failure)

    deep = options.depth != "layers"
    diagnosis = diagnose(runner, first, deep=deep, max_rounds=options.max_rounds, repro=options.repro)
    try:
        uncover(diagnosis, runner, first, options.policy.accepts, options.max_rounds, options.repro)
    except RunError as error:
        diagnosis.remarks.append(f"a run with the accepted origins held fixed failed: {error}")
    observed, trial = [draft.finding for draft in diagnosis.drafts], None
    if options.fix and observed:
        trial, observed = try_remedies(runner, first.plan, diagnosis.drafts, device_type(first))
    elif options.fix and predicted:
        remarks.append("no remedy was tried, since a trial can only judge a difference that shows here")
    findings, warnings = options.policy.apply([*observed, *predicted])

    verdict = _verdict(runner, first, diagnosis, findings, options.policy)
    if verdict is not Verdict.DIVERGED and (reason := failure.message if failure else why_no_pass(first)):
        verdict, failure = Verdict.INCONCLUSIVE, failure or Failure(message=reason)
    remarks += coverage.carried_files(runner, first)
    report = describe(first, diagnosis, fresh=runner.workload.fresh, remarks=[*remarks, *warnings], findings=findings)
    caches = tuple(f"what an earlier run cached in {folder}, which later runs read" for folder in runner.carried_caches)
    return replace(
        report,
        verdict=verdict,
        name=options.name,
        coverage=replace(report.coverage, not_compared=report.coverage.not_compared + caches),
        fix_trial=trial,
        forecast=options.forecast,
        failure=failure,
        timings={"total": round(time.monotonic() - started, 3)},
    )


def describe(
    first: Round, diagnosis: Diagnosis, *, fresh: bool, remarks: list[str], findings: Sequence[Finding] | None = None
) -> Report:
    """The report of what was seen. Without `findings`, it has those of the diagnosis."""
    findings, layers = [draft.finding for draft in diagnosis.drafts] if findings is None else findings, diagnosis.layers
    if (
        len({item.model for items in (findings, layers) for item in items} - {None}) < 2
    ):  # there is nothing to tell apart
        findings, layers = (
            [replace(each, model=None) for each in findings],
            [replace(row, model=None) for row in layers],
        )
    tolerance, environment = first.plan.tolerance, coverage.environment(first)
    results = figures.results(first, diagnosis.sizes, beyond_tolerance(first) if tolerance else None)
    return Report(
        verdict=Verdict.DIVERGED if first.differs else Verdict.IDENTICAL,
        runs=first.runs,
        explained=diagnosis.explained,
        findings=tuple(findings),
        layers=tuple(layers),
        first_step=diagnosis.first_step,
        results=tuple(results),
        growth=tuple(figures.growth(diagnosis.sizes)),
        agreement=tuple(map(tuple, first.agreement)),
        attack=figures.attack(environment["attack"], first, results) if "attack" in environment else None,
        proof=diagnosis.proof,
        tolerance=tolerance,
        coverage=coverage.coverage(first, fresh),
        environment=environment,
        remarks=(
            *coverage.remarks(first),
            *dict.fromkeys(diagnosis.remarks),
            *(() if first.differs else weaknesses(first)),
            *remarks,
        ),
    )


def _repeat(runner: Runner, options: Options) -> tuple[Round, Failure | None]:
    """The runs that the verdict is about. A failure after a difference was seen does not undo that."""
    plan = replace(
        runner.workload.plan, tolerance=options.tolerance, keep=Keep.ALL if options.tolerance else Keep.FINAL
    )
    plan = replace(plan, redirect=bool(options.forecast))
    in_depth = replace(plan, depth=Depth.OPS, provoke=True)
    plan = in_depth if options.depth == "ops" else plan
    first = runner.begin("comparing", plan)
    try:
        while runner.lacks_runs(first):
            last_chance = first.runs == runner.runs - 1 and not (first.differs or plan.provoke)
            if not last_chance or options.depth != "auto":
                runner.extend(first, "comparing")
                continue
            # All is quiet so far, so the last run tries harder.
            provoked = runner.against(first, "comparing", replace(plan, provoke=True))
            if provoked.differs:
                second = runner.play("recording ops", in_depth, until=lambda _: False)
                if second.differs:
                    return second, None
                provoked = _unless_provoking_explains(provoked, runner, first)
            first.comparisons.append(provoked)
    except RunError as error:
        if not first.differs:
            raise
        return first, Failure(message=str(error), details=error.details)
    if not first.differs and any(comparison.added for comparison in first.comparisons):
        # What only a run that finds the files does must be compared with another such run.
        second = runner.play("comparing runs that find the files", replace(plan, keep_files=True))
        return second if second.differs or why_no_pass(second) else first, None
    return first, None


def _unless_provoking_explains(provoked: Comparison, runner: Runner, first: Round) -> Comparison:
    """Trying harder changes how some ops round, but then alike each time. If so, a plain run takes this one's place."""
    again = runner.against(first, "comparing", replace(first.plan, provoke=True))
    alike = again.differs and again.differences.signature == provoked.differences.signature
    return runner.against(first, "comparing", first.plan) if alike else provoked


def _forecast(runner: Runner, first: Round) -> tuple[list[Finding], list[str]]:
    """In a run of its own, since there `.cpu()` copies, which the runs that are judged must not."""
    plan = replace(first.plan, depth=Depth.OPS, forecast=True, provoke=False, keep=Keep.FINAL, tolerance=None)
    return predictions(runner.notes_of_one_run("forecasting", plan, "prediction"))


def _verdict(
    runner: Runner, first: Round, diagnosis: Diagnosis, findings: tuple[Finding, ...], policy: Policy
) -> Verdict:
    if not is_tolerated(first) and not _is_allowed(runner, first, diagnosis, findings, policy):
        return Verdict.DIVERGED
    if any(finding.evidence is Evidence.PREDICTED and not finding.allowed for finding in findings):
        return Verdict.AT_RISK
    return Verdict.TOLERATED if first.differs else Verdict.IDENTICAL


def _is_allowed(
    runner: Runner, first: Round, diagnosis: Diagnosis, findings: tuple[Finding, ...], policy: Policy
) -> bool:
    """Allowed origins excuse the runs only if nothing else was seen to differ behind them."""
    observed = [finding for finding in findings if finding.evidence is Evidence.OBSERVED]
    if not any(finding.allowed for finding in observed):
        return False
    if all(finding.allowed for finding in observed) and (diagnosis.explained or diagnosis.quiet_in_depth):
        return True
    refused = {finding.place for finding in observed if not finding.allowed}
    allowed = [draft for draft in diagnosis.drafts if draft.finding.place not in refused]
    accepted = replace(diagnosis, drafts=allowed, remarks=[])
    holds = sorted(narrow_holds(accepted, policy.accepts, device_type(first)))
    if first.plan.tolerance and holds:
        plan = replace(first.plan, depth=Depth.OPS, provoke=True, holds=tuple(holds))
        try:
            return is_tolerated(runner.play("holding allowed origins fixed", plan, until=lambda r: not is_tolerated(r)))
        except RunError as error:
            diagnosis.remarks.append(f"a run with the allowed origins held fixed failed: {error}")
    if not refused:
        diagnosis.remarks.append("every origin found is allowed, but it was not shown that nothing else differs")
    return False
