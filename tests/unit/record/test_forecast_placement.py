"""The forecast judges what would run on the GPU, and leaves alone what a program keeps on the CPU."""

import planted
import pytest
import torch
from planted import Call
from torch import nn

import detaudit

X = torch.linspace(-2, 2, 1000).view(500, 2).exp()
INDEX = torch.arange(500) % 4


def summed(values):
    return torch.zeros_like(values[:4]).index_add(0, INDEX, values)


def resized(values):
    return nn.functional.interpolate(values.view(1, 1, 25, 40), scale_factor=2, mode="bilinear")


def loaded(values):
    loader = torch.utils.data.DataLoader([values.detach()], collate_fn=lambda rows: summed(rows[0]))
    return next(iter(loader)) + values[:4]


def moved_back(values):
    layer, values = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).cpu(), values.cpu()
    if torch.cuda.is_available():
        layer, values = layer.cuda(), values.cuda()
    return summed(layer(values))


def predicted(function):
    report = detaudit.run(Call(function), X, forecast="cuda", runs=2)
    return [finding.op for finding in report.findings]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: summed(x.cpu()),
        lambda x: summed(x.cpu().double()[:, :1] * 3),
        lambda x: summed(x.cuda().to("cpu")),
        lambda x: resized(x.cpu() * 2).cuda(),
        loaded,
    ],
)
def test_work_on_the_cpu_is_not_judged(function):
    assert predicted(function) == []


@pytest.mark.parametrize(
    "function",
    [
        summed,
        lambda x: (x.cpu(), summed(x)),
        lambda x: summed(x.cpu().cuda()),
        lambda x: summed(x.cpu().to(x.device)),
        lambda x: summed(x.cpu().to(x)),
        lambda x: summed(x.cpu().type_as(x)),
        lambda x: summed(torch.as_tensor(x.cpu(), device=x.device)),
        lambda x: summed(torch.zeros_like(x).copy_(x.cpu())),
        lambda x: summed(x * x.sum().cpu()),
        lambda x: summed(x[torch.arange(500).cpu()]),
        lambda x: summed(x.to("cpu")),
        moved_back,
    ],
)
def test_work_on_the_gpu_is_still_judged(function):
    assert predicted(function) == ["aten.index_add"]


def test_a_gradient_that_comes_back_from_the_cpu_is_judged_again():
    assert predicted(lambda x: resized(x).cpu() * 2) == ["aten.upsample_bilinear2d_backward"]


def test_the_runs_that_are_judged_see_no_copy():
    def scribbles(x):
        out = x * 1
        planted.scribble(out.cpu())
        return out

    assert detaudit.run(scribbles, X, forecast="cuda", runs=2).verdict == "diverged"


def test_fix_says_why_it_tries_nothing_for_a_prediction():
    report = detaudit.run(Call(summed), X, forecast="cuda", runs=2, fix=True)
    assert report.fix_trial is None and any("no remedy was tried" in remark for remark in report.remarks)
