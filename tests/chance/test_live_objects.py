"""What the Python API must see in a caller's objects, and must leave working."""

import itertools

import pytest
import torch
from support import brief
from torch import nn

import detaudit

X = torch.linspace(-2, 2, 32).view(8, 4)
NORM = nn.BatchNorm1d(4)


class Private:
    __slots__ = ("__hidden", "shown")

    def __init__(self, hidden):
        self.shown = X
        self.__hidden = hidden


@pytest.mark.parametrize("wrap", [lambda count: Private(count), lambda count: {"x": X, "text": b"x" + b"\0" * count}])
@pytest.mark.parametrize(("step", "verdict"), [(0, "identical"), (1, "diverged")])
def test_a_private_slot_and_the_end_of_a_string_are_results(wrap, step, verdict):
    counts = itertools.count(1, step)
    assert detaudit.run(lambda: wrap(next(counts)), runs=2, fresh=False).verdict == verdict


def test_a_model_that_only_an_inner_function_names_is_put_back():
    def step():
        return [(NORM(X), NORM.running_mean.clone()) for _ in range(2)]

    assert detaudit.run(step, runs=2, fresh=False).verdict == "identical"
    assert NORM.num_batches_tracked == 0


@pytest.mark.long
@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_dict_that_is_keyed_by_tensors_still_works_while_their_order_is_held(is_frozen, request):
    if not is_frozen:
        request.getfixturevalue("thawed_heap")
    rates = {X: 0.5}
    counts = itertools.count()

    def step():
        first, second = X + 1, X + 2
        return (first if next(counts) % 2 else second).sum() * rates[X]

    report = detaudit.run(step, runs=2, fresh=False)
    assert report.verdict == "diverged" and brief(report, "cause")
    assert not [remark for remark in report.remarks if "KeyError" in remark]
