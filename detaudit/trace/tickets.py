"""Ties one call of a collective to the same call on the other ranks, and to what it later delivers.

The call is a `COLLECTIVE` event, whose last output is its ticket. A `DELIVERY` event has the ticket's number as its
constants. One with no outputs withdraws the call: its memory was touched while the work may have been running.
"""

from typing import NamedTuple

from detaudit.trace.events import NO_STORAGE, STORAGE, Event, Value

NO_SENDER = -1


class Ticket(NamedTuple):
    number: int  # the same on every rank of one run
    senders: int  # how many ranks' inputs decide the outputs; 0 if that is not known
    sender: int  # this rank within the group, if it is one of them and its inputs could be read

    def value(self) -> Value:
        return self.number, NO_STORAGE, self.senders, self.sender


def ticket_of(call: Event) -> Ticket | None:
    """The ticket of a call. Older recordings have none."""
    if not call.outputs or call.outputs[-1][STORAGE] != NO_STORAGE:
        return None
    number, _, senders, sender = call.outputs[-1]
    return Ticket(number, senders, sender)
