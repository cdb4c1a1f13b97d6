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
# This is the only kind of fingerprint that GitHub reads.
_BY_LINE = "primaryLocationLineHash"

Object = dict[str, Any]


def dumps(reports: Sequence[Report]) -> str:
    root = repository_root()
    results: list[Object] = []
    notifications = []
    for number, report in enumerate(reports, 1):
        verdict = f"{wording.audit_name(report, number)}: {wording.verdict_line(report)}"
        ranked = wording.ranked(report)
        results += (_result(finding, level, report, root) for level, finding in ranked)
        if report.verdict is Verdict.INCONCLUSIVE:
            notifications.append({"level": "error", "message": _message(verdict)})
        elif report.verdict.exit_status and not any(level.fails for level, _ in ranked):
            where = _frame(_stand_in(report, root), root)
            result = {"ruleId": Cause.UNKNOWN, "level": "error", "message": _message(verdict), "locations": [where]}
            results.append(result | {"partialFingerprints": {_BY_LINE: _hash(report.name)}})
    _number_fingerprints(results)
    # All audits share one run, since GitHub refuses several runs of one tool in a file.
    # It has no `automationDetails`, which would override the category that tells a workflow's uploads apart.
    run = {
        "tool": {"driver": {"name": "detaudit", "version": __version__, "rules": [_rule(cause) for cause in Cause]}},
        "invocations": [{"executionSuccessful": not notifications, "toolExecutionNotifications": notifications}],
        "originalUriBaseIds": {"%SRCROOT%": {"description": {"text": "The root of the repository."}}},
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(cause: Cause) -> Object:
    row = CAUSES[cause]
    return {
        "id": cause,
        "shortDescription": {"text": row.title},
        "fullDescription": _message(row.mechanism),
        "help": _message(f"What to do: {row.advice} `detaudit explain {cause}` says more."),
    }


def _result(finding: Finding, level: Level, report: Report, root: Path) -> Object:
    """Return the SARIF result for a finding, placed at the innermost line of its stack that is in the repository."""
    own = Frame(file=finding.file or "", line=finding.line or 1, function="", source=finding.source or "")
    frames = [frame for frame in reversed(finding.stack) if frame.user]
    inside = (frame for frame in (own, *frames) if frame.file and in_repository(frame.file, root))
    place = next(inside, None) or _stand_in(report, root)
    where, text = _frame(place, root), phrases.description(finding, report.forecast)
    related = [(each.frame, each.label) for each in finding.related]
    if place is not own:
        at = f"at {phrases.location(finding)}, outside the repository" if finding.file else "in no line of the user's"
        text += f"\nThe origin is {at}; this line only stands for it."
        related += [(own, "the origin")] if finding.file else []
    if finding.module:
        where["logicalLocations"] = [{"fullyQualifiedName": phrases.visible(finding.module), "kind": "module"}]
    # The fingerprints hold no line number and no size, so that an alert survives edits around it.
    kind = [finding.evidence, finding.cause, finding.op, finding.phase]
    file = where["physicalLocation"]["artifactLocation"]["uri"]
    result: Object = {
        "ruleId": finding.cause,
        "level": _LEVELS[level],
        "message": _message(text),
        "locations": [where],
        "partialFingerprints": {
            # Which of the modules that run a line is the first to differ may change from one audit to the next.
            _BY_LINE: _hash(*kind, own.source.strip() or finding.module, file, report.name),
            "origin/v1": _hash(*kind, finding.module, file, report.name),
        },
        "properties": {"audit": phrases.visible(report.name), "evidence": finding.evidence, "phase": finding.phase},
    }
    if related:
        result["relatedLocations"] = [
            {"id": number, **_frame(frame, root, label)} for number, (frame, label) in enumerate(related, 1)
        ]
    if frames:
        result["stacks"] = [{"frames": [{"location": _frame(frame, root, frame.function)} for frame in frames]}]
    if finding.allowed:
        justification = phrases.visible(finding.allowed_reason or "allowed")
        result["suppressions"] = [{"kind": "external", "status": "accepted", "justification": justification}]
    return result


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _number_fingerprints(results: list[Object]) -> None:
    """Number the equal fingerprints by their order in the file, so that each is unique."""
    seen: Counter[tuple[str, str]] = Counter()
    for result in sorted(results, key=lambda each: each["locations"][0]["physicalLocation"]["region"]["startLine"]):
        for name, value in (prints := result["partialFingerprints"]).items():
            seen[name, value] += 1
            prints[name] = f"{value}:{seen[name, value]}"


def _stand_in(report: Report, root: Path) -> Frame:
    """Return a place to show a result that has no line in the repository, since GitHub would drop it otherwise."""
    workflow = os.environ.get("GITHUB_WORKFLOW_REF", "").partition("@")[0].split("/", 2)[-1]
    named = (*report.files, report.name.rpartition(":")[0] or report.name)
    files = (*named, *map(str, (root / workflow, *sorted(root.glob("README*")), *sorted(root.glob("*.*")))))
    file = next((each for each in files if os.path.isfile(each) and in_repository(each, root)), ".")
    return Frame(file=file, line=1, function="", source="")


def _frame(frame: Frame, root: Path, label: str = "") -> Object:
    if (relative := in_repository(frame.file, root)) is not None:
        artifact = {"uri": quote(relative, errors="backslashreplace"), "uriBaseId": "%SRCROOT%"}
    else:
        artifact = {"uri": Path(phrases.visible(frame.file)).absolute().as_uri()}
    line, source = max(1, frame.line), frame.source.rstrip()
    start, end = 1 + len(source) - len(source.lstrip()), 1 + len(source)
    region = {"startLine": line, "startColumn": start, "endLine": line, "endColumn": end}
    location = {"physicalLocation": {"artifactLocation": artifact, "region": region}}
    return location | ({"message": _message(label)} if label else {})


def _message(text: str) -> Object:
    # Even in plain text, SARIF reads `{0}` as a placeholder and `[a](b)` as a link.
    text = phrases.visible(text, lines=True).replace("{", "{{").replace("}", "}}")
    return {"text": text.replace("](", "]\\(")}
