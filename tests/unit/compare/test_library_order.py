"""During backward a library may do the same work in another order, as DDP does for its unused parameters."""

import pytest
import torch
from support import brief, line_with
from torch import nn

import detaudit

pytestmark = pytest.mark.usefixtures("racy_kernels")


class Reducer:
    """Passes a gradient through a bucket, whose other parts it fills in the opposite order at each call."""

    is_reversed = False

    def __init__(self, fills, spoil=torch.clone):
        self.fills, self.spoil = fills, spoil

    def __call__(self, gradient):
        Reducer.is_reversed = not Reducer.is_reversed
        bucket = torch.ones(len(gradient) + 8)
        for part, value in reversed(self.fills) if Reducer.is_reversed else self.fills:
            nn.init.constant_(bucket[part], value)
        bucket[8:] = self.spoil(gradient)
        return bucket[8:] + bucket.sum()


def spoil(gradient):
    return torch.nn.functional.softshrink(gradient, 0)


def audit(reducer):
    def step():
        weights = torch.linspace(1, 2, 256).requires_grad_()
        weights.register_hook(reducer)
        weights.square().sum().backward()
        return weights.grad

    return detaudit.run(step, runs=2, depth="ops")


APART = {
    "shapes": [(slice(0, 3), 0), (slice(3, 8), 0)],
    "values": [(slice(0, 4), 2), (slice(4, 8), 3)],
}


@pytest.mark.parametrize("fills", APART.values(), ids=list(APART))
def test_no_op_is_said_to_vary(fills):
    report = audit(Reducer(fills))
    assert (report.verdict, report.remarks) == ("identical", ()), report


@pytest.mark.parametrize("fills", APART.values(), ids=list(APART))
def test_a_fault_in_the_same_bucket_is_blamed_alone(fills):
    report = audit(Reducer(fills, spoil))
    assert brief(report, "op", "line") == [("aten.softshrink", line_with(spoil, "softshrink"))], report
    assert report.explained, report


def test_fills_of_one_place_are_traced_to_what_decides_their_order():
    report = audit(Reducer([(slice(0, 4), 2), (slice(0, 4), 3)]))
    assert brief(report, "line") == [(line_with(Reducer, "= not Reducer"),)], report
