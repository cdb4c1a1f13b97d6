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
