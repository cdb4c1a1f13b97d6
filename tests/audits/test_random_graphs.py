"""Faults planted at random in random module graphs come back exactly, and the clean graphs pass."""

import random

import pytest
import torch
import torch.nn.functional as F
from planted import ForwardExtension, UnseededNoise, _Scribbled
from support import brief
from torch import nn

import detaudit

WIDTH = 24
# Each has a line of its own, so that it is a finding of its own.
FAULTS = [
    ("forward", "kernel", lambda x: F.softshrink(x, 0)),
    ("forward", "kernel", lambda x: F.softshrink(x * 2, 0) / 2),
    ("backward", "kernel", lambda x: F.hardshrink(x, 0)),
    ("backward", "kernel", lambda x: F.hardshrink(x * 2, 0) / 2),
    ("forward", "extension", ForwardExtension),
    ("backward", "extension", lambda x: _Scribbled.apply(x)),
    ("forward", "random-state", UnseededNoise),
]


class Slot(nn.Module):
    """A place for a fault."""

    def __init__(self):
        super().__init__()
        self.fault = lambda x: x * 1

    def forward(self, x):
        return self.fault(x)


class Residual(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x * 1) + x / 2


class Branches(nn.Module):
    def __init__(self, left, right):
        super().__init__()
        self.left, self.right = left, right

    def forward(self, x):
        return self.left(x.clone()) - self.right(x.flip(-1)).tanh()


class Twice(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(self.body(x) / 2)


def graph(rng, shared, depth):
    if depth == 0:
        leaves = [nn.LeakyReLU(0.5, inplace=True), nn.LayerNorm(WIDTH), nn.Dropout(0.1), nn.BatchNorm1d(WIDTH)]
        return nn.Sequential(rng.choice([shared, nn.Linear(WIDTH, WIDTH)]), rng.choice(leaves), Slot())
    first, second = (graph(rng, shared, rng.randrange(depth)) for _ in range(2))
    return rng.choice(
        [nn.Sequential(Residual(first), second), Branches(first, second), nn.Sequential(Twice(first), second)]
    )


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.long) for n in range(6, 16))])
def test_planted_faults_come_back_exactly(seed, racy_kernels):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shared = nn.Linear(WIDTH, WIDTH)
    model = nn.Sequential(graph(rng, shared, 3), graph(rng, shared, 1))
    x = torch.randn(32, WIDTH)
    options = rng.choice([{"loop": "backward"}, {"loop": "train", "steps": 2}])
    for depth in ("auto", "ops"):
        assert detaudit.run(model, x, runs=2, depth=depth, **options).verdict == "identical"

    slots = [(name, module) for name, module in model.named_modules() if isinstance(module, Slot)]
    count, expected = rng.randint(1, 3), []
    for (name, slot), (phase, cause, fault) in zip(rng.sample(slots, count), rng.sample(FAULTS, count), strict=True):
        is_module = isinstance(fault, type)
        slot.fault = fault() if is_module else fault
        expected.append((f"{name}.fault" if is_module else name, phase, cause))

    report = detaudit.run(model, x, runs=2, **options)
    assert sorted(brief(report, "module", "phase", "cause")) == sorted(expected), report
    assert report.explained
    origins = {(row.module, row.phase) for row in report.layers if row.status == "origin"}
    assert origins and origins <= {(name, phase) for name, phase, _ in expected}, report
