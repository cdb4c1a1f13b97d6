"""Handing on the rare outcome of a call that was repeated."""

import torch

from detaudit.record.intervene.provoke import Repeater


def test_another_outcome_can_be_put_into_an_expanded_output():
    output = torch.zeros(4).expand(3, 4)
    assert Repeater().prefer_other(lambda: [torch.ones(4).expand(3, 4)], [output])
    assert output.eq(1).all()
