"""Puts the pieces that a run's processes have printed together as lines."""

import re
from pathlib import Path
from typing import Any

from detaudit.terms import Frame, Phase
from detaudit.trace.printout import Tag, printout_of, records
from detaudit.trace.sites import Kind, Site
from detaudit.written.record import PrintedLine, Written

# This is the site of all text from native code and from programs that are not Python. It has no line, but a further run
# can find the line that has it printed.
UNRECORDED = Site(kind=Kind.WRITTEN, op="the output of native code or another program", phase=Phase.SETUP)
_LINE_END = re.compile(r"[\r\n]")


def read_output(log: Path, written: Written) -> None:
    """Add to `written` the lines that the run printed, and the labels that its processes reported."""
    written.log = str(log)
    sites: dict[tuple[int, int], Site] = {}
    unfinished: dict[tuple[int, int, str], PrintedLine] = {}
    lone_programs = _LonePrograms()
    for tag, pid, *fields in records(printout_of(log).read_bytes()):
        lone_programs.take(tag, pid, fields)
        written.labels.add(str(pid))
        if tag == Tag.LABEL:
            written.labels.add(fields[0])
        elif tag == Tag.CLOCK and written.lines_before_clock is None:
            written.lines_before_clock = len(written.lines)
            written.clock_read_at = fields[0]
        elif tag == Tag.SITE:
            sites[pid, fields[0]] = _site(*fields[1:])
        elif tag == Tag.TEXT:
            thread, site_number, step, _, text = fields
            if site := sites.get((pid, site_number)):
                written.lines += _finished_by(PrintedLine(pid, thread, site, step, text), unfinished)
    written.lines += unfinished.values()
    data = log.read_bytes()
    written.has_one_native_writer = lone_programs.printed == len(data)
    unrecorded = data.decode(errors="surrogateescape")
    written.lines += (PrintedLine(0, 0, UNRECORDED, 0, text) for text in _LINE_END.split(unrecorded) if text)


class _LonePrograms:
    """Counts the bytes logged while the first process waited for one program, and no other was heard from.

    If that is the whole log, its lines had one writer at a time, and so their order counts.
    """

    def __init__(self) -> None:
        self.printed = 0
        self._first_pid: int | None = None
        self._log_size_at_start: dict[int, int] = {}
        self._is_alone = False

    def take(self, tag: Tag, pid: int, fields: list[Any]) -> None:
        self._first_pid = self._first_pid or pid
        if pid != self._first_pid:
            self._is_alone = False
        elif tag == Tag.STARTED:
            program, log_size = fields
            self._is_alone = not self._log_size_at_start
            self._log_size_at_start[program] = log_size
        elif tag == Tag.ENDED and fields[0] in self._log_size_at_start:
            program, log_size = fields
            before = self._log_size_at_start.pop(program)
            if self._is_alone:
                self.printed += log_size - before


def _site(stream: str, phase: str, is_pooled: bool, frames: list[list[Any]]) -> Site:
    stack = []
    for file, line, function, source, user in frames:
        stack.append(Frame(file=file, line=line, function=function, source=source, user=user))
    return Site(kind=Kind.PRINTED, op=stream, phase=Phase(phase), pooled=is_pooled, stack=tuple(stack))


def _finished_by(piece: PrintedLine, unfinished: dict[tuple[int, int, str], PrintedLine]) -> list[PrintedLine]:
    """Return the lines that this piece of text ends. The rest of it waits in `unfinished`."""
    writer = piece.pid, piece.thread, piece.site.op
    lines = [piece._replace(text=text) for text in _LINE_END.split(piece.text)]
    if begun := unfinished.pop(writer, None):
        lines[0] = begun._replace(text=begun.text + lines[0].text)
    for number, end in enumerate(_LINE_END.finditer(piece.text)):
        is_drawn_over = end[0] == "\r" and not piece.text.startswith("\n", end.end())
        lines[number] = lines[number]._replace(is_drawn_over=is_drawn_over)
    rest = lines.pop()
    if rest.text:
        unfinished[writer] = rest
    return [line for line in lines if line.text]
