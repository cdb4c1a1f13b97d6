"""Finds the file that a process means by a path."""

import functools
import os
import posix  # This module has the original functions of `os`, whoever has wrapped them.
import re
from collections.abc import Iterable

# The kernel follows at most this many symbolic links.
_MAX_LINKS = 40
_STANDARD_STREAMS = {"/dev/stdin": "/dev/fd/0", "/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}
# These prefixes mean something else to each process.
_OWN_PROCESS_PREFIX = re.compile(r"^(/proc/self|/proc/thread-self|/dev(?=/fd/))(?=/)")


class OtherFileSystem(Exception):
    """The process sees a folder that detaudit cannot see, as happens in a container."""


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def is_within_any(path: str, folders: Iterable[str]) -> bool:
    return f"{path}{os.sep}".startswith(_prefixes_of(tuple(folders)))


@functools.lru_cache
def _prefixes_of(folders: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(folder.rstrip(os.sep) + os.sep for folder in folders)


def without_links(path: str) -> str:
    """Like `os.path.realpath`, but return "" if there is no such file."""
    try:
        descriptor = posix.open(path, getattr(os, "O_PATH", os.O_RDONLY))
        try:
            return posix.readlink(f"/proc/self/fd/{descriptor}")
        finally:
            posix.close(descriptor)
    except (OSError, ValueError):
        return ""


def folders_around(path: str) -> list[str]:
    """Return the folders that hold an absolute path, from its parent out to the root."""
    folders = []
    parent = os.path.dirname(path)
    while parent != path:
        folders.append(parent)
        path = parent
        parent = os.path.dirname(path)
    return folders


def resolve(name: str, pid: int, descriptor: int | None = None, *, follow: bool) -> str:
    """Return the path without links, or an empty string if a call with this name must fail.

    A link at its end is resolved only with `follow`. A relative name starts at the process's `descriptor`, or else at
    its working folder. An empty name means the file of the `descriptor` itself.
    """
    start = f"/proc/{pid}/cwd" if descriptor is None else f"/proc/{pid}/fd/{descriptor}"
    if not name:
        return "" if descriptor is None else _link_target(start)
    for _ in range(_MAX_LINKS):
        path = _in_real_folder(_seen_from_outside(name, pid, start))
        if not path or not follow:
            return path
        name = _link_target(path)
        if not name:
            return path
        start = os.path.dirname(path)
    return ""


def _seen_from_outside(name: str, pid: int, start: str) -> str:
    """Return a path that leads any process to where `name` leads the process `pid`."""
    if not os.path.isabs(name):
        return os.path.join(start, name)
    name = _STANDARD_STREAMS.get(name, name)
    name = _OWN_PROCESS_PREFIX.sub(f"/proc/{pid}", name)
    return f"/proc/{pid}/root{name}"


def _in_real_folder(path: str) -> str:
    """Return the path with the links in its folder resolved, and its last part left as it is."""
    folder, last_part = os.path.split(path.rstrip(os.sep))
    if last_part in (os.curdir, os.pardir):
        return _real_folder(path)
    real_folder = _real_folder(folder)
    if not real_folder:
        return ""
    return os.path.join(real_folder, last_part)


def _real_folder(folder: str) -> str:
    """Return the folder without links, or an empty string if it does not exist. Raises OtherFileSystem."""
    try:
        descriptor = posix.open(folder, os.O_PATH | os.O_DIRECTORY)
    except (OSError, ValueError):
        return ""
    try:
        status = posix.fstat(descriptor)
        real_folder = posix.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        posix.close(descriptor)
    has_been_removed = status.st_nlink == 0
    if has_been_removed:
        return ""
    try:
        is_visible = os.path.samestat(status, posix.stat(real_folder))
    except OSError:
        is_visible = False
    if not is_visible and not is_within_any(real_folder, ("/proc", "/dev")):
        raise OtherFileSystem(real_folder)
    return real_folder


def _link_target(link: str) -> str:
    try:
        return posix.readlink(link)
    except (OSError, ValueError):
        return ""
