"""Tells whether every rank gave a collective the same inputs in both runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from detaudit.trace.collective_calls import NO_SENDER, identity_of
from detaudit.trace.events import FINGERPRINT, FORM, Event
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind


@dataclass(slots=True)
class _Sent:
    """What the ranks of one run gave to one call."""

    # The inputs of `senders` ranks decide the outputs, and those of `seen` ranks were found in the traces.
    senders: int = 0
    seen: int = 0
    # The ranks' hashes are summed, so the order in which their traces are read does not matter.
    total: int = 0
    # The call's memory was touched while its work may have been running.
    withdrawn: bool = False


class Senders:
    """Knows what all ranks sent to each collective.

    Ranks are compared one after another, so this has to read all their traces ahead. It does so on first use.
    """

    def __init__(self, runs: Sequence[Sequence[Trace]]) -> None:
        self._runs = runs

    def inputs(self, delivery: Event, run: int) -> int | None:
        """Return a fingerprint of all that the ranks sent, or None unless each rank's part is known."""
        sent = self._calls[run].get(delivery.constants)
        if sent is None or sent.withdrawn:
            return None
        is_known = 0 < sent.senders <= sent.seen
        return sent.total if is_known else None

    def agree(self, a: Event, b: Event) -> bool:
        """Return whether these two deliveries, one from each run, are known to follow from the same inputs."""
        first = self.inputs(a, 0)
        return first is not None and first == self.inputs(b, 1)

    @cached_property
    def _calls(self) -> list[dict[int, _Sent]]:
        return [_read(traces) for traces in self._runs]


def _read(traces: Sequence[Trace]) -> dict[int, _Sent]:
    """Return what was sent to each collective of one run, by the number that all ranks give that call."""
    calls: dict[int, _Sent] = {}
    for trace in traces:
        # A `Trace` gathers notes and counts as it is read, so this extra pass uses a new one.
        for event in Trace(trace.path).events():
            if event.site.kind is Kind.DELIVERY and not event.outputs:
                calls.setdefault(event.constants, _Sent()).withdrawn = True
            elif event.site.kind is Kind.COLLECTIVE:
                _add_call(calls, event)
    return calls


def _add_call(calls: dict[int, _Sent], call: Event) -> None:
    """Add what one rank has sent."""
    identity = identity_of(call)
    if identity.sender == NO_SENDER:
        return
    sent = calls.setdefault(identity.number, _Sent())
    sent.senders = identity.senders
    sent.seen += 1
    values = [(value[FINGERPRINT], value[FORM]) for value in call.inputs]
    sent.total += hash((identity.sender, call.constants, *values))
