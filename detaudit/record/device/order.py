"""Works out from waits which work on one stream is done before later work elsewhere begins."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable

HOST = -1  # stands where the handle of a stream does
_ALL = -2  # likewise, for every stream
now = itertools.count(1).__next__  # one clock for all streams, which ticks whenever it is read


class Order:
    """A vector clock. Whatever the host has waited for is done for every stream, since the host queues their work."""

    def __init__(self) -> None:
        self._done: dict[int, dict[int, int]] = defaultdict(dict)  # for each waiter: up to when, on each stream
        self._events: dict[int, dict[int, int]] = {}
        self.before_host_waits: Callable[[], None] = lambda: None
        self._threads: dict[int, dict[int, int]] = defaultdict(dict)  # the host's waits, by the thread that made them
        self._lock = threading.RLock()

    def is_done(self, stream: int, time: int, waiter: int, *, alone: bool = False) -> bool:
        """Is what was queued on `stream` at `time` done before what `waiter` does next?

        With `alone`, only this thread's waits count for the host.
        """
        host = self._threads[threading.get_ident()] if alone else self._done[HOST]
        if stream == waiter or time <= host.get(_ALL, 0) or time <= host.get(stream, 0):
            return True
        return waiter != HOST and time <= self._done[waiter].get(stream, 0)

    def record(self, event: int, stream: int) -> None:
        self._events[event] = self._up_to_now(stream)

    def forget(self, event: int) -> None:
        self._events.pop(event, None)

    def wait_for_event(self, event: int, waiter: int = HOST) -> None:
        self._learn(self._events.get(event, {}), waiter)

    def wait_for_stream(self, stream: int, waiter: int = HOST) -> None:
        self._learn(self._up_to_now(stream), waiter)

    def wait_for_all(self) -> None:
        self._learn({_ALL: now()}, HOST)

    def _up_to_now(self, stream: int) -> dict[int, int]:
        return self._done[stream] | {stream: now()}

    def _learn(self, done: dict[int, int], waiter: int) -> None:
        if waiter == HOST:
            self.before_host_waits()
        learners = [self._done[waiter], *([self._threads[threading.get_ident()]] if waiter == HOST else [])]
        with self._lock:
            for known, (stream, time) in itertools.product(learners, done.items()):
                known[stream] = max(time, known.get(stream, 0))
