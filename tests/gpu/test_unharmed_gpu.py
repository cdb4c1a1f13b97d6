"""Correct CUDA programs that the recorder must not break, and a process that it must leave as it was."""

import planted
import pytest
import torch
from device_programs import audit, plain, program
from rank_programs import assert_whole_pass
from support import line_with
from torch import nn

import detaudit

pytestmark = pytest.mark.gpu

# Each frees something of CUDA's while an exception is on its way.
UNWINDING = """
    from torch.utils.checkpoint import checkpoint
    x, options = torch.randn(4, 8, device=device), {}

    def sent():
        pinned = torch.ones(4).pin_memory()
        pinned.to(device, non_blocking=True)
        return pinned

    for make in (lambda: x * 2, sent, gpu.current_stream().record_event, gpu.Stream):
        try:
            make(), options["bias"]
        except KeyError:
            print("caught")
    try:
        (x * 2) + next(iter(()))
    except StopIteration:
        print("stopped")
    for size in (1 << 42, 8):
        try:
            print(((x * 2) + x.new_zeros(size)).sum().item())
        except torch.OutOfMemoryError:
            print("retrying")
    layer = nn.Linear(8, 8).to(device)
    checkpoint(lambda x: layer(x).relu(), x, use_reentrant=False).sum().backward()
    if "racy" in sys.argv:
        x = nn.functional.softshrink(x, 0)
    print(layer.weight.grad.tolist(), x.tolist())
"""


def test_an_exception_survives_the_freeing_of_tensors_events_and_streams(tmp_path):
    path = program(tmp_path, UNWINDING)
    assert plain(path, dynamo=True).split()[:6] == [*["caught"] * 4, "stopped", "retrying"]
    assert_whole_pass(audit(path, dynamo=True))
    assert audit(path, "racy", dynamo=True).brief("cause", "line") == [("kernel", line_with(path, "softshrink"))]


def test_torch_never_calls_python_for_memory_or_new_streams(tmp_path):
    """It would do so while it holds locks, for which another thread can be waiting with the GIL."""
    text = """
    import threading
    from torch.cuda import _gpu_trace
    calls = []
    for name, registry in vars(_gpu_trace).items():
        if name.endswith("Callbacks"):
            registry.add_callback(lambda *handles: calls.append(handles))

    def work():
        with gpu.Stream():
            torch.ones(4, device=device).sum().item()

    model = nn.Linear(4, 4).to(device)
    threads = [threading.Thread(target=work) for _ in range(2)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    model(torch.ones(4, device=device)).sum().backward()
    assert not calls
    """
    answer = audit(program(tmp_path, text))
    assert answer.status == 0, answer


def test_an_audit_leaves_nothing_switched_on_or_replaced():
    class Aside(nn.Module):
        def forward(self, x):
            main = torch.cuda.current_stream()
            side.wait_stream(main)
            with side:
                y = x.tanh()
            main.wait_stream(side)
            return y

    def members():
        cuda = torch.cuda
        owners = torch._C, cuda, torch.Stream, torch.Event, cuda.Stream, cuda.Event, cuda.CUDAGraph, torch._C.Future
        return [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]

    side, x = torch.cuda.Stream(), torch.randn(4, device="cuda")
    before = members()
    detaudit.assert_identical(Aside(), x, depth="ops")
    assert all(earlier.items() <= now.items() for earlier, now in zip(before, members(), strict=True))
    with pytest.raises(KeyError):
        (x * 2) + {}["bias"]


FORBIDS_SYNCS = """
    import warnings
    warnings.simplefilter("ignore")
    model = nn.Sequential(nn.Linear(8, 8), planted.Call(lambda x: x + torch.empty_like(x).zero_())).to(device)
    x, index = torch.randn(256, 8, device=device), torch.arange(256, device=device) // int(sys.argv[1])
    gpu.set_sync_debug_mode("error")
    try:
        x.sum().item()
        sys.exit("the check is off")
    except RuntimeError:
        pass
    for _ in range(2):
        pooled = torch.zeros_like(x).index_add_(0, index, model(x))
        pooled.square().sum().backward()
    assert gpu.get_sync_debug_mode() == 2
"""


@pytest.mark.parametrize("flags", [[], ["--atol", "1"], ["--depth", "steps"], ["--forecast", "cuda"]], ids=str)
def test_a_program_that_forbids_synchronising_passes(tmp_path, flags):
    answer = audit(program(tmp_path, FORBIDS_SYNCS.replace("index_add_(0, index,", "add_(")), 1, flags=flags)
    assert answer.status == 0, answer


