"""Works out from waits which work on one stream is done before later work elsewhere begins."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable

HOST = -1  # stands where the number of a stream does
now = itertools.count(1).__next__  # one clock for all streams, which ticks whenever it is read
Progress = dict[int, int]  # for each stream, the time up to which its work is done


class Order:
    """A vector clock. Whatever the host has waited for is done for every stream, since the host queues their work."""

    def __init__(self) -> None:
        self._done: dict[int, Progress] = defaultdict(dict)  # by waiter
        self.before_host_waits: Callable[[], None] = lambda: None
        self._threads: dict[int, Progress] = defaultdict(dict)  # the host's waits, by the thread that made them
        self._lock = threading.RLock()

    def is_done(self, stream: int, time: int, waiter: int, *, alone: bool = False) -> bool:
        """Is what was queued on `stream` at `time` done before what `waiter` does next?

        With `alone`, only this thread's waits count for the host.
        """
        host = self._threads[threading.get_ident()] if alone else self._done[HOST]
        if stream == waiter or time <= host.get(stream, 0):
            return True
        return waiter != HOST and time <= self._done[waiter].get(stream, 0)

    def up_to_now(self, stream: int) -> Progress:
        """All that is done once the work that is queued on `stream` is."""
        return self._done[stream] | {stream: now()}

    def wait_for_stream(self, stream: int, waiter: int = HOST) -> None:
        self.wait_for(self.up_to_now(stream), waiter)

    def wait_for(self, done: Progress, waiter: int = HOST) -> None:
        learners = [self._done[waiter]]
        if waiter == HOST:
            self.before_host_waits()
            learners.append(self._threads[threading.get_ident()])
        with self._lock:
            for known, (stream, time) in itertools.product(learners, done.items()):
                known[stream] = max(time, known.get(stream, 0))
