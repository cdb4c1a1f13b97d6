"""One audit: repeat the runs, find the origins of any difference, try remedies, and give the verdict.

The first round is a number of runs, each compared with the first. If they differ, `diagnose` makes further rounds to
find the origins, and `gate` decides whether the differences are accepted. An audit that `--quick`, a budget or Ctrl-C
ends early still reports what it knows.
"""

import secrets
import time
from dataclasses import dataclass, replace
from pathlib import Path

from detaudit.compare.round import Round
from detaudit.compare.tolerance import is_tolerated
from detaudit.diagnose.accepted import look_behind_accepted
from detaudit.diagnose.describe import describe
from detaudit.diagnose.diagnosis import Diagnosis, Inquiry, diagnose, name_first
from detaudit.diagnose.follower import OutOfTime
from detaudit.diagnose.remedies import try_remedies
from detaudit.diagnose.repeat import forecast, repeat
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.coverage import device_type, environment
from detaudit.findings.forecast import assumptions
from detaudit.findings.gaps import failed_check, gap_in, grounds_of, how_far
from detaudit.gate.excuse import is_excused
from detaudit.gate.policy import Policy
from detaudit.gate.verdict import decide, no_answer, owning_up, verdict_of
from detaudit.report.model import Failure, Finding, Report, Unfinished, Verdict
from detaudit.report.wording import ENDINGS
from detaudit.terms import Tolerance
from detaudit.trace.plan import CompareRun


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of one audit, apart from its workload and its number of runs."""

    name: str
    policy: Policy
    tolerance: Tolerance | None = None
    depth: str = "auto"
    max_rounds: int = 10
    quick: bool = False
    forecast: str | None = None
    fix: bool = False
    repro: Path | None = None
    # With this set, Ctrl-C gives a report of what is known so far. Otherwise the KeyboardInterrupt is raised.
    reports_on_interrupt: bool = False


def audit(runner: Runner, options: Options) -> Report:
    """Audit the runner's workload, and return the report."""
    started, under_way = time.monotonic(), _Audit(runner, options)
    try:
        report = under_way.run()
    except KeyboardInterrupt as ending:
        # A budget that runs out raises OutOfTime, which is a kind of KeyboardInterrupt.
        if not (isinstance(ending, OutOfTime) or options.reports_on_interrupt):
            raise
        report = under_way.so_far(Unfinished.BUDGET if isinstance(ending, OutOfTime) else Unfinished.INTERRUPTED)
    report = owning_up(report, runner.follower.own_failures)
    return replace(report, name=options.name, timings={"total": round(time.monotonic() - started, 3)})


