"""A loss scaler overflows by design. Its skipped steps block no pass, and prove nothing either."""

import planted
import pytest
import torch
from torch import nn

import detaudit

X = torch.linspace(-2, 2, 512).view(16, 32)
SKIPPED = 5  # steps, so that the first sound one is not at a power of two


def training(device, middle=nn.Tanh, *, fused=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), middle(), nn.Linear(32, 4)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(device, init_scale=2.0 ** (20 * SKIPPED + 8), backoff_factor=2.0**-20)

    def step(x):
        optimizer.zero_grad()
        scaler.scale(model(x).half().float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def audit(step, device, steps, **options):
    return detaudit.run(step, [X.to(device)], steps=steps, runs=2, **options)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_did_not_overflow_is_needed_for_a_pass_and_is_enough(device, fused):
    skipped, sound = (audit(training(device, fused=fused), device, steps) for steps in (SKIPPED, SKIPPED + 1))
    assert skipped.verdict == "inconclusive" and "audit more `--steps`" in skipped.failure.message
    assert sound.verdict == "identical" and "there is NaN in gradient" in sound.remarks[0]


def test_infinity_hides_as_much_as_nan():
    model = nn.Linear(32, 4)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**20)

    def step(x):
        scaler.scale(model(x.abs() + 1).half().float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    assert "audit more `--steps`" in audit(step, "cpu", 1).failure.message


def test_a_fault_in_backward_shows_after_the_skipped_steps(racy_kernels):
    report = audit(training("cpu", planted.BackwardKernel), "cpu", SKIPPED + 1)
    assert [(finding.module, finding.phase) for finding in report.findings] == [("1", "backward")]


def test_two_sides_need_such_a_step_too():
    verdicts = [
        audit(training("cpu"), "cpu", steps, vary="flags.tf32=true").verdict for steps in (SKIPPED, SKIPPED + 1)
    ]
    assert verdicts == ["inconclusive", "identical"]


@pytest.mark.parametrize(("mends", "verdict"), [(True, "identical"), (False, "inconclusive")])
def test_a_gradient_that_always_has_nan_is_excused_only_by_sound_updates(mends, verdict):
    model = nn.Linear(32, 4)

    def step(x):
        model.zero_grad()
        (model(x).sum() + (model.bias * torch.tensor([torch.nan, 1, 1, 1])).sum()).backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad.nan_to_num() if mends else parameter.grad

    assert audit(step, "cpu", 2).verdict == verdict
