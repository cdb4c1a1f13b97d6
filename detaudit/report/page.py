"""Collects styled lines for a terminal or a log, so that a user's text is never read as markup or as a command."""

import math
import re
import textwrap
from enum import IntEnum

from rich.cells import cell_len
from rich.text import Text

from detaudit.report.phrases import visible

# A part of a line is text, or a pair of text and its rich style.
Part = str | tuple[str, str]

# CI runners obey `::name` at the start of a line, even an indented one, and `##[name]` anywhere in it.
_COMMAND = re.compile(r"^\s*(?=::)|##(?:vso)?(?=\[)")
# A sentence gets this much room after its lead, even on a page that is too narrow for it.
_LEAST_SENTENCE_WIDTH = 20


class Fold(IntEnum):
    """How much of a report is left out until --verbose. Each level also leaves out what the lower ones do."""

    NOTHING = 0
    # This leaves out inherited layers, library frames and long lists.
    REPEATS = 1
    # This leaves out how the differences grow, and the op's arguments.
    FIGURES = 2
    # This leaves out callers, the code of related lines, accepted findings and what else was tried.
    CONTEXT = 3
    # This leaves out all but the line, the cause, the next step and what limits the claim.
    MOST = 4


class Page:
    """The lines of a report. Only sentences are wrapped, so that paths and code can be copied."""

    def __init__(self, width: int, encoding: str = "utf-8", fold: Fold = Fold.NOTHING) -> None:
        self.width = width
        self.fold = fold
        self.folded: list[str] = []
        self.lines: list[Text] = []
        self._encoding = encoding

    def folds(self, level: Fold, what: str) -> bool:
        """Return whether to leave out `what`, which is folded from `level` on. If so, it is noted in `folded`."""
        self.note_if_folded(level, what)
        return self.fold >= level

    def note_if_folded(self, level: Fold, what: str) -> None:
        """Add `what` to `folded` if the page is folded to `level`, so that the reader can be told of it."""
        if self.fold >= level and what not in self.folded:
            self.folded.append(what)

    def height(self) -> int:
        """Return the number of rows that the page takes in a terminal, which wraps long lines itself."""
        width = max(1, self.width)
        return sum(max(1, math.ceil(line.cell_len / width)) for line in self.lines)

    def clean(self, text: str) -> str:
        """Escape the characters that do not print, or that the output's encoding lacks."""
        return visible(text).encode(self._encoding, "backslashreplace").decode(self._encoding)

    def measure(self, text: str) -> int:
        """Return the number of columns that the text takes in a terminal."""
        return cell_len(self.clean(text))

    def pad(self, text: str, width: int) -> str:
        return text + " " * (width - self.measure(text))

    def line(self, *parts: Part) -> None:
        """Add one line without wrapping it. A backslash defuses whatever a CI runner would take for a command."""
        cleaned = [(self.clean(text), style) for text, style in map(_styled, parts)]
        line = Text.assemble(*cleaned)
        for command in reversed(list(_COMMAND.finditer(line.plain))):
            line = line[: command.end()] + "\\" + line[command.end() :]
        line.rstrip()
        self.lines.append(line)

    def gap(self) -> None:
        """Add an empty line, unless the page is empty or ends in one."""
        if self.lines and self.lines[-1].plain:
            self.lines.append(Text())

    def sentence(self, lead: Part, text: str, style: str = "", *, indent: int | None = None) -> None:
        """Wrap `text` after `lead`. Further lines start under its first word, or at `indent`."""
        lead_text, _ = _styled(lead)
        start = self.measure(lead_text)
        if indent is None:
            indent = start
        wrapper = textwrap.TextWrapper(
            width=max(self.width, start + _LEAST_SENTENCE_WIDTH),
            initial_indent=" " * start,
            subsequent_indent=" " * indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        first, *others = wrapper.wrap(self.clean(text).strip()) or [""]
        self.line(lead, (first[start:], style))
        for other in others:
            self.line((other, style))

    def block(self, margin: str, text: str, style: str = "") -> None:
        """Add code or a traceback, with its own line breaks."""
        for line in visible(text.rstrip(), lines=True).split("\n"):
            self.line((margin, "dim"), (line, style))


def _styled(part: Part) -> tuple[str, str]:
    if isinstance(part, str):
        return part, ""
    return part
