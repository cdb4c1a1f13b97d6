"""Marks the autograd nodes that a started thread makes, since each thread numbers its own from zero."""

from collections.abc import Callable, Iterable
from typing import Any

from detaudit.record.log.timeline import Timeline

_LATE = 2  # the nodes that autograd makes after an op has returned, if it wrote into a view


class Marks:
    """Leaves one thread's timeline in the metadata of its nodes, under `key`.

    A node does not say whose it is. It is taken for this thread's if it leads to a result here, and has a number that
    this thread has given out and not yet found.
    """

    def __init__(self, key: object, timeline: Timeline, nodes_of: Callable[[Any], Iterable[Any]]) -> None:
        self._key, self._timeline, self._nodes_of = key, timeline, nodes_of
        self._unfound: set[int] = set()
        self._counted = 0
        self._latest: object = None

    def expect(self, result: object, counter: int) -> None:
        """Keep `result` for `settle`, since an op's result gets its node only after the op has returned."""
        self._unfound.update(range(self._counted, counter + _LATE))
        self._counted = counter + _LATE
        self._latest = result if len(self._unfound) > _LATE else None

    def settle(self) -> None:
        """Mark the nodes that made the latest result. Another thread may call this."""
        if (latest := self._latest) is None:
            return
        waiting = [(node, self._counted) for node in self._nodes_of(latest)]
        while waiting:
            node, later = waiting.pop()
            # Within a thread, numbers fall along each edge.
            if node is None or (number := node._sequence_nr()) >= later or number not in self._unfound:
                continue
            if node.metadata.setdefault(self._key, self._timeline) is self._timeline:
                self._unfound.discard(number)
                waiting += ((earlier, number) for earlier, _ in node.next_functions)

    def mark(self, result: object, counter: int) -> None:
        """Mark the nodes that made a finished result. No op shows that of a Function."""
        self.settle()
        self.expect(result, counter)
        self.settle()
        self._latest = None
