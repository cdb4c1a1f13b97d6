"""The report as JSON, and back."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path

from detaudit.errors import UsageError
from detaudit.migrations.formats import REPORT
from detaudit.report.model import Report, Verdict
from detaudit.report.stored import read_document, validate
from detaudit.report.wording import overall_verdict

_REMEDY = "write one with --json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audits:
    """The reports of several audits, with the worst of their verdicts."""

    schema_version: int = REPORT.version
    verdict: Verdict
    audits: tuple[Report, ...]


def dumps(reports: Sequence[Report]) -> str:
    """Return the JSON text. A single report is the top-level object, and several are listed under `audits`."""
    if len(reports) == 1:
        return _json_text(reports[0])
    return _json_text(Audits(verdict=overall_verdict(reports), audits=tuple(reports)))


def _json_text(top: Report | Audits) -> str:
    return json.dumps(_plain(top), indent=2, allow_nan=False) + "\n"


def read(path: Path) -> tuple[Report, ...]:
    """Return the reports in a JSON file, which any release may have written."""
    document = read_document(path, "report", REPORT, "verdict", _REMEDY)
    if "audits" not in document:
        return (validate(Report, document, path, "report", _REMEDY),)
    if reports := validate(Audits, document, path, "report", _REMEDY).audits:
        return reports
    raise UsageError(f"{path}: the report lists no audits; {_REMEDY}")


def _plain(value: object) -> object:
    """Return a value as the lists, dicts and scalars that JSON can hold."""
    if isinstance(value, float) and not math.isfinite(value):
        # JSON can hold "NaN", "Infinity" and "-Infinity" only as strings.
        return json.dumps(value)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value
