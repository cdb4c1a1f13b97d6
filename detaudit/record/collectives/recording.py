"""Records a collective in two parts: the call with its inputs, and later the delivery of its outputs.

The recorder does not wait for a call, which could stop a rank that has yet to make the call that another is waiting
for. Outputs are fingerprinted when the program has waited. Where it does so in C++, as DDP does, they are
fingerprinted just before their first use.
"""

import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from detaudit.features import COLLECTIVES
from detaudit.record import internals
from detaudit.record.collectives.calls import Ends, describe, work_of
from detaudit.record.collectives.flights import Flight, Flights
from detaudit.record.collectives.holding import Holding
from detaudit.record.collectives.queueing import Queueing
from detaudit.record.collectives.waits import Waits
from detaudit.record.device.capture import Capture
from detaudit.record.device.streams import Streams
from detaudit.record.frames import true_caller
from detaudit.record.intervene.pins import Pins
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.identity import current_rank
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.patching import pass_on
from detaudit.record.signatures import Signature
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.record.values.store import Store
from detaudit.record.watch.races import Races
from detaudit.trace.events import FINGERPRINT, IS_PARTIAL, unread_value
from detaudit.trace.notes import MissingWait, Trial
from detaudit.trace.sites import Kind
from detaudit.trace.tickets import NO_SENDER, Ticket

MAX_FLIGHTS = 1024
_PYTHON_API = "distributed_c10d.py"
_BARRIERS = (".barrier", ".monitored_barrier_")
_TORCH = os.path.dirname(torch.__file__) + os.sep
# The fields are the constants, the inputs and the outputs.
_Event = tuple[int, list[Any], list[Any]]


