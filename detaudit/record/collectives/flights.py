"""Keeps the collectives that are under way, by the memory that they read and write."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from detaudit.record.collectives.calls import CollectiveCall, Ends, has_memory
from detaudit.record.collectives.queueing import Cover
from detaudit.record.device.capture import Capture
from detaudit.record.device.uses import Work, covered
from detaudit.record.internals import storage_id
from detaudit.record.log.logged_site import LoggedSite


@dataclass(eq=False, kw_only=True)
class Flight:
    """A call that has been made, and whose outputs are yet to be fingerprinted."""

    site: LoggedSite
    step: int
    call: CollectiveCall
    ticket: int
    received: list[torch.Tensor]
    by_hand: bool  # Python gets its handle
    capture: Capture | None
    in_cpp: bool  # torch has made the call in C++, and will wait for it there
    cover: Cover | None  # on a device
    work: Any = None
    batched: bool = False  # it will not start before its batch is closed
    landed: bool = False
    is_behind_barrier: bool = False  # gloo's waits for all earlier work
    futures: list[Any] = field(default_factory=list)  # of its work, as the program has them

    def is_done(self) -> bool:
        """Has work that is on no stream finished? This never waits."""
        if self.work is None:
            return False
        try:
            # gloo completes the future first, and runs its callbacks before the work counts as completed.
            return bool(self.work.is_completed() or self.work.get_future().done())
        except RuntimeError:  # not every work has a future
            return False

    @property
    def queued(self) -> Work | None:
        """Its work, if that is on NCCL's stream."""
        return self.cover.queued if self.cover else None

    @property
    def on_host(self) -> bool:
        return self.call.device is None or self.call.device.type == "cpu"

    @property
    def may_end_unseen(self) -> bool:
        """May it be waited for in C++, directly or through a future?"""
        return self.call.ends is Ends.BY_WORK and (not self.by_hand or bool(self.futures))


class _Claim(NamedTuple):
    flight: Flight
    start: int
    end: int
    written: bool


class Flights:
    def __init__(self) -> None:
        self._storages: dict[Flight, set[int]] = {}
        self._stretches: dict[int, list[_Claim]] = {}

    def __len__(self) -> int:
        return len(self._storages)

    def __iter__(self) -> Iterator[Flight]:
        """Oldest first. Any may be removed meanwhile."""
        return iter(list(self._storages))

    def add(self, flight: Flight) -> None:
        storages = self._storages[flight] = set()
        for written, tensors in ((True, flight.received), (False, flight.call.read_late)):
            for tensor in filter(has_memory, tensors):
                span = covered(tensor)
                storages.add(span.storage)
                self._stretches.setdefault(span.storage, []).append(_Claim(flight, span.start, span.end, written))

    def remove(self, flight: Flight) -> None:
        for storage in self._storages.pop(flight, ()):
            self._stretches[storage] = [each for each in self._stretches[storage] if each.flight is not flight]
            if not self._stretches[storage]:
                del self._stretches[storage]

    def touching(self, tensors: Iterable[torch.Tensor], *, or_reading: bool = False) -> list[Flight]:
        """Those that write any of this memory."""
        found: dict[Flight, None] = {}
        for tensor in tensors:
            if stretches := self._in_storage_of(tensor):
                span = covered(tensor)
                wanted = (each for each in stretches if each.written or or_reading)
                found |= {each.flight: None for each in wanted if each.start < span.end and span.start < each.end}
        return list(found)

    def writing_storage_of(self, tensor: torch.Tensor) -> list[Flight]:
        return list({each.flight: None for each in self._in_storage_of(tensor) if each.written})

    def _in_storage_of(self, tensor: torch.Tensor) -> list[_Claim]:
        try:
            stretches = self._stretches.get(storage_id(tensor))
        except (RuntimeError, TypeError, ValueError):  # it has no storage, or is None
            return []
        return stretches if stretches and has_memory(tensor) else []
