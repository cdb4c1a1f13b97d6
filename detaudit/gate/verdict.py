"""The rules for the verdict. No other module chooses one."""

from collections.abc import Sequence

from detaudit.report.model import Evidence, Failure, Finding, Report, Verdict


def verdict_of(*, differs: bool, excused: bool, complete: bool, findings: Sequence[Finding] = ()) -> Verdict:
    """Return the verdict. A difference that was seen outranks all else, and an incomplete audit never passes.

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
    """Return the verdict, and the failure to show with it.

    `gap` is a reason, from `findings.gaps`, why agreement between the runs would prove nothing. It matters only to an
    audit that would otherwise pass. `failure` is an error that ended the audit.
    """
    complete = gap is None and failure is None
    verdict = verdict_of(differs=differs, excused=excused, complete=complete, findings=findings)
    if verdict is Verdict.INCONCLUSIVE:
        return verdict, failure or gap
    return verdict, failure


def no_answer(failure: Failure, *, runs: int = 0, name: str = "") -> Report:
    """Return the inconclusive report of an audit that compared nothing."""
    verdict = verdict_of(differs=False, excused=False, complete=False)
    return Report(verdict=verdict, runs=runs, name=name, failure=failure)