def test_a_race_is_proved_in_a_program_that_forbids_synchronising(tmp_path):
    path = program(tmp_path, FORBIDS_SYNCS)
    answer = audit(path, 256)
    assert answer.brief("cause", "line") == [("kernel", line_with(path, "index_add_"))], answer
    assert (answer.report["explained"], answer.report["remarks"]) == (True, []), answer


def test_the_fill_of_an_allocation_comes_before_a_write_on_another_stream(tmp_path):
    """The fill is queued behind a sleep, which the write is not."""
    text = """
    import detaudit
    side = gpu.Stream()

    class Buffered(nn.Module):
        def forward(self, x):
            side.wait_stream(gpu.current_stream())
            gpu._sleep(10**8)
            buffer = torch.empty_like(x)
            with gpu.stream(side):
                buffer.copy_(x)
            gpu.current_stream().wait_stream(side)
            return buffer

    report = detaudit.run(Buffered(), torch.randn(8, device=device), loop="forward", depth="ops", runs=2)
    print(report.verdict)
    from detaudit.trace.plan import Depth, Plan, Run
    from detaudit.workloads.child.worker import record
    x, side = torch.randn(8, device=device), gpu.Stream()
    run = Run(plan=Plan(depth=Depth.LAYERS, provoke=True), number=1, folder=".", store=".")
    record(run, lambda recorder: print(Buffered().forward(x).equal(x)))
    """
    assert plain(program(tmp_path, text), late=False).split() == ["identical", "True"]


def test_a_forked_worker_frees_nothing_of_its_parents_collectives(tmp_path):
    """Freeing an event of NCCL's there aborts the worker, or prints a warning from torch 2.14 on."""
    text = """
    import ranks, weakref, torch.distributed as dist

    def main(rank):
        handle = weakref.ref(dist.all_reduce(torch.ones(4, device=device), async_op=True))
        is_kept = handle() is not None
        if not (child := os.fork()):
            os._exit(int(is_kept and handle() is None))
        assert os.waitpid(child, 0)[1] == 0
        print(nn.Linear(4, 4).to(device)(torch.ones(4, device=device)).tolist())

    ranks.launch(main, "cuda")
    """
    answer = audit(program(tmp_path, text), dynamo=True)
    assert answer.status == 0, answer


WARMS_UP = """
    import threading

    def train():
        middle = planted.BackwardKernel() if "racy" in sys.argv else nn.Tanh()
        model = nn.Sequential(nn.Linear(16, 16), middle, nn.Linear(16, 4)).to(device)
        graphed = gpu.make_graphed_callables(model, (torch.randn(8, 16, device=device),))
        output = graphed(torch.randn(8, 16, device=device))
        output.backward(torch.empty_like(output) if "unwritten" in sys.argv else torch.ones_like(output))

    {start}
"""
STARTS = {"main": "train()", "thread": "(thread := threading.Thread(target=train)).start(), thread.join()"}


@pytest.mark.parametrize("start", STARTS.values(), ids=list(STARTS))
def test_torchs_warm_up_from_unwritten_memory_is_no_fault_and_hides_none(tmp_path, start):
    path = program(tmp_path, WARMS_UP.format(start=start))
    clean = audit(path)
    assert clean.status == 0, clean
    for flags in ([], ["--quick"]):
        racy = audit(path, "racy", flags=flags)
        assert racy.brief("cause", "line") == [("kernel", line_with(planted.BackwardKernel, "hardshrink"))], racy
    assert audit(path, "unwritten").brief("cause", "line") == [("uninitialized-memory", line_with(path, "empty_like"))]


@pytest.mark.gpu(count=2)
def test_the_buffers_that_nccl_fills_for_data_parallel_are_not_taken_for_unwritten(tmp_path):
    text = """
    model = nn.DataParallel(nn.Sequential(nn.Linear(16, 16), planted.ForwardKernel()).to(device), [0, 1])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.randn(8, 16, device=device)).square().mean().backward()
        optimizer.step()
    """
    answer = audit(program(tmp_path, text), flags=["--quick"], dynamo=True)
    assert answer.brief("cause", "line") == [("kernel", line_with(planted.ForwardKernel, "softshrink"))], answer


def test_the_report_names_the_device_though_a_child_on_the_cpu_calls_more_modules(tmp_path):
    text = """
    import subprocess
    subprocess.run([sys.executable, "-c", "import torch; torch.nn.Tanh()(torch.ones(4))"], check=True)
    print(torch.ones(4, device=device).sum().item())
    """
    answer = audit(program(tmp_path, text))
    assert answer.report["environment"]["device"] == "cuda:0", answer
