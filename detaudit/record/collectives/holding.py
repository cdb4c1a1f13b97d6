"""Holds a collective fixed: when every rank sends what it sent before, it delivers what it did then."""

from typing import Any

from detaudit.record import internals
from detaudit.record.collectives.calls import CollectiveCall
from detaudit.record.collectives.flights import Flight
from detaudit.record.device.streams import Streams
from detaudit.record.intervene.pins import Pins
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.values.fingerprints import digest, settled
from detaudit.record.values.store import Store
from detaudit.trace.sites import Kind, Place


class Holding:
    """A pin that went by one rank's inputs would hide another rank's fault, so the ranks tell each other theirs.

    They do so through files, which adds no communication. A sender writes before it calls, and outputs that are
    complete have had every sender's part, so no rank waits for another.
    """

    def __init__(self, log: EventLog, store: Store, pins: Pins, streams: Streams) -> None:
        self._folder, self._store, self._pins, self._streams = log.run.folder, store, pins, streams
        # Whatever the place, since another rank may make the same call from another line.
        self._active = any(isinstance(h.place, Place) and h.place.kind is Kind.DELIVERY for h in log.plan.holds)

    def announce(self, call: CollectiveCall, ticket: int, inputs: list[Any] | None) -> None:
        """Say what this rank sends. With None, that is not known."""
        if self._active and call.group and call.sends:
            sent = None if inputs is None or self._in_capture() else digest(call.constants, settled(inputs))
            self._store.put(self._key(ticket, call.group.rank), sent)

    def pin(self, site: LoggedSite, flight: Flight, outputs: list[Any]) -> bool:
        """Returns whether the outputs were replaced."""
        if self._in_capture():
            return False
        forms = [form for _, form in settled(outputs)]  # this waits for the device, and so for the senders
        sent = [self._store.get(self._key(flight.ticket, rank)) for rank in flight.call.senders]
        if not sent or None in sent:
            return False
        key = self._pins.key_for_inputs(site, digest(sent, forms), [])
        if self._pins.pin(site, key, flight.received, replace=False) is None:
            return False
        for tensor in flight.received:
            self._streams.add_own(tensor, writes=True)  # another stream may wait for the collective alone
        return True

    def _in_capture(self) -> bool:
        return bool(self._streams.captures) or internals.capturing()

    def _key(self, ticket: int, rank: int) -> int:
        return digest("sent", self._folder, ticket, rank)
