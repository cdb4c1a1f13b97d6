from dataclasses import replace

import pytest
import sample_reports as samples

from detaudit.gate.verdict import verdict_of
from detaudit.report.model import Evidence

PREDICTED = replace(samples.RACE, evidence=Evidence.PREDICTED)


@pytest.mark.parametrize(
    ("differs", "excused", "complete", "findings", "verdict"),
    [
        (False, True, True, [], "identical"),
        (False, False, True, [], "identical"),
        (True, True, True, [], "tolerated"),
        (True, False, True, [], "diverged"),
        (True, False, False, [], "diverged"),
        (True, False, True, [PREDICTED], "diverged"),
        (True, True, False, [], "inconclusive"),
        (False, True, False, [PREDICTED], "inconclusive"),
        (False, True, True, [PREDICTED], "at_risk"),
        (True, True, True, [PREDICTED], "at_risk"),
        (False, True, True, [replace(PREDICTED, allowed=True)], "identical"),
    ],
)
def test_a_difference_outranks_a_gap_and_a_gap_outranks_a_pass(differs, excused, complete, findings, verdict):
    assert verdict_of(differs=differs, excused=excused, complete=complete, findings=findings) == verdict
