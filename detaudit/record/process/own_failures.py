"""Tells the auditor of an error in the recorder at once, since the program may catch it and go on."""

import os
import platform

# `posix` has the functions that `os` had before they were wrapped.
import posix
import sys
import traceback
from contextlib import ExitStack, suppress
from types import FrameType

import detaudit
from detaudit.errors import DetauditError
from detaudit.record import patching
from detaudit.record.headroom import headroom
from detaudit.space import FULL
from detaudit.trace.names import FAILED

# These are the device's own errors, wherever they surface.
_DEVICE_ERRORS = ("OutOfMemoryError", "AcceleratorError")
# A report shows this many of the frames above the recorder.
_CALLERS_SHOWN = 6
_LONGEST_SUMMARY = 300


class OwnFailures:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def install(self, undo: ExitStack) -> None:
        patching.on_error.append(self._report_if_own)
        undo.callback(patching.on_error.remove, self._report_if_own)

    def _report_if_own(self, error: Exception) -> None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        culprit = patching.working_frame(frames)
        if culprit is None or _would_happen_anyway(error, culprit):
            return
        with suppress(OSError):
            self._write(_described(error, frames[0]))

    def _write(self, description: str) -> None:
        path = os.path.join(self._folder, f"{os.getpid()}{FAILED}")
        # `O_EXCL` keeps only a process's first failure. The others may follow from it.
        descriptor = posix.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        try:
            posix.write(descriptor, description.encode(errors="replace"))
        finally:
            posix.close(descriptor)


def _would_happen_anyway(error: Exception, culprit: FrameType) -> bool:
    """Return whether the error is no bug of the recorder's: it only surfaced there, or has a message of its own."""
    if isinstance(error, RecursionError):
        depth = sum(1 for _ in traceback.walk_stack(culprit))
        # Calls through C count toward the limit too, and have no frames.
        return depth > (headroom.limit or 0) // 4
    is_device_error = type(error).__name__ in _DEVICE_ERRORS or str(error).startswith("CUDA error")
    is_full_disk = isinstance(error, OSError) and error.errno in FULL
    return is_device_error or is_full_disk or isinstance(error, DetauditError | MemoryError)


def _described(error: Exception, entry: FrameType) -> str:
    """Return a line that sums the error up, followed by all that a bug report needs."""
    first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
    parts = [f"{first_line[:_LONGEST_SUMMARY]}\n", "Traceback (most recent call last):\n"]
    if entry.f_back:
        parts += traceback.format_stack(entry.f_back, limit=_CALLERS_SHOWN)
    parts += traceback.format_tb(error.__traceback__)
    parts += traceback.format_exception_only(error)
    torch_version = getattr(sys.modules.get("torch"), "__version__", "not imported")
    parts.append(f"detaudit {detaudit.__version__}, torch {torch_version}, Python {platform.python_version()}")
    return "".join(parts)
