"""The line between the auditor and the Python processes of a run: settings go one way, and messages the other."""

import json
import os
import posix  # the functions that `os` has, whoever wraps them
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from detaudit.terms import StrEnum

SETTINGS_VARIABLE = "DETAUDIT_FILES"
LARGEST_MESSAGE = 1 << 16


class Hearing(StrEnum):
    """Who tells the auditor of a change."""

    KERNEL = "kernel"
    PYTHON = "python"
    NOBODY = "nobody"


class Topic(StrEnum):
    CHANGE = "change"  # the fields of a `FileChange`
    LISTENER = "listener"  # comes with the descriptor of a filter that the process has put on itself
    CACHE = "cache"  # a folder that a library uses as its cache
    FOUND = "found"  # a path that an earlier run left, and the line that found it
    SOUGHT = "sought"  # a pattern for paths, and the line that looked for them
    MISSED = "missed"  # a path that was not there, and the line that looked for it
    STEPPED = "stepped"  # the first step has ended
    CUT = "cut"  # a file that was still being written when the process ended itself


class RunSettings(NamedTuple):
    """What the auditor tells the processes of one run."""

    socket: str
    auditor: int
    hearing: str
    watches_setuid: bool
    own: list[str]  # detaudit's folders
    working_folder: str
    user_paths: list[str]
    left: list[str]  # the paths that are as an earlier run left them

    @classmethod
    def read(cls) -> "RunSettings":
        with open(os.environ[SETTINGS_VARIABLE]) as file:
            return cls(**json.load(file))


@contextmanager
def short_address(path: str) -> Iterator[str]:
    """Another name for a socket, since an address may be no longer than 107 bytes."""
    folder = posix.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        posix.close(folder)


def tell(address: str, topic: Topic, *fields: object, descriptors: Sequence[int] = ()) -> None:
    """Send a message, and wait until the auditor has dealt with it. A process on another machine reaches nobody.

    Each message has a connection of its own, so threads, forks and signal handlers need no lock.
    """
    import socket

    message = json.dumps([topic, *fields]).encode()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(None)  # the program may have set a default
        with suppress(ConnectionError, FileNotFoundError, PermissionError):
            with short_address(address) as short:
                connection.connect(short)
            socket.send_fds(connection, [message], descriptors)
            connection.recv(1)
