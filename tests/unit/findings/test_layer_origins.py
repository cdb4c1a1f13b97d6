"""Once the runs are explained, the layer table keeps only the origins that a finding can account for."""

import pytest

from detaudit.causes.table import Cause
from detaudit.findings.drafts import Draft
from detaudit.findings.figures import reconcile
from detaudit.report.model import Evidence, Finding, Layer, Status
from detaudit.terms import Phase


@pytest.mark.parametrize(("phase", "status"), [(Phase.BACKWARD, Status.INHERITED), (Phase.SETUP, Status.ORIGIN)])
def test_a_backward_fault_does_not_leave_its_module_an_origin_in_the_forward_pass(phase, status):
    forward = Layer(model=None, module="head", module_type="Linear", phase=Phase.FORWARD, status=Status.ORIGIN)
    finding = Finding(evidence=Evidence.OBSERVED, cause=Cause.STREAM_RACE, headline="", phase=phase, confirmed=True)
    draft = Draft(finding=finding, rows={(None, "head", phase): 0})
    assert [row.status for row in reconcile([forward], [draft], 0, explained=True)] == [status]
