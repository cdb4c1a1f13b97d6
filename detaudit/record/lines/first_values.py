"""Stores the first run's Python values, and makes a later run's values match them."""

import io
from _pickle import Pickler, loads
from collections import Counter, defaultdict, deque
from contextlib import suppress
from typing import Any, NamedTuple

from detaudit.record.lines.digests import NUMBERS, Digest, Digests
from detaudit.record.lines.lookup import ABSENT, is_instance
from detaudit.terms import Differs
from detaudit.trace.notes import Items

# A process stops making copies once they add up to this size.
MAX_BYTES = 1 << 30
MAX_ITEMS = 200_000
# Only this many items are looked at to tell whether a value can be sorted.
SAMPLED_ITEMS = 100
_ORDERED = (list, tuple, dict)
# This stands for a copy that could not be made. None would not do, since it is stored as a number is.
_NO_COPY = ()


class FirstValue(NamedTuple):
    """What is stored of one value from the first run."""

    fingerprint: int | None
    # For a list, tuple or dict, each item's fingerprint is listed in order.
    items: tuple[int | None, ...] | None = None
    # A number is stored as it is, and anything else as a pickle.
    copy: object = _NO_COPY
    is_plain: bool = True


class FirstValues:
    """Turns values into `FirstValue`s in the first run, and those back into values in a later run."""

    def __init__(self, digests: Digests) -> None:
        self._digests = digests
        self._copied_bytes = 0

    def keep(self, value: object, digest: Digest) -> FirstValue:
        if type(value) in NUMBERS:
            return FirstValue(digest.fingerprint, None, value)
        items = self._item_fingerprints(value)
        return FirstValue(digest.fingerprint, items, self._pickled(value, digest), digest.is_plain)

    def reordered(self, value: Any, first: FirstValue) -> Any:
        """Return this run's own items in the first run's order, or ABSENT if they are not the same items."""
        fingerprints = self._item_fingerprints(value)
        if fingerprints is None or first.items is None:
            return ABSENT
        if None in fingerprints or Counter(fingerprints) != Counter(first.items):
            return ABSENT
        by_fingerprint: dict[int | None, deque[Any]] = defaultdict(deque)
        for fingerprint, item in zip(fingerprints, _items_of(value), strict=True):
            by_fingerprint[fingerprint].append(item)
        return type(value)(by_fingerprint[fingerprint].popleft() for fingerprint in first.items)

    def copy(self, first: FirstValue) -> Any:
        """Return a copy of the first run's value, or ABSENT if none can be made."""
        if type(first.copy) in NUMBERS:
            return first.copy
        if type(first.copy) is not bytes:
            return ABSENT
        try:
            return loads(self._digests.temporary_names.unmasked(first.copy))
        # Unpickling runs a library's own code, which may raise anything.
        except Exception:
            return ABSENT

    def restore(self, target: Any, first: FirstValue) -> bool:
        """Give an object that a call has changed its state from the first run. Return whether that worked."""
        state = self.reordered(target, first)
        if state is ABSENT:
            state = self.copy(first)
        if type(state) is not type(target):
            return False
        # A copy of an object that hashes by its address would be another member.
        if isinstance(target, set) and not first.is_plain:
            return False
        with suppress(Exception):
            if isinstance(target, dict | set):
                target.clear()
                target.update(state)
            elif isinstance(target, list | bytearray) or is_instance(target, "numpy", "ndarray"):
                target[:] = state
            elif hasattr(target, "__setstate__"):
                target.__setstate__(state.__getstate__())
        return self._digests.of(target).fingerprint == first.fingerprint

    def what_differs(self, value: Any, first: FirstValue) -> Differs:
        """Return how a value differs from the first run's: in its order, its number of items, or its values."""
        if self.reordered(value, first) is not ABSENT:
            return Differs.ORDER
        if first.items is not None and type(value) in _ORDERED and len(value) != len(first.items):
            return Differs.NUMBER
        earlier = self.copy(first)
        if earlier is ABSENT:
            return Differs.VALUES
        if is_instance(value, "numpy", "ndarray") and value.shape != getattr(earlier, "shape", None):
            return Differs.NUMBER
        in_any_order = self._digests.of(value, ordered=False).fingerprint
        if in_any_order is not None and in_any_order == self._digests.of(earlier, ordered=False).fingerprint:
            return Differs.ORDER
        return Differs.VALUES

    def _item_fingerprints(self, value: Any) -> tuple[int | None, ...] | None:
        if type(value) not in _ORDERED or len(value) > MAX_ITEMS:
            return None
        return tuple(self._digests.of(item).fingerprint for item in _items_of(value))

    def _pickled(self, value: object, digest: Digest) -> object:
        if digest.is_opaque or digest.fingerprint is None or self._copied_bytes > MAX_BYTES:
            return _NO_COPY
        stream = io.BytesIO()
        try:
            Pickler(stream).dump(value)
        except Exception:
            return _NO_COPY
        self._copied_bytes += stream.tell()
        return self._digests.temporary_names.masked(stream.getvalue())


def kind_of_items(value: Any) -> Items:
    """Classify the items of a list, tuple or dict by what it would take to sort them."""
    if type(value) not in _ORDERED or not value:
        return Items.UNSORTABLE
    kinds: set[Any] = set(map(type, value))
    if all(kind.__name__ == "DirEntry" for kind in kinds):
        return Items.ENTRIES
    if any(kind.__hash__ is object.__hash__ and kind is not type(None) for kind in kinds):
        return Items.ADDRESSED
    if all(_is_sortable(item) for item in list(value)[:SAMPLED_ITEMS]):
        return Items.KEYS if type(value) is dict else Items.SORTABLE
    return Items.UNSORTABLE


def _is_sortable(item: Any) -> bool:
    """Return whether the item can be sorted. For a tuple, its first item is assumed to decide."""
    if type(item) is tuple and item:
        return _is_sortable(item[0])
    return type(item) in (int, float, str, bytes) or is_instance(item, "pathlib", "PurePath")


def _items_of(value: Any) -> list[Any]:
    if type(value) is dict:
        return list(value.items())
    return list(value)
