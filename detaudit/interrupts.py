"""Holds off what would interrupt a piece of work: a signal that ends the command, or the garbage collector."""

import gc
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Python 3.12 freezes a few hundred objects of its own. A program that calls `gc.freeze` freezes many thousands.
_MOST_FROZEN_BY_PYTHON = 1000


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


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector, for work that makes many objects and hardly any cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pause the collector, which takes a quarter of the time that torch needs to load.

    Afterwards, all objects are moved to the oldest generation. On their way there, each would be walked twice.
    """
    with collector_paused():
        yield
        # Moving them would also thaw what the program has frozen.
        if gc.get_freeze_count() <= _MOST_FROZEN_BY_PYTHON:
            gc.freeze()
            gc.unfreeze()
