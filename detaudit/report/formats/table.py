"""The table of report formats. Each row gives every reporting command a flag, and names what writes the file."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

# The import is only for typing, since --help reads this table and must stay quick.
if TYPE_CHECKING:
    from detaudit.report.model import Report


class Format(NamedTuple):
    """One file format, with the help text of its flag.

    `renderer` is a module of this package that has `dumps(reports) -> str`. It is imported only when used.
    """

    renderer: str
    help: str

    def render(self, reports: "Sequence[Report]") -> str:
        text: str = importlib.import_module(f"detaudit.report.formats.{self.renderer}").dumps(reports)
        return text


# The keys are the flags' names, in the order of writing. JSON is first, since all the others can be drawn from it.
FORMATS = {
    "json": Format("json_format", "Write JSON, which `detaudit report` can draw again."),
    "html": Format("html", "Write one offline page."),
    "junit": Format("junit", "Write JUnit XML."),
    "sarif": Format("sarif", "Write SARIF 2.1.0."),
    "markdown": Format("markdown", "Write Markdown, for a job summary."),
}
