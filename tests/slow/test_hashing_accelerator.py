"""The hasher on the Python accelerator, and that accelerator itself. One subprocess runs every scenario."""

import copy
import io
import json
import subprocess
import sys
import threading

import pytest
import torch
from support import environment
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from detaudit.record.values.hashing.device import BATCH, Hasher

pytestmark = pytest.mark.needs("accelerator")


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.head = nn.Sequential(nn.Flatten(), nn.LayerNorm(12), nn.Dropout(dropout), nn.Linear(12, 4))

    def forward(self, x):
        return self.head(self.body(x))[torch.tensor([2, 0, 0], device=x.device)]


class HashOutputs(TorchDispatchMode):
    def __init__(self, hasher):
        super().__init__()
        self.hasher, self.pending, self.threads = hasher, [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.threads[str(func)] = threading.get_ident()
        if isinstance(result, torch.Tensor) and result.device == self.hasher.device and result.numel():
            self.pending.append(self.hasher.submit(result.contiguous()))
        return result


def train(device, dropout=0.0):
    torch.manual_seed(0)
    model, x = Net(dropout).to(device), torch.randn(3, 2, 6, 6).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), torch.arange(3, device=device)).backward()
        optimizer.step()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def observe():
    import accelerator

    device = accelerator.install(hash_kernel=False)

    def syncs(action):
        before = accelerator.counts.syncs
        action()
        return accelerator.counts.syncs - before

    seen = {"trains_like_cpu": torch.allclose(train(device).cpu(), train("cpu"), atol=1e-5)}
    x = torch.arange(6.0).to(device)
    seen["reads"] = [syncs(read) for read in (x.cpu, x.tolist, x[0].item, x.nonzero, lambda: x.equal(x), x.exp)]
    seen["copies"] = [copy.deepcopy(x).tolist()]
    torch.save(x, file := io.BytesIO())
    seen["copies"].append(torch.load(io.BytesIO(file.getvalue())).tolist())

    host_state, device_state = torch.get_rng_state(), torch.toy.get_rng_state()
    nn.functional.dropout(x)
    seen["generators_moved"] = [
        not host_state.equal(torch.get_rng_state()),
        not device_state.equal(torch.toy.get_rng_state()),
    ]

    notices = []
    hasher = Hasher(device, notices.append)
    mode, weights = HashOutputs(hasher), []
    with mode:
        seen["syncs_while_recording"] = syncs(lambda: weights.append(train(device, 0.5)))
    seen["syncs_while_recording"] -= syncs(lambda: train(device, 0.5))  # its own copies to the device wait too
    seen["syncs_to_read"] = syncs(lambda: [pending.value() for pending in mode.pending])
    seen["hashes"], seen["fetches"], seen["notices"] = len(mode.pending), hasher.fetches, notices
    seen["undisturbed"] = weights[0].equal(train(device, 0.5))
    seen["backward_thread_differs"] = mode.threads["aten.convolution_backward.default"] != threading.get_ident()

    def samples(place):
        data = torch.arange(240).to(place)
        with torch.inference_mode():
            frozen = data + 1
        images = data.float().view(2, 4, 5, 6).contiguous(memory_format=torch.channels_last)
        return [data[3], data.byte()[1:12], data > 7, data.cfloat(), images, nn.Parameter(data.half()), frozen]

    for name, place in (("device", device), ("cpu", torch.device("cpu"))):
        seen[name] = [pending.value() for pending in Hasher(place, notices.append).submit_many(samples(place))]

    early = hasher.submit(x)
    hasher._filling[torch.toy.current_stream()].used = BATCH  # as if that many had been submitted
    late = hasher.submit(x)
    seen["syncs_for_two_buffers"] = syncs(lambda: (late.value(), early.value()))
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    variables = environment(tmp_path_factory.mktemp("accelerator"))
    done = subprocess.run([sys.executable, __file__], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_accelerator_computes_what_the_cpu_does(seen):
    assert seen["trains_like_cpu"]
    assert seen["copies"] == [[0, 1, 2, 3, 4, 5]] * 2


def test_the_accelerator_counts_each_read_and_nothing_else(seen):
    assert seen["reads"] == [1, 1, 1, 1, 1, 0]


def test_the_accelerator_has_its_own_thread_and_generator(seen):
    assert seen["backward_thread_differs"]
    assert seen["generators_moved"] == [False, True]


def test_hashing_every_op_of_a_training_run_synchronises_once(seen):
    assert seen["hashes"] > 100
    assert (seen["syncs_while_recording"], seen["syncs_to_read"], seen["fetches"]) == (0, 1, 1)
    assert seen["syncs_for_two_buffers"] == 1


def test_hashing_leaves_the_run_as_it_was(seen):
    assert seen["undisturbed"]
    assert seen["notices"] == []


def test_hashes_equal_those_on_the_cpu(seen):
    assert seen["device"] == seen["cpu"]
    assert len(set(seen["device"])) == 7


if __name__ == "__main__":
    print(json.dumps(observe()))
