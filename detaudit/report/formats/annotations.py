"""Workflow commands that make GitHub Actions mark the lines of findings."""

from collections.abc import Sequence
from pathlib import Path

from detaudit.report import phrases, wording
from detaudit.report.formats.repository import in_repository, repository_root
from detaudit.report.model import Finding, Report, Verdict

# GitHub silently drops a step's errors beyond this many.
LIMIT = 10
_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _MESSAGE_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})


def annotations(reports: Sequence[Report]) -> str:
    """Return a command for each failing finding, and for each audit that is inconclusive or fails with no finding."""
    root = repository_root()
    commands = []
    for number, report in enumerate(reports, 1):
        name = wording.audit_name(report, number)
        failing = [(level, finding) for level, finding in wording.ranked(report) if level.fails]
        for level, finding in failing:
            title = f"detaudit {level}[{finding.cause}] in {name}"
            commands.append(_mark_finding(finding, title, report.forecast, root))
        fails_without_finding = report.verdict.is_failure and not failing
        if report.verdict is Verdict.INCONCLUSIVE or fails_without_finding:
            commands.append(_error(wording.verdict_line(report), {"title": f"detaudit: {name}"}))
    if len(commands) > LIMIT:
        more = f"{len(commands) - LIMIT + 1:,} more are in the log"
        commands[LIMIT - 1 :] = [_error(more, {"title": "detaudit"})]
    return "".join(commands)


def _mark_finding(finding: Finding, title: str, forecast: str | None, root: Path) -> str:
    """Return the command for one finding. A file outside the repository cannot be marked, so the message names it."""
    message = phrases.description(finding, forecast)
    properties = {"title": title}
    file = in_repository(finding.file, root) if finding.file else None
    if file:
        properties["file"] = file
        if finding.line:
            properties["line"] = str(finding.line)
    elif location := phrases.location(finding):
        message += f"\nfile: {location}"
    return _error(message, properties)


def _error(message: str, properties: dict[str, str]) -> str:
    pairs = [f"{key}={phrases.visible(value).translate(_PROPERTY_ESCAPES)}" for key, value in properties.items()]
    text = phrases.visible(message, lines=True).translate(_MESSAGE_ESCAPES)
    return f"::error {','.join(pairs)}::{text}\n"
