"""Gives the verdict. Nothing else does."""

from collections.abc import Sequence
from dataclasses import replace

from detaudit.errors import OwnFailure
from detaudit.report.model import Evidence, Failure, Finding, Report, Verdict


def verdict_of(*, differs: bool, excused: bool, complete: bool, findings: Sequence[Finding] = ()) -> Verdict:
    """The verdict. A difference that was seen outranks all else, and nothing passes that is not complete.

    `excused` says that each difference was shown to be within the tolerance or to come from allowed origins.
    `complete` says that no run failed, and that nothing was left out which would make agreement mean nothing.
    """
    if differs and not excused:
        return Verdict.DIVERGED
    if not complete:
        return Verdict.INCONCLUSIVE
    if any(finding.evidence is Evidence.PREDICTED and not finding.allowed for finding in findings):
        return Verdict.AT_RISK
    return Verdict.TOLERATED if differs else Verdict.IDENTICAL


def decide(
    *, differs: bool, excused: bool, gap: Failure | None, failure: Failure | None, findings: Sequence[Finding] = ()
) -> tuple[Verdict, Failure | None]:
    """The verdict, and the failure to show with it.

    `gap` is what `findings.gaps` has found. It matters only to an audit that would pass. `failure` ended the audit.
    """
    verdict = verdict_of(differs=differs, excused=excused, complete=not (gap or failure), findings=findings)
    if verdict is Verdict.INCONCLUSIVE:
        return verdict, failure or gap
    return verdict, failure


def are_accepted(findings: Sequence[Finding], *, explained: bool) -> bool:
    """Do allowed origins excuse the differences? Only if it was shown that nothing else differs behind them."""
    observed = [finding for finding in findings if finding.evidence is Evidence.OBSERVED]
    return explained and bool(observed) and all(finding.allowed for finding in observed)


def owning_up(report: Report, failures: Sequence[OwnFailure]) -> Report:
    """The report, with the recorder's first failure. Even one in a run that the audit did without leaves no pass."""
    if not failures:
        return report
    verdict = verdict_of(differs=report.verdict is Verdict.DIVERGED, excused=False, complete=False)
    return replace(report, verdict=verdict, failure=Failure(message=str(failures[0]), details=failures[0].details))


def no_answer(failure: Failure, *, runs: int = 0, name: str = "") -> Report:
    """The report of an audit that compared nothing."""
    verdict = verdict_of(differs=False, excused=False, complete=False)
    return Report(verdict=verdict, runs=runs, name=name, failure=failure)
