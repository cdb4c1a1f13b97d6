"""Gives the verdict. Nothing else does."""

from collections.abc import Sequence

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


def no_answer(failure: Failure, *, runs: int = 0, name: str = "") -> Report:
    """The report of an audit that compared nothing."""
    verdict = verdict_of(differs=False, excused=False, complete=False)
    return Report(verdict=verdict, runs=runs, name=name, failure=failure)
