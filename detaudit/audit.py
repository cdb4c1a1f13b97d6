"""One audit: repeat the runs, find the origins of any difference, try remedies, and give the verdict."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from detaudit.diagnose import coverage, figures
from detaudit.diagnose.diagnosis import Diagnosis, device_type, diagnose
from detaudit.diagnose.forecast import predictions
from detaudit.diagnose.remedies import try_remedies
from detaudit.diagnose.rounds import Round, Rounds
from detaudit.errors import RunError
from detaudit.gate.policy import Policy
from detaudit.gate.verdict import beyond_tolerance, is_tolerated, weaknesses, why_no_pass
from detaudit.record.plan import Depth, Keep
from detaudit.report.model import Evidence, Failure, Finding, Report, Tolerance, Verdict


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


def audit(rounds: Rounds, options: Options) -> Report:
    started = time.monotonic()
    try:
        first, failure = _repeat(rounds, options)
        predicted, remarks = _forecast(rounds, first) if options.forecast else ([], [])
    except RunError as error:
        failure = Failure(message=str(error), details=error.details)
        return Report(verdict=Verdict.INCONCLUSIVE, runs=rounds.runs, name=options.name, failure=failure)

    deep = options.depth != "layers"
    diagnosis = diagnose(rounds, first, deep=deep, max_rounds=options.max_rounds, repro=options.repro)
    observed, trial = [case.finding for case in diagnosis.cases], None
    if options.fix and observed:
        trial, observed = try_remedies(rounds, first.plan, diagnosis.cases, device_type(first))
    elif options.fix and predicted:
        remarks.append("no remedy was tried, since a trial can only judge a difference that shows here")
    findings, warnings = options.policy.apply([*observed, *predicted])

    verdict = _verdict(rounds, first, diagnosis, findings)
    if verdict is not Verdict.DIVERGED and (reason := failure.message if failure else why_no_pass(first)):
        verdict, failure = Verdict.INCONCLUSIVE, failure or Failure(message=reason)
    return replace(
        describe(first, diagnosis, fresh=rounds.workload.fresh, remarks=[*remarks, *warnings]),
        verdict=verdict,
        name=options.name,
        findings=findings,
        fix_trial=trial,
        forecast=options.forecast,
        failure=failure,
        timings={"total": round(time.monotonic() - started, 3)},
    )


def describe(first: Round, diagnosis: Diagnosis, *, fresh: bool, remarks: list[str]) -> Report:
    """The report of what was seen, before any allowance is made."""
    tolerance, environment = first.plan.tolerance, coverage.environment(first)
    results = figures.results(first, diagnosis.sizes, beyond_tolerance(first) if tolerance else None)
    return Report(
        verdict=Verdict.DIVERGED if first.differs else Verdict.IDENTICAL,
        runs=first.runs,
        explained=diagnosis.explained,
        findings=tuple(case.finding for case in diagnosis.cases),
        layers=tuple(diagnosis.layers),
        first_step=diagnosis.first_step,
        results=tuple(results),
        growth=tuple(figures.growth(diagnosis.sizes)),
        agreement=tuple(map(tuple, first.agreement)),
        attack=figures.attack(environment["attack"], first, results) if "attack" in environment else None,
        proof=diagnosis.proof,
        tolerance=tolerance,
        coverage=coverage.coverage(first, fresh),
        environment=environment,
        remarks=(*coverage.remarks(first), *diagnosis.remarks, *(() if first.differs else weaknesses(first)), *remarks),
    )


def _repeat(rounds: Rounds, options: Options) -> tuple[Round, Failure | None]:
    """The runs that the verdict is about. A failure after a difference was seen does not undo that."""
    plan = replace(
        rounds.workload.plan, tolerance=options.tolerance, keep=Keep.ALL if options.tolerance else Keep.FINAL
    )
    plan = replace(plan, redirect=bool(options.forecast))
    in_depth = replace(plan, depth=Depth.OPS, provoke=True)
    plan = in_depth if options.depth == "ops" else plan
    first, provoked = rounds.begin("comparing", plan), False
    try:
        while first.runs < rounds.runs:
            # If all is quiet so far, the last run tries harder. That changes how some ops round, so a
            # difference there is no verdict; it only calls for runs that are all recorded alike.
            last_chance = first.runs == rounds.runs - 1 and not (first.differs or plan.provoke or provoked)
            if last_chance and options.depth == "auto":
                comparison = rounds.against(first, "comparing", replace(plan, provoke=True))
                provoked = comparison.differs
                first.comparisons += [] if provoked else [comparison]
            else:
                first.comparisons.append(rounds.against(first, "comparing", plan))
    except RunError as error:
        if not first.differs:
            raise
        return first, Failure(message=str(error), details=error.details)
    if provoked and not first.differs:
        second = rounds.play("recording ops", in_depth, until=lambda _: False)
        return second if second.differs else first, None
    return first, None


def _forecast(rounds: Rounds, first: Round) -> tuple[list[Finding], list[str]]:
    """In a run of its own, since there `.cpu()` copies, which the runs that are judged must not."""
    plan = replace(first.plan, depth=Depth.OPS, forecast=True, provoke=False, keep=Keep.FINAL, tolerance=None)
    return predictions(rounds.notes_of_one_run("forecasting", plan, "prediction"))


def _verdict(rounds: Rounds, first: Round, diagnosis: Diagnosis, findings: tuple[Finding, ...]) -> Verdict:
    if not is_tolerated(first) and not _is_allowed(rounds, first, diagnosis, findings):
        return Verdict.DIVERGED
    if any(finding.evidence is Evidence.PREDICTED and not finding.allowed for finding in findings):
        return Verdict.AT_RISK
    return Verdict.TOLERATED if first.differs else Verdict.IDENTICAL


def _is_allowed(rounds: Rounds, first: Round, diagnosis: Diagnosis, findings: tuple[Finding, ...]) -> bool:
    """Allowed origins excuse the runs only if nothing else was seen to differ behind them."""
    observed = [finding for finding in findings if finding.evidence is Evidence.OBSERVED]
    if not any(finding.allowed for finding in observed):
        return False
    if all(finding.allowed for finding in observed) and (diagnosis.explained or diagnosis.quiet_in_depth):
        return True
    refused = {finding.place for finding in observed if not finding.allowed}
    allowed = [case for case in diagnosis.cases if case.finding.place not in refused]
    holds = sorted({hold for case in allowed for suspect in case.suspects for hold in suspect.holds})
    if first.plan.tolerance and holds:
        plan = replace(first.plan, depth=Depth.OPS, provoke=True, holds=tuple(holds))
        try:
            return is_tolerated(rounds.play("holding allowed origins fixed", plan, until=lambda r: not is_tolerated(r)))
        except RunError as error:
            diagnosis.remarks.append(f"a run with the allowed origins held fixed failed: {error}")
    if not refused:
        diagnosis.remarks.append("every origin found is allowed, but it was not shown that nothing else differs")
    return False
