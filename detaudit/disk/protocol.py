"""Defines what the auditor and the Python processes of a run tell each other about files.

Settings go to the processes in a JSON file. Messages come back over a Unix socket.
"""

import json
import os
import posix  # This module has the original functions of `os`, whoever has wrapped them.
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from detaudit.terms import StrEnum

SETTINGS_VARIABLE = "DETAUDIT_FILES"
MAX_MESSAGE_BYTES = 1 << 16


class Watcher(StrEnum):
    """Who tells the auditor of changes to files."""

    KERNEL = "kernel"
    PYTHON = "python"
    NOBODY = "nobody"


class Topic(StrEnum):
    """What a message is about."""

    # The process is about to change a file. The message has the fields of a `FileChange`.
    CHANGE = "change"
    # The process has put a seccomp filter on itself. The message has the descriptor of the filter's listener.
    LISTENER = "listener"
    # A library uses a folder as its cache. The message has the folder.
    CACHE = "cache"
    # The program found a path that an earlier run left. The message has the path and the line of code.
    FOUND = "found"
    # The program searched for paths. The message has a glob pattern and the line of code.
    SEARCHED = "searched"
    # The program looked for a path that was not there. The message has the path and the line of code.
    NOT_FOUND = "not found"
    # The first step has ended. The message has no fields.
    FIRST_STEP_ENDED = "first step ended"
    # The process is ending itself while a file is still being written. The message has the path.
    UNFINISHED = "unfinished"


class RunSettings(NamedTuple):
    """What the auditor tells the processes of one run."""

    socket: str
    auditor_pid: int
    watcher: str
    watches_setuid: bool
    # Changes in detaudit's own folders are not followed.
    own_folders: list[str]
    working_folder: str
    user_paths: list[str]
    # The run is given these paths as an earlier run left them.
    given_paths: list[str]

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


def send(address: str, topic: Topic, *fields: object, descriptors: Sequence[int] = ()) -> None:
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
