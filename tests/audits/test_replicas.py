"""DataParallel's replicas, and other threads that build a graph, keep their layers' names and lines."""

import itertools
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import planted
import pytest
import replicas
import torch
import torch.nn.functional as F
from device_programs import audit, plain, program
from planted import Call
from replicas import parallel
from support import brief, line_with, script
from torch import nn

import detaudit
from detaudit.record.process import process


@pytest.fixture
def x(device, racy_kernels, one_thread):
    torch.manual_seed(0)
    with replicas.on_cpu() as undo:
        if device == "cuda":
            undo.close()
        yield torch.randn(4, 32, device=device)


def is_first_of_its_round():
    return process._current[-1].log.run.number == 0


def net(pool):
    return nn.Sequential(OrderedDict(body=nn.Linear(32, 32), pool=pool, act=nn.ReLU(True), head=nn.Linear(32, 32)))


@pytest.mark.parametrize("depth", ["auto", "ops"])
def test_a_clean_model_passes(x, device, depth):
    report = detaudit.run(parallel(net(nn.BatchNorm1d(32)), device), x, runs=2, depth=depth)
    assert report.verdict == "identical" and report.coverage.module_calls == 2 * 5 + 1, report
    assert all(each.startswith("hash order") for each in report.coverage.not_compared)


@pytest.mark.parametrize(
    ("fault", "phase", "cause", "line"),
    [
        (planted.ForwardKernel, "forward", "kernel", "softshrink"),
        (planted.BackwardKernel, "backward", "kernel", "hardshrink"),
        (planted.UnseededNoise, "forward", "random-state", "default_rng"),
        (planted.ForwardExtension, "forward", "extension", "def forward"),
        (planted.BackwardExtension, "backward", "extension", "apply"),
    ],
)
def test_a_fault_in_a_replica_is_named_with_its_layer_and_line(x, device, fault, phase, cause, line):
    report = detaudit.run(parallel(net(fault()), device), x, runs=2)
    expected = "module.pool", phase, cause, line_with(fault, line)
    assert brief(report, "module", "phase", "cause", "line") == [expected] and report.explained, report
    assert [(row.module, row.phase) for row in report.layers if row.status == "origin"] == [expected[:2]]


def test_faults_around_the_replicas_stay_outside_them(x, device):
    model = nn.Sequential(planted.ForwardKernel(), parallel(net(nn.Softplus()), device), planted.BackwardKernel())
    report = detaudit.run(model, x, runs=2)
    assert sorted(brief(report, "module", "phase")) == [("0", "forward"), ("2", "backward")] and report.explained, (
        report
    )


class Penalised(nn.Module):
    """Leaves a penalty in a list that all replicas share, so that no output leads to its nodes."""

    def __init__(self):
        super().__init__()
        self.penalties = []

    def forward(self, x):
        self.penalties.append(F.hardshrink(x, 0).square())
        return x.sin()


def test_a_node_that_leaves_a_replica_by_a_side_door_keeps_its_line(x, device):
    model = parallel(net(Penalised()), device)

    def step(x):
        model.module.pool.penalties.clear()
        model(x)
        torch.add(*model.module.pool.penalties).sum().backward()

    report = detaudit.run(step, x, runs=2)
    assert brief(report, "module", "line") == [("module.pool", line_with(Penalised, "hardshrink"))], report


def test_a_node_of_the_main_thread_is_not_taken_for_a_replicas_with_its_number(x, device):
    def step(x):
        shared[:] = [F.hardshrink(x.requires_grad_()[:2], 0)]
        model(x).square().sum().backward()

    def in_new_thread():  # where the numbers start from zero, as the replicas' do
        return detaudit.run(step, x, runs=2, depth="ops")

    shared = []
    model = parallel(net(Call(lambda x: x.tanh() * shared[0])), device)
    with ThreadPoolExecutor(1) as pool:
        report = pool.submit(in_new_thread).result()
    assert brief(report, "module", "line") == [(None, line_with(step, "hardshrink"))], report


@pytest.mark.parametrize("backward_in_thread", [False, True])
def test_a_graph_that_crosses_threads_keeps_its_lines(x, backward_in_thread):
    def step(x):
        with ThreadPoolExecutor(1) as pool:
            if backward_in_thread:
                pool.submit(torch.Tensor.backward, faulty(x).square().sum()).result()
            else:
                pool.submit(faulty, x).result().square().sum().backward()

    def faulty(x):
        return F.hardshrink(x.requires_grad_().tanh(), 0)

    report = detaudit.run(step, x, runs=2)
    assert brief(report, "phase", "line") == [("backward", line_with(faulty, "hardshrink"))], report


def test_backward_passes_that_overlap_each_keep_their_gradients(x):
    """One thread's pass starts and ends while the other's is half done."""

    def step(x):
        first, second = (x.clone().requires_grad_() for _ in range(2))
        inner = threading.Thread(target=lambda: second.cpu().sin().sum().backward())
        paused = torch.ones(1, requires_grad=True).tanh()
        paused.register_hook(lambda _: (inner.start(), inner.join())[0])
        (F.hardshrink(first, 0) * paused.item() + paused.to(x.device)).square().sum().backward()

    report = detaudit.run(step, x, runs=2, depth="ops")
    assert brief(report, "phase", "line") == [("backward", line_with(step, "hardshrink"))], report