class _Audit:
    """An audit in progress. It keeps what is known, so that there is a report wherever the audit ends."""

    def __init__(self, runner: Runner, options: Options) -> None:
        self._runner, self._options, self._policy = runner, options, options.policy
        # This holds the first round and its diagnosis, once that round is complete.
        self._known: tuple[Round, Diagnosis] | None = None

    def run(self) -> Report:
        """Carry out every stage of the audit, and return the report."""
        runner, options, policy = self._runner, self._options, self._policy
        plan = runner.workload.plan
        kind = CompareRun(tolerance=options.tolerance, entropy=1 + secrets.randbits(63) if plan.is_script else 0)
        plan = replace(plan, setup=replace(plan.setup, forecast=options.forecast), kind=kind)
        try:
            first, failure = repeat(runner, plan, options.depth, self._is_enough)
            self._known = first, (diagnosis := Diagnosis.of(first))
            predicted, remarks = forecast(runner, first) if options.forecast else ([], [])
        except RunError as error:
            return no_answer(Failure(message=str(error), details=error.details), runs=runner.runs)

        if first.differs and not self._diagnose(first, diagnosis):
            return self.so_far(Unfinished.QUICK)

        observed, trial = [draft.finding for draft in diagnosis.drafts], None
        if options.fix and observed:
            trial, observed = try_remedies(runner, first.plan, diagnosis.drafts, device_type(first))
        elif options.fix and predicted:
            remarks.append("no remedy was tried, since a trial can only judge a difference that shows here")

        findings, warnings = policy.apply([*observed, *predicted])
        excused = is_excused(runner, first, diagnosis, findings, policy)
        # A gap is a reason why runs that agree would still be no pass.
        gap = gap_in(grounds_of(first, runner.failed_checks))
        # Output that differs where the allow list covers it still makes the verdict `tolerated`, and not `identical`.
        differs = first.differs or bool(first.allowed_by)
        verdict, failure = decide(differs=differs, excused=excused, gap=gap, failure=failure, findings=findings)
        remarks += (check.message for check in runner.failed_checks if check is not failure)
        if options.forecast:
            remarks += assumptions(options.forecast, environment(first))
        report = self._report(first, diagnosis, verdict, findings, [*remarks, *warnings])
        return replace(report, fix_trial=trial, forecast=options.forecast, failure=failure)

    def _is_enough(self, round: Round) -> bool:
        """Return whether a round that already differs can stop: under `--quick`, or if the baseline has its origins."""
        if self._options.quick:
            return True
        (diagnosis := Diagnosis([], None)).guess(round)
        return self._policy.is_in_baseline([draft.finding for draft in diagnosis.drafts])

    def _diagnose(self, first: Round, diagnosis: Diagnosis) -> bool:
        """Add the origins to `diagnosis`, and return whether the audit goes on.

        `--quick` ends the audit at the first difference, unless the tolerance or the policy may still accept it.
        """
        runner, options, policy = self._runner, self._options, self._policy
        deep = options.depth != "layers"
        if options.quick:
            if is_tolerated(first):
                return True
            name_first(named := replace(diagnosis, remarks=[]), runner, first, deep=deep)
            if not named.drafts or not policy.accepts([draft.finding for draft in named.drafts]):
                self._known = first, named
                return False
        inquiry = Inquiry(max_rounds=options.max_rounds, repro=options.repro, in_baseline=policy.is_in_baseline)
        diagnose(diagnosis, runner, first, inquiry if deep else None)
        try:
            look_behind_accepted(diagnosis, runner, first, policy.accepts, inquiry)
        except RunError as error:
            runner.failed_checks.append(failed_check("a run with the accepted origins held fixed", error))
        return True

    def so_far(self, why: Unfinished) -> Report:
        """Return the report of an audit that is ended early. Its verdict is never a pass."""
        runner = self._runner
        first, diagnosis = self._known or (_furthest(runner.judged), None)
        if first is None:
            position = runner.follower.position
            at = f"after {position.step:,} steps of" if position.step else "during"
            message = f"{ENDINGS[why]} {at} run {position.number}, before any two runs could be compared"
            return replace(no_answer(Failure(message=message)), unfinished=why)
        diagnosis = diagnosis or Diagnosis.of(first)
        differs = first.differs and not first.is_doubtful
        if differs and not diagnosis.drafts and not diagnosis.proof and why is not Unfinished.QUICK:
            diagnosis.guess(first)
        findings, _ = self._policy.apply([draft.finding for draft in diagnosis.drafts])
        verdict = verdict_of(differs=differs, excused=is_tolerated(first), complete=False)
        failure = Failure(message=f"{ENDINGS[why]}; {how_far(first)}") if verdict is Verdict.INCONCLUSIVE else None
        return replace(self._report(first, diagnosis, verdict, findings, []), unfinished=why, failure=failure)

    def _report(
        self, first: Round, diagnosis: Diagnosis, verdict: Verdict, findings: tuple[Finding, ...], remarks: list[str]
    ) -> Report:
        """Build the report, and add what is known of files that one run left for the next."""
        runner = self._runner
        remarks = [*runner.warm.remarks(), *remarks]
        fresh = runner.workload.fresh
        report = describe(first, diagnosis, verdict, findings, runner.mismatches, fresh=fresh, remarks=remarks)
        caches = tuple(f"what an earlier run cached in {each}, which later runs read" for each in runner.warm.caches)
        return replace(report, coverage=replace(report.coverage, not_compared=report.coverage.not_compared + caches))


def _furthest(rounds: list[Round]) -> Round | None:
    """Return the round that has shown the most: a certain difference, or else the most steps."""
    compared = [round for round in rounds if round.comparisons]
    return max(compared, key=lambda r: (r.differs and not r.is_doubtful, r.main.steps, r.runs), default=None)
