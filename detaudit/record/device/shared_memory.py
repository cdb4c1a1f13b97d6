"""Finds missing waits between a non-blocking copy and code outside torch, such as NumPy, that shares its pinned memory.

Such code dispatches no ops. Its write to the source of a copy shows only as a change of content. Its read of the target
does not show at all, so any live NumPy array of the target counts as a possible read.
"""

import ctypes
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from xxhash import xxh3_64_intdigest

from detaudit.record.device.order import HOST, Order
from detaudit.record.device.uses import Span, Work, span_of, spans_of
from detaudit.record.internals import data_ptr, storage_id
from detaudit.record.log.logged_site import LoggedSite


class UnawaitedCopy(NamedTuple):
    """A copy whose host memory outside code has written, or may have read, before the host waited for it."""

    work: Work
    # This site handed the memory to the outside code.
    shared_at: LoggedSite
    writes_host_memory: bool


class _SharedStorage(NamedTuple):
    reference: StorageWeakRef
    # This is the latest site that handed the storage to outside code.
    shared_at: LoggedSite


class _Array(NamedTuple):
    """A live NumPy array of shared memory."""

    reference: weakref.ref[object]
    span: Span
    shared_at: LoggedSite


class _Copy(NamedTuple):
    """A queued copy between a device and shared host memory."""

    work: Work
    host_tensor: torch.Tensor
    # For a copy to the host, this is where the array that can read the target was made.
    array_site: LoggedSite | None = None
    # For a copy from the host, this is the hash of the source when the copy was queued.
    source_hash: int = 0


class SharedMemory:
    """Keeps the pinned memory that outside code shares, and the copies of it that the host has not waited for."""

    def __init__(self, meant: Order) -> None:
        self._meant = meant
        # The keys are the ids of the storages and of the arrays.
        self._storages: dict[int, _SharedStorage] = {}
        self._arrays: dict[int, _Array] = {}
        self._copies: dict[Span, _Copy] = {}

    def add(self, tensor: torch.Tensor, site: LoggedSite) -> None:
        """Note that the tensor's memory is handed to outside code at `site`."""
        storage = storage_id(tensor)
        if storage not in self._storages:
            self._forget_freed()
        self._storages[storage] = _SharedStorage(StorageWeakRef(tensor.untyped_storage()), site)

    def _forget_freed(self) -> None:
        # The dict is changed in place, since other threads may be adding to it.
        for storage, shared in list(self._storages.items()):
            if shared.reference.expired():
                self._storages.pop(storage, None)

    def add_array(self, tensor: torch.Tensor, array: object) -> None:
        """Note a NumPy array of the tensor, for as long as the array lives."""
        span = span_of(tensor)
        if span is None:
            return
        if shared := self._storages.get(span.storage):
            key = id(array)
            arrays = self._arrays
            reference = weakref.ref(array, lambda _: arrays.pop(key, None))
            arrays[key] = _Array(reference, span, shared.shared_at)

    def watch_target(self, work: Work, target: torch.Tensor) -> bool:
        """Watch a copy to the host that has just been queued, if an array can read its target. Return whether so."""
        span = span_of(target)
        if span is None:
            return False
        for array in list(self._arrays.values()):
            if _share_bytes(array.span, span):
                self._copies[span] = _Copy(work, target, array_site=array.shared_at)
                return True
        return False

    def watch_source(self, work: Work, source: torch.Tensor) -> bool:
        """Watch a copy from the host that has just been queued, if its source is shared. Return whether so."""
        span = span_of(source)
        if span is None or span.storage not in self._storages:
            return False
        # Torch gathers a source that is not contiguous into a temporary at once, so a later write does no harm.
        if not source.is_contiguous():
            return False
        self._copies[span] = _Copy(work, source, source_hash=_hash_memory(source))
        return True

    def take_unawaited(self, tensors: Sequence[torch.Tensor] | None = None) -> list[UnawaitedCopy]:
        """Remove and return the unawaited copies whose source has changed or whose target may have been read.

        If `tensors` are given, only their copies are checked. Those are not watched any further, since torch is about
        to write or copy the tensors.
        """
        if not self._copies:
            return []
        spans = spans_of(tensors or ())
        found = []
        for span, copy in list(self._copies.items()):
            is_done = self._meant.is_done(copy.work.stream.number, copy.work.time, HOST)
            is_used = any(_share_bytes(span, other) for other in spans)
            is_checked = is_used or tensors is None
            unawaited = None
            if is_checked and not is_done:
                unawaited = self._clash_with_outside_code(span, copy)
            if unawaited:
                found.append(unawaited)
            if is_used or is_done or unawaited:
                self._copies.pop(span, None)
        return found

    def _clash_with_outside_code(self, span: Span, copy: _Copy) -> UnawaitedCopy | None:
        if copy.array_site is not None:
            return UnawaitedCopy(copy.work, copy.array_site, writes_host_memory=True)
        if _hash_memory(copy.host_tensor) != copy.source_hash:
            return UnawaitedCopy(copy.work, self._storages[span.storage].shared_at, writes_host_memory=False)
        return None

    def forked(self) -> None:
        self._copies = {}


def _share_bytes(span: Span, other: Span) -> bool:
    return span.storage == other.storage and span.overlaps(other)


def _hash_memory(tensor: torch.Tensor) -> int:
    memory = (ctypes.c_char * tensor.nbytes).from_address(data_ptr(tensor))
    return xxh3_64_intdigest(memory)
