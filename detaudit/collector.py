"""Keeps Python's garbage collector from slowing imports, which make many objects and hardly any garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Python 3.12 freezes a few hundred objects of its own. A program that calls `gc.freeze` freezes many thousands.
_MOST_FROZEN_BY_PYTHON = 1000


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector, which takes a quarter of the time that torch needs to load."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        _skip_young_generations()
        gc.enable()


def _skip_young_generations() -> None:
    """Move all objects to the oldest generation. On their way there, each would otherwise be walked twice."""
    # This would also thaw what the program has frozen.
    if gc.get_freeze_count() <= _MOST_FROZEN_BY_PYTHON:
        gc.freeze()
        gc.unfreeze()
