"""Holds off what would interrupt a piece of work: a signal that ends the command, or the garbage collector."""

import gc
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Python 3.12 freezes a few hundred objects of its own. A program that calls `gc.freeze` freezes many thousands.
_MOST_FROZEN_BY_PYTHON = 1000
_has_program_frozen = False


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
    """Pause the collector, which takes a quarter of the time that torch needs to load."""
    with collector_paused():
        yield
        age_all_objects()


def age_all_objects() -> None:
    """Move all objects to the collector's oldest generation, and have it count anew toward its next collections.

    What an import makes lives on, and would otherwise be walked twice on its way there, and then again and again.
    """
    global _has_program_frozen
    # Counting frozen objects takes milliseconds, so a program that has some is not asked again.
    _has_program_frozen = _has_program_frozen or gc.get_freeze_count() > _MOST_FROZEN_BY_PYTHON
    # Those would be thawed along with the rest.
    if not _has_program_frozen:
        gc.freeze()
        gc.unfreeze()
