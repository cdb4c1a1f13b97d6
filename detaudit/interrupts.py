"""Delays Ctrl-C and other ending signals during work that must not be left half done."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back SIGINT, SIGTERM and SIGHUP until the block ends, so that a second Ctrl-C cannot break a clean-up."""
    received: list[int] = []
    try:
        endings = [each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if callable(signal.getsignal(each))]
        handlers = {each: signal.signal(each, lambda number, _: received.append(number)) for each in endings}
    except ValueError:
        # Handlers can be set only in the main thread, which is also the only one that gets signals.
        handlers = {}
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
    if received:
        signal.raise_signal(received[0])
