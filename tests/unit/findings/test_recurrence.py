"""A hold is confirmed by a difference that has gone, so one that is only harder to follow is still there."""

from types import SimpleNamespace

import pytest

from detaudit.causes.origin import Origin, Symptom
from detaudit.findings.suspects import recurs
from detaudit.terms import Frame, Phase
from detaudit.trace.sites import Kind, Site


def origin(symptom, line, relevant=True):
    site = Site(kind=Kind.OP, op="aten.add", phase=Phase.FORWARD, stack=(Frame(file="train.py", line=line),))
    return Origin(symptom=symptom, site=site, step=0, position=line, process="main", relevant=relevant)


@pytest.mark.parametrize(
    ("other", "is_back"),
    [
        pytest.param(origin(Symptom.UNTRACED, 9), True, id="it may be what comes out of a pool"),
        pytest.param(origin(Symptom.UNTRACED, 2), False, id="that came before it"),
        pytest.param(origin(Symptom.KERNEL, 9), False, id="another fault explains the results"),
    ],
)
def test_a_difference_that_is_not_followed_to_a_result(other, is_back):
    round = SimpleNamespace(
        differs=True, first_unlocated=None, origins=[origin(Symptom.ENTRY, 5, relevant=False), other]
    )
    assert recurs(origin(Symptom.ENTRY, 5), round) is is_back
