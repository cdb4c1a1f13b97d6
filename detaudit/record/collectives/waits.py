"""Notices when the program learns that a collective's work is done."""

import itertools
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from detaudit.record.collectives.calls import CollectiveCall
from detaudit.record.collectives.flights import Flight, Flights
from detaudit.record.device.streams import Streams
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import wrap


class Waits:
    """Sees the waits that are made in Python. `done` gets the flights, on the thread and stream that has waited."""

    def __init__(self, log: EventLog, flights: Flights, streams: Streams, done: Callable[[list[Flight]], None]) -> None:
        self._log, self._flights, self._done = log, flights, done
        self._orders = streams.meant, streams.actual
        self._wrapped: set[tuple[type, str]] = set()
        self._batches: set[str] = set()  # the groups that have one open

    def install(self, undo: ExitStack) -> None:
        self._undo = undo
        wrap(undo, torch._C.Future, "wait", self._future_wait)
        wrap(undo, dist.ProcessGroup, "_start_coalescing", self._open_batch)
        wrap(undo, dist.ProcessGroup, "_end_coalescing", self._close_batch)

    def is_batched(self, call: CollectiveCall) -> bool:
        return call.group is not None and call.group.name in self._batches

    def expect(self, flight: Flight, work: Any) -> None:
        """Have `flight` end with this work. With none, it is already ordered before whatever follows."""
        flight.batched = self.is_batched(flight.call)
        if flight.batched:
            return
        if work is None:
            self._done([flight])
            return
        flight.work = work
        if flight.queued:
            flight.queued.handle = weakref.ref(work)
            for order in self._orders:
                order.record(id(flight), flight.queued.stream.handle)
        for name, around in (("wait", self._wait), ("is_completed", self._poll), ("get_future", self._get_future)):
            owner = next(kind for kind in type(work).__mro__ if name in vars(kind))  # a backend may have its own
            if (owner, name) not in self._wrapped:
                self._wrapped.add((owner, name))
                wrap(self._undo, owner, name, around)

    def forget(self, flight: Flight) -> None:
        for order in self._orders:
            order.forget(id(flight))

    def completed(self, future: object) -> None:
        self._done([flight for flight in self._flights if any(each is future for each in flight.futures)])

    def _of(self, work: object) -> list[Flight]:
        return [flight for flight in self._flights if flight.work is work]

    def _wait(self, original: Callable[..., Any], work: object, /, *args: Any, **kwargs: Any) -> Any:
        flights = self._of(work)
        with self._log.thread().pause() if flights else nullcontext():  # gloo may copy its outputs into place here
            result = original(work, *args, **kwargs)
        if result is not False:
            self._done(flights)
        return result

    def _poll(self, original: Callable[..., bool], work: object, /) -> bool:
        """Take the answer that it is done for a wait of the host's, which torch does not report."""
        if completed := original(work):
            for flight, order in itertools.product(self._of(work), self._orders):
                order.wait_for_event(id(flight))
            self._done(self._of(work))
        return completed

    def _get_future(self, original: Callable[..., Any], work: object, /) -> Any:
        future = original(work)
        for flight in self._of(work):
            flight.futures.append(future)
        return future

    def _future_wait(self, original: Callable[..., Any], future: object, /) -> Any:
        result = original(future)
        self.completed(future)
        return result

    def _open_batch(self, original: Callable[..., None], group: Any, /, *args: Any, **kwargs: Any) -> None:
        original(group, *args, **kwargs)
        self._batches.add(group.group_name)

    def _close_batch(self, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._batches.discard(group.group_name)
        work = original(group, *args, **kwargs)
        for flight in self._flights:
            if flight.batched:
                self.expect(flight, work)  # one of another group's batch stays in that
        return work
