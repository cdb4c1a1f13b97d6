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
_LINE_FINGERPRINT = "primaryLocationLineHash"

JsonObject = dict[str, Any]


def dumps(reports: Sequence[Report]) -> str:
    root = repository_root()
    results: list[JsonObject] = []
    notifications = []
    for number, report in enumerate(reports, 1):
        verdict = f"{wording.audit_name(report, number)}: {wording.verdict_line(report)}"
        results += [_result(finding, level, report, root) for level, finding in wording.ranked(report)]
        if report.verdict is Verdict.INCONCLUSIVE:
            notifications.append({"level": "error", "message": _message(verdict)})
        elif report.verdict.is_failure and not wording.failing_findings(report):
            results.append(_result_without_finding(verdict, report, root))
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


def _rule(cause: Cause) -> JsonObject:
    row = CAUSES[cause]
    return {
        "id": cause,
        "shortDescription": {"text": row.title},
        "fullDescription": _message(row.mechanism),
        "help": _message(f"What to do: {row.advice} `detaudit explain {cause}` says more."),
    }


def _result_without_finding(verdict: str, report: Report, root: Path) -> JsonObject:
    return {
        "ruleId": Cause.UNKNOWN,
        "level": "error",
        "message": _message(verdict),
        "locations": [_location(_stand_in(report, root), root)],
        "partialFingerprints": {_LINE_FINGERPRINT: _hash(report.name)},
    }


def _result(finding: Finding, level: Level, report: Report, root: Path) -> JsonObject:
    """Return the SARIF result for a finding, placed at the innermost line of its stack that is in the repository."""
    origin = Frame(file=finding.file or "", line=finding.line or 1, source=finding.source or "")
    user_frames = [frame for frame in reversed(finding.stack) if frame.user]
    place = _first_in_repository([origin, *user_frames], root) or _stand_in(report, root)
    location = _location(place, root)
    if finding.module:
        location["logicalLocations"] = [{"fullyQualifiedName": phrases.visible(finding.module), "kind": "module"}]

    text = phrases.description(finding, report.forecast)
    related = [_location(line.frame, root, line.label) for line in finding.related]
    if place is not origin:
        text += f"\nThe origin is {_place_outside_repository(finding)}; this line only stands for it."
        if finding.file:
            related.append(_location(origin, root, "the origin"))

    uri = location["physicalLocation"]["artifactLocation"]["uri"]
    result: JsonObject = {
        "ruleId": finding.cause,
        "level": _LEVELS[level],
        "message": _message(text),
        "locations": [location],
        "partialFingerprints": _fingerprints(finding, uri, report.name),
        "properties": {"audit": phrases.visible(report.name), "evidence": finding.evidence, "phase": finding.phase},
    }
    if related:
        result["relatedLocations"] = [{"id": number, **other} for number, other in enumerate(related, 1)]
    if user_frames:
        frames = [{"location": _location(frame, root, frame.function)} for frame in user_frames]
        result["stacks"] = [{"frames": frames}]
    if finding.allowed:
        justification = phrases.visible(finding.allowed_reason or "allowed")
        result["suppressions"] = [{"kind": "external", "status": "accepted", "justification": justification}]
    return result


def _first_in_repository(frames: Sequence[Frame], root: Path) -> Frame | None:
    for frame in frames:
        if frame.file and in_repository(frame.file, root):
            return frame
    return None


def _place_outside_repository(finding: Finding) -> str:
    if finding.file:
        return f"at {phrases.location(finding)}, outside the repository"
    return "in no line of the user's"


def _fingerprints(finding: Finding, uri: str, audit_name: str) -> dict[str, str]:
    """Return the hashes that identify an alert. They hold no line number or size, so it survives edits around it."""
    kind = [finding.evidence, finding.cause, finding.op, finding.phase]
    source = (finding.source or "").strip()
    return {
        # Which of the modules that run a line is the first to differ may change from one audit to the next.
        _LINE_FINGERPRINT: _hash(*kind, source or finding.module, uri, audit_name),
        "origin/v1": _hash(*kind, finding.module, uri, audit_name),
    }


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _number_fingerprints(results: list[JsonObject]) -> None:
    """Number the equal fingerprints by their order in the file, so that each is unique."""
    seen: Counter[tuple[str, str]] = Counter()
    for result in sorted(results, key=_start_line):
        fingerprints = result["partialFingerprints"]
        for name, value in fingerprints.items():
            seen[name, value] += 1
            fingerprints[name] = f"{value}:{seen[name, value]}"


def _start_line(result: JsonObject) -> int:
    line: int = result["locations"][0]["physicalLocation"]["region"]["startLine"]
    return line


def _stand_in(report: Report, root: Path) -> Frame:
    """Return a place to show a result that has no line in the repository, since GitHub would drop it otherwise."""
    # The variable has the form OWNER/REPOSITORY/PATH@REF.
    workflow = os.environ.get("GITHUB_WORKFLOW_REF", "").partition("@")[0].split("/", 2)[-1]
    # An audit's name may be its target, as in `net.py:Net`.
    target_file = report.name.rpartition(":")[0] or report.name
    fallbacks = [root / workflow, *sorted(root.glob("README*")), *sorted(root.glob("*.*"))]
    for file in [*report.files, target_file, *map(str, fallbacks)]:
        if os.path.isfile(file) and in_repository(file, root):
            return Frame(file=file, line=1)
    return Frame(file=".", line=1)


def _location(frame: Frame, root: Path, label: str = "") -> JsonObject:
    relative = in_repository(frame.file, root)
    if relative is None:
        artifact = {"uri": Path(phrases.visible(frame.file)).absolute().as_uri()}
    else:
        artifact = {"uri": quote(relative, errors="backslashreplace"), "uriBaseId": "%SRCROOT%"}
    line = max(1, frame.line)
    source = frame.source.rstrip()
    indentation = len(source) - len(source.lstrip())
    region = {"startLine": line, "startColumn": 1 + indentation, "endLine": line, "endColumn": 1 + len(source)}
    location: JsonObject = {"physicalLocation": {"artifactLocation": artifact, "region": region}}
    if label:
        location["message"] = _message(label)
    return location


def _message(text: str) -> JsonObject:
    # Even in plain text, SARIF reads `{0}` as a placeholder and `[a](b)` as a link.
    text = phrases.visible(text, lines=True).replace("{", "{{").replace("}", "}}")
    return {"text": text.replace("](", "]\\(")}
