"""Stores the first run's Python values, and makes a later run's values match them."""

import io
from _pickle import Pickler, loads
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any, NamedTuple

from detaudit.record.lines.digests import NUMBERS, Digest, Digests, is_instance
from detaudit.record.lines.lookup import ABSENT
from detaudit.terms import Differs
from detaudit.trace.notes import Items

# A process stops making copies once they add up to this size.
MAX_BYTES = 1 << 30
MAX_ITEMS = 200_000
_ORDERED = (list, tuple, dict)


class FirstValue(NamedTuple):
    """What is stored of one value from the first run."""

    fingerprint: int | None
    # For a list, tuple or dict, each item's fingerprint is listed in order.
    items: tuple[int | None, ...] | None = None
    # A number is stored as it is, and anything else as a pickle. `()` means that there is no copy.
    copy: object = ()
    is_plain: bool = True


class FirstValues:
    def __init__(self, digests: Digests) -> None:
        self._digests = digests
        self._bytes = 0

    def keep(self, value: object, digest: Digest) -> FirstValue:
        if type(value) in NUMBERS:
            return FirstValue(digest.fingerprint, None, value)
        return FirstValue(digest.fingerprint, self._items(value), self._pickle(value, digest), digest.is_plain)

    def reordered(self, value: Any, first: FirstValue) -> Any:
        """Return this run's own items in the first run's order, or ABSENT if they are not the same items."""
        items = self._items(value)
        if items is None or first.items is None or None in items or sorted(items) != sorted(first.items, key=_number):  # type: ignore[type-var]
            return ABSENT
        by_fingerprint: dict[int | None, deque[Any]] = defaultdict(deque)
        for fingerprint, item in zip(items, _items_of(value), strict=True):
            by_fingerprint[fingerprint].append(item)
        return type(value)(by_fingerprint[fingerprint].popleft() for fingerprint in first.items)

    def copy(self, first: FirstValue) -> Any:
        """Return a copy of the first run's value, or ABSENT if none can be made."""
        if type(first.copy) is not bytes:
            return ABSENT if first.copy == () else first.copy
        try:
            return loads(self._digests.unmasked(first.copy))
        # Unpickling runs a library's own code, which may raise anything.
        except Exception:
            return ABSENT

    def restore(self, target: Any, first: FirstValue) -> bool:
        """Give an object that a call has changed its state from the first run. Return whether that worked."""
        value = self.reordered(target, first)
        value = self.copy(first) if value is ABSENT else value
        if type(value) is not type(target) or (isinstance(target, set) and not first.is_plain):
            return False
        with suppress(Exception):
            if isinstance(target, dict | set):
                target.clear()
                target.update(value)
            elif isinstance(target, list | bytearray) or is_instance(target, "numpy", "ndarray"):
                target[:] = value
            elif hasattr(target, "__setstate__"):
                target.__setstate__(value.__getstate__())
        return self._digests.of(target).fingerprint == first.fingerprint

    def what_differs(self, value: Any, first: FirstValue) -> Differs:
        if self.reordered(value, first) is not ABSENT:
            return Differs.ORDER
        earlier = self.copy(first)
        if first.items is not None and type(value) in _ORDERED and len(value) != len(first.items):
            return Differs.NUMBER
        if earlier is ABSENT:
            return Differs.VALUES
        if is_instance(value, "numpy", "ndarray") and value.shape != getattr(earlier, "shape", None):
            return Differs.NUMBER
        ours, theirs = (self._digests.of(each, ordered=False).fingerprint for each in (value, earlier))
        return Differs.ORDER if ours is not None and ours == theirs else Differs.VALUES

    def _items(self, value: Any) -> tuple[int | None, ...] | None:
        if type(value) not in _ORDERED or len(value) > MAX_ITEMS:
            return None
        return tuple(self._digests.of(item).fingerprint for item in _items_of(value))

    def _pickle(self, value: object, digest: Digest) -> object:
        if digest.is_opaque or digest.fingerprint is None or self._bytes > MAX_BYTES:
            return ()
        stream = io.BytesIO()
        try:
            Pickler(stream).dump(value)
        except Exception:
            return ()
        self._bytes += stream.tell()
        return self._digests.masked(stream.getvalue())


def kind_of_items(value: Any) -> Items:
    """Classify the items of a list, tuple or dict by what it would take to sort them."""
    if type(value) not in _ORDERED or not value:
        return Items.UNSORTABLE
    kinds: set[Any] = set(map(type, value))
    if all(kind.__name__ == "DirEntry" for kind in kinds):
        return Items.ENTRIES
    if any(kind.__hash__ is object.__hash__ and kind is not type(None) for kind in kinds):
        return Items.ADDRESSED
    if all(_is_sortable(item) for item in list(value)[:100]):
        return Items.KEYS if type(value) is dict else Items.SORTABLE
    return Items.UNSORTABLE


def _is_sortable(item: Any) -> bool:
    """Return whether the item can be sorted. For a tuple, its first item is assumed to decide."""
    if type(item) is tuple and item:
        return _is_sortable(item[0])
    return type(item) in (int, float, str, bytes) or is_instance(item, "pathlib", "PurePath")


def _items_of(value: Any) -> list[Any]:
    return list(value.items() if type(value) is dict else value)


def _number(fingerprint: int | None) -> int:
    return fingerprint or 0
