"""Decides whether all the differences of a round are excused, by the tolerance or by allowed origins."""

from collections.abc import Sequence
from dataclasses import replace

from detaudit.compare.round import Round
from detaudit.compare.tolerance import is_tolerated
from detaudit.diagnose.accepted import narrow_holds
from detaudit.diagnose.diagnosis import Diagnosis
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.coverage import device_type
from detaudit.gate.policy import Policy
from detaudit.gate.verdict import are_accepted
from detaudit.report.model import Evidence, Finding
from detaudit.terms import READ_OR_SAVED
from detaudit.trace.plan import Depth


def is_excused(runner: Runner, first: Round, diagnosis: Diagnosis, findings: Sequence[Finding], policy: Policy) -> bool:
    """Return whether every difference is within the tolerance, or comes from an allowed origin.

    Allowed origins excuse the runs only if nothing else was seen to differ behind them. Finding out may take a further
    round. This may also add a remark to `diagnosis`.
    """
    observed = [finding for finding in findings if finding.evidence is Evidence.OBSERVED]
    # A tolerance cannot measure text, so output that differs must first be traced to origins that can be judged.
    if first.differs and first.may_differ_outside and not _is_output_explained(first, diagnosis, observed):
        if (observed and all(finding.allowed for finding in observed)) or (
            is_tolerated(first) and not diagnosis.explained
        ):
            diagnosis.remarks.append("it was not shown that the output differs through accepted origins alone")
        return False
    if is_tolerated(first):
        return True
    if not any(finding.allowed for finding in observed):
        return False
    if are_accepted(findings, explained=bool(diagnosis.explained or diagnosis.quiet_in_depth)):
        return True
    # The allowed origins do not excuse everything. Once they are held fixed, the rest may be within the tolerance.
    refused = {finding.place for finding in observed if not finding.allowed}
    allowed = [draft for draft in diagnosis.drafts if draft.finding.place not in refused]
    accepted = replace(diagnosis, drafts=allowed, remarks=[])
    holds = frozenset(narrow_holds(accepted, policy.accepts, device_type(first)))
    if first.plan.tolerance and holds:
        plan = replace(first.plan, depth=Depth.OPS, provoke=True, holds=holds)
        try:
            return is_tolerated(runner.play("holding allowed origins fixed", plan, until=lambda r: not is_tolerated(r)))
        except RunError as error:
            diagnosis.remarks.append(f"a run with the allowed origins held fixed failed: {error}")
    if not refused:
        diagnosis.remarks.append("every origin found is allowed, but it was not shown that nothing else differs")
    return False


def _is_output_explained(first: Round, diagnosis: Diagnosis, findings: Sequence[Finding]) -> bool:
    """Return whether what is printed and written agrees with the origins held, and each origin can be judged.

    An origin can be judged if it is allowed, or if it reaches a result whose size is compared with the tolerance.
    """
    are_reads_judged = not first.differing_roles.isdisjoint(READ_OR_SAVED)
    allowed = {finding.place for finding in findings if finding.allowed}
    for draft in diagnosis.drafts:
        effects = [suspect.effect or suspect.origin for suspect in draft.suspects]
        is_unjudged = any(each.mismatch or (each.only_read and not are_reads_judged) for each in effects)
        if is_unjudged and draft.finding.place not in allowed:
            return False
    return diagnosis.explained
