"""Follows memory that one stream has allocated and another uses.

Once such a tensor is freed, torch hands its memory to the next op on the allocating stream, whether or not the other
stream is done with it. The program must prevent that, by a wait or by `record_stream`.
"""

import weakref
from dataclasses import dataclass, field

import torch

from detaudit.record.device.backend import Stream
from detaudit.record.device.uses import Span, Uses
from detaudit.record.internals import storage_id


@dataclass(eq=False)
class _Allocation:
    """A storage that was allocated on one stream and is used on others."""

    span: Span
    allocated_on: Stream
    # The callback of this reference tells when the storage is freed.
    reference: weakref.ref[torch.UntypedStorage]
    used_on: set[Stream] = field(default_factory=set)
    # The program has called `record_stream` for these streams, so the allocator waits for them.
    recorded_on: set[Stream] = field(default_factory=set)

    @property
    def unawaited(self) -> set[Stream]:
        """The streams that use the storage, and that the allocator will not wait for."""
        return self.used_on - self.recorded_on


class CrossStreamMemory:
    """Knows which freed memory another stream may still use. `Races` takes its next allocation for a write."""

    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        # The key is the storage's id.
        self._live: dict[int, _Allocation] = {}
        # The key is the allocating stream, which gets the memory back.
        self.freed: dict[Stream, list[_Allocation]] = {}

    def add_use(self, tensor: torch.Tensor, span: Span, stream: Stream) -> None:
        allocated_on = self._uses.allocating_stream(span.storage)
        if allocated_on and allocated_on is not stream:
            self._allocation(tensor, allocated_on).used_on.add(stream)

    def record_stream(self, tensor: torch.Tensor, stream: Stream) -> None:
        """Note that the program has called `tensor.record_stream(stream)`."""
        if allocated_on := self._uses.allocating_stream(storage_id(tensor)):
            self._allocation(tensor, allocated_on).recorded_on.add(stream)

    def streams_using_freed(self, allocated_on: Stream) -> set[Stream]:
        """Return the streams that may still be using the memory that the given stream allocates next.

        The recorder must wait for those before it fills new memory, or it would add a race of its own.
        """
        streams = set()
        for allocation in self.freed.get(allocated_on, []):
            streams |= allocation.unawaited
        return streams

    def take_freed(self, allocated_on: Stream) -> list[Span]:
        """Remove and return the freed memory that the given stream may get next.

        Of the uses of that memory, only those that the allocator does not wait for are kept.
        """
        spans = []
        for allocation in self.freed.pop(allocated_on, []):
            storage = allocation.span.storage
            # Only while `Uses` still knows the storage as freed is its id sure not to belong to a new one.
            if self._uses.is_freed(storage):
                self._uses.keep_only(storage, allocation.unawaited)
                spans.append(allocation.span)
        return spans

    def _allocation(self, tensor: torch.Tensor, allocated_on: Stream) -> _Allocation:
        key = storage_id(tensor)
        if key not in self._live:
            storage = tensor.untyped_storage()
            reference = weakref.ref(storage, lambda _: self._on_free(key))
            self._live[key] = _Allocation(Span(key, 0, storage.nbytes()), allocated_on, reference)
        return self._live[key]

    def _on_free(self, key: int) -> None:
        allocation = self._live.pop(key)
        if allocation.unawaited:
            self.freed.setdefault(allocation.allocated_on, []).append(allocation)
