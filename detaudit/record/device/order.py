"""Works out from waits which work on one stream is done before later work elsewhere begins."""

import itertools
from collections import defaultdict
from collections.abc import Callable

HOST = -1  # stands where the handle of a stream does
now = itertools.count(1).__next__  # one clock for all streams, which ticks whenever it is read


class Order:
    """A vector clock. Whatever the host has waited for is done for every stream, since the host queues their work."""

    def __init__(self) -> None:
        self._done: dict[int, dict[int, int]] = defaultdict(dict)  # for each waiter: up to when, on each stream
        self._events: dict[int, dict[int, int]] = {}
        self._all_done = 0
        self.before_host_waits: Callable[[], None] = lambda: None

    def is_done(self, stream: int, time: int, waiter: int) -> bool:
        """Is what was queued on `stream` at `time` done before what `waiter` does next?"""
        if stream == waiter or time <= self._all_done:
            return True
        return time <= self._done[waiter].get(stream, 0) or time <= self._done[HOST].get(stream, 0)

    def record(self, event: int, stream: int) -> None:
        self._events[event] = self._up_to_now(stream)

    def forget(self, event: int) -> None:
        self._events.pop(event, None)

    def wait_for_event(self, event: int, waiter: int = HOST) -> None:
        self._learn(self._events.get(event, {}), waiter)

    def wait_for_stream(self, stream: int, waiter: int = HOST) -> None:
        self._learn(self._up_to_now(stream), waiter)

    def wait_for_all(self) -> None:
        self.before_host_waits()
        self._all_done = now()

    def _up_to_now(self, stream: int) -> dict[int, int]:
        return self._done[stream] | {stream: now()}

    def _learn(self, done: dict[int, int], waiter: int) -> None:
        if waiter == HOST:
            self.before_host_waits()
        known = self._done[waiter]
        for stream, time in done.items():
            known[stream] = max(time, known.get(stream, 0))
