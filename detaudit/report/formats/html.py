"""The report as one HTML file, with no script and nothing to fetch."""

import functools
import re
from collections.abc import Sequence

import jinja2
from markupsafe import Markup, escape

from detaudit.report import differences, layer_table, phrases, sides, wording
from detaudit.report.formats import charts
from detaudit.report.formats.error_plot import error_plot
from detaudit.report.model import Report


def dumps(reports: Sequence[Report]) -> str:
    return _environment().get_template("page.html").render(reports=reports)


def notebook_html(report: Report) -> str:
    """Return the page inside a sandboxed frame, so that its styles and the notebook's stay apart."""
    is_short = report.verdict.is_pass and not report.findings
    height = 280 if is_short else 760
    style = f"width:100%;height:{height}px;border:0;resize:vertical"
    return f'<iframe title="detaudit report" sandbox="" style="{style}" srcdoc="{escape(dumps([report]))}"></iframe>'


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("detaudit.report.formats"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = _prose
    environment.globals.update(
        charts=charts,
        differences=differences,
        error_plot=error_plot,
        layer_cells=layer_table.cells,
        phrases=phrases,
        sides=sides,
        wording=wording,
    )
    return environment


def _printable(value: object) -> object:
    """Escape the control characters in any text that a template puts out."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return phrases.visible(value, lines=True)
    return value


def _prose(sentence: str) -> Markup:
    """Set what is in backticks as code."""
    parts = re.split(r"`([^`]+)`", phrases.visible(sentence, lines=True))
    # Splitting leaves the code at the odd indices.
    parts[1::2] = [Markup("<code>{}</code>").format(code) for code in parts[1::2]]
    return Markup().join(parts)
