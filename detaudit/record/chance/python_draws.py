"""Forces the draws of NumPy and `random` to extreme values."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from detaudit.record.chance.extremes import Forcing, Outcome
from detaudit.record.frames import is_own

_UNIFORM = ("random", "rand", "random_sample")
# These functions have no extremes, or write to their argument.
_WITHOUT_EXTREMES = ("shuffle", "permutation", "permuted", "bytes")


def bound_of_bits(frame: FrameType | None) -> int | None:
    """Return the exclusive upper bound of the integer that a call of `getrandbits` is drawn for.

    `random` makes each integer from bits. Return None if the bits are for anything else, or for a shuffle.
    """
    while frame is not None and is_own(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "_randbelow_with_getrandbits":
        return None
    if frame.f_back is not None and frame.f_back.f_code.co_name in _WITHOUT_EXTREMES:
        return None
    return int(frame.f_locals["n"])


def has_extremes(name: str, kwargs: dict[str, Any]) -> bool:
    return name not in _WITHOUT_EXTREMES and kwargs.get("out") is None


def size_of(value: object) -> int:
    """Return how many values one of NumPy's draws has."""
    if isinstance(value, sys.modules["numpy"].ndarray):
        return int(value.size)
    return 1


def forced_numpy(forcing: Forcing, name: str, drawn: Any, draw_again: Callable[[], Any]) -> Any:
    """Return what the program gets in place of `drawn`.

    A uniform draw gets one value at the edge of its range. Any other is replaced by the most extreme of many draws.
    """
    if name in _UNIFORM and isinstance(drawn, float):
        return forcing.uniform
    if name in _UNIFORM:
        drawn.flat[0] = forcing.uniform
        return drawn
    values = [drawn]
    for _ in range(forcing.tries // size_of(drawn)):
        values.append(draw_again())
    # This fails for a choice among objects that NumPy cannot put in one array.
    with suppress(ValueError, TypeError):
        return values[forcing.index_of_extreme(_outcomes(values))]
    return drawn


def _outcomes(values: Sequence[Any]) -> list[Outcome]:
    """Return the outcome of each of NumPy's draws.

    Values that are not numbers, as from `choice`, are ranked by how often they came, so that the rarest is lowest.
    """
    import numpy as np

    drawn = np.array(values).reshape(len(values), -1)
    if drawn.dtype.kind not in "biuf":
        _, kinds, counts = np.unique(drawn.astype(str), return_inverse=True, return_counts=True)
        drawn = counts[kinds].reshape(drawn.shape)
    return list(zip(drawn.min(1).tolist(), drawn.max(1).tolist(), strict=True))