class Collectives:
    """Records each collective's call, keeps it as a `Flight` while it is under way, and then records its delivery."""

    def __init__(
        self, log: EventLog, fingerprints: Fingerprints, store: Store, pins: Pins, streams: Streams, races: Races
    ) -> None:
        self._log, self._fingerprints, self._streams = log, fingerprints, streams
        self._holding, self.queueing = Holding(log, store, pins, streams), Queueing(streams, races)
        self._races = races
        self._missing_waits: set[tuple[LoggedSite, LoggedSite]] = set()
        self._flights = Flights()
        self.unawaited = fingerprints.unawaited
        self.waits = Waits(log, self._flights, self.queueing, self.unawaited, self._land)
        self._turns: dict[object, Iterator[int]] = defaultdict(itertools.count)
        # The callbacks of futures run on the backend's threads.
        self._lock = threading.RLock()
        self.is_on = not COLLECTIVES.missing()

    def install(self, undo: ExitStack) -> None:
        if self.is_on and dist.is_available():
            self.waits.install(undo)
            undo.callback(self.forget)

    @property
    def used(self) -> bool:
        return bool(self._turns)

    def forget(self) -> None:
        """Drop all collectives that are under way, without recording their deliveries."""
        self.unawaited.forget()
        for flight in self._flights:
            self._remove(flight)

    def forked(self) -> None:
        self._lock = threading.RLock()
        internals.keep_for_good([*self._flights, dict(vars(self.unawaited))])
        self.forget()

    def record(
        self, op: Signature, site: LoggedSite, frame: FrameType | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run one op of `torch.distributed`, record its call, and return its result."""
        if not self.is_on:
            self._log.need(COLLECTIVES)
        if op.name.endswith(internals.ON_UNFINISHED):
            result = pass_on(op.call, args, kwargs)
            if op.name.endswith(".wait_tensor"):
                self._waited_for(args[0])
            return result
        call = describe(op, args, kwargs)
        self._log.identity.rank = current_rank()
        # The nth call of an op in a group is the same call on every rank. Each group is counted by itself, since ranks
        # may take turns at several groups in any order.
        series = call.group and (call.group.name, call.group.members), op.name
        number = digest(series, next(self._turns[series]))
        self._forget_stale()
        for earlier in self._flights if op.name.endswith(_BARRIERS) else ():
            earlier.is_behind_barrier = True
        caller = true_caller(frame)
        file = caller.f_code.co_filename if caller else _TORCH
        by_hand = file.endswith(_PYTHON_API)
        in_cpp = call.ends is Ends.BY_WORK and file.startswith(_TORCH) and not by_hand
        batched = self.waits.is_batched(call)
        # Only in a backward pass does torch's C++ go on with other work while a call is under way.
        awaited = in_cpp and internals.current_node() is None
        launch = self.queueing.before(site, call, batched=batched, awaited=awaited)
        ready = self._settle(self._flights.touching(call.sent))
        self.before_write(call.filled)
        inputs = self._fingerprints.of_all(call.sent)
        known = ready and all(v[FINGERPRINT] or not t.numel() for v, t in zip(inputs, call.sent, strict=True))
        self._holding.announce(call, number, inputs if known else None)

        result = self.queueing.run(launch, op, args, kwargs)

        received = call.received(result)
        work = work_of(result) if call.ends is Ends.BY_WORK else None
        # A call that returns no handle is complete as far as the current stream goes.
        is_over = call.ends is Ends.BY_WORK and work is None and not batched
        cover = self.queueing.after(launch, received, is_aside=not is_over) if launch else None
        if launch and is_over and op.name.endswith(".barrier"):
            self._streams.follows(launch.current, None)
        capture = self._streams.capturing() if launch else None
        ticket = Ticket(
            number, len(call.senders), call.group.rank if call.group and call.sends and known else NO_SENDER
        )
        memory = [_marked(unread_value(internals.storage_id(tensor)), tensor) for tensor in received]
        self._emit(
            capture, site, number, lambda n: (call.constants, inputs, [*memory, ticket._replace(number=n).value()])
        )
        if received or (call.ends is Ends.BY_WORK and (call.read_late or cover)):
            flight = Flight(
                site=site,
                step=self._log.step,
                # The flight keeps aliases, since FSDP points its tensors at other memory.
                call=replace(call, sent=[tensor.detach() for tensor in call.read_late], filled=[]),
                received=[tensor.detach() for tensor in received],
                ticket=number,
                by_hand=by_hand,
                in_cpp=in_cpp,
                capture=capture,
                cover=cover,
            )
            self._launch(flight, work)
        return result

    def before_read(self, tensors: Sequence[Any]) -> None:
        """End the collectives that fill these tensors. The program is about to read them, so those should be done."""
        for tensor in tensors:
            if type(tensor) not in internals.PLAIN and internals.is_awaitable(tensor):
                for flight in self._waited_for(*internals.parts(tensor) or ()):
                    if flight.queued:
                        # The work now counts as the recorder's, since the program can no longer wait for it on another
                        # stream.
                        flight.queued.site = None
        self._settle(self._flights.touching(tensors))

    def before_op(self, site: LoggedSite, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> None:
        """Report a missing wait if an op uses an output that the host is still to deliver, as with gloo.

        Unlike a missing wait between streams, this cannot be tried with a delay.
        """
        for tensor in (*read, *written) if self.unawaited.fillings else ():
            for flight in self._flights.touching([tensor]) if self.unawaited.is_filling(tensor) else ():
                if flight.on_host and not (flight.may_end_unseen or flight.is_behind_barrier):
                    self._note_missing_wait(site, flight)
        if written:
            self.before_write(written)

    def _note_missing_wait(self, site: LoggedSite, flight: Flight) -> None:
        if (site, flight.site) not in self._missing_waits:
            self._missing_waits.add((site, flight.site))
            wait = self._races.wait_for_handle(site, flight.work)
            step = self._log.step
            self._log.note(
                MissingWait(site=site, earlier=flight.site, step=step, writes=True, wait=wait, trial=Trial.UNTRIED)
            )

    def before_write(self, tensors: Sequence[torch.Tensor]) -> None:
        """End the collectives that read or write these tensors, which are about to be written."""
        self._settle(self._flights.touching(tensors, or_reading=True))

    def is_filling(self, tensor: torch.Tensor, result: bool) -> bool:
        """Return whether a collective may be writing this tensor.

        A `result` that is being written is left out of the comparison, so for one this is true only if no wait can have
        been made.
        """
        if result:
            return any(not flight.may_end_unseen for flight in self._flights.touching([tensor]))
        return bool(self._flights.touching(internals.wrapped(tensor)))

    def _launch(self, flight: Flight, work: Any) -> None:
        with self._lock:
            self._flights.add(flight)
            self._fingerprints.awaited = self
        if flight.call.ends is Ends.BY_WORK:
            self.waits.expect(flight, work)
        elif flight.call.ends is Ends.ON_RETURN:
            self._land([flight])
        elif flight.queued:
            self.queueing.ends_with(flight.queued, partial(internals.wait_tensor, flight.received[0]))

    def _waited_for(self, *tensors: torch.Tensor) -> list[Flight]:
        """End and return the flights that `wait_tensor` waits for: the functional ones that write these storages."""
        flights = [flight for tensor in tensors for flight in self._flights.writing_storage_of(tensor)]
        flights = [flight for flight in flights if flight.call.ends is Ends.BY_WAIT_TENSOR]
        self.queueing.waited_for([flight.cover for flight in flights if flight.cover])
        self._land(flights)
        return flights

    def _settle(self, flights: list[Flight]) -> bool:
        """End flights whose memory is about to be used, though no wait was seen. Return whether all were done."""
        unfinished = [flight for flight in flights if not flight.landed and not self._is_ready(flight)]
        self._land(unfinished, done=False)
        self._land(flights)
        return not unfinished

    def _is_ready(self, flight: Flight) -> bool:
        if flight.queued:
            return self.queueing.is_waited_for(flight.queued)
        if flight.work is not None and not flight.on_host and self._streams.captures:
            # Asking the device would spoil the capture.
            return True
        return flight.is_done()

    def _land(self, flights: list[Flight], done: bool = True) -> None:
        for flight in flights:
            # A flight stays listed until its outputs are final, so that another thread which wants them waits here.
            with self._lock, self._log.thread().pause():
                if flight.landed:
                    continue
                flight.landed = True
                try:
                    self._deliver(flight, done)
                finally:
                    self._remove(flight)

    def _deliver(self, flight: Flight, done: bool) -> None:
        """Record a delivery. If the work is not `done`, the event has no outputs, which withdraws the call."""
        if not flight.on_host and flight.capture is not self._streams.capturing():
            # The call and its delivery must be in the same capture, or a graph would have one without the other.
            return
        log, outputs = self._log, []
        pooled = flight.site.pooled or log.thread().pooled
        site = log.vary(flight.site, kind=Kind.DELIVERY, pooled=pooled)
        if not done:
            self._holding.announce(flight.call, flight.ticket, None)
        elif not flight.received:
            return
        else:
            outputs = self._fingerprints.of_all(flight.received)
            if site.pin and self._holding.pin(site, flight, outputs):
                outputs = self._fingerprints.of_all(flight.received)
        outputs = list(map(_marked, outputs, flight.received))
        self._emit(flight.capture, site, flight.ticket, lambda number: (number, [], outputs))

    def _emit(self, capture: Capture | None, site: LoggedSite, number: int, event: Callable[[int], _Event]) -> None:
        """Record the event that `event` builds from the call's number, now or after each replay of the capture.

        Each replay counts as a new call, with a number of its own.
        """
        if capture is None:
            self._log.emit(site, *event(number))
            return
        again, replays = self._log.replayed(site), itertools.count()

        def replay(replayed: Callable[[list[Any]], list[Any]]) -> None:
            constants, inputs, outputs = event(digest(number, next(replays)))
            self._log.emit(again, constants, replayed(inputs), replayed(outputs))

        capture.script.append(replay)

    def _forget_stale(self) -> None:
        """Drop the flights that nothing is going to ask for, since a flight keeps its memory alive."""
        for flight in self._flights:
            old = flight.step < self._log.step - 1 or len(self._flights) >= MAX_FLIGHTS
            if old or (not flight.received and self._is_ready(flight)):
                self._remove(flight)

    def _remove(self, flight: Flight) -> None:
        with self._lock:
            self._flights.remove(flight)
            if not self._flights:
                self._fingerprints.awaited = None


def _marked(value: Any, tensor: torch.Tensor) -> Any:
    """Flag the value as partial if the tensor covers only part of its storage."""
    return value + IS_PARTIAL if internals.is_part(tensor) else value
