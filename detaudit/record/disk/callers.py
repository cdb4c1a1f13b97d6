"""Finds the code on whose behalf the standard library works on a file, and the file that it means."""

import os
import sys
from collections.abc import Iterator
from types import FrameType

from detaudit.disk.paths import OtherFileSystem, resolve
from detaudit.record.frames import is_own, is_stdlib


def frames_to_caller() -> Iterator[FrameType]:
    """Yield the frames from here outward, up to the first that is neither detaudit's nor the standard library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        file = frame.f_code.co_filename
        frame = frame.f_back if is_own(file) or is_stdlib(file) else None


def real_path(path: object, dir_fd: int | None = None, *, follow: bool) -> str:
    """Return the file that a path argument of `os` means, or "" if the call will fail."""
    try:
        if isinstance(path, int):
            return resolve("", os.getpid(), path, follow=False)
        name = os.fsdecode(path)  # type: ignore[arg-type]
        start = None if dir_fd is None or dir_fd < 0 else dir_fd
        return resolve(name, os.getpid(), start, follow=follow) if name else ""
    except (TypeError, ValueError, OtherFileSystem):
        return ""
