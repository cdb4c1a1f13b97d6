"""The proof claims no more than the findings do."""

import pytest

from detaudit.causes.table import Cause
from detaudit.report import wording
from detaudit.report.model import Evidence, Finding, Proof, Report, Traced, Verdict
from detaudit.terms import Phase

IDENTICAL = "2 of 2 runs are identical"


def source(confirmed):
    return Finding(
        evidence=Evidence.OBSERVED,
        cause=Cause.OUTSIDE_INPUT,
        headline="",
        phase=Phase.DATA,
        traced=Traced(call=None, differs=None, entries=()),
        confirmed=confirmed,
    )


@pytest.mark.parametrize(
    ("confirmed", "held", "doubt"),
    [
        ([True], "this origin held fixed", ""),
        ([False], "the values held fixed where they first show", "; the line where they begin is only suspected"),
        (
            [True, False, False],
            "1 origin held fixed, and other values where they first show",
            "; 2 lines where they begin are only suspected",
        ),
    ],
)
def test_a_source_that_is_only_suspected_is_not_said_to_have_been_held(confirmed, held, doubt):
    proof = Proof(held=len(confirmed), runs=2, identical=2, rounds=1, max_rounds=10)
    findings = tuple(map(source, confirmed))
    report = Report(verdict=Verdict.DIVERGED, runs=2, findings=findings, explained=True, proof=proof)
    assert wording.proof(report) == f"with {held}, {IDENTICAL}{doubt}"
