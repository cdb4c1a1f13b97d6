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
    """Did the library that reads this value also bring in all that differs about it?

    Such are a step's time for a progress bar, and a number drawn for the library's own use, as a loader's seed is.
    If that number matters, the results that follow from it show so.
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
    """Has a library asked for this result with values that were only made up for the call?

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
    """Is it still the library's call that asked for this output, with no code of the user's in between?"""
    call = _library_call(output)
    frames = [(frame.file, frame.function) for frame in _library_frames(use)[:1]]
    return bool(call) and use.frame == call[0] and frames == [(call[1].file, call[1].function)]


def _library_call(output: Site) -> tuple[Frame, ...]:
    """The user's line and the function that it calls, if that has called the model."""
    stack = output.stack
    # The stack may end with the line where the model returns.
    calls = [index for index in range(len(stack) - 1) if stack[index].user and not stack[index + 1].user]
    is_last_of_users = bool(calls) and not any(frame.user for frame in stack[calls[-1] + 1 : -1])
    return stack[calls[-1] : calls[-1] + 2] if is_last_of_users else ()


def _library_frames(site: Site) -> list[Frame]:
    """The frames inside the user's innermost line, but for the methods of tensors."""
    inside = site.stack[max((index + 1 for index, frame in enumerate(site.stack) if frame.user), default=0) :]
    return [frame for frame in inside if not frame.file.endswith(os.path.join("torch", "_tensor.py"))]


def _library(frame: Frame) -> str:
    """The folder of a frame's library. Each part of torch is a library of its own."""
    installed = _INSTALLED.match(frame.file)
    return installed[0] if installed and not installed[0].endswith("/torch") else os.path.dirname(frame.file)
