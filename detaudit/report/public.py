"""The report that the Python API returns, which shows itself as text and in a notebook.

The renderers import the plain data of `model.py`, so that file cannot call them. This one stands above both.
"""

from dataclasses import dataclass

from detaudit.report import model


@dataclass(frozen=True, kw_only=True)
class Report(model.Report):
    """The whole answer of one audit. Its attributes are the fields of the JSON report."""

    # Each renderer is imported when it is first used, since rich and jinja2 are slow to load.

    def __str__(self) -> str:
        from detaudit.report.terminal import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from detaudit.report.formats.html import notebook_html

        return notebook_html(self)


def public_report(report: model.Report) -> Report:
    """Return the same data as a report that shows itself."""
    return Report(**vars(report))
