"""cuDNN's RNN ops, with CPU kernels that leave garbage where its own may. The ops and their schemas are torch's."""

import os

import planted
import pytest
import torch
from support import brief, line_with

import detaudit

X = torch.linspace(1, 2, 256).view(4, 4, 16)


def garbage():
    return torch.tensor(list(os.urandom(16)), dtype=torch.uint8)


def init_dropout_state(dropout, train, seed, **options):
    """Only the first element is the generator's."""
    return torch.cat([torch.tensor([seed]), garbage()])


class Kernels:
    racy = None  # the pass that varies

    def forward(self, x, *arguments):
        state = arguments[-1]
        generator = torch.Generator().manual_seed(int(state[0]))
        state[0] += 1
        output = x * torch.rand(x.shape, generator=generator)
        return self._maybe_jittered(output, "forward"), x[0].clone(), x[0].clone(), garbage(), garbage()

    def backward(self, x, *arguments):
        reserve = arguments[-2]
        reserve.copy_(garbage())
        return self._maybe_jittered(x * 2, "backward"), x[0].clone(), x[0].clone(), []

    def _maybe_jittered(self, tensor, phase):
        return planted.jittered(tensor) if self.racy == phase else tensor


@pytest.fixture
def kernels():
    found, library = Kernels(), torch.library.Library("aten", "IMPL")
    with planted.warnings_off():
        library.impl("_cudnn_init_dropout_state", init_dropout_state, "CPU")
        library.impl("_cudnn_rnn", found.forward, "CPU")
        library.impl("_cudnn_rnn_backward", found.backward, "CPU")
    yield found
    library._destroy()


def step(seeded=True):
    """The calls that torch makes for an RNN with dropout."""
    generator = torch.Generator()
    generator.manual_seed(0) if seeded else generator.seed()
    seed = torch.empty((), dtype=torch.long).random_(1 << 40, generator=generator).item()
    state = torch.ops.aten._cudnn_init_dropout_state(0.5, True, seed, dtype=torch.uint8, device="cpu")
    hidden, settings = X[0], (2, 16, 0, 2, False, 0.5, True, False, [], state)
    output, _, _, reserve, buffer = torch.ops.aten._cudnn_rnn(X, [], 4, None, hidden, hidden, *settings)
    given = X, [], 4, buffer, hidden, hidden, output, None, None, None
    gradient = torch.ops.aten._cudnn_rnn_backward(*given, *settings, reserve, [True] * 4)[0]
    return output, gradient


def audit(function):
    """With one round, so that the search cannot make up for what the comparison gets wrong."""
    return detaudit.run(function, runs=2, depth="ops", max_rounds=1)


def test_garbage_in_the_state_and_the_workspaces_is_no_difference(kernels):
    report = audit(step)
    assert report.verdict == "identical" and not report.findings and not report.remarks, report


@pytest.mark.parametrize(("phase", "op"), [("forward", "_cudnn_rnn"), ("backward", "_cudnn_rnn_backward")])
def test_a_race_beside_it_is_blamed_on_its_own_op(kernels, phase, op):
    kernels.racy = phase
    report = detaudit.run(step, runs=2, depth="ops")
    assert brief(report, "cause", "op") == [("kernel", f"aten.{op}")] and report.explained, report


def test_dropout_without_a_seed_is_blamed_on_the_seed_and_not_on_the_kernel(kernels):
    first_round = audit(lambda: step(seeded=False))
    assert first_round.verdict == "diverged" and "kernel" not in [each.cause for each in first_round.findings]
    report = detaudit.run(lambda: step(seeded=False), runs=2, depth="ops")
    assert brief(report, "cause", "line") == [("random-state", line_with(step, ".random_("))], report
