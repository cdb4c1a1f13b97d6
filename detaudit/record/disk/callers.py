"""Finds the code on whose behalf the standard library works on a file, and the file that it means."""

import os
import sys
from collections.abc import Iterator
from types import FrameType

from detaudit.disk.paths import OtherFileSystem, resolve
from detaudit.record.frames import is_own, is_stdlib


def calling_frame() -> FrameType:
    """Return the innermost frame that is neither detaudit's nor the standard library's, or else the outermost one."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_intermediate(frame):
        frame = frame.f_back
    return frame


def intermediate_frames() -> Iterator[FrameType]:
    """Yield the frames from here outward, up to but without the `calling_frame`."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_intermediate(frame):
        yield frame
        frame = frame.f_back


def _is_intermediate(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return is_own(file) or is_stdlib(file)


def real_path(path: object, dir_fd: int | None = None, *, follow: bool) -> str:
    """Return the file that a path argument of `os` means, or an empty string if the call will fail."""
    try:
        if isinstance(path, int):
            return resolve("", os.getpid(), path, follow=False)
        name = os.fsdecode(path)  # type: ignore[arg-type]
        if not name:
            return ""
        # An audit event has a negative number where the call was given no `dir_fd`.
        if dir_fd is not None and dir_fd < 0:
            dir_fd = None
        return resolve(name, os.getpid(), dir_fd, follow=follow)
    except (TypeError, ValueError, OtherFileSystem):
        return ""
