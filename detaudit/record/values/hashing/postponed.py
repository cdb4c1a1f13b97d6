"""Keeps a group of events whose hashes are still on their device as one object, until the trace is written."""

from operator import attrgetter, getitem
from typing import Any, SupportsBytes

from detaudit.record.values.hashing.device import Pending
from detaudit.trace.writer import encode_events

try:
    from orjson import dumps
except ImportError:
    # An audited program may have an interpreter of its own, without orjson.
    dumps = None  # type: ignore[assignment]

_batch_of = attrgetter("batch")
_slot_of = attrgetter("slot")
_values_of = attrgetter("values")


class _Template:
    """Events as JSON, with a null for each pending hash."""

    def __init__(self, text: bytes, waiting: list[Pending]) -> None:
        self._text = text
        self._batches = tuple(map(_batch_of, waiting))
        self._slots = tuple(map(_slot_of, waiting))

    def __bytes__(self) -> bytes:
        for batch in dict.fromkeys(self._batches):
            batch.fetched()
        hashes = tuple(map(getitem, map(_values_of, self._batches), self._slots))
        return self._text.replace(b"null", b"%d") % hashes


class _Unencoded:
    """Events that are kept as they are."""

    def __init__(self, events: list[Any]) -> None:
        self._events = events

    def __bytes__(self) -> bytes:
        return encode_events(self._events)


def postponed(events: list[Any]) -> SupportsBytes | bytes:
    """Return what the writer keeps in place of the events. Only turning that into bytes waits for the device.

    An event is a dozen objects, and the garbage collector would visit those of thousands of events again and again.
    """
    if dumps is None:
        return _Unencoded(events)
    # orjson passes each object that it cannot write to `default`, and writes the None that it gets back.
    waiting: list[Any] = []
    text = dumps(events, default=waiting.append)[1:-1]
    if not waiting:
        return text
    # Filling in the hashes is only safe if the text holds nothing but numbers.
    has_only_numbers = text.count(b"null") == len(waiting) and b"%" not in text
    if has_only_numbers and set(map(type, waiting)) == {Pending}:
        return _Template(text, waiting)
    return _Unencoded(events)
