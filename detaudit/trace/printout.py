"""What the processes of a run print.

A run's standard output and error lead to its *log*. A recorded process writes its text to the *printout* instead, with
the line that printed it. So the log holds only what native code and other programs print.
"""

import json
import os
from json.encoder import encode_basestring_ascii
from pathlib import Path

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


def encoded_text(thread: int, site: int, step: int, size: int, text: str) -> bytes:
    """Return what `encoded` does for a text, in a quarter of the time. A program may print millions of them."""
    return f'["text", {os.getpid()}, {thread}, {site}, {step}, {size}, {encode_basestring_ascii(text)}]\n'.encode()
