"""`--fix` reports only what a trial has shown."""

import os

import planted
import pytest
import torch
from planted import Call
from torch import nn

import detaudit

X = torch.linspace(-2, 2, 512).view(16, 32)


@pytest.fixture
def kernel():
    """Replace ATen kernels by ones that vary while a condition holds."""
    library = torch.library.Library("aten", "IMPL")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)

    def replace(op, function, varies):
        with planted.warnings_off():
            library.impl(op, lambda *a: planted.jittered(function(*a)) if varies() else function(*a), "CPU")

    yield replace
    library._destroy()
    torch.set_num_threads(threads)


def codes(report):
    return [edit.code for remedy in report.fix_trial.remedies for edit in remedy.edits]


def test_without_fix_the_advice_is_untried(racy_kernels):
    report = detaudit.run(planted.ForwardKernel(), X)
    assert report.fix_trial is None and (report.findings[0].fix.verified, report.findings[0].fix.device) == (
        None,
        "cpu",
    )


def test_the_least_invasive_remedy_that_works_is_reported(kernel):
    kernel("softshrink", lambda x, limit: x * 1, lambda: not torch.are_deterministic_algorithms_enabled())
    report = detaudit.run(nn.Sequential(planted.ForwardKernel(), nn.Linear(32, 4)), X, fix=True)
    assert codes(report) == ["torch.use_deterministic_algorithms(True)"] and report.fix_trial.rejected == ()
    assert report.verdict == "diverged" and report.findings[0].fix.verified
    assert report.fix_trial.values_changed is False and report.fix_trial.slowdown > 0


def test_one_thread_comes_last_and_a_seed_joins_it(kernel):
    kernel("softshrink", lambda x, limit: x * 1, lambda: torch.get_num_threads() > 1)
    report = detaudit.run(nn.Sequential(planted.UnseededNoise(), planted.ForwardKernel()), X, fix=True)
    assert codes(report) == ["np.random.default_rng(0)", "torch.set_num_threads(1)"]
    assert len(report.fix_trial.rejected) == 1 and report.fix_trial.values_changed is True


def test_unwritten_memory_is_cured_by_zeros():
    report = detaudit.run(planted.Unwritten(), X, fix=True)
    assert codes(report) == ["x.new_zeros(x.shape[-1])"] and report.findings[0].fix.verified


def test_only_the_fix_that_works_is_claimed(racy_kernels):
    report = detaudit.run(nn.Sequential(planted.UnseededNoise(), planted.ForwardKernel()), X, fix=True)
    assert report.explained and not report.fix_trial.verified
    assert [finding.fix.verified for finding in report.findings] == [True, False]
    assert report.fix_trial.held == 1 and "other origins held fixed" in report.findings[0].notes[-1]


@pytest.mark.parametrize(
    "function",
    [
        lambda f, x: f.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda f, x: f.interpolate(x, size=(11, 13), mode="bicubic", antialias=True),
        lambda f, x: f.interpolate(x, size=(5, 7), mode="area"),
        lambda f, x: f.interpolate(x[None], scale_factor=2, mode="trilinear", align_corners=True),
        lambda f, x: f.interpolate(x[0], scale_factor=3, mode="linear"),
        lambda f, x: f.grid_sample(x, torch.rand(4, 40, 40, 2) * 2 - 1, align_corners=False),
        lambda f, x: f.adaptive_avg_pool2d(x, (5, 7)),
        lambda f, x: f.adaptive_max_pool2d(x, (23, 23)),
        lambda f, x: f.pad(x, (3, 3, 3, 3), mode="reflect"),
        lambda f, x: f.pad(x, (3, 3, 3, 3), mode="replicate"),
        lambda f, x: f.cross_entropy(x, torch.randint(4, (4, 16, 16))),
    ],
)
def test_each_drop_in_is_clean_under_the_forecast_where_torch_is_at_risk(function):
    x = torch.randn(4, 4, 16, 16)
    for functions, verdict in ((nn.functional, "at_risk"), (detaudit.fixes, "identical")):
        report = detaudit.run(Call(lambda x, f=functions: function(f, x)), x, forecast="cuda", runs=2)
        assert report.verdict == verdict, report


def test_a_finding_with_no_remedy_is_held_while_the_others_are_tried(racy_kernels):
    salted = Call(lambda x: x + sum(os.urandom(4096)) / 4096)  # the planted kernel has its noise from another line
    report = detaudit.run(nn.Sequential(salted, planted.ForwardKernel()), X, fix=True)
    assert not report.fix_trial.verified and [finding.fix.verified for finding in report.findings] == [None, False]
    assert report.fix_trial.rejected
    assert all("with the other origins held" in each for each in report.fix_trial.rejected)


def test_nothing_is_tried_when_no_finding_has_a_remedy():
    report = detaudit.run(Call(planted.jittered), X, fix=True)
    assert not report.fix_trial.verified and report.findings[0].fix.verified is None
    assert "no remedy was tried" in str(report) and "did not help" not in str(report)


@pytest.mark.parametrize(("accumulate", "effect"), [(True, "switches it"), (False, "raise an error")])
def test_advice_follows_the_arguments_of_the_op(kernel, accumulate, effect):
    kernel("put", lambda x, *rest: x + 1, lambda: True)
    index = torch.arange(40_000) % 16
    report = detaudit.run(lambda: torch.ones(16).put(index, torch.randn(40_000), accumulate), runs=2)
    assert effect in report.findings[0].notes[0]


@pytest.mark.parametrize("rows", [16, 40_000])
def test_a_pass_names_a_known_race_that_did_not_show(kernel, rows):
    kernel("put", lambda x, *rest: x + 1, lambda: False)
    index = torch.arange(40_000) % rows
    report = detaudit.run(Call(lambda x: torch.ones(rows).put(index, x)), torch.randn(40_000), loop="forward")
    assert report.verdict == "identical"
    assert any("`put`" in remark and "may vary" in remark for remark in report.remarks) == (rows == 16)


def test_a_race_that_reaches_no_result_is_not_also_said_to_repeat(kernel):
    kernel("put", lambda x, *rest: x + 1, lambda: True)
    index = torch.arange(40_000) % 16
    report = detaudit.run(lambda x: (torch.ones(16).put(index, x), x * 2)[1], torch.randn(40_000), runs=2)
    (remark,) = report.remarks
    assert report.verdict == "identical" and remark.endswith("varied, but that never reached a result")
