"""SARIF 2.1.0, for code scanning: one result for each finding, and one rule for each cause."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from detaudit import __version__
from detaudit.causes.table import CAUSES, Cause
from detaudit.report import phrases, wording
from detaudit.report.formats.repository import in_repository, repository_root
from detaudit.report.model import Finding, Report, Verdict
from detaudit.report.wording import Level
from detaudit.terms import Frame

SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_LEVELS = {Level.ERROR: "error", Level.PREDICTED: "warning", Level.TOLERATED: "note", Level.ALLOWED: "note"}

Object = dict[str, Any]


def dumps(reports: Sequence[Report]) -> str:
    root = repository_root()
    results: list[Object] = []
    notifications = []
    seen: Counter[str] = Counter()
    for number, report in enumerate(reports, 1):
        name = wording.audit_name(report, number)
        verdict = _message(f"{name}: {wording.verdict_line(report)}")
        ranked = wording.ranked(report)
        for level, finding in ranked:
            results.append(_result(finding, level, report, root, seen))
        if report.verdict is Verdict.INCONCLUSIVE:
            notifications.append({"level": "error", "message": verdict})
        elif report.verdict.exit_status and not any(level.fails for level, _ in ranked):
            where = _location(_target(report), None, root)
            results.append({"ruleId": Cause.UNKNOWN, "level": "error", "message": verdict, "locations": [where]})
    # All audits share one run, since GitHub refuses several runs of one tool in a file.
    run = {
        "tool": {"driver": {"name": "detaudit", "version": __version__, "rules": [_rule(cause) for cause in Cause]}},
        "invocations": [{"executionSuccessful": not notifications, "toolExecutionNotifications": notifications}],
        "results": results,
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(cause: Cause) -> Object:
    return {
        "id": cause,
        "shortDescription": {"text": CAUSES[cause].title},
        "fullDescription": {"text": f"{CAUSES[cause].title}."},
        "help": {"text": f"`detaudit explain {cause}` says why this happens and what to do."},
    }


def _result(finding: Finding, level: Level, report: Report, root: Path, seen: Counter[str]) -> Object:
    where = _location(finding.file or _target(report), finding.line if finding.file else None, root)
    if finding.module:
        where["logicalLocations"] = [{"fullyQualifiedName": phrases.visible(finding.module), "kind": "module"}]
    # No line and no size, so that an alert survives edits above it.
    file = where["physicalLocation"]["artifactLocation"]["uri"]
    key = json.dumps([finding.evidence, finding.cause, finding.op, finding.phase, finding.module, file, report.name])
    seen[key] += 1
    result: Object = {
        "ruleId": finding.cause,
        "level": _LEVELS[level],
        "message": _message(phrases.description(finding, report.forecast)),
        "locations": [where],
        "partialFingerprints": {"origin/v1": f"{hashlib.sha256(key.encode()).hexdigest()[:16]}:{seen[key]}"},
        "properties": {"audit": phrases.visible(report.name), "evidence": finding.evidence, "phase": finding.phase},
    }
    if finding.related:
        result["relatedLocations"] = [
            {"id": number, **_frame(related.frame, related.label, root)}
            for number, related in enumerate(finding.related, 1)
        ]
    if frames := [frame for frame in reversed(finding.stack) if frame.user]:
        result["stacks"] = [{"frames": [{"location": _frame(frame, frame.function, root)} for frame in frames]}]
    if finding.allowed:
        justification = phrases.visible(finding.allowed_reason or "allowed")
        result["suppressions"] = [{"kind": "external", "status": "accepted", "justification": justification}]
    return result


def _target(report: Report) -> str:
    """Where to show what has no line of its own: GitHub refuses a result without a file."""
    file = report.name.rpartition(":")[0] or report.name
    return file if os.path.isfile(file) else "."


def _frame(frame: Frame, label: str, root: Path) -> Object:
    return _location(frame.file, frame.line, root) | ({"message": _message(label)} if label else {})


def _location(file: str, line: int | None, root: Path) -> Object:
    if (relative := in_repository(file, root)) is not None:
        artifact = {"uri": quote(relative, errors="backslashreplace"), "uriBaseId": "%SRCROOT%"}
    else:
        artifact = {"uri": Path(phrases.visible(file)).absolute().as_uri()}
    region = {"region": {"startLine": line}} if line and line > 0 else {}
    return {"physicalLocation": {"artifactLocation": artifact, **region}}


def _message(text: str) -> Object:
    # Even in plain text, SARIF reads `{0}` as a placeholder and `[a](b)` as a link.
    text = phrases.visible(text, lines=True).replace("{", "{{").replace("}", "}}")
    return {"text": text.replace("](", "]\\(")}
