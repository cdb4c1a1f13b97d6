"""Marks the autograd nodes that a started thread makes, since each thread numbers its nodes from zero."""

from collections.abc import Callable, Iterable
from typing import Any

from detaudit.record.log.timeline import Timeline

# After an op that wrote into a view has returned, autograd makes this many further nodes.
_LATE = 2


class Marks:
    """Stores one thread's timeline in the metadata of its nodes, under `key`.

    A node does not say which thread made it. It is taken to be this thread's if it is behind one of this thread's
    results, and has a number that this thread has given out and not yet found on a node.
    """

    def __init__(self, key: object, timeline: Timeline, nodes_of: Callable[[Any], Iterable[Any]]) -> None:
        self._key = key
        self._timeline = timeline
        self._nodes_of = nodes_of
        # This thread has given out the numbers below `_counted`, and those in `_unfound` are on no marked node yet.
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
        latest = self._latest
        if latest is None:
            return
        waiting = [(node, self._counted) for node in self._nodes_of(latest)]
        while waiting:
            node, later_number = waiting.pop()
            if node is None:
                continue
            number = node._sequence_nr()
            # Within a thread, numbers fall along each edge.
            if number >= later_number or number not in self._unfound:
                continue
            if node.metadata.setdefault(self._key, self._timeline) is self._timeline:
                self._unfound.discard(number)
                waiting += ((earlier, number) for earlier, _ in node.next_functions)

    def mark(self, result: object, counter: int) -> None:
        """Mark the nodes behind a result that already has its node. An autograd.Function's result comes from no op."""
        self.settle()
        self.expect(result, counter)
        self.settle()
        self._latest = None
