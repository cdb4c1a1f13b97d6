"""Says what is wrong with an audit's answer, given the faults that plain runs have confirmed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detaudit.terms import StrEnum
from soak.faults import Fault
from soak.program import FILE

STATUS = {"identical": 0, "tolerated": 0, "diverged": 1}


class Wrong(StrEnum):
    FALSE_PASS = "false pass"
    FALSE_ALARM = "false alarm"
    INNOCENT_LINE = "innocent line"
    MISSED_FAULT = "missed fault"
    WRONG_CAUSE = "wrong cause"
    LEFT_FILES = "left files"
    NO_ANSWER = "no answer"
    GENERATOR = "generator error"


@dataclass(frozen=True)
class Error:
    kind: Wrong
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


def judge(faults: tuple[Fault, ...], status: int | None, report: dict[str, Any] | None) -> list[Error]:
    if status is None:
        return [Error(Wrong.NO_ANSWER, "timed out")]
    verdict = report["verdict"] if report else "no report"
    if report is None or STATUS.get(verdict) != status:
        return [Error(Wrong.NO_ANSWER, f"{verdict}, exit status {status}")]
    findings = report["findings"]
    if not faults:
        passed = verdict == "identical" and not findings
        return [] if passed else [Error(Wrong.FALSE_ALARM, ", ".join(map(describe, findings)) or verdict)]
    if verdict != "diverged":
        return [Error(Wrong.FALSE_PASS, verdict)]

    guilty = {line for fault in faults for line in fault.lines | fault.spoiled}
    errors = [Error(Wrong.INNOCENT_LINE, describe(finding)) for finding in findings if line_of(finding) not in guilty]
    for fault in faults:
        named = [finding for finding in findings if line_of(finding) in fault.lines]
        if not named:
            errors.append(Error(Wrong.MISSED_FAULT, f"{fault}, lines {sorted(fault.lines)}"))
        errors += [
            Error(Wrong.WRONG_CAUSE, f"{describe(finding)} for {fault}")
            for finding in named
            if finding["cause"] not in fault.causes
        ]
    return errors


def line_of(finding: dict[str, Any]) -> int | None:
    return finding.get("line") if Path(finding.get("file") or "").name == FILE else None


def describe(finding: dict[str, Any]) -> str:
    place = f"{Path(finding['file']).name}:{finding.get('line')}" if finding.get("file") else "no line"
    return f"{finding['cause']} at {place}"
