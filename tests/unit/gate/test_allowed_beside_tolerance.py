"""An allowed origin and a tolerance may each excuse a part of what differs."""

import pytest
import torch
import torch.nn.functional as F
from planted import Call
from torch import nn

import detaudit


def add_noise(x):
    generator = torch.Generator()
    generator.seed()
    return x + torch.rand(x.shape, generator=generator)


@pytest.mark.parametrize(("atol", "verdict"), [(1e-3, "tolerated"), (1e-12, "diverged")])
def test_what_is_left_once_allowed_origins_are_held_is_judged_by_the_tolerance(racy_kernels, atol, verdict):
    model = nn.Sequential(Call(lambda x: F.softshrink(x, 0)), Call(add_noise))
    allow = [{"module": "1", "reason": "meant"}]
    report = detaudit.run(model, torch.linspace(1, 2, 256), loop="forward", allow=allow, atol=atol, fresh=False)
    assert report.verdict == verdict, report
    assert {finding.module: finding.allowed for finding in report.findings} == {"0": False, "1": True}
