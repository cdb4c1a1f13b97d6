"""What the device hash must tell apart, and how the hasher queues it. The plain version runs here, on the CPU."""

import gc
import itertools
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from detaudit.record.values.fingerprints import Combined
from detaudit.record.values.hashing import device, plain, postponed
from detaudit.record.values.hashing.device import Hasher
from detaudit.trace.writer import encode_events

MASK = 2**64 - 1
DTYPES = [
    dtype
    for dtype in sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
    if not str(dtype).startswith("torch.q")  # quantized tensors cannot be viewed as bytes
]
some_bytes = st.binary(min_size=1, max_size=200)
some_floats = st.lists(st.floats(width=32), min_size=2, max_size=50)
quick = settings(deadline=None, derandomize=True, database=None, max_examples=60)


def new_hasher():
    return Hasher(torch.device("cpu"), pytest.fail)


def hash_of(tensor):
    return new_hasher().submit(tensor).value()


def from_bytes(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def reference(data):
    """The definition, in Python's integers."""
    total = len(data) * plain.LENGTH
    for index, (word,) in enumerate(struct.iter_unpack("<Q", data + bytes(-len(data) % 8))):
        word ^= (index + 1) * plain.POSITION & MASK
        for shift in (32, 29, 32):
            word = (word ^ word >> shift) * plain.MULTIPLIER & MASK
        total += word ^ word >> 29
    return total & MASK


def noise(size):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))


def test_the_hash_is_the_one_in_stored_traces():
    assert hash_of(torch.arange(5, dtype=torch.int32)) == 0xB45FC576B8FDE9A4


@quick
@given(some_bytes, st.integers(0, 16))
def test_any_size_at_any_alignment_follows_the_definition(data, offset):
    assert hash_of(from_bytes(b"\xff" * offset + data + b"\xff" * 8)[offset:-8]) == reference(data)


@pytest.mark.parametrize("size", [63, 64, 65, 200])
def test_chunks_do_not_show(monkeypatch, size):
    monkeypatch.setattr(plain, "CPU_CHUNK", 64)
    assert hash_of(noise(size)) == reference(bytes(noise(size).tolist()))


@quick
@given(some_bytes, st.data())
def test_one_flipped_bit_shows(data, draw):
    changed = from_bytes(data)
    changed[draw.draw(st.integers(0, len(data) - 1))] ^= 1 << draw.draw(st.integers(0, 7))
    assert hash_of(changed) != hash_of(from_bytes(data))


@quick
@given(some_bytes, st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.int64]), st.data())
def test_two_swapped_elements_show(data, dtype, draw):
    assume(len(data) > 1)
    values = from_bytes(data).to(dtype)
    i, j = draw.draw(st.permutations(range(len(data))))[:2]
    swapped = values.clone()
    swapped[[i, j]] = values[[j, i]]
    assert (hash_of(swapped) == hash_of(values)) == (data[i] == data[j])


@quick
@given(some_floats, st.sampled_from([1, 2, 1 << 23, -(1 << 31)]), st.data())
def test_two_equal_flips_show_and_so_two_sign_flips(floats, bit, draw):
    values = torch.tensor(floats).view(torch.int32)
    flipped = values.clone()
    flipped[draw.draw(st.permutations(range(len(floats))))[:2]] ^= bit
    assert hash_of(flipped) != hash_of(values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("change", ["ulp", "sign"])
def test_no_combination_of_small_changes_cancels(dtype, change):
    base = torch.ones(8, dtype=dtype)
    if change == "sign":
        rows = torch.tensor(list(itertools.product([1, -1], repeat=8)), dtype=dtype)
    else:
        steps = torch.tensor([(*row, 0, 0) for row in itertools.product([-1, 0, 1], repeat=6)])
        bits = base.view(getattr(torch, f"int{8 * base.itemsize}"))
        rows = (bits + steps.to(bits.dtype)).view(dtype)
    hashes = [pending.value() for pending in new_hasher().submit_many(list(rows))]
    # Each half must do alone, or the hash has fewer good bits than it claims.
    assert len({value >> 32 for value in hashes}) == len({value & 0xFFFFFFFF for value in hashes}) == len(rows)


def test_bits_count_and_not_values():
    nan = torch.tensor([float("nan")])
    assert hash_of(torch.tensor([0.0])) != hash_of(torch.tensor([-0.0]))
    assert hash_of(nan) == hash_of(nan.clone()) != hash_of(nan.view(torch.int32) + 1)


@pytest.mark.parametrize("fill", [0, 1, 255])
def test_constant_tensors_of_different_lengths_differ(fill):
    assert len({hash_of(torch.full((size,), fill, dtype=torch.uint8)) for size in range(1, 100)}) == 99


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_hashed_by_its_bytes(dtype):
    data = noise(8 * dtype.itemsize) & (1 if dtype is torch.bool else 255)
    size = dtype.itemsize
    assert hash_of(data.view(dtype)[1:]) == reference(bytes(data[size:].tolist()))
    assert hash_of(data.view(dtype)[2]) == reference(bytes(data[2 * size : 3 * size].tolist()))


def test_dense_views_are_hashed_in_memory_order():
    base = torch.arange(120.0).view(2, 3, 4, 5)
    for order in itertools.permutations(range(4)):
        assert hash_of(base.permute(order)) == hash_of(base)
    assert hash_of(base.contiguous(memory_format=torch.channels_last)) == hash_of(base.permute(0, 2, 3, 1).contiguous())
    assert hash_of(base.mT.contiguous()) != hash_of(base)
    assert hash_of(base.flatten()[7::200]) == hash_of(torch.tensor(7.0))  # one element, with a stride of 200


def test_conjugate_and_negated_views_are_hashed_by_their_memory():
    base = torch.tensor([1 + 2j])
    conjugate, negated = base.conj(), base.conj().imag
    assert (hash_of(conjugate), hash_of(negated)) == (hash_of(base), hash_of(base.imag))
    assert conjugate.is_conj() and negated.is_neg()


def test_memory_that_is_itself_misaligned():
    data = bytes(range(41))
    assert hash_of(torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=1)) == reference(data[1:])


