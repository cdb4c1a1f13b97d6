"""Tells a library's own values from the user's, by where their difference began."""

import os
import re
from collections.abc import Sequence

from detaudit.causes.origin import Origin, Symptom
from detaudit.terms import Frame, Role
from detaudit.trace.sites import Site

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/[^/]+")
_TENSOR_METHODS = os.path.join("torch", "_tensor.py")
_FROM_PYTHON = (Symptom.ENTRY, Symptom.CONSTANT, Symptom.PARTING)
_DRAWN = (Symptom.UNSEEDED, Symptom.RESEEDED)
_MADE_UP = (*_DRAWN, Symptom.UNINITIALIZED, Symptom.ENTRY)


def is_housekeeping(read: Site, origins: Sequence[Origin], is_scalar: bool) -> bool:
    """Return whether the library that reads this value also brought in all that differs about it.

    Examples are a step's time for a progress bar, and a number drawn for the library's own use, such as a DataLoader's
    seed. If that number matters, the results that follow from it differ too.
    """
    readers = {_library(frame) for frame in _library_frames(read)}
    beginnings = [origin for origin in origins if origin.symptom is not Symptom.RECEIVED]
    if read.op != Role.READ or not beginnings:
        return False
    symptoms = (*_FROM_PYTHON, *_DRAWN) if is_scalar else _FROM_PYTHON
    return all(origin.symptom in symptoms and _is_inside(origin.site, readers) for origin in beginnings)


def _is_inside(site: Site, libraries: set[str]) -> bool:
    """Return whether the site's innermost frame is in one of these libraries, with no user code below it."""
    frames = _library_frames(site)
    return bool(frames) and _library(frames[-1]) in libraries


def is_trial(result: Site, origins: Sequence[Origin]) -> bool:
    """Return whether a library asked for this result with values that were only made up for the call.

    Tracing and exporting call a model with a dummy input. `torch.cuda.make_graphed_callables` goes backward from
    unwritten memory. Such a result counts only once something outside that call uses it.
    """
    if not origins:
        return False
    if result.op == Role.OUTPUT:
        is_dummy = all(origin.symptom in _MADE_UP and origin.site.module is None for origin in origins)
        return is_dummy and _library_call(result) is not None
    callers = {frame.file for frame in _library_frames(result)}
    return all(_is_allocated_in(callers, origin) for origin in origins)


def _is_allocated_in(files: set[str], origin: Origin) -> bool:
    stack = origin.site.stack
    return origin.symptom is Symptom.UNINITIALIZED and bool(stack) and stack[-1].file in files


def is_in_same_call(use: Site, output: Site) -> bool:
    """Return whether `use` is inside the library call that asked for `output`, with no user code between."""
    call = _library_call(output)
    frames = _library_frames(use)
    if call is None or not frames:
        return False
    user_line, function = call
    is_same_function = frames[0].file == function.file and frames[0].function == function.function
    return use.frame == user_line and is_same_function


def _library_call(output: Site) -> tuple[Frame, Frame] | None:
    """Return the frames of the user's line and of the library function through which it called the model.

    Return None if no library function lies between the user's line and the model.
    """
    stack = output.stack
    # The stack may end with the line where the model returns, so its last frame is not taken for the caller.
    caller = _last_user_index(stack[:-1])
    if caller is None or stack[caller + 1].user:
        return None
    return stack[caller], stack[caller + 1]


def _library_frames(site: Site) -> list[Frame]:
    """Return the frames below the user's innermost line, except those of `Tensor`'s own methods."""
    user_index = _last_user_index(site.stack)
    below = site.stack if user_index is None else site.stack[user_index + 1 :]
    return [frame for frame in below if not frame.file.endswith(_TENSOR_METHODS)]


def _last_user_index(stack: tuple[Frame, ...]) -> int | None:
    return max((index for index, frame in enumerate(stack) if frame.user), default=None)


def _library(frame: Frame) -> str:
    """Return the folder of a frame's library. Each part of torch counts as a library of its own."""
    installed = _INSTALLED.match(frame.file)
    if installed and not installed[0].endswith("/torch"):
        return installed[0]
    return os.path.dirname(frame.file)
