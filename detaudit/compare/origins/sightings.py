"""Remembers the values that were last seen to differ in each storage, with their taints.

A new storage often gets the id of a dead one, so `set_` drops the taint of what it adopts. But it may also be given
memory that is in use. If a read then finds the very values that differed there before, it was such memory.
"""

from detaudit.trace.events import FINGERPRINT, OFFSET, STORAGE, Value


class Sightings:
    def __init__(self) -> None:
        # The keys are the second run's storage, and then the offset in it.
        self._latest: dict[int, dict[int, tuple[Value, int]]] = {}

    def add(self, x: Value, y: Value, taint: int) -> None:
        by_offset = self._latest.setdefault(y[STORAGE], {})
        by_offset[y[OFFSET]] = (_contents(x, y), taint)

    def forget(self, storage: int) -> None:
        self._latest.pop(storage, None)

    def taint_of(self, x: Value, y: Value) -> int:
        """Return the taint with which these very values were last seen here, or 0."""
        by_offset = self._latest.get(y[STORAGE], {})
        contents, taint = by_offset.get(y[OFFSET], (None, 0))
        return taint if contents == _contents(x, y) else 0


def _contents(x: Value, y: Value) -> Value:
    return x[STORAGE], x[FINGERPRINT], y[FINGERPRINT]
