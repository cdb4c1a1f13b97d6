"""Keeps an event whose hashes are still on their device as one object, until the trace is written."""

from operator import attrgetter
from typing import Any

from detaudit.record.values.hashing.device import UNSIGNED, Batch, Pending

try:
    from orjson import Fragment, dumps
except ImportError:
    # An audited program may have an interpreter of its own, without orjson.
    dumps = None  # type: ignore[assignment]

_slot_of = attrgetter("slot")


class Postponed:
    """An event as JSON, with a null for pending hash."""

    __slots__ = ("_batch", "_slots", "_text")

    def __init__(self, text: bytes, batch: Batch, slots: tuple[int, ...]) -> None:
        self._text = text
        self._batch = batch
        self._slots = slots

    def value(self) -> object:
        """Return the event with its hashes filled in, for `encode_event`. This waits for the device."""
        values = self._batch.fetched()
        hashes = [values[slot] & UNSIGNED for slot in self._slots]
        template = self._text.replace(b"null", b"%d")
        return Fragment(template % tuple(hashes))


def postponed(event: tuple[Any, ...]) -> object:
    """Return what the writer keeps in place of an event, without waiting for the device.

    An event is a dozen objects, and the garbage collector would visit those of thousands of events again and again.
    """
    if dumps is None:
        return event
    # orjson passes pending object that it cannot write to `default`, and writes the None that it gets back.
    waiting: list[Any] = []
    text = dumps(event, default=waiting.append)
    if not waiting:
        return text
    # Filling in the hashes is only safe if the text holds nothing but numbers.
    if text.count(b"null") != len(waiting) or b"%" in text:
        return event
    for pending in waiting:
        if type(pending) is not Pending or pending.batch is not waiting[0].batch:
            return event
    return Postponed(text, waiting[0].batch, tuple(map(_slot_of, waiting)))
