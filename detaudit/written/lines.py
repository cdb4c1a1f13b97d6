"""Puts the pieces that a run's processes have printed together as lines."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from detaudit.terms import Frame, Phase
from detaudit.trace.printout import Tag, printout_of
from detaudit.trace.sites import Kind, Site
from detaudit.written.output import records
from detaudit.written.record import PrintedLine, Written

# This is the site of all text from native code and from programs that are not Python. It has no line, but a further run
# can find the line that has it printed.
UNRECORDED = Site(kind=Kind.WRITTEN, op="the output of native code or another program", phase=Phase.SETUP)
_LINE_END = re.compile(r"(\r\n|\r|\n)")
# A plain string is compared much faster than an enum's member is looked up.
_TEXT = Tag.TEXT.value
# A writer is a process, a thread and a stream.
_Writer = tuple[int, int, str]


def read_output(log: Path, written: Written) -> None:
    """Add to `written` the lines that the run printed, and the labels that its processes reported."""
    written.log = str(log)
    lone_programs = _LonePrograms()
    with printout_of(log).open("rb") as printout:
        _read_records(records(printout), written, lone_programs)
    data = log.read_bytes()
    written.has_one_native_writer = lone_programs.printed == len(data)
    texts = data.decode(errors="surrogateescape").replace("\r", "\n").split("\n")
    written.lines += (PrintedLine(0, 0, UNRECORDED, 0, text) for text in texts if text)


def _read_records(printout: Iterable[list[Any]], written: Written, lone_programs: "_LonePrograms") -> None:
    sites: dict[tuple[int, int], Site] = {}
    joiner = _Joiner(written.lines)
    latest_pid = None
    for record in printout:
        tag = record[0]
        pid = record[1]
        if pid != latest_pid:
            latest_pid = pid
            lone_programs.heard_from(pid)
            written.labels.add(str(pid))
        if tag == _TEXT:
            _, _, thread, site_number, step, _, text = record
            if site := sites.get((pid, site_number)):
                joiner.add(pid, thread, site, step, text)
        elif tag == Tag.LABEL:
            written.labels.add(record[2])
        elif tag == Tag.CLOCK and written.lines_before_clock is None:
            written.lines_before_clock = len(written.lines)
            written.clock_read_at = record[2]
        elif tag == Tag.SITE:
            sites[pid, record[2]] = _site(*record[3:])
        elif tag == Tag.STARTED:
            lone_programs.started(*record[1:])
        elif tag == Tag.ENDED:
            lone_programs.ended(*record[1:])
    joiner.finish()


class _LonePrograms:
    """Counts the bytes logged while the first process waited for one program, and no other was heard from.

    If that is the whole log, its lines had one writer at a time, and so their order counts.
    """

    def __init__(self) -> None:
        self.printed = 0
        self._first_pid: int | None = None
        self._log_size_at_start: dict[int, int] = {}
        self._is_alone = False

    def heard_from(self, pid: int) -> None:
        self._first_pid = self._first_pid or pid
        if pid != self._first_pid:
            self._is_alone = False

    def started(self, pid: int, program: int, log_size: int) -> None:
        if pid == self._first_pid:
            self._is_alone = not self._log_size_at_start
            self._log_size_at_start[program] = log_size

    def ended(self, pid: int, program: int, log_size: int) -> None:
        if pid == self._first_pid and program in self._log_size_at_start:
            before = self._log_size_at_start.pop(program)
            if self._is_alone:
                self.printed += log_size - before


def _site(stream: str, phase: str, is_pooled: bool, frames: list[list[Any]]) -> Site:
    stack = []
    for file, line, function, source, user in frames:
        stack.append(Frame(file=file, line=line, function=function, source=source, user=user))
    return Site(kind=Kind.PRINTED, op=stream, phase=Phase(phase), pooled=is_pooled, stack=tuple(stack))


class _Joiner:
    """Adds each line to `lines` once its writer has ended it. A line has the site and the step of its first piece."""

    def __init__(self, lines: list[PrintedLine]) -> None:
        self._lines = lines
        # This has the site, the step and the pieces of each line that has begun.
        self._unfinished: dict[_Writer, tuple[Site, int, list[str]]] = {}

    def add(self, pid: int, thread: int, site: Site, step: int, text: str) -> None:
        writer = pid, thread, site.op
        # The first two cases are what `print` writes, and need no splitting.
        if text == "\n":
            self._end(writer, is_drawn_over=False)
        elif "\n" not in text and "\r" not in text:
            self._extend(writer, site, step, text)
        else:
            *ended, rest = _LINE_END.split(text)
            for piece, ending in zip(ended[::2], ended[1::2], strict=True):
                self._extend(writer, site, step, piece)
                self._end(writer, is_drawn_over=ending == "\r")
            self._extend(writer, site, step, rest)

    def finish(self) -> None:
        for writer in list(self._unfinished):
            self._end(writer, is_drawn_over=False)

    def _extend(self, writer: _Writer, site: Site, step: int, piece: str) -> None:
        if writer in self._unfinished:
            _, _, pieces = self._unfinished[writer]
            pieces.append(piece)
        elif piece:
            self._unfinished[writer] = site, step, [piece]

    def _end(self, writer: _Writer, *, is_drawn_over: bool) -> None:
        if begun := self._unfinished.pop(writer, None):
            pid, thread, _ = writer
            site, step, pieces = begun
            self._lines.append(PrintedLine(pid, thread, site, step, "".join(pieces), is_drawn_over))
