"""One audit: repeat the runs, find the origins of any difference, try remedies, and give the verdict."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from detaudit.diagnose.accepted import look_behind_accepted
from detaudit.diagnose.describe import describe
from detaudit.diagnose.diagnosis import diagnose
from detaudit.diagnose.remedies import try_remedies
from detaudit.diagnose.repeat import forecast, repeat
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.coverage import carried_files, device_type, environment
from detaudit.findings.forecast import which_gpu
from detaudit.findings.gaps import why_no_pass
from detaudit.gate.excuse import is_excused
from detaudit.gate.policy import Policy
from detaudit.gate.verdict import no_answer, verdict_of
from detaudit.report.model import Failure, Report
from detaudit.terms import Tolerance
from detaudit.trace.plan import CompareRun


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
    started, policy, plan = time.monotonic(), options.policy, runner.workload.plan
    setup = replace(plan.setup, forecast=options.forecast)
    plan = replace(plan, setup=setup, kind=CompareRun(tolerance=options.tolerance))
    try:
        first, failure = repeat(runner, plan, options.depth)
        predicted, remarks = forecast(runner, first) if options.forecast else ([], [])
    except RunError as error:
        return no_answer(Failure(message=str(error), details=error.details), runs=runner.runs, name=options.name)

    deep = options.depth != "layers"
    diagnosis = diagnose(runner, first, deep=deep, max_rounds=options.max_rounds, repro=options.repro)
    try:
        look_behind_accepted(diagnosis, runner, first, policy.accepts, options.max_rounds, options.repro)
    except RunError as error:
        diagnosis.remarks.append(f"a run with the accepted origins held fixed failed: {error}")

    observed, trial = [draft.finding for draft in diagnosis.drafts], None
    if options.fix and observed:
        trial, observed = try_remedies(runner, first.plan, diagnosis.drafts, device_type(first))
    elif options.fix and predicted:
        remarks.append("no remedy was tried, since a trial can only judge a difference that shows here")

    findings, warnings = policy.apply([*observed, *predicted])
    excused = is_excused(runner, first, diagnosis, findings, policy)
    if excused and not failure and (gap := why_no_pass(first)):  # a gap matters only if the audit would pass
        failure = Failure(message=gap)
    verdict = verdict_of(differs=first.differs, excused=excused, complete=not failure, findings=findings)

    if options.forecast:
        remarks.append(which_gpu(options.forecast, environment(first)))
    remarks += [*carried_files(runner.carried, first), *warnings]
    report = describe(first, diagnosis, verdict, findings, fresh=runner.workload.fresh, remarks=remarks)
    caches = tuple(f"what an earlier run cached in {folder}, which later runs read" for folder in runner.carried_caches)
    return replace(
        report,
        name=options.name,
        coverage=replace(report.coverage, not_compared=report.coverage.not_compared + caches),
        fix_trial=trial,
        forecast=options.forecast,
        failure=failure,
        timings={"total": round(time.monotonic() - started, 3)},
    )
