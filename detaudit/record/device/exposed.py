"""Follows copies from and to pinned memory that code outside torch, such as NumPy, can use."""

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
    work: Work
    handover: LoggedSite | None  # of an array that can read what is copied to the host
    memory: torch.Tensor
    content: int  # the hash of a source when the copy was queued


class Exposed:
    """Such code dispatches nothing. Its write shows as a change of content, and its read does not show at all."""

    def __init__(self, meant: Order) -> None:
        self._meant = meant
        self._handovers: dict[int, tuple[StorageWeakRef, LoggedSite]] = {}  # the latest of each storage
        self._arrays: dict[int, tuple[weakref.ref[object], Span, LoggedSite]] = {}  # that are alive, by their id
        self._copies: dict[Span, _Copy] = {}  # that the host has not waited for

    def add(self, tensor: torch.Tensor, handover: LoggedSite) -> None:
        if (storage := storage_id(tensor)) not in self._handovers:
            for dead in [key for key, each in list(self._handovers.items()) if each[0].expired()]:
                self._handovers.pop(dead, None)  # in place, since other threads may be adding theirs
        self._handovers[storage] = StorageWeakRef(tensor.untyped_storage()), handover

    def add_array(self, tensor: torch.Tensor, array: object) -> None:
        if (span := span_of(tensor)) and (known := self._handovers.get(span.storage)):
            key, arrays = id(array), self._arrays
            arrays[key] = weakref.ref(array, lambda _: arrays.pop(key, None)), span, known[1]

    def watch_target(self, work: Work, target: torch.Tensor) -> bool:
        """Take in a copy to the host that has just been queued. Returns whether an array can read its target."""
        if span := span_of(target):
            for _, viewed, handover in list(self._arrays.values()):
                if viewed.storage == span.storage and viewed.overlaps(span):
                    self._copies[span] = _Copy(work, handover, target, 0)
                    return True
        return False

    def watch_source(self, work: Work, source: torch.Tensor) -> bool:
        """Take in a copy from the host that has just been queued. Returns whether outside code can write its source."""
        # Any other layout is gathered into a temporary at once.
        if (span := span_of(source)) is None or span.storage not in self._handovers or not source.is_contiguous():
            return False
        self._copies[span] = _Copy(work, None, source, _content(source))
        return True

    def clashes(self, tensors: Sequence[torch.Tensor] | None = None) -> list[tuple[Work, LoggedSite, bool]]:
        """The copies whose source has changed or whose target may have been read: work, handover, and if it writes.

        With `tensors`, only the copies of those, whose watch ends, since torch is about to write or copy them.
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
