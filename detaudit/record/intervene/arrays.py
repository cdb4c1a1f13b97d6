"""Fills the arrays that the user's code gets from `numpy.empty`, as `provoke.py` does for tensors."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import stand_in, when_imported
from detaudit.trace.notes import EmptyArray
from detaudit.trace.plan import ARRAY, HoldKind, RecordRun
from detaudit.trace.sites import Kind, Place

# A larger allocation is not filled, since it may rely on its pages never being touched.
MAX_FILL = 1 << 30
# These are values of NumPy's `dtype.kind`. Booleans count as integers, and complex numbers as floats.
_INTEGER_KINDS = "biu"
_FLOAT_KINDS = "fc"


def float_filler(run: int, salt: int) -> float:
    """Return the filler for floating-point memory in this run. `salt` makes two recordings differ."""
    # The first two terms vary by enough to show in half precision.
    return 0.25 + (run + salt) * 37 % 101 / 128 + salt % 65521 / 2**23


def fill_arrays(undo: ExitStack, log: EventLog) -> None:
    """Wrap NumPy's allocations, once it is imported."""

    def install(numpy: ModuleType) -> None:
        for name in ("empty", "empty_like"):
            stand_in(undo, numpy, name, partial(_allocate, log))

    when_imported(undo, "numpy", install)


def _allocate(log: EventLog, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    array = original(*args, **kwargs)
    # Frame 1 is the stand-in's.
    caller = sys._getframe(2)
    if log.open and log.frames.is_user(caller.f_code.co_filename) and _can_be_filled(array):
        _fill(log, array, caller)
    return array


def _can_be_filled(array: Any) -> bool:
    if not isinstance(array, sys.modules["numpy"].ndarray):
        return False
    return array.dtype.kind in _INTEGER_KINDS + _FLOAT_KINDS and bool(array.nbytes <= MAX_FILL)


def _fill(log: EventLog, array: Any, caller: FrameType) -> None:
    plan = log.plan
    frame = log.frames.stack(caller, caller.f_back)[-1]
    place = Place.of_call(ARRAY, frame, Kind.EMPTY)
    if plan.may_search:
        log.note_once(EmptyArray(frame=frame))
    is_held = plan.has_hold(HoldKind.ARRAYS) or plan.has_hold(HoldKind.ARRAYS, place)
    repeats_first_run = log.kept.repeats(HoldKind.ARRAYS) or log.kept.repeats(HoldKind.ARRAYS, place)
    if is_held and not repeats_first_run:
        array.fill(0)
    elif plan.provoke:
        run = 0 if repeats_first_run else log.run.number
        salt = plan.kind.salt if isinstance(plan.kind, RecordRun) else 0
        if array.dtype.kind in _FLOAT_KINDS:
            array.fill(float_filler(run, salt))
        else:
            # Only 0 and 1 are safe indices.
            array.fill((run + salt) % 2)
