"""Delays Ctrl-C and other ending signals during work that must not be left half done."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back SIGINT, SIGTERM and SIGHUP until the block ends, so that a second Ctrl-C cannot break a clean-up."""
    received: list[int] = []

    def remember(number: int, _frame: object) -> None:
        received.append(number)

    earlier_handlers = {}
    # Handlers can be set only in the main thread, which is also the only one that gets signals.
    with suppress(ValueError):
        for number in _ENDING_SIGNALS:
            has_python_handler = callable(signal.getsignal(number))
            if has_python_handler:
                earlier_handlers[number] = signal.signal(number, remember)
    try:
        yield
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
