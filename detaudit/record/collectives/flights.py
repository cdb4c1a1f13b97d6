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
    """A collective in flight: it has been called, and its outputs have yet to be fingerprinted."""

    site: LoggedSite
    step: int
    call: CollectiveCall
    # This number is the same for the same call on every rank.
    ticket: int
    received: list[torch.Tensor]
    # This says that the call came through torch's Python API, so that Python code gets its handle.
    by_hand: bool
    capture: Capture | None
    # This says that torch made the call in C++, and will wait for it there.
    in_cpp: bool
    # This is the device work that a wait covers. It is None for a call on the host.
    cover: Cover | None
    work: Any = None
    # A batched call does not start until its batch is closed.
    batched: bool = False
    # A flight "lands" when the recorder ends it and records its delivery.
    landed: bool = False
    # This says that a barrier was called since. Gloo's barrier waits for all earlier work.
    is_behind_barrier: bool = False
    # These are the futures that the program got from the handle.
    futures: list[Any] = field(default_factory=list)

    def is_done(self) -> bool:
        """Return whether work that is on no stream has finished. This never waits."""
        if self.work is None:
            return False
        try:
            # Gloo completes the future first, and runs its callbacks before the work counts as completed.
            return bool(self.work.is_completed() or self.work.get_future().done())
        except RuntimeError:
            # Not every handle has a future.
            return False

    @property
    def queued(self) -> Work | None:
        """The call's launch on NCCL's stream, if it has one."""
        return self.cover.queued if self.cover else None

    @property
    def on_host(self) -> bool:
        return self.call.device is None or self.call.device.type == "cpu"

    @property
    def may_end_unseen(self) -> bool:
        """Whether C++ may wait for the call, directly or through a future, without the recorder seeing it."""
        return self.call.ends is Ends.BY_WORK and (not self.by_hand or bool(self.futures))


class _Claim(NamedTuple):
    flight: Flight
    start: int
    end: int
    written: bool


class Flights:
    """The collectives in flight, indexed by the storages that they use."""

    def __init__(self) -> None:
        self._storages: dict[Flight, set[int]] = {}
        self._stretches: dict[int, list[_Claim]] = {}

    def __len__(self) -> int:
        return len(self._storages)

    def __iter__(self) -> Iterator[Flight]:
        """Iterate from the oldest flight to the newest. Flights may be removed meanwhile."""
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
        """Return the flights that write any memory of these tensors. With `or_reading`, add those that read it."""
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
        except (RuntimeError, TypeError, ValueError):
            # The tensor has no storage, or is None.
            return []
        return stretches if stretches and has_memory(tensor) else []
