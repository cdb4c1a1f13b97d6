"""Works out from waits which work on one stream is done before later work elsewhere begins."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable

# The host is treated as one more stream, with this number.
HOST = -1
# All streams share one logical clock, which ticks whenever it is read.
now = itertools.count(1).__next__
# This maps a stream's number to the time up to which its work is done.
Progress = dict[int, int]


class Order:
    """A vector clock. Whatever the host has waited for is done for every stream, since the host queues their work.

    `Streams` has two. One counts only the program's waits, and the other the recorder's too.
    """

    def __init__(self) -> None:
        # For each stream and for the host, this is the work that it has waited for.
        self._done: dict[int, Progress] = defaultdict(dict)
        # `Races` sets this, to check shared memory before a wait hides a write to it.
        self.before_host_waits: Callable[[], None] = lambda: None
        # The host's waits are also kept by the id of the thread that made them.
        self._done_for_thread: dict[int, Progress] = defaultdict(dict)
        self._lock = threading.RLock()

    def is_done(self, stream: int, time: int, waiter: int, *, this_thread_only: bool = False) -> bool:
        """Return whether the work queued on `stream` at `time` is done before whatever `waiter` does next.

        With `this_thread_only`, the waits of the host's other threads do not count.
        """
        done_for_host = self._done_for_thread[threading.get_ident()] if this_thread_only else self._done[HOST]
        if stream == waiter or time <= done_for_host.get(stream, 0):
            return True
        return waiter != HOST and time <= self._done[waiter].get(stream, 0)

    def up_to_now(self, stream: int) -> Progress:
        """Return all the work that is done once `stream` has finished what is queued on it now."""
        return self._done[stream] | {stream: now()}

    def wait_for_stream(self, stream: int, waiter: int = HOST) -> None:
        """Note that `waiter` waits for all that is queued on `stream` now."""
        self.wait_for(self.up_to_now(stream), waiter)

    def wait_for(self, awaited: Progress, waiter: int = HOST) -> None:
        """Note that `waiter` waits for this work."""
        clocks = [self._done[waiter]]
        if waiter == HOST:
            self.before_host_waits()
            clocks.append(self._done_for_thread[threading.get_ident()])
        with self._lock:
            for clock, (stream, time) in itertools.product(clocks, awaited.items()):
                clock[stream] = max(time, clock.get(stream, 0))
