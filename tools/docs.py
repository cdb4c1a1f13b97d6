"""Writes every generated file in docs/: `python -m tools.docs`."""

import json
from pathlib import Path

from detaudit.causes.table import CAUSES
from tools.ops_page import ops_page
from tools.schemas import report_schema, spec_schema

DOCS = Path(__file__).parents[1] / "docs"
_START = "<!-- Generated from detaudit/causes/table.py by `make docs`. -->\n"
_END = "<!-- End of what is generated. -->\n"


def generated() -> dict[str, str]:
    """What each file should hold, by its path in docs/."""
    return {
        "ops.md": ops_page(),
        "causes.md": _with_causes((DOCS / "causes.md").read_text()),
        "schemas/spec.schema.json": json.dumps(spec_schema(), indent=2) + "\n",
        "schemas/report.schema.json": json.dumps(report_schema(), indent=2) + "\n",
    }


def _with_causes(page: str) -> str:
    rows = [f"| `{cause}` | {row.meaning} | {row.advice} |\n" for cause, row in CAUSES.items()]
    table = "".join(["\n| Cause | Meaning | What to do |\n|---|---|---|\n", *rows, "\n"])
    return page[: page.index(_START)] + _START + table + page[page.index(_END) :]


if __name__ == "__main__":
    for name, text in generated().items():
        (DOCS / name).write_text(text)
