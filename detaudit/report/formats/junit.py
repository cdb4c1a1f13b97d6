"""JUnit XML: one test case for each audit."""

from collections.abc import Sequence
from xml.etree import ElementTree

from detaudit.report import wording
from detaudit.report.model import Report, Verdict
from detaudit.report.phrases import visible
from detaudit.report.terminal import as_text


def dumps(reports: Sequence[Report]) -> str:
    failed = [report for report in reports if report.verdict.is_failure]
    inconclusive = [report for report in reports if report.verdict is Verdict.INCONCLUSIVE]
    totals = {
        "name": "detaudit",
        "tests": str(len(reports)),
        "failures": str(len(failed)),
        "errors": str(len(inconclusive)),
        "time": f"{sum(map(_seconds, reports)):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, skipped="0")
    for number, report in enumerate(reports, 1):
        _add_case(suite, report, wording.audit_name(report, number))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _add_case(suite: ElementTree.Element, report: Report, name: str) -> None:
    seconds = f"{_seconds(report):.3f}"
    # XML cannot hold control characters even as references, so all text goes through `visible`.
    case = ElementTree.SubElement(suite, "testcase", classname="detaudit", name=visible(name), time=seconds)
    if report.verdict.is_pass:
        outcome = ElementTree.SubElement(case, "system-out")
    else:
        tag = "failure" if report.verdict.is_failure else "error"
        outcome = ElementTree.SubElement(case, tag, message=visible(wording.answer(report)), type=report.verdict)
    outcome.text = as_text(report)


def _seconds(report: Report) -> float:
    return report.timings.get("total", sum(report.timings.values()))
