"""The hasher on every op of a training run on CUDA."""

import threading

import pytest
import simulation
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from detaudit.record.values.hashing.device import BATCH, Hasher

pytestmark = [pytest.mark.gpu, pytest.mark.late]
CUDA = torch.device("cuda")
WAITS_OF_A_FETCH = 2  # One is for the stream, and one for the copy to the host.


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.head = nn.Sequential(nn.Flatten(), nn.LayerNorm(12), nn.Dropout(0.5), nn.Linear(12, 4))

    def forward(self, x):
        return self.head(self.body(x))[torch.tensor([2, 0, 0], device=x.device)]


class HashOutputs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.hasher = Hasher(CUDA, pytest.fail)
        self.pending, self.threads = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.threads[str(func)] = threading.get_ident()
        if isinstance(result, torch.Tensor) and result.is_cuda and result.numel():
            self.pending.append(self.hasher.submit(result.contiguous()))
        return result


@pytest.fixture(params=["kernel", "plain"])
def mode(request):
    mode = HashOutputs()
    if request.param == "plain":
        mode.hasher._launcher = None
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, benchmark=False):
        yield mode


def train():
    torch.manual_seed(0)
    model, x = Net().cuda(), torch.randn(3, 2, 6, 6).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), torch.arange(3, device=CUDA)).backward()
        optimizer.step()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def waits_in(action):
    before = simulation.waits()
    action()
    return simulation.waits() - before


def test_hashing_leaves_the_run_as_it_was_and_is_fetched_at_once(mode):
    with mode:
        weights = train()
    assert weights.equal(train())
    assert mode.threads["aten.convolution_backward.default"] != threading.get_ident()
    values = [pending.value() for pending in mode.pending]
    assert len(values) > 100 and mode.hasher.fetches == 1


@pytest.mark.only_simulated("count waits")
def test_hashing_every_op_of_a_training_run_waits_only_to_fetch(mode):
    train()  # A first run also sets up libraries.
    with mode:
        while_hashing = waits_in(train)
    assert while_hashing == waits_in(train)  # The run's own copies to the device wait too.
    assert waits_in(lambda: [pending.value() for pending in mode.pending]) == WAITS_OF_A_FETCH


@pytest.mark.only_simulated("count waits")
def test_two_buffers_of_one_stream_are_read_in_one_fetch(mode):
    hasher, x = mode.hasher, torch.arange(6.0, device=CUDA)
    early = hasher.submit(x)
    early.batch.used = BATCH  # It is as if that many had been submitted.
    late = hasher.submit(x)
    assert late.batch is not early.batch
    assert waits_in(lambda: (late.value(), early.value())) == WAITS_OF_A_FETCH


def test_hashes_equal_those_on_the_cpu(mode):
    def hashes(hasher):
        data = torch.arange(240).to(hasher.device)
        with torch.inference_mode():
            frozen = data + 1
        images = data.float().view(2, 4, 5, 6).contiguous(memory_format=torch.channels_last)
        samples = [data[3], data.byte()[1:12], data > 7, data.cfloat(), images, nn.Parameter(data.half()), frozen]
        return [pending.value() for pending in hasher.submit_many(samples)]

    on_device = hashes(mode.hasher)
    assert on_device == hashes(Hasher(torch.device("cpu"), pytest.fail))
    assert len(set(on_device)) == 7
