"""Tells whether every rank gave a collective the same inputs in both runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from detaudit.trace.events import FINGERPRINT, FORM, Event
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind
from detaudit.trace.tickets import NO_SENDER, ticket_of


@dataclass(slots=True)
class _Sent:
    """What the ranks of one run gave to one call."""

    senders: int = 0
    seen: int = 0
    total: int = 0
    withdrawn: bool = False


class Senders:
    """Ranks are compared one after another, so this reads all of them ahead, but only once it is asked."""

    def __init__(self, runs: Sequence[Sequence[Trace]]) -> None:
        self._runs = runs

    def inputs(self, delivery: Event, run: int) -> int | None:
        """A fingerprint of all that the ranks sent, or None unless each one's part is known."""
        sent = self._calls[run].get(delivery.constants)
        return sent.total if sent and sent.seen >= sent.senders > 0 and not sent.withdrawn else None

    def agree(self, a: Event, b: Event) -> bool:
        """Did these deliveries of the two runs follow from the same inputs?"""
        first = self.inputs(a, 0)
        return first is not None and first == self.inputs(b, 1)

    @cached_property
    def _calls(self) -> list[dict[int, _Sent]]:
        return [_read(traces) for traces in self._runs]


def _read(traces: Sequence[Trace]) -> dict[int, _Sent]:
    calls: dict[int, _Sent] = {}
    for trace in traces:
        for event in Trace(trace.path).events():  # reading fills a trace up, so read another
            if event.site.kind is Kind.DELIVERY and not event.outputs:
                calls.setdefault(event.constants, _Sent()).withdrawn = True
            elif event.site.kind is Kind.COLLECTIVE and (ticket := ticket_of(event)) and ticket.sender != NO_SENDER:
                sent = calls.setdefault(ticket.number, _Sent())
                sent.senders, sent.seen = ticket.senders, sent.seen + 1
                values = ((value[FINGERPRINT], value[FORM]) for value in event.inputs)
                sent.total += hash((ticket.sender, event.constants, *values))
    return calls
