"""Tells a library's own values from the user's, by where their difference began."""

import os
import re

from detaudit.causes.origin import Origin, Symptom
from detaudit.terms import Frame, Role
from detaudit.trace.sites import Site

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/[^/]+")
_FROM_PYTHON = (Symptom.ENTRY, Symptom.CONSTANT, Symptom.PARTING)
_DRAWN = (Symptom.UNSEEDED, Symptom.RESEEDED)


def is_housekeeping(read: Site, origins: list[Origin], scalar: bool) -> bool:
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


def is_warm_up(gradient: Site, origins: list[Origin]) -> bool:
    """Did the library that asks for this gradient make it differ, by going backward from unwritten memory?

    `torch.cuda.make_graphed_callables` does so to warm up. Such a gradient counts only once something uses it.
    """
    if gradient.op != Role.GRADIENT or not origins:
        return False
    callers = {frame.file for frame in _library_frames(gradient)}
    return all(
        origin.symptom is Symptom.UNINITIALIZED and origin.site.stack and origin.site.stack[-1].file in callers
        for origin in origins
    )


def _library_frames(site: Site) -> list[Frame]:
    """The frames inside the user's innermost line, but for the methods of tensors."""
    inside = site.stack[max((index + 1 for index, frame in enumerate(site.stack) if frame.user), default=0) :]
    return [frame for frame in inside if not frame.file.endswith(os.path.join("torch", "_tensor.py"))]


def _library(frame: Frame) -> str:
    """The folder of a frame's library. Each part of torch is a library of its own."""
    installed = _INSTALLED.match(frame.file)
    return installed[0] if installed and not installed[0].endswith("/torch") else os.path.dirname(frame.file)
