"""Finds missing waits between a non-blocking copy and code outside torch, such as NumPy, that shares its memory.

Pinned memory is "exposed" once it has been handed to such code. That code dispatches no ops. Its write to the source of
a copy shows only as a change of content. Its read of the target does not show at all, so any live NumPy array of the
target counts as a possible read.
"""

import ctypes
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from xxhash import xxh3_64_intdigest

from detaudit.record.device.order import HOST, Order
from detaudit.record.device.uses import Span, Work, span_of
from detaudit.record.internals import data_ptr, storage_id
from detaudit.record.log.logged_site import LoggedSite


class _Copy(NamedTuple):
    """A queued copy between a device and exposed host `memory`."""

    work: Work
    # For a copy to the host, this is where the array that can read the target was made. Otherwise it is None.
    handover: LoggedSite | None
    memory: torch.Tensor
    # For a copy from the host, this is the hash of the source when the copy was queued.
    content: int


class Exposed:
    """Keeps the exposed memory, and the copies from and to it that the host has not waited for."""

    def __init__(self, meant: Order) -> None:
        self._meant = meant
        # For each storage, this is the latest site that handed it to outside code.
        self._handovers: dict[int, tuple[StorageWeakRef, LoggedSite]] = {}
        # These are the live NumPy arrays of exposed memory, by their id.
        self._arrays: dict[int, tuple[weakref.ref[object], Span, LoggedSite]] = {}
        self._copies: dict[Span, _Copy] = {}

    def add(self, tensor: torch.Tensor, handover: LoggedSite) -> None:
        if (storage := storage_id(tensor)) not in self._handovers:
            for dead in [key for key, each in list(self._handovers.items()) if each[0].expired()]:
                # The dict is changed in place, since other threads may be adding to it.
                self._handovers.pop(dead, None)
        self._handovers[storage] = StorageWeakRef(tensor.untyped_storage()), handover

    def add_array(self, tensor: torch.Tensor, array: object) -> None:
        if (span := span_of(tensor)) and (known := self._handovers.get(span.storage)):
            key, arrays = id(array), self._arrays
            arrays[key] = weakref.ref(array, lambda _: arrays.pop(key, None)), span, known[1]

    def watch_target(self, work: Work, target: torch.Tensor) -> bool:
        """Watch a copy to the host that has just been queued, if an array can read its target. Return whether so."""
        if span := span_of(target):
            for _, viewed, handover in list(self._arrays.values()):
                if viewed.storage == span.storage and viewed.overlaps(span):
                    self._copies[span] = _Copy(work, handover, target, 0)
                    return True
        return False

    def watch_source(self, work: Work, source: torch.Tensor) -> bool:
        """Watch a copy from the host that has just been queued, if its source is exposed. Return whether so."""
        # Torch gathers a source that is not contiguous into a temporary at once, so a later write does no harm.
        if (span := span_of(source)) is None or span.storage not in self._handovers or not source.is_contiguous():
            return False
        self._copies[span] = _Copy(work, None, source, _content(source))
        return True

    def clashes(self, tensors: Sequence[torch.Tensor] | None = None) -> list[tuple[Work, LoggedSite, bool]]:
        """Return the unawaited copies whose source has changed or whose target may have been read.

        Each item is the copy's work, the site that exposed the memory, and whether the copy writes that memory. If
        `tensors` are given, only their copies are checked. Those are then no longer watched, since torch is about to
        write or copy the tensors.
        """
        spans = [span for span in map(span_of, tensors) if span] if self._copies and tensors else []
        found = []
        for span, (work, reader, memory, content) in list(self._copies.items()):
            used = any(span.storage == other.storage and span.overlaps(other) for other in spans)
            done = self._meant.is_done(work.stream.number, work.time, HOST)
            clashes = not done and (used or tensors is None) and (reader is not None or _content(memory) != content)
            if clashes:
                found.append((work, reader or self._handovers[span.storage][1], reader is not None))
            if used or done or clashes:
                self._copies.pop(span, None)
        return found

    def forked(self) -> None:
        self._copies = {}


def _content(tensor: torch.Tensor) -> int:
    return xxh3_64_intdigest((ctypes.c_char * tensor.nbytes).from_address(data_ptr(tensor)))
