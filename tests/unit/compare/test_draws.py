"""A draw differs only by its generator's state."""

from types import SimpleNamespace

import pytest

from detaudit.causes.origin import Symptom
from detaudit.compare.origins.taint import Taints
from detaudit.terms import Phase
from detaudit.trace.events import Event, plain_value
from detaudit.trace.sites import Kind, Seeded, Seeding, Site

DRAW = Site(kind=Kind.DRAW, op="random", phase=Phase.SETUP, seeding=Seeding(family="random", how=Seeded.VALUE))
TRACE = SimpleNamespace(process="main", rank=None)


@pytest.mark.parametrize(("state", "symptoms"), [(7, []), (8, [Symptom.RESEEDED])])
def test_it_is_the_same_whether_or_not_a_threads_work_came_before_it(state, symptoms):
    # A value is read as a list, and becomes a tuple once a thread's storages have to be renamed.
    as_read, as_renamed = list(plain_value(7)), plain_value(state)
    taints = Taints(TRACE, TRACE, set(), senders=None)
    taints.pair(Event(DRAW, 0, 0, [as_read], []), Event(DRAW, 0, 0, [as_renamed], []))
    assert [origin.symptom for origin in taints.found.origins] == symptoms
