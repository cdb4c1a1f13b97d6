"""Lines of styled text for a terminal or a log, in which users' text can only be text."""

import math
import re
import textwrap
from enum import IntEnum

from rich.cells import cell_len
from rich.text import Text

from detaudit.report.phrases import visible

Part = str | tuple[str, str]  # text, or text and its style

# CI runners obey `::name` at the start of a line, even an indented one, and `##[name]` anywhere in it.
_COMMAND = re.compile(r"^\s*(?=::)|##(?:vso)?(?=\[)")


class Fold(IntEnum):
    """How much is left to --verbose. Each level also folds what those before it do."""

    NOTHING = 0
    REPEATS = 1  # inherited layers, library frames and long lists
    FIGURES = 2  # how the differences grow, and the op's arguments
    CONTEXT = 3  # callers, the code of related lines, accepted findings and what else was tried
    MOST = 4  # all but the line, the cause, the next step and what limits the claim


class Page:
    """Collects lines. Nothing is read as markup, and only sentences are wrapped, so paths and code can be copied."""

    def __init__(self, width: int, encoding: str = "utf-8", fold: Fold = Fold.NOTHING) -> None:
        self.width = width
        self.fold = fold
        self.folded: list[str] = []
        self.lines: list[Text] = []
        self._encoding = encoding

    def folds(self, level: Fold, what: str) -> bool:
        """Whether to leave `what` out. If so it is noted, so that the reader can be told."""
        if self.fold >= level and what not in self.folded:
            self.folded.append(what)
        return self.fold >= level

    def height(self) -> int:
        """The rows that a terminal needs, which breaks long lines itself."""
        return sum(max(1, math.ceil(line.cell_len / max(1, self.width))) for line in self.lines)

    def clean(self, text: str) -> str:
        return visible(text).encode(self._encoding, "backslashreplace").decode(self._encoding)

    def measure(self, text: str) -> int:
        return cell_len(self.clean(text))

    def line(self, *parts: Part) -> None:
        line = Text.assemble(*((self.clean(text), style) for text, style in map(_styled, parts)))
        for command in reversed(list(_COMMAND.finditer(line.plain))):
            line = line[: command.end()] + "\\" + line[command.end() :]
        line.rstrip()
        self.lines.append(line)

    def gap(self) -> None:
        if self.lines and self.lines[-1].plain:
            self.lines.append(Text())

    def sentence(self, lead: Part, text: str, style: str = "", *, indent: int | None = None) -> None:
        """Wrap `text` after `lead`. Further lines start under its first word, or at `indent`."""
        start = self.measure(_styled(lead)[0])
        margin = " " * (start if indent is None else indent)
        wrapper = textwrap.TextWrapper(
            max(self.width, start + 20), " " * start, margin, break_long_words=False, break_on_hyphens=False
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
    return (part, "") if isinstance(part, str) else part
