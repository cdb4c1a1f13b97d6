"""JUnit XML: one test case for each audit."""

from collections.abc import Sequence
from xml.etree import ElementTree

from detaudit.report import wording
from detaudit.report.model import Report, Verdict
from detaudit.report.phrases import visible
from detaudit.report.terminal import as_text


def dumps(reports: Sequence[Report]) -> str:
    statuses = [report.verdict.exit_status for report in reports]
    totals = {
        "name": "detaudit",
        "tests": str(len(reports)),
        "failures": str(statuses.count(1)),
        "errors": str(statuses.count(3)),
        "time": f"{sum(map(_seconds, reports)):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, skipped="0")
    for number, report in enumerate(reports, 1):
        # XML cannot hold control characters even as references, so all text goes through `visible`.
        name = visible(wording.audit_name(report, number))
        case = ElementTree.SubElement(
            suite, "testcase", classname="detaudit", name=name, time=f"{_seconds(report):.3f}"
        )
        if report.verdict.exit_status == 0:
            outcome = ElementTree.SubElement(case, "system-out")
        else:
            tag = "error" if report.verdict is Verdict.INCONCLUSIVE else "failure"
            outcome = ElementTree.SubElement(case, tag, message=visible(wording.answer(report)), type=report.verdict)
        outcome.text = as_text(report)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _seconds(report: Report) -> float:
    return report.timings.get("total", sum(report.timings.values()))
