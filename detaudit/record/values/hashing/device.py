"""Queues hashes on a device, and fetches their values in batches."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from detaudit.record.internals import data_ptr, no_modes, plain_torch, to_list
from detaudit.record.values.hashing import plain
from detaudit.record.values.hashing.launch import Launcher

# One buffer on the device holds this many hashes.
BATCH = 4096
_HASH_BYTES = 8
# The device holds a hash as an int64. This mask makes it unsigned.
_UNSIGNED = 2**64 - 1
# Real addresses are nearly always above this, and mere offsets from address 0 below. That spares a slower test.
_LARGEST_OFFSET = 1 << 40


class Batch:
    """A buffer of hashes. One stream allocates, zeroes and fills it, so none of that needs ordering."""

    __slots__ = ("__weakref__", "address", "hasher", "stream", "totals", "used", "values")

    def __init__(self, hasher: "Hasher", stream: Any, filled: torch.Tensor | None = None) -> None:
        """`filled` has hashes that are already queued. Without it, the buffer starts empty."""
        self.hasher = hasher
        self.stream = stream
        if filled is None:
            self.totals = torch.zeros(BATCH, dtype=torch.int64, device=hasher.device)
            self.used = 0
        else:
            self.totals = filled
            self.used = len(filled)
        self.address = data_ptr(self.totals) if hasher.uses_kernel else 0
        # These are the totals once they have been fetched to the host.
        self.values: list[int] | None = None

    def fetched(self) -> list[int]:
        """Return the hashes. If they are not on the host yet, one wait fetches all that their stream has."""
        while self.values is None:
            self.hasher._fetch(self)
        return self.values


# Each buffer is kept under the stream that is filling it.
Buffers = dict[Hashable, Batch]


class Pending:
    """A hash that may still be on its device. `Hasher` gives it its place, since a constructor would be slow."""

    __slots__ = ("batch", "slot")
    batch: Batch
    slot: int

    def value(self) -> int:
        """Return the unsigned 64-bit hash. This waits for the device."""
        values = self.batch.values or self.batch.fetched()
        return values[self.slot]

    def in_graph(self, captured: Buffers) -> torch.Tensor | None:
        """Return the scalar from which a graph's later kernels can read the hash, if it was captured in that graph."""
        if self.batch not in captured.values():
            return None
        return self.batch.totals[self.slot]

    def replayed(self, copies: dict[Batch, Batch]) -> "Pending":
        """Return this captured hash as it is in one replay. `copies` comes from `Hasher.keep`."""
        if self.batch not in copies:
            return self
        return _pending_at(copies[self.batch], self.slot)


