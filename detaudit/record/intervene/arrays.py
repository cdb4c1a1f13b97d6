"""Fills the arrays that the user's code gets from `numpy.empty`, as `provoke.py` does for tensors."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import stand_in, when_imported
from detaudit.trace.notes import EmptyArray
from detaudit.trace.plan import ARRAY, HoldKind, RecordRun
from detaudit.trace.sites import Kind, Line, Place

# A larger allocation is not filled, since it may rely on its pages never being touched.
MAX_FILL = 1 << 30


def finite(run: int, salt: int) -> float:
    """Return the filler for floating-point memory in this run. `salt` makes two recordings differ."""
    # The first two terms vary by enough to show in half precision.
    return 0.25 + (run + salt) * 37 % 101 / 128 + salt % 65521 / 2**23


def fill_arrays(undo: ExitStack, log: EventLog) -> None:
    def install(numpy: ModuleType) -> None:
        for name in ("empty", "empty_like"):
            stand_in(undo, numpy, name, partial(_allocate, log))

    if log.plan.provoke or any(hold.kind is HoldKind.ARRAYS for hold in log.plan.holds):
        when_imported(undo, "numpy", install)


def _allocate(log: EventLog, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Going two frames up skips the stand-in.
    array, caller = original(*args, **kwargs), sys._getframe(2)
    if not (
        log.open and log.frames.is_user(caller.f_code.co_filename) and isinstance(array, sys.modules["numpy"].ndarray)
    ):
        return array
    if array.dtype.kind not in "biufc" or array.nbytes > MAX_FILL:
        return array
    plan, frame = log.plan, log.frames.stack(caller, caller.f_back)[-1]
    place = Place(Kind.EMPTY, ARRAY, Line(frame.file, frame.line))
    if plan.has_hold(HoldKind.ARRAYS) or plan.has_hold(HoldKind.ARRAYS, place):
        array.fill(0)
        log.note_once(EmptyArray(frame=frame))
    elif plan.provoke:
        salt = plan.kind.salt if isinstance(plan.kind, RecordRun) else 0
        array.fill(finite(log.run.number, salt) if array.dtype.kind in "fc" else (log.run.number + salt) % 2)
    return array
