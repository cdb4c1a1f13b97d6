"""Audits of models on CUDA, where backward has its own thread and each wait of the host costs time."""

import threading

import planted
import pytest
import simulation
import torch
from support import brief, line_with
from torch import nn

import detaudit
from detaudit.trace.plan import Depth, Plan, Run
from detaudit.workloads.child.worker import record

pytestmark = [pytest.mark.gpu, pytest.mark.late]


@pytest.fixture
def x(racy_kernels):
    torch.manual_seed(0)
    return torch.randn(16, 32).cuda()


def linear():
    return nn.Linear(32, 32).cuda()


def origins(report):
    return [(row.module, row.phase) for row in report.layers if row.status == "origin"]


@pytest.mark.parametrize(
    "options", [{"depth": "ops"}, {"depth": "steps", "loop": "train", "steps": 6}], ids=["ops", "steps"]
)
def test_a_clean_model_passes_on_the_device(x, options):
    model = nn.Sequential(linear(), nn.Dropout(), nn.ReLU(inplace=True), linear())
    report = detaudit.run(model, x, runs=2, **options)
    assert (report.verdict, report.environment["device"]) == ("identical", "cuda:0"), report
    assert not (report.findings or origins(report) or report.explained)


def assert_backward_kernel(report, module):
    line = line_with(planted.BackwardKernel, "hardshrink")
    assert brief(report, "module", "phase", "cause", "line") == [(module, "backward", "kernel", line)], report
    assert (report.verdict, origins(report), report.explained) == ("diverged", [(module, "backward")], True)


@pytest.mark.parametrize("depth", ["auto", "steps"])
def test_a_backward_fault_keeps_its_module_and_line_on_the_device_thread(x, depth):
    model = nn.Sequential(linear(), planted.BackwardKernel(), linear())
    assert_backward_kernel(detaudit.run(model, x, runs=2, depth=depth), "1")

    threads, output = [], model(x)
    output.register_hook(lambda _: threads.append(threading.get_ident()))
    output.sum().backward()
    assert threads and threads != [threading.get_ident()]


def test_a_backward_fault_on_the_host_keeps_its_module_and_line_behind_a_layer_on_the_device(x):
    model = nn.Sequential(linear(), planted.Call(torch.Tensor.cpu), planted.BackwardKernel(), nn.Linear(32, 4))
    assert_backward_kernel(detaudit.run(model, x, runs=2), "2")


def test_the_devices_own_generator_is_followed(x):
    def unseeded_noise(x):
        torch.seed()
        return x + torch.rand_like(x)

    report = detaudit.run(nn.Sequential(linear(), planted.Call(unseeded_noise)), x, runs=2)
    assert brief(report, "module", "phase", "cause") == [("1", "forward", "random-state")] and report.explained, report


@pytest.mark.only_simulated("count waits")
@pytest.mark.parametrize("depth", list(Depth))
def test_synchronisations_do_not_grow_with_the_ops(x, tmp_path_factory, depth):
    def waits_in(steps):
        def work(recorder):
            recorder.watch(model, (), {})
            for _ in range(steps):
                model(x).square().mean().backward()

        model, folder = nn.Sequential(linear(), nn.Tanh(), linear()), str(tmp_path_factory.mktemp("run"))
        before = simulation.waits()
        record(Run(plan=Plan(depth=depth), folder=folder, store=folder), work)
        return simulation.waits() - before

    kernel_checks = 2  # Each of the two hash kernels is tried as the run starts.
    peaks = 4  # The least and the most of the outputs and of the gradients are read as it ends.
    fetch = 2  # One is for the stream, and one for the copy of the hashes.
    assert 1 <= waits_in(6) == waits_in(1) <= kernel_checks + peaks + fetch
