"""Adds runs in new interpreters to an audit from the Python API, if its target can be imported there.

Runs in one process share whatever a process settles once, such as its hash seed or an autotuner's choice. They may also
differ only because one run leaves state for the next. New interpreters show both.

They lack whatever the caller has set up by other means than the target and its inputs. So they are compared with each
other, never with the caller's process, and only what each process settles once can fail an audit.
"""

import os
from dataclasses import replace
from pathlib import Path

from detaudit.audit import Options, audit
from detaudit.causes.table import Cause
from detaudit.diagnose.runner import Runner
from detaudit.errors import UsageError
from detaudit.one_setup import OneSetup
from detaudit.report.model import Finding, Report, Verdict
from detaudit.trace.sites import user_frame
from detaudit.workloads.failures import with_last_line
from detaudit.workloads.imported import FRESH_VARIABLE, ImportedWorkload, pack
from detaudit.workloads.live import LiveWorkload

RUNS = 2
# A new interpreter may take START_UP_S seconds, plus SLOWDOWN times as long as the whole audit has taken so far.
START_UP_S = 120.0
SLOWDOWN = 10
_CARRIED = "each run had its own interpreter, since state that is kept elsewhere made the runs in this one differ"


def with_new_interpreters(
    report: Report, live: LiveWorkload, runner: Runner, options: Options, scratch: Path, *, wanted: bool | None
) -> Report:
    """Return `report`, corrected by runs in new interpreters where those could change its verdict.

    `wanted` is the user's `fresh` option. With None they are run if they can be; with True, a target that cannot be
    taken to a new interpreter is an error.
    """
    passes = not report.verdict.exit_status
    may_be_carried = report.verdict is Verdict.DIVERGED and live.leftover_state in report.remarks
    if not passes and not may_be_carried:
        return report
    is_off_by_default = os.environ.get(FRESH_VARIABLE) == "0"
    if wanted is False or (wanted is None and is_off_by_default):
        return _without(report, "new interpreters were switched off")
    try:
        target = pack(live, scratch)
    except Exception as error:
        reason = f"the target cannot be taken to a new interpreter ({error})"
        if wanted:
            raise UsageError(f"fresh: {reason}") from None
        return _without(report, reason)
    timeout = START_UP_S + SLOWDOWN * report.timings.get("total", 0.0)

    def audited(options: Options, runs: int, *, carries_state: bool = False) -> Report:
        other = runner.for_workload(ImportedWorkload(live, target, timeout, carries_state=carries_state))
        other.runs = runs
        return audit(OneSetup(other, options))

    if passes:
        return _joined(report, audited(options, RUNS))
    quick = replace(options, quick=True, fix=False)
    fresh = audited(quick, runner.runs)
    # The audit failed here, perhaps through state that one run left for the next. Agreement between new interpreters
    # counts only if they too show the difference once their runs share a process.
    if fresh.verdict is Verdict.IDENTICAL:
        with_state = audited(quick, runner.runs, carries_state=True)
        if with_state.verdict in (Verdict.DIVERGED, Verdict.AT_RISK):
            return replace(fresh, remarks=(*fresh.remarks, _CARRIED))
    return report


def _joined(report: Report, fresh: Report) -> Report:
    """Combine a passing report from this process with the report from new interpreters."""
    if not fresh.verdict.exit_status:
        return report
    findings = tuple(finding for finding in fresh.findings if finding.allowed or _is_settled_once(finding))
    if fresh.verdict is Verdict.DIVERGED and not all(finding.allowed for finding in findings):
        return replace(fresh, findings=findings, explained=fresh.explained and findings == fresh.findings)
    if fresh.failure:
        return _without(report, with_last_line(fresh.failure.message, fresh.failure.details))
    return _without(report, "new interpreters differ for another reason, perhaps for lack of what this one has set up")


def _is_settled_once(finding: Finding) -> bool:
    """Return whether the finding is about something that each process decides once, as at import."""
    frame = user_frame(finding.stack)
    is_at_import = frame is not None and frame.function == "<module>"
    return finding.cause in (Cause.HASH_ORDER, Cause.AUTOTUNING) or is_at_import


def _without(report: Report, reason: str) -> Report:
    """Add to a passing report that new interpreters were not compared, and why."""
    if report.verdict.exit_status:
        return report
    not_compared = (*report.coverage.not_compared, f"hash order and autotuning, since {reason}")
    return replace(report, coverage=replace(report.coverage, not_compared=not_compared))
