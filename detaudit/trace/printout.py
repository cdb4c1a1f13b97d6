"""What the processes of a run print.

A run's standard output and error lead to its *log*. A recorded process writes its text to the *printout* instead, with
the line that printed it. So the log holds only what native code and other programs print.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from detaudit.terms import StrEnum

LOG_VARIABLE = "DETAUDIT_LOG"


class Tag(StrEnum):
    """The kind of a record in the printout. A record is a line of JSON: the tag, the process id, and more fields."""

    # A site has its number, its stream, its phase, whether it is in a pool, and the frames of its stack.
    SITE = "site"
    # A text has the thread's number, the site's number, the step, the size of the log so far, and the text.
    TEXT = "text"
    # A label is a name or number that the process made up, and that differs in each run.
    LABEL = "label"
    # These two have the process id of another program, and the size of the log before it started or after it ended.
    STARTED = "started"
    ENDED = "ended"
    # This has the time at which the program first read the clock.
    CLOCK = "clock"


def printout_of(log: str | Path) -> Path:
    return Path(log).with_suffix(".printout")


def encoded(tag: Tag, *fields: object) -> bytes:
    return f"{json.dumps([tag, os.getpid(), *fields])}\n".encode()


def records(data: bytes) -> Iterator[list[Any]]:
    for line in data.splitlines():
        # A full disk may have cut the line short.
        with suppress(ValueError):
            yield json.loads(line)


class OutputReader:
    """Reads a run's output as a terminal would have shown it, also while the run goes on."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._read_of_log = 0
        self._read_of_printout = 0

    def news(self) -> bytes:
        """Return the output since the last call, with each text of the printout merged into the log at its place."""
        printout = _rest_of(printout_of(self._log), self._read_of_printout)
        printout = printout[: printout.rfind(b"\n") + 1]
        self._read_of_printout += len(printout)
        log = _rest_of(self._log, self._read_of_log)
        pieces = []
        taken = 0
        for tag, *fields in records(printout):
            if tag == Tag.TEXT:
                *_, size, text = fields
                before = max(taken, size - self._read_of_log)
                pieces += [log[taken:before], text.encode(errors="replace")]
                taken = before
        self._read_of_log += len(log)
        return b"".join([*pieces, log[taken:]])


def _rest_of(path: Path, start: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(start)
        return file.read()
    return b""
