"""What other tests rely on in the simulated runtime. Those that are not marked otherwise must hold on a GPU too."""

import pytest
import simulation
import torch
import torch.nn.functional as F
from device_programs import plain, program
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.late]


@pytest.mark.only_simulated("count waits")
def test_each_read_counts_as_a_wait_and_nothing_else_does():
    def waits_in(action):
        x = torch.arange(6.0, device="cuda")
        before = simulation.waits()
        action(x)
        return simulation.waits() - before

    reads = torch.Tensor.cpu, torch.Tensor.tolist, lambda x: x[0].item(), torch.nonzero, lambda x: x.equal(x + 1)
    assert [waits_in(read) for read in reads] == [1] * len(reads)
    assert waits_in(torch.exp) == waits_in(lambda x: x.to("cpu", non_blocking=True)) == 0


@pytest.mark.only_simulated("decide when work runs")
def test_late_work_runs_only_once_something_waits_for_it(tmp_path):
    text = """
    host = torch.zeros(1).pin_memory()
    host.copy_(torch.ones(1, device=device), non_blocking=True)
    print(host.item())
    gpu.synchronize()
    print(host.item())
    """
    path = program(tmp_path, text)
    assert plain(path, late=False).split() == ["1.0", "1.0"]
    assert plain(path, late=True).split() == ["0.0", "1.0"]


@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_drops_the_same_weights_forward_and_backward(backend):
    """With equal scores and the identity for values, the output is the mask, and so is the values' gradient."""
    identity = torch.eye(64, device="cuda", dtype=torch.float16).expand(1, 1, 64, 64)
    zeros = torch.zeros_like(identity)

    def mask():
        values = identity.clone().requires_grad_()
        with sdpa_kernel(getattr(SDPBackend, backend)):
            output = F.scaled_dot_product_attention(zeros, zeros, values, dropout_p=0.5)
        output.backward(identity)
        assert (values.grad.mT > 0).equal(output > 0)
        return output > 0

    torch.manual_seed(0)
    first, second = mask(), mask()
    torch.manual_seed(0)
    assert first.equal(mask()) and not first.equal(second)
    assert 0.4 < first.float().mean() < 0.6


def inverse_with_gradient(x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(torch.linalg.inv(x).sum(), x)[0]


ROUTES = {
    "an index on the host": lambda x: x[torch.tensor([2, 0, 0])],
    "a kernel that is compiled at its first use": lambda x: x.prod(0),
    "a solver": torch.linalg.inv,
    "a solver for batches": lambda x: torch.linalg.inv(x.expand(32, 3, 3)),
    "a solver in backward": inverse_with_gradient,
    "cuDNN": lambda x: F.conv2d(x[None, None], x[None, None], padding=1),
    "a Fourier transform": torch.fft.rfft,
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_to_a_kernel_gives_the_values_of_the_cpu(route):
    x = torch.tensor([[3.0, 1, 0.5], [1, 4, 2], [0.25, 2, 5]], dtype=torch.float64)
    torch.testing.assert_close(ROUTES[route](x.cuda()).cpu(), ROUTES[route](x))


def test_a_draw_on_the_device_moves_only_its_own_generator():
    x = torch.ones(6, device="cuda")
    host_state, device_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    F.dropout(x)
    assert host_state.equal(torch.get_rng_state())
    assert not device_state.equal(torch.cuda.get_rng_state())


@pytest.mark.gpu(count=3)
def test_values_travel_through_every_device():
    x = torch.zeros(4)
    for index in range(torch.cuda.device_count()):
        x = x.to(index, non_blocking=True) + 1
        assert x.device.index == index
    assert x.tolist() == [torch.cuda.device_count()] * 4
