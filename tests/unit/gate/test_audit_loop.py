"""How an audit ends and is judged, whatever its investigation. The investigation here makes no run."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import sample_reports as samples

from detaudit.audit import Investigation, Options, ShownEnough, audit
from detaudit.diagnose.follower import OutOfTime
from detaudit.diagnose.progress import Silent
from detaudit.diagnose.runner import Runner
from detaudit.errors import OwnFailure, RunError
from detaudit.findings.gaps import Grounds
from detaudit.findings.observations import Observations
from detaudit.gate.policy import Policy
from detaudit.report.model import Account, Failure
from detaudit.trace.plan import WorkloadKind

GROUNDS = Grounds(workload=WorkloadKind.MODEL, account=Account(total=2, equal=2), has_compared=True, ends=[], roles=[])
AGREEING = Observations(runs=2, is_tolerated=True, grounds=GROUNDS, how_far=" before the answer")
DIFFERING = replace(
    AGREEING, findings=[samples.RACE], differs=True, is_tolerated=False, hides_no_origin=True, explained=True
)


class Scripted(Investigation):
    def __init__(self, observed, ending=None, allow=None, reports_on_interrupt=True):
        entries = []
        if allow:
            entries.append(SimpleNamespace(module=None, op=None, cause=allow, file=None, reason=None))
        options = Options(name="scripted", policy=Policy(allow=entries), reports_on_interrupt=reports_on_interrupt)
        super().__init__(Runner(SimpleNamespace(restores_files=False), Path(), 2, Silent()), options)
        self._observed = observed
        self._ending = ending

    def repeat(self):
        pass

    def explain(self):
        if self._ending:
            raise self._ending

    def observations(self, unfinished=None):
        return self._observed


@pytest.mark.parametrize(
    ("ending", "unfinished", "message"),
    [
        (OutOfTime(), "budget", "the budget ran out before the answer"),
        (KeyboardInterrupt(), "interrupted", "the audit was interrupted before the answer"),
        (RunError("it crashed"), None, "it crashed"),
    ],
)
def test_an_audit_that_ends_early_never_passes_and_keeps_a_difference(ending, unfinished, message):
    report = audit(Scripted(AGREEING, ending))
    assert (report.verdict, report.unfinished, report.failure.message) == ("inconclusive", unfinished, message)
    assert audit(Scripted(DIFFERING, ending)).verdict == "diverged"
    assert audit(Scripted(DIFFERING, ending, allow=samples.RACE.cause)).verdict == "inconclusive"


def test_ctrl_c_is_raised_unless_a_report_is_wanted():
    with pytest.raises(KeyboardInterrupt):
        audit(Scripted(AGREEING, KeyboardInterrupt(), reports_on_interrupt=False))


def test_observations_without_grounds_are_no_pass():
    assert audit(Scripted(AGREEING)).verdict == "identical"
    assert audit(Scripted(Observations(runs=2))).verdict == "inconclusive"


def test_an_allowed_origin_passes_only_if_it_hides_no_other():
    assert audit(Scripted(DIFFERING, allow=samples.RACE.cause)).verdict == "tolerated"
    assert audit(Scripted(replace(DIFFERING, hides_no_origin=False), allow=samples.RACE.cause)).verdict == "diverged"


def test_only_a_finished_audit_calls_an_allow_entry_unused():
    assert "matched no finding" in audit(Scripted(DIFFERING, allow="hash-order")).remarks[0]
    assert not audit(Scripted(DIFFERING, ShownEnough(), allow="hash-order")).remarks


def test_a_failure_of_the_recorder_in_any_runner_rules_out_a_pass():
    investigation = Scripted(AGREEING)
    other = investigation.runner.for_workload(investigation.runner.workload)
    other.follower.own_failures.append(OwnFailure("detaudit itself failed", "Traceback"))
    report = audit(investigation)
    assert (report.verdict, report.failure) == (
        "inconclusive",
        Failure(message="detaudit itself failed", details="Traceback"),
    )


def test_a_gap_that_weakens_the_findings_is_told_although_the_audit_fails():
    with_gap = replace(DIFFERING, grounds=replace(GROUNDS, unmatched=["one side ends sooner"]))
    report = audit(Scripted(with_gap))
    assert report.explained and not report.remarks
    report = audit(Scripted(replace(with_gap, gap_weakens_findings=True)))
    assert not report.explained and report.remarks == ("one side ends sooner",)