def test_autograd_and_inference_mode_make_no_difference():
    hasher, x = new_hasher(), torch.ones(5)
    with torch.inference_mode():
        frozen = x * 1
        pending = [hasher.submit(frozen)]
    pending += hasher.submit_many([frozen, torch.nn.Parameter(x), torch.nn.Parameter(x) * 1])
    assert {item.value() for item in pending} == {hash_of(x)}


def test_the_callers_modes_and_generator_see_nothing():
    seen = []

    def note(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **(kwargs or {}))

    x, cpu, state = torch.ones(5), torch.device("cpu"), torch.get_rng_state()
    with (
        type("Ops", (TorchDispatchMode,), {"__torch_dispatch__": note, "_should_skip_dynamo": lambda: False})(),
        type("Functions", (TorchFunctionMode,), {"__torch_function__": note})(),
    ):
        Hasher(cpu, pytest.fail).submit(x).value()
        assert seen == []
        x.neg()
    assert len(seen) == 2
    assert state.equal(torch.get_rng_state())


def test_the_hash_is_of_the_tensor_as_submitted_and_does_not_keep_it():
    x = torch.ones(5)
    pending, storage = new_hasher().submit(x), weakref.ref(x.untyped_storage())
    x.zero_()
    del x
    assert storage() is None
    assert pending.value() == hash_of(torch.ones(5))


def test_one_fetch_serves_everything_outstanding(monkeypatch):
    monkeypatch.setattr(device, "BATCH", 4)
    hasher, tensors = new_hasher(), [noise(size) for size in range(1, 12)]
    pending = hasher.submit_many(tensors)
    assert hasher.fetches == 0
    assert [item.value() for item in pending] == [hash_of(tensor) for tensor in tensors]
    assert hasher.fetches == 1
    assert hasher.submit(tensors[0]).value() == pending[0].value()
    assert hasher.fetches == 2


@pytest.mark.parametrize("read", [True, False])
def test_memory_stays_flat(monkeypatch, read):
    monkeypatch.setattr(device, "BATCH", 2)
    hasher, batches = new_hasher(), weakref.WeakSet()
    gc.disable()
    try:
        for _ in range(50):
            pending = hasher.submit(torch.ones(1))
            batches.add(pending.batch)
            if read:
                pending.value()
        assert len(batches) == 1
    finally:
        gc.enable()


@pytest.mark.parametrize("other", [7, None, "null", "%d", "combined", "next batch"])
@pytest.mark.parametrize("has_orjson", [True, False])
def test_a_postponed_event_is_written_as_the_event_is_and_does_not_wait(monkeypatch, other, has_orjson):
    monkeypatch.setattr(device, "BATCH", 4)
    if not has_orjson:
        monkeypatch.setattr(postponed, "dumps", None)
    hasher = new_hasher()
    first, second, *_, last = hasher.submit_many([noise(size) for size in range(1, 6)])
    other = {"combined": Combined([(first, 1, 2, 0)]), "next batch": last}.get(other, other)
    event = (1, 2, MASK, [(second, 3, 4, 0), (other, 5, 6, 0)], [(first, 3, 4, 0, 1), (second, 3, 4, 0)])
    events = [event, (2, 2, 0, [], [(first, 3, 4, 0)])]
    kept = postponed.postponed(events)
    assert hasher.fetches == 0
    assert isinstance(kept, postponed._Template) == (has_orjson and other in (7, last))
    assert bytes(kept) == encode_events(events)


def test_threads_submit_and_read_at_once(monkeypatch):
    monkeypatch.setattr(device, "BATCH", 4)
    hasher, tensors = new_hasher(), [noise(size) for size in range(20, 24)]

    def work(tensor):
        return {pending.value() for _ in range(20) for pending in hasher.submit_many([tensor] * 3)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, tensors)) == [{hash_of(tensor)} for tensor in tensors]
