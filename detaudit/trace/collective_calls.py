"""Ties one call of a collective to the same call on the other ranks, and to what it later delivers.

The call is a `COLLECTIVE` event whose last output is a `CallIdentity`. The matching `DELIVERY` event has the call's
number as its `constants`. A delivery with no outputs withdraws the call, because its memory was touched while the work
may have been running.
"""

from typing import NamedTuple

from detaudit.trace.events import NO_STORAGE, Event, Value

NO_SENDER = -1


class CallIdentity(NamedTuple):
    """Identifies one call of a collective. Its number is the same on every rank of one run."""

    number: int
    # The inputs of this many ranks decide the outputs. It is 0 if that is not known.
    senders: int
    # This is the rank within its group, or NO_SENDER if it sends nothing or its inputs could not be read.
    sender: int

    def value(self) -> Value:
        return self.number, NO_STORAGE, self.senders, self.sender


def identity_of(call: Event) -> CallIdentity:
    """Return the identity of a collective's call."""
    number, _, senders, sender = call.outputs[-1]
    return CallIdentity(number, senders, sender)
