"""Workflow commands that make GitHub Actions mark the lines of findings."""

from collections.abc import Sequence

from detaudit.report import phrases, wording
from detaudit.report.formats.repository import in_repository, repository_root
from detaudit.report.model import Report

# GitHub silently drops a step's errors beyond this many.
LIMIT = 10
_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY = _MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def annotations(reports: Sequence[Report]) -> str:
    """Return a command for each failing finding, and for each audit that is inconclusive or fails with no finding."""
    root = repository_root()
    commands = []
    for number, report in enumerate(reports, 1):
        name = wording.audit_name(report, number)
        failing = [(level, finding) for level, finding in wording.ranked(report) if level.fails]
        for level, finding in failing:
            message = phrases.description(finding, report.forecast)
            properties = {"title": f"detaudit {level}[{finding.cause}] in {name}"}
            if finding.file and (file := in_repository(finding.file, root)):
                properties |= {"file": file} | ({"line": str(finding.line)} if finding.line else {})
            elif where := phrases.location(finding):
                message += f"\nfile: {where}"
            commands.append(_error(message, properties))
        if report.verdict.exit_status == 3 or (report.verdict.exit_status and not failing):
            commands.append(_error(wording.verdict_line(report), {"title": f"detaudit: {name}"}))
    if len(commands) > LIMIT:
        more = f"{len(commands) - LIMIT + 1:,} more are in the log"
        commands[LIMIT - 1 :] = [_error(more, {"title": "detaudit"})]
    return "".join(commands)


def _error(message: str, properties: dict[str, str]) -> str:
    listed = ",".join(f"{key}={phrases.visible(value).translate(_PROPERTY)}" for key, value in properties.items())
    return f"::error {listed}::{phrases.visible(message, lines=True).translate(_MESSAGE)}\n"