class Hasher:
    """Hashes tensors of one device, on its current stream and without waiting for it. Thread-safe.

    A tensor must be strided, non-empty and dense in memory. Its bytes are hashed in memory order, with the same result
    on every device. During graph capture a hasher must already exist, and be given `captured`, in which it keeps the
    buffers that each replay fills.
    """

    def __init__(self, device: torch.device, notice: Callable[[str], None]) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.device = device
        self.fetches = 0
        self._index = device.index
        self._lock = threading.RLock()
        self._filling: Buffers = {}
        # The set is weak, so that hashes which nobody can ask for any more take no memory.
        self._unfetched: weakref.WeakSet[Batch] = weakref.WeakSet()
        # The CPU has no streams, and neither has a device whose module lacks these functions.
        module = None if device.type == "cpu" else getattr(torch, device.type, None)
        self._current_stream: Callable[[torch.device], Any] = getattr(module, "current_stream", lambda device: None)
        self._on_stream: Callable[[Any], AbstractContextManager[object]] = getattr(module, "stream", nullcontext)
        self._launcher = _load_kernel(device, notice) if device.type == "cuda" else None

    @property
    def uses_kernel(self) -> bool:
        """Whether the Triton kernel does the work, rather than plain torch ops."""
        return self._launcher is not None

    def submit(self, tensor: torch.Tensor, captured: Buffers | None = None) -> Pending:
        """Queue the hash of the tensor as it is at this point of the stream."""
        [pending] = self.submit_many((tensor,), captured)
        return pending

    def submit_many(self, tensors: Sequence[torch.Tensor], captured: Buffers | None = None) -> list[Pending]:
        """Like `submit` for each tensor, but cheaper: several share a launch."""
        extents = _extents_of(tensors) if self.uses_kernel else None
        if not extents:
            return [self._submit_plain(tensor, captured) for tensor in tensors]
        hashes = [Pending() for _ in tensors]
        self.launch(extents, hashes, captured)
        return hashes

    def launch(self, extents: list[int], hashes: list[Pending], captured: Buffers | None = None) -> None:
        """Have the kernel fill new `hashes`. For each of them, `extents` has an address with memory, and a size."""
        launcher = self._launcher
        assert launcher is not None
        if len(hashes) > BATCH:
            self.launch(extents[: 2 * BATCH], hashes[:BATCH], captured)
            self.launch(extents[2 * BATCH :], hashes[BATCH:], captured)
            return
        with self._lock:
            stream = launcher.raw_stream(self._index)
            batch, slot = self._reserve(stream, len(hashes), captured)
            launcher.add_hashes(extents, batch.address + _HASH_BYTES * slot, stream)
        for pending in hashes:
            pending.batch = batch
            pending.slot = slot
            slot += 1

    def keep(self, captured: Buffers) -> dict[Batch, Batch]:
        """Copy the hashes of the replay that has just been queued, before the next writes over them."""
        with self._lock, _unobserved():
            stream = self._current_stream(self.device)
            own = (batch for batch in captured.values() if batch.hasher is self)
            copies = {batch: Batch(self, stream, batch.totals[: batch.used].clone()) for batch in own}
            self._unfetched.update(copies.values())
        return copies

    def _submit_plain(self, tensor: torch.Tensor, captured: Buffers | None) -> Pending:
        with self._lock, _unobserved():
            batch, slot = self._reserve(self._current_stream(self.device), 1, captured)
            plain.add_hash(tensor, batch.totals[slot])
        return _pending_at(batch, slot)

    def _reserve(self, stream: Hashable, count: int, captured: Buffers | None) -> tuple[Batch, int]:
        """Return a buffer of this stream and the first of `count` free slots in it."""
        filling = self._filling if captured is None else captured
        batch = filling.get(stream)
        if batch is None or batch.used + count > BATCH:
            if captured is not None and batch is not None:
                # The graph goes on using the full buffer, so it is kept under a key of its own.
                captured[batch] = batch
            with _unobserved():
                batch = Batch(self, self._current_stream(self.device))
            filling[stream] = batch
            if captured is None:
                self._unfetched.add(batch)
        slot = batch.used
        batch.used = slot + count
        return batch, slot

    def _fetch(self, wanted: Batch) -> None:
        """Copy all unfetched hashes of one stream to the host."""
        with self._lock, _unobserved():
            # Another thread may have come first.
            if wanted.values is not None:
                return
            batches = [batch for batch in self._unfetched if batch.stream == wanted.stream]
            if wanted.stream is not None:
                # The copy below waits too, but the recorder would not learn of that wait.
                wanted.stream.synchronize()
            # The copy runs on the same stream, so that no other stream is waited for.
            with self._on_stream(wanted.stream):
                signed = to_list(torch.cat([batch.totals[: batch.used] for batch in batches]).cpu())
            values = [value & _UNSIGNED for value in signed]
            self.fetches += 1
            self._unfetched -= set(batches)
            self._filling = {stream: batch for stream, batch in self._filling.items() if batch in self._unfetched}
            start = 0
            for batch in batches:
                batch.values = values[start : start + batch.used]
                start += batch.used
                del batch.totals


def _pending_at(batch: Batch, slot: int) -> Pending:
    pending = Pending()
    pending.batch = batch
    pending.slot = slot
    return pending


def _extents_of(tensors: Sequence[torch.Tensor]) -> list[int] | None:
    """Return the address and the size of each tensor in turn, or None if one has no memory."""
    extents: list[int] = []
    for tensor in tensors:
        address = data_ptr(tensor)
        # A wrapper subclass or a freed storage starts at address 0, and reading there would end the CUDA context.
        if address <= _LARGEST_OFFSET and address <= tensor.storage_offset() * tensor.element_size():
            return None
        extents += (address, tensor.nbytes)
    return extents


def _load_kernel(device: torch.device, notice: Callable[[str], None]) -> Launcher | None:
    """Return the launcher of the Triton kernel. If that cannot be used, give notice and return None."""
    try:
        with _unobserved():
            return Launcher(device)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            reason = "Triton is not installed"
        else:
            detail = str(error).strip().partition("\n")[0]
            reason = f"the Triton kernel failed its start-up check ({type(error).__name__}: {detail})"
    notice(f"{device}: {reason}, so tensors are hashed with plain torch ops: same results, but slower")
    return None


@contextmanager
def _unobserved() -> Iterator[None]:
    """Keep the hasher's ops out of whatever modes and transforms the caller is under."""
    with no_modes(), torch.inference_mode(False), plain_torch():
        yield
