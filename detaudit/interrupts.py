"""Keeps Ctrl-C and its like away from work that must not be left half done."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Make a second Ctrl-C wait until the clean-up after the first is done."""
    received: list[int] = []
    try:
        endings = [each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if callable(signal.getsignal(each))]
        handlers = {each: signal.signal(each, lambda number, _: received.append(number)) for each in endings}
    except ValueError:  # only the main thread gets signals
        handlers = {}
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
    if received:
        signal.raise_signal(received[0])
