"""Tells a library's own values from the user's, by where their difference began."""

import os
import re
from collections.abc import Sequence

from detaudit.causes.origin import Origin, Symptom
from detaudit.terms import Frame, Role
from detaudit.trace.sites import Site

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/[^/]+")
_FROM_PYTHON = (Symptom.ENTRY, Symptom.CONSTANT, Symptom.PARTING)
_DRAWN = (Symptom.UNSEEDED, Symptom.RESEEDED)
_MADE_UP = (*_DRAWN, Symptom.UNINITIALIZED, Symptom.ENTRY)


def is_housekeeping(read: Site, origins: Sequence[Origin], scalar: bool) -> bool:
    """Return whether the library that reads this value also brought in all that differs about it.

    Examples are a step's time for a progress bar, and a number drawn for the library's own use, such as a DataLoader's
    seed. If that number matters, the results that follow from it differ too.
    """
    if read.op != Role.READ or not (readers := _library_frames(read)):
        return False
    libraries = {_library(frame) for frame in readers}
    began = [origin for origin in origins if origin.symptom is not Symptom.RECEIVED]
    return bool(began) and all(
        (origin.symptom in _FROM_PYTHON or (scalar and origin.symptom in _DRAWN))
        and any(_library(frame) in libraries for frame in _library_frames(origin.site)[-1:])
        for origin in began
    )


def is_trial(result: Site, origins: Sequence[Origin]) -> bool:
    """Return whether a library asked for this result with values that were only made up for the call.

    Tracing and exporting call a model with a dummy input. `torch.cuda.make_graphed_callables` goes backward from
    unwritten memory. Such a result counts only once something outside that call uses it.
    """
    if not origins:
        return False
    if result.op == Role.OUTPUT:
        is_dummy = all(origin.symptom in _MADE_UP and origin.site.module is None for origin in origins)
        return is_dummy and bool(_library_call(result))
    callers = {frame.file for frame in _library_frames(result)}
    return all(
        origin.symptom is Symptom.UNINITIALIZED and origin.site.stack and origin.site.stack[-1].file in callers
        for origin in origins
    )


def is_in_same_call(use: Site, output: Site) -> bool:
    """Return whether `use` is inside the library call that asked for `output`, with no user code between."""
    call = _library_call(output)
    frames = [(frame.file, frame.function) for frame in _library_frames(use)[:1]]
    return bool(call) and use.frame == call[0] and frames == [(call[1].file, call[1].function)]


def _library_call(output: Site) -> tuple[Frame, ...]:
    """Return the frames of the user's line and of the library function through which it called the model.

    The tuple is empty if no library function lies between the user's line and the model.
    """
    stack = output.stack
    # The stack may end with the line where the model returns.
    calls = [index for index in range(len(stack) - 1) if stack[index].user and not stack[index + 1].user]
    is_last_of_users = bool(calls) and not any(frame.user for frame in stack[calls[-1] + 1 : -1])
    return stack[calls[-1] : calls[-1] + 2] if is_last_of_users else ()


def _library_frames(site: Site) -> list[Frame]:
    """Return the frames below the user's innermost line, except those of `Tensor`'s own methods."""
    inside = site.stack[max((index + 1 for index, frame in enumerate(site.stack) if frame.user), default=0) :]
    return [frame for frame in inside if not frame.file.endswith(os.path.join("torch", "_tensor.py"))]


def _library(frame: Frame) -> str:
    """Return the folder of a frame's library. Each part of torch counts as a library of its own."""
    installed = _INSTALLED.match(frame.file)
    return installed[0] if installed and not installed[0].endswith("/torch") else os.path.dirname(frame.file)
