"""The hasher on a real CUDA device."""

import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from detaudit.record.values.hashing import launch, plain
from detaudit.record.values.hashing.device import BATCH, Hasher

pytestmark = [pytest.mark.gpu, pytest.mark.late]
CUDA = torch.device("cuda")
SLOW = 50_000_000  # clock cycles: long enough for work on another stream to overtake


def noise(size):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size)).cuda()


def on_cpu(tensors):
    return values(Hasher(torch.device("cpu"), pytest.fail).submit_many([tensor.cpu() for tensor in tensors]))


def values(pending):
    return [item.value() for item in pending]


def without_triton(notice):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "triton", None)
        patch.delitem(sys.modules, "detaudit.record.values.hashing.kernel", raising=False)
        patch.delattr("detaudit.record.values.hashing.kernel", raising=False)
        return Hasher(CUDA, notice)


@pytest.fixture(params=["kernel", "plain"])
def hasher(request):
    if request.param == "plain":
        return without_triton(lambda text: None)
    pytest.importorskip("triton")
    return Hasher(CUDA, pytest.fail)


def test_every_size_and_alignment_matches_the_cpu(hasher):
    data = noise(1 << 21)
    sizes = [*range(1, 18), *(2**power + extra for power in (12, 13, 14, 15, 20) for extra in (-8, -1, 0, 1, 8))]
    tensors = [data[start : start + size] for size in sizes for start in (*range(9), 16)]
    expected = on_cpu(tensors)
    assert values([hasher.submit(tensor) for tensor in tensors]) == expected
    assert values(hasher.submit_many(tensors)) == expected


def test_every_kind_of_tensor_matches_the_cpu(hasher):
    data = noise(960)
    dtypes = [torch.float8_e4m3fn, torch.bfloat16, torch.uint16, torch.float32, torch.uint64, torch.complex128]
    with torch.inference_mode():
        frozen = data + 1
    images = data.float().view(2, 4, 10, 12).contiguous(memory_format=torch.channels_last)
    tensors = [*(data.view(dtype)[1:] for dtype in dtypes), data > 9, data[5], frozen, torch.nn.Parameter(images)]
    assert values(hasher.submit_many(tensors)) == on_cpu(tensors)


def test_the_wide_kernel_passes_its_start_up_check():
    pytest.importorskip("triton")
    assert Hasher(CUDA, pytest.fail)._launcher._wide


@pytest.mark.not_simulated("the compiled hash kernel, whose offsets this is about")
def test_offsets_beyond_32_bits():
    size = 2**32 + 2**20 + 3
    if torch.cuda.mem_get_info()[0] < size + 2**30:
        pytest.skip("needs 5 GiB of free device memory")
    pytest.importorskip("triton")
    fast, slow = Hasher(CUDA, pytest.fail), without_triton(lambda text: None)
    data = torch.zeros(size, dtype=torch.uint8, device=CUDA)
    seen = set()
    for place in (0, 2**31, 2**32, size - 1):
        data[place] = 1
        assert values(fast.submit_many([data, data[1:]])) == values(slow.submit_many([data, data[1:]]))
        seen.add(fast.submit(data).value())
        data[place] = 0
    assert len(seen) == 4


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_only_reading_synchronises_and_in_one_fetch_for_each_stream(hasher, own_waits_show):
    data, side = noise(100), torch.cuda.Stream()
    torch.cuda.synchronize()
    try:
        torch.cuda.set_sync_debug_mode("error")
        pending = hasher.submit_many([data] * (BATCH + 1))
        with torch.cuda.stream(side):
            pending.append(hasher.submit(data))
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            got = values(pending)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert hasher.fetches == 2
    # Each fetch waits for its stream, and then for the copy to the host.
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 4
    assert set(got) == set(on_cpu([data]))


def test_each_hash_is_ordered_on_its_own_stream(hasher):
    tensors = [torch.zeros(1 << 16, device=CUDA) for _ in range(3)]
    expected = on_cpu([tensor + index + 1 for index, tensor in enumerate(tensors)])
    pending = []
    for index, tensor in enumerate(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(SLOW * (3 - index))
            tensor.fill_(index + 1)
            pending.append(hasher.submit(tensor))
            tensor.zero_()
    assert values(pending) == expected


def test_threads_submit_and_read_at_once(hasher):
    tensors = [noise(1000 + index) for index in range(4)]
    expected = on_cpu(tensors)

    def work(tensor):
        with torch.cuda.stream(torch.cuda.Stream()):
            return {value for _ in range(30) for value in values([hasher.submit(tensor) for _ in range(5)])}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, tensors)) == [{value} for value in expected]
    with ThreadPoolExecutor(1) as pool:  # a thread that has never used CUDA has no context yet
        hasher.submit(tensors[0])
        assert pool.submit(hasher.submit, tensors[0]).result().value() == expected[0]


def test_hashing_on_the_autograd_thread(hasher):
    x, pending = torch.ones(100, device=CUDA, requires_grad=True), []
    x.register_hook(lambda gradient: pending.append(hasher.submit(gradient)))
    (x * 3).sum().backward()
    assert values(pending) == on_cpu([x.grad])


@pytest.mark.gpu(count=2)
def test_a_device_that_is_not_the_current_one():
    data = noise(100_000).to("cuda:1")
    assert [Hasher(data.device, pytest.fail).submit(data).value()] == on_cpu([data])
    assert torch.cuda.current_device() == 0


def test_a_freed_storage_raises_and_spares_the_context(hasher):
    data = noise(100)
    view = data[8:]
    data.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        hasher.submit_many([noise(8), view])
    assert [hasher.submit(noise(9)).value()] == on_cpu([noise(9)])


def test_start_up_leaves_the_generators_alone():
    def states():
        return torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist(), random.getstate()

    before = states()
    Hasher(CUDA, lambda text: None).submit(torch.ones(3, device=CUDA)).value()
    assert states() == before


def test_missing_triton_gives_a_notice():
    notices = []
    assert not without_triton(notices.append).uses_kernel
    assert len(notices) == 1
    assert "Triton is not installed" in notices[0]


def test_a_kernel_that_disagrees_is_not_used(monkeypatch):
    pytest.importorskip("triton")
    assert Hasher(CUDA, pytest.fail).uses_kernel
    monkeypatch.setattr(plain, "SHIFTS", (32, 29, 32, 28))
    notices = []
    assert not Hasher(CUDA, notices.append).uses_kernel
    assert "results differ" in notices[0]


@pytest.mark.parametrize("broken", ["_direct", "_ordinary"])
def test_either_way_of_launching_is_enough(monkeypatch, broken):
    pytest.importorskip("triton")
    monkeypatch.setattr(launch, broken, lambda compiled: lambda *arguments: None)
    data = noise(100_000)
    assert [Hasher(CUDA, pytest.fail).submit(data).value()] == on_cpu([data])
