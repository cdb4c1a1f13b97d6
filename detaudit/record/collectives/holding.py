"""Holds a collective fixed: when every rank sends what it sent before, it delivers what it did then."""

from typing import Any

from detaudit.record import internals
from detaudit.record.collectives.calls import CollectiveCall
from detaudit.record.collectives.pending import PendingCall
from detaudit.record.device.streams import Streams
from detaudit.record.intervene.pins import Pins
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.store import Store
from detaudit.record.values.fingerprints import digest, settled
from detaudit.trace.sites import Kind, Place


class Holding:
    """Tells the other ranks what this one sends, and pins a collective's outputs by the inputs of all senders.

    A pin that went by one rank's inputs would hide another rank's fault. The ranks exchange the hashes of their inputs
    through files, which adds no communication. A sender writes its file before it calls, and complete outputs mean that
    every sender has called, so no rank has to wait for a file.
    """

    def __init__(self, log: EventLog, store: Store, pins: Pins, streams: Streams) -> None:
        self._run_folder = log.run.folder
        self._store = store
        self._pins = pins
        self._streams = streams
        # Every call is announced if any collective is held, since another rank may make the held call from another
        # line.
        places = [hold.place for hold in log.plan.holds]
        self._any_is_held = any(isinstance(place, Place) and place.kind is Kind.DELIVERY for place in places)

    def announce(self, call: CollectiveCall, call_id: int, inputs: list[Any] | None) -> None:
        """Write the hash of this rank's inputs for the other ranks. `inputs` is None if they are not known."""
        if not self._any_is_held or call.sender is None:
            return
        sent = None
        if inputs is not None and not self._in_capture():
            sent = digest(call.constants, settled(inputs))
        self._store.put(self._key(call_id, call.sender), sent)

    def pin(self, site: LoggedSite, pending: PendingCall, outputs: list[Any]) -> bool:
        """Give the outputs the values that the same inputs first gave. Return whether the outputs were replaced."""
        if self._in_capture():
            return False
        # `settled` waits for the device, and so for the senders.
        forms = [form for _, form in settled(outputs)]
        sent = [self._store.get(self._key(pending.call_id, rank)) for rank in pending.call.senders]
        if not sent or None in sent:
            return False
        key = self._pins.key_for_inputs(site, digest(sent, forms), [])
        if self._pins.pin(site, key, pending.received, replace=False) is None:
            return False
        for tensor in pending.received:
            # The write is noted, since another stream may wait for the collective alone.
            self._streams.add_own(tensor, writes=True)
        return True

    def _in_capture(self) -> bool:
        return bool(self._streams.captures) or internals.capturing()

    def _key(self, call_id: int, rank: int) -> int:
        return digest("sent", self._run_folder, call_id, rank)
