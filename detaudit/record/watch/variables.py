"""Finds the variable by which the user's code knows an object."""

import inspect
import sys
from types import FrameType

from detaudit.record.frames import Frames

# A larger container is taken to hold data, and is not searched.
MAX_ITEMS = 64


def variable_of(target: object, frame: FrameType | None, frames: Frames) -> str | None:
    """Return the user's name for `target`. The outermost frame wins, since a helper calls every model `model`."""
    users = []
    while frame is not None and frame is not frames.root:
        if frames.is_user(frame.f_code.co_filename):
            users.append(frame)
        frame = frame.f_back
    scopes = [scope for each in reversed(users) for scope in (each.f_globals, _locals(each))]
    for scope in scopes:
        # Names come in order of their first assignment, so a list comes before the variable of a loop over it.
        for name, value in list(scope.items()):
            if not name.startswith("__") and (found := _path(target, name, value)):
                return found
    return None


def _path(target: object, name: str, value: object) -> str | None:
    if value is target:
        return name
    if type(value) in (list, tuple, dict) and isinstance(value, list | tuple | dict) and len(value) <= MAX_ITEMS:
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        return next((f"{name}[{key!r}]" for key, item in items if item is target and isinstance(key, str | int)), None)
    if name == "self":
        return next((key for key, item in getattr(value, "__dict__", {}).items() if item is target), None)
    return None


def _locals(frame: FrameType) -> dict[str, object]:
    """Return a copy of a frame's locals."""
    shared = frame.f_locals
    copied = dict(shared)
    # Python keeps the snapshot `f_locals` with the frame, which would keep tensors alive that the program deletes.
    unused = sys.getrefcount(shared) <= 3 and frame.f_trace is None
    if unused and type(shared) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        shared.clear()
    return copied
