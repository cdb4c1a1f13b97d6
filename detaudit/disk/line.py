"""How the auditor and the Python processes of a run talk about files.

Settings go to the processes in a JSON file. Messages come back over a Unix socket, which is called the "line".
"""

import json
import os
import posix  # This has the original functions of `os`, whoever has wrapped them.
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
    """What a message is about. Each comment says what the message carries."""

    # It has the fields of a `FileChange`.
    CHANGE = "change"
    # It has the descriptor of a filter that the process has put on itself.
    LISTENER = "listener"
    # It has a folder that a library uses as its cache.
    CACHE = "cache"
    # It has a path that an earlier run left, and the line of code that found it.
    FOUND = "found"
    # It has a pattern for paths, and the line of code that looked for them.
    SOUGHT = "sought"
    # It has a path that was not there, and the line of code that looked for it.
    MISSED = "missed"
    # It only says that the first step has ended.
    STEPPED = "stepped"
    # It has a file that was still being written when the process ended itself.
    CUT = "cut"


class RunSettings(NamedTuple):
    """What the auditor tells the processes of one run."""

    socket: str
    # This is the auditor's process id.
    auditor: int
    hearing: str
    watches_setuid: bool
    # These are detaudit's own folders.
    own: list[str]
    working_folder: str
    user_paths: list[str]
    # These paths are as an earlier run left them.
    left: list[str]

    @classmethod
    def read(cls) -> "RunSettings":
        with open(os.environ[SETTINGS_VARIABLE]) as file:
            return cls(**json.load(file))


@contextmanager
def short_address(path: str) -> Iterator[str]:
    """Yield a short path that leads to the socket, since an address may be no longer than 107 bytes."""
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
        # The program may have set a default timeout.
        connection.settimeout(None)
        with suppress(ConnectionError, FileNotFoundError, PermissionError):
            with short_address(address) as short:
                connection.connect(short)
            socket.send_fds(connection, [message], descriptors)
            connection.recv(1)
