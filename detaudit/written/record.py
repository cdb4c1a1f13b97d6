"""The data that describes a run from outside: its printed lines, its files and its exit status."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from detaudit.trace.sites import Site

_ERASE_LINE = "\x1b[2K"


class PrintedLine(NamedTuple):
    """A line, or one drawing of a progress bar."""

    # The pid is 0 for native code and for programs that are not Python.
    pid: int
    # The main thread is 0.
    thread: int
    # The site's `op` names the stream.
    site: Site
    step: int
    text: str
    # A carriage return ends the line, so the next text replaces it on a terminal.
    is_drawn_over: bool = False

    @property
    def is_from_main_thread(self) -> bool:
        """Whether the main thread of a recorded process has printed it, and not as a pool's worker."""
        return bool(self.pid) and not self.thread and not self.site.pooled

    @property
    def is_animation(self) -> bool:
        """Whether a thread has drawn it in place of another. Such a thread waits by a timer that is not replayed."""
        return bool(self.thread) and (self.is_drawn_over or _ERASE_LINE in self.text)


class LeftFile(NamedTuple):
    """A path that a run has changed."""

    # The file's content can be read at this path.
    content: Path | None = None
    # Where there is no content, this says that the file was removed, or where a link points.
    note: str = ""
    # This is false if the file also holds what an earlier run wrote.
    is_whole: bool = True
    # In such a file, this run's part begins at this offset. It is 0 if the run has looked at the earlier part.
    appended_at: int = 0
    # Such a file still begins with this many bytes of an earlier run's, whether or not this run has looked at them.
    earlier_size: int = 0
    # A recorded run had finished the file before it first read the clock.
    is_before_clock: bool = False
    # A hash stands in for the content if the file could not be kept, or if its run is a recording.
    digest: str = ""


@dataclass(kw_only=True)
class Written:
    """All that one run has printed and written, and how it ended."""

    status: int = 0
    # This is the path of the run's log.
    log: str = ""
    lines: list[PrintedLine] = field(default_factory=list)
    # The files are in the order in which they were first changed.
    files: dict[str, LeftFile] = field(default_factory=dict)
    # Process ids, temporary names and the like only tell this run from another.
    labels: set[str] = field(default_factory=set)
    # Each span is a start and an end time: of this run, and of any run whose clock it was given.
    spans: list[tuple[float, float]] = field(default_factory=list)
    # This many lines were printed before the program read the clock. It is None if it never did.
    lines_before_clock: int | None = None
    clock_read_at: float = math.inf
    # All text with no line of code came from programs that ran one after another.
    has_one_native_writer: bool = False
    # The run filled a library's cache.
    filled_cache: bool = False
