"""Finds the file that a process means by a path."""

import os
import posix  # This has the original functions of `os`, whoever has wrapped them.
import re

# The kernel has the same limit.
_MOST_LINKS = 40
_STREAMS = {"/dev/stdin": "/dev/fd/0", "/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}
_ABOUT_ITSELF = re.compile(r"^(/proc/self|/proc/thread-self|/dev(?=/fd/))(?=/)")


class OtherFileSystem(Exception):
    """The process sees a folder that is not there for us, as it does in a container."""


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def resolve(name: str, pid: int, descriptor: int | None = None, *, follow: bool) -> str:
    """Return the path without links, or an empty string if the call must fail.

    A link at its end is resolved only with `follow`. A relative name starts at the process's `descriptor`, or else at
    its working folder.
    """
    start = f"/proc/{pid}/cwd" if descriptor is None else f"/proc/{pid}/fd/{descriptor}"
    if not name:
        return "" if descriptor is None else _target(start)
    for _ in range(_MOST_LINKS):
        path = _in_real_folder(_from_outside(name, pid, start))
        name = _target(path) if follow and path else ""
        if not name:
            return path
        start = os.path.dirname(path)
    return ""


def _from_outside(name: str, pid: int, start: str) -> str:
    """Return a path that leads any process to where `name` leads the process `pid`."""
    if not os.path.isabs(name):
        return os.path.join(start, name)
    name = _ABOUT_ITSELF.sub(f"/proc/{pid}", _STREAMS.get(name, name))
    return f"/proc/{pid}/root{name}"


def _in_real_folder(path: str) -> str:
    """Return the path with the links in its folder resolved, and its last part left as it is."""
    folder, last = os.path.split(path.rstrip(os.sep))
    if last in (os.curdir, os.pardir):
        return _real_folder(path)
    real = _real_folder(folder)
    return os.path.join(real, last) if real else ""


def _real_folder(folder: str) -> str:
    try:
        descriptor = posix.open(folder, os.O_PATH | os.O_DIRECTORY)
    except (OSError, ValueError):
        return ""
    try:
        found = posix.fstat(descriptor)
        real = posix.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        posix.close(descriptor)
    if not found.st_nlink:
        # The folder has been removed.
        return ""
    try:
        is_the_same = os.path.samestat(found, posix.stat(real))
    except OSError:
        is_the_same = False
    if not is_the_same and not is_within(real, "/proc") and not is_within(real, "/dev"):
        raise OtherFileSystem(real)
    return real


def _target(link: str) -> str:
    try:
        return posix.readlink(link)
    except (OSError, ValueError):
        return ""
