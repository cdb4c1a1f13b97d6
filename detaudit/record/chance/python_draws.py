"""Forces the draws of NumPy and `random` to extreme values."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from detaudit.record.chance.extremes import Forcing, outcomes_of
from detaudit.record.frames import is_own

_UNIFORM = ("random", "rand", "random_sample")
# These functions have no extremes, or write to their argument.
_ORDERS = ("shuffle", "permutation", "permuted", "bytes")


def bound_of_bits(frame: FrameType | None) -> int | None:
    """Return the exclusive upper bound of the integer that a call of `getrandbits` is drawn for.

    `random` makes each integer from bits. Return None if the bits are for anything else, or for a shuffle.
    """
    while frame is not None and is_own(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "_randbelow_with_getrandbits":
        return None
    is_for_order = frame.f_back is not None and frame.f_back.f_code.co_name in _ORDERS
    return None if is_for_order else int(frame.f_locals["n"])


def has_extremes(name: str, kwargs: dict[str, Any]) -> bool:
    return name not in _ORDERS and kwargs.get("out") is None


def size_of(value: object) -> int:
    return int(value.size) if isinstance(value, sys.modules["numpy"].ndarray) else 1


def forced_numpy(forcing: Forcing, name: str, drawn: Any, again: Callable[[], Any]) -> Any:
    """Return what the program gets in place of `drawn`.

    A uniform draw gets one value at the edge of its range. Any other is replaced by the most extreme of many draws.
    """
    if name in _UNIFORM and isinstance(drawn, float):
        return forcing.uniform
    if name in _UNIFORM:
        drawn.flat[0] = forcing.uniform
        return drawn
    values = [drawn, *(again() for _ in range(forcing.tries // size_of(drawn)))]
    # This fails for a choice among objects that NumPy cannot put in one array.
    with suppress(ValueError, TypeError):
        return values[forcing.index_of_extreme(outcomes_of(values))]
    return drawn
