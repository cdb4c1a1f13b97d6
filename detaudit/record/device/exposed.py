"""Notices when code outside torch, such as NumPy, writes pinned memory that a queued copy has yet to read."""

import ctypes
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
    source: torch.Tensor
    content: int  # its hash when the copy was queued


class Exposed:
    """Such a write dispatches nothing, so it shows only as a change of content."""

    def __init__(self, meant: Order) -> None:
        self._meant = meant
        self._handovers: dict[int, tuple[StorageWeakRef, LoggedSite]] = {}  # the latest of each storage
        self._copies: dict[Span, _Copy] = {}  # that the host has not waited for

    def add(self, tensor: torch.Tensor, handover: LoggedSite) -> None:
        if (storage := storage_id(tensor)) not in self._handovers:
            for dead in [key for key, each in list(self._handovers.items()) if each[0].expired()]:
                self._handovers.pop(dead, None)  # in place, since other threads may be adding theirs
        self._handovers[storage] = StorageWeakRef(tensor.untyped_storage()), handover

    def watch(self, work: Work, source: torch.Tensor) -> bool:
        """Take in a copy that has just been queued. Returns whether outside code can write its source."""
        # Any other layout is gathered into a temporary at once.
        if (span := span_of(source)) is None or span.storage not in self._handovers or not source.is_contiguous():
            return False
        self._copies[span] = _Copy(work, source, _content(source))
        return True

    def overwritten(self, tensors: Sequence[torch.Tensor] | None = None) -> list[tuple[Work, LoggedSite]]:
        """The copies whose source has changed, each with its handover.

        With `tensors`, only the copies from those, whose watch ends, since torch is about to write or copy them.
        """
        spans = [span for span in map(span_of, tensors) if span] if self._copies and tensors else []
        found = []
        for span, (work, source, content) in list(self._copies.items()):
            used = any(span.storage == other.storage and span.overlaps(other) for other in spans)
            done = self._meant.is_done(work.stream.handle, work.time, HOST)
            changed = not done and (used or tensors is None) and _content(source) != content
            if changed:
                found.append((work, self._handovers[span.storage][1]))
            if used or done or changed:
                self._copies.pop(span, None)
        return found

    def forked(self) -> None:
        self._copies = {}


def _content(tensor: torch.Tensor) -> int:
    return xxh3_64_intdigest((ctypes.c_char * tensor.nbytes).from_address(data_ptr(tensor)))
