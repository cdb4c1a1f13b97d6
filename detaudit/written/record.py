"""All that is compared of one run from outside."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from detaudit.trace.sites import Site


class PrintedLine(NamedTuple):
    """A line, or one drawing of a progress bar."""

    pid: int  # 0 for native code and programs that are not Python
    thread: int  # 0 for the main one
    site: Site  # its op is the stream
    step: int
    text: str
    is_drawn_over: bool = False  # a carriage return ends it


class LeftFile(NamedTuple):
    """A path that a run has changed."""

    content: Path | None = None  # where that can be read
    note: str = ""  # in its place: that the file was removed, or what a link says
    is_whole: bool = True  # or else it also holds what an earlier run wrote
    appended_at: int = 0  # if so, where its own part begins, unless it has looked at the rest
    is_before_clock: bool = False  # a recorded run had finished it before it first read the clock
    digest: str = ""  # of a file that could not be kept, or whose run is a recording


@dataclass(kw_only=True)
class Written:
    status: int = 0
    log: str = ""  # its path
    lines: list[PrintedLine] = field(default_factory=list)
    files: dict[str, LeftFile] = field(default_factory=dict)  # in the order in which they were first changed
    labels: set[str] = field(default_factory=set)  # process ids and temporary names
    spans: list[tuple[float, float]] = field(default_factory=list)  # when it ran, and any run whose clock it had
    lines_before_clock: int | None = None  # those that were printed before the program read the clock, if it did
    clock_read_at: float = math.inf
    has_one_native_writer: bool = False  # all that has no line came from programs that ran one after another
    filled_cache: bool = False  # a library's
