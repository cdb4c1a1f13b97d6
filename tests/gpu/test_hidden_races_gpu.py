"""Faults on CUDA that are easy to pass or to misname, each beside its clean twin."""

import pytest
import rank_programs
import torch
from device_programs import audit, program
from rank_programs import assert_proven, assert_whole_pass
from support import brief, line_with
from torch import nn

import detaudit

pytestmark = [pytest.mark.gpu, pytest.mark.late]


class Aside(nn.Module):
    """Every run gets the same block for `aside`, which therefore holds the right values before it is written."""

    def __init__(self, waits):
        super().__init__()
        self.side, self.waits = torch.cuda.Stream(), waits

    def on_side(self, x):
        with self.side:
            return x.tanh()

    def forward(self, x):
        self.side.wait_stream(torch.cuda.current_stream())
        aside = self.on_side(x)
        if self.waits:
            torch.cuda.current_stream().wait_stream(self.side)
        doubled = aside * 2
        torch.cuda.synchronize()
        return doubled


class AsideByAccelerator(Aside):
    def on_side(self, x):
        main = torch.accelerator.current_stream()
        torch.accelerator.set_stream(self.side)
        aside = x.tanh()
        torch.accelerator.set_stream(main)
        return aside


class Offloads(nn.Module):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def forward(self, x):
        copy = x.tanh().to("cpu", non_blocking=not self.waits)
        doubled = copy * 2
        torch.cuda.synchronize()
        return doubled


@pytest.mark.parametrize("kind", [Aside, AsideByAccelerator, Offloads])
def test_a_models_missing_wait_is_found_though_its_memory_holds_the_last_runs_values(kind):
    x = torch.randn(64, device="cuda")
    racy, steady = (detaudit.run(kind(waits), x, loop="forward", runs=2) for waits in (False, True))
    assert brief(racy, "cause", "line") == [("stream-race", line_with(kind.forward, "doubled ="))], racy
    assert racy.explained
    assert (steady.verdict, steady.remarks) == ("identical", ()), steady


@pytest.mark.gpu(count=2)
def test_a_wait_for_the_wrong_device_is_a_fault_whose_fix_names_the_right_one(tmp_path):
    text = """
    copy = torch.randn(8, device="cuda:1").to("cpu", non_blocking=True)
    gpu.synchronize(1 if "steady" in sys.argv else 0)
    print(copy.abs().tolist())
    """
    path = program(tmp_path, text)
    answer = audit(path, flags=["--fix"])
    assert_proven(answer, [("stream-race", line_with(path, "copy.abs"))], "cause", "line")
    fix = answer.findings[0]["fix"]
    assert fix["verified"] and [edit["code"] for edit in fix["edits"]] == ["torch.cuda.synchronize(1)"]
    assert_whole_pass(audit(path, "steady"))


@pytest.mark.parametrize("variables", [{}, {"CUDA_MODULE_LOADING": "LAZY"}], ids=["unset", "lazy"])
def test_the_loading_of_a_kernel_ends_no_delay_even_beside_another_fault(tmp_path, variables):
    text = """
    import ctypes
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p

    def load_kernel():
        '''Waits as CUDA may at a kernel's first launch, where nothing in Python shows it.'''
        if getenv(b"CUDA_MODULE_LOADING") != b"EAGER":
            torch._C._CudaStreamBase.synchronize(side)

    x, side = torch.randn(8, device=device), gpu.Stream()
    side.wait_stream(gpu.current_stream())
    with side:
        y = x.tanh()
    load_kernel()
    print((y * 2).tolist())
    print(os.environ.get("CUDA_MODULE_LOADING"))
    print(nn.functional.softshrink(torch.randn(64), 0).tolist())
    """
    path = program(tmp_path, text)
    expected = [("stream-race", line_with(path, "y * 2")), ("kernel", line_with(path, "softshrink"))]
    assert_proven(audit(path, **variables), expected, "cause", "line")


def test_a_wait_that_cannot_be_seen_is_no_fault(tmp_path):
    text = """
    copy = torch.randn(8, device=device).to("cpu", non_blocking=True)
    torch._C._CudaStreamBase.synchronize(gpu.current_stream())  # as an extension would in C++
    print(copy.abs().tolist())
    """
    answer = audit(program(tmp_path, text))
    (remark,) = answer.report["remarks"]
    assert answer.status == 0 and remark.endswith("was done in time even when it was delayed"), answer


def test_a_graph_that_draws_from_an_unseeded_generator_of_its_own_has_no_racy_kernel(tmp_path):
    text = """
    own, graph = torch.Generator(device), gpu.CUDAGraph()
    own.manual_seed(1) if "steady" in sys.argv else own.seed()
    graph.register_generator_state(own)
    with gpu.graph(graph):
        noise = torch.rand(8, device=device)
        noise += torch.randn(8, device=device, generator=own)
    for _ in range(2):
        graph.replay()
        print(noise.tolist())
    """
    path = program(tmp_path, text)
    assert_proven(audit(path), [("random-state", line_with(path, "generator=own"))], "cause", "line")
    assert_whole_pass(audit(path, "steady"))


HOOKS = """
    def main(rank):
        model, futures = nn.Linear(16, 16).to(device), []

        def average(parameter):
            summing = dist.all_reduce(parameter.grad, async_op=True).get_future()
            futures.append(summing.then(lambda done: done.value()[0].div_(2)))

        model.weight.register_post_accumulate_grad_hook(average)
        model(torch.randn(8, 16, device=device)).square().sum().backward()
        if not faults:
            torch.futures.wait_all(futures)
        norm = model.weight.grad.norm()
        copy = norm.to("cpu", non_blocking=True)
        dist.barrier()  # it has the host wait
        print(copy.abs().item())
"""


def test_a_future_of_the_programs_own_needs_its_wait_unlike_those_of_ddp(tmp_path):
    path, answer = rank_programs.audit(tmp_path, HOOKS, "cuda", "racy")
    assert ("stream-race", line_with(path, "norm = ")) in answer.brief("cause", "line"), answer
    _, steady = rank_programs.audit(tmp_path, HOOKS, "cuda")
    assert (steady.status, steady.report["remarks"]) == (0, []), steady


RELAYS = """
    def main(rank):
        x = torch.full((8,), float(rank), device=device)
        if rank == 0:
            dist.send(torch.randn(8, device=device), 1)
        elif rank == 1:
            receiving = dist.irecv(x, 0)
            if not faults:
                receiving.wait()
            sending = dist.isend(x, 2)
            receiving.wait()
            sending.wait()
        else:
            dist.recv(x, 1)
            print(x.tolist())
    ranks.count = lambda device: 3
"""


@pytest.mark.gpu(count=3)
def test_a_send_does_not_wait_for_a_receive_from_another_peer(tmp_path):
    path, answer = rank_programs.audit(tmp_path, RELAYS, "cuda", "racy")
    assert_proven(answer, [("stream-race", line_with(path, "sending ="))], "cause", "line")
    assert_whole_pass(rank_programs.audit(tmp_path, RELAYS, "cuda")[1])