def test_replicas_that_share_a_generator_are_told_so(x, device, monkeypatch):
    """On one device they draw in any order. Here later runs have another, unless they are made to take turns."""
    may_draw, join = threading.Event(), threading.Thread.join

    def taking_turns(thread, timeout=None):
        if timeout:
            may_draw.set()
        join(thread)

    def dropout(half):
        if bool(half[0, 0] == x[0, 0]) == is_first_of_its_round():
            may_draw.wait()
        half = F.dropout(half)
        may_draw.set()
        return half

    monkeypatch.setattr(threading.Thread, "join", taking_turns)
    model = parallel(Call(dropout), device)
    model.register_forward_hook(lambda *_: may_draw.clear())
    report = detaudit.run(model, x, runs=2, loop="forward")
    assert brief(report, "module", "cause", "line") == [("module", "random-state", line_with(dropout, "F.dropout"))]
    assert report.explained


def test_an_unseeded_generator_is_held_whichever_replica_makes_its_own_first(x, device):
    calls, both = itertools.count(), threading.Barrier(2, timeout=60)

    def noisy(half):
        first = bool(half[0, 0] == x[0, 0]) == bool(next(calls) // 2 % 2)
        for late in (False, True):
            if late != first:
                noise = np.random.default_rng().normal(size=half.shape)
            both.wait()
        return half + torch.from_numpy(noise).to(half)

    report = detaudit.run(parallel(Call(noisy), device), x, runs=2, loop="forward")
    assert brief(report, "cause", "line") == [("random-state", line_with(noisy, "default_rng"))] and report.explained


PROGRAM = """
    import replicas, threading
    device = sys.argv[1]
    undo = replicas.on_cpu() if device == "cpu" else None
    torch.manual_seed(0)
    generators, both = [torch.Generator(device).manual_seed(seed) for seed in (1, 2)], threading.Barrier(2)

    class Noise(nn.Module):  # as on two devices, each replica has a generator, and either may draw first
        def forward(self, x):
            for late in (False, True):
                if late == (len(x) == second):
                    noise = torch.rand(x.shape, generator=generators[len(x) - 1], device=device)
                both.wait()
            return x * noise

    model = replicas.parallel(nn.Sequential(nn.Linear(32, 32), Noise(), nn.Linear(32, 4)), device)
    for batch in torch.randn(12, 3, 32, device=device):
        second = random.SystemRandom().choice([1, 2])
        print(time.perf_counter(), flush=True)
        model(batch).square().mean().backward()
"""


def test_a_clean_script_passes_with_one_step_for_all_replicas(tmp_path, device):
    flags = "--step-on", "forward", "--steps", "10"
    _, answer = script(tmp_path, PROGRAM, device, flags=flags, preloaded=True)
    assert answer.status == 0 and answer.report["coverage"]["module_calls"] == 10 * (1 + 2 * 4), answer


TWO_PASSES = """
    import threading
    from detaudit.trace.plan import Plan, Run
    from detaudit.workloads.child.worker import record
    begun, done = threading.Event(), threading.Event()

    def backward(on_host, on_device):
        inner = torch.ones(2).to(device).requires_grad_().sin()
        inner.register_hook(lambda _: on_device() and None)
        outer = inner.cpu().sin()
        outer.register_hook(lambda _: on_host() and None)
        outer.sum().backward()

    def work(recorder):
        def look():
            seen.append((threading.get_ident() not in log.threads, log.thread().root.number))

        log, seen = recorder._log, []
        other = threading.Thread(target=backward, args=(lambda: (begun.set(), done.wait()), look))
        backward(lambda: (other.start(), begun.wait()), look)
        done.set()
        other.join()
        print(seen)

    record(Run(plan=Plan(), folder=".", store="."), work)
"""


@pytest.mark.gpu
@pytest.mark.needs("state for each backward pass")
def test_a_device_thread_works_in_the_state_of_the_thread_whose_pass_it_is(tmp_path):
    assert plain(program(tmp_path, TWO_PASSES)) == "[(True, 0), (True, 1)]\n"


ON_STREAMS = """
    import replicas, threading
    sides, both = {rows: gpu.Stream() for rows in (1, 2)}, threading.Barrier(2, timeout=60)
    counter = os.open("launches", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(counter, b".")
    launch = os.fstat(counter).st_size

    class Aside(nn.Module):
        def forward(self, x):
            side, scale = sides[len(x)], torch.zeros_like(x)
            side.wait_stream(gpu.current_stream())
            for late in (False, True):  # which replica comes first changes from run to run
                if late == (len(x) == 1 + launch % 2):
                    with gpu.stream(side), torch.no_grad():
                        scale.copy_(x)
                both.wait()
            if "faulty" not in sys.argv or len(x) == 1:
                gpu.current_stream().wait_stream(side)
            return x * scale

    last = planted.BackwardKernel() if "faulty" in sys.argv else nn.Tanh()
    model = replicas.parallel(nn.Sequential(nn.Linear(32, 32), Aside(), last).to(device), device)
    for batch in torch.randn(2, 3, 32).to(device):
        model(batch).square().mean().backward()
"""


@pytest.mark.gpu
@pytest.mark.late
def test_replicas_that_wait_for_their_own_streams_pass(tmp_path):
    answer = audit(program(tmp_path, ON_STREAMS))
    assert (answer.status, answer.report["remarks"], answer.report["coverage"]["not_compared"]) == (0, [], []), answer


@pytest.mark.gpu
@pytest.mark.late
def test_one_replicas_missing_wait_and_a_fault_on_the_backward_thread_keep_their_layers(tmp_path):
    answer = audit(path := program(tmp_path, ON_STREAMS), "faulty")
    assert sorted(answer.brief("module", "phase", "cause", "line")) == [
        ("module.1", "forward", "stream-race", line_with(path, "x * scale")),
        ("module.2", "backward", "kernel", line_with(planted.BackwardKernel, "hardshrink")),
    ], answer
    assert answer.report["explained"], answer
