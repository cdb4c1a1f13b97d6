"""The report for a terminal or a CI log: the answer first, then the evidence."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from detaudit.causes.table import Cause
from detaudit.report import phrases, wording
from detaudit.report.diagnostic import add_brief, add_diagnostic, add_fix
from detaudit.report.layer_table import add_layer_table
from detaudit.report.model import Report, Status, Verdict
from detaudit.report.page import Page

MAX_WIDTH = 120
_STYLES = {
    Verdict.IDENTICAL: "bold green",
    Verdict.TOLERATED: "bold green",
    Verdict.DIVERGED: "bold red",
    Verdict.AT_RISK: "bold yellow",
    Verdict.INCONCLUSIVE: "bold magenta",
}


def print_reports(
    reports: Sequence[Report], console: Console, *, verbose: bool = False, saved: Path | None = None
) -> None:
    """Print each report, and a summary if there are several. `saved` is where their JSON was written."""
    page = Page(min(console.width, MAX_WIDTH), console.encoding)
    if len(reports) == 1:
        _add_report(page, reports[0], verbose=verbose)
    else:
        for number, report in enumerate(reports, 1):
            page.line((f"== {wording.audit_name(report, number)} ==", "bold"))
            _add_report(page, report, verbose=verbose)
            page.gap()
        _add_summary(page, reports)
    _add_next_commands(page, reports, saved)
    console.print(Text("\n").join(page.lines), soft_wrap=True)


def as_text(report: Report) -> str:
    """The same report as plain text, for the message of an assertion."""
    page = Page(100)
    _add_report(page, report, verbose=False)
    return "\n".join(line.plain for line in page.lines).rstrip()


def _add_report(page: Page, report: Report, *, verbose: bool) -> None:
    passed = report.verdict.exit_status == 0
    _add_answer(page, report)
    for level, finding in wording.ranked(report):
        page.gap()
        if verbose or level.fails:
            add_diagnostic(page, finding, level, report.forecast, verbose=verbose)
        else:
            add_brief(page, finding, level)
    differs = any(layer.status is not Status.IDENTICAL for layer in report.layers)
    if report.layers and (verbose or (differs and report.verdict is Verdict.DIVERGED)):
        page.gap()
        add_layer_table(page, report, verbose=verbose)
    if report.findings or not passed:
        page.gap()
    _add_sentences(page, report, verbose=verbose)
    if report.verdict.exit_status == 1:
        page.gap()
        page.line(_word(report.verdict), wording.tally(report))
    while not page.lines[-1].plain:
        page.lines.pop()


def _add_answer(page: Page, report: Report) -> None:
    covered = wording.coverage(report)
    # The verdict is never wrapped, so that it can be found with grep or `head -1`.
    if report.verdict.exit_status == 0:
        page.line(_word(report.verdict), wording.answer(report), f" ({covered})" if covered else "")
        return
    first, _, rest = wording.answer(report).partition("\n")
    page.line(_word(report.verdict), (first, "bold"))
    if rest:
        page.block("  ", rest)
    if context := ": ".join(filter(None, [report.name, covered])):
        page.sentence("", context, "dim", indent=2)
    if report.failure and report.verdict is not Verdict.INCONCLUSIVE:
        page.sentence(("stopped early: ", "bold"), report.failure.message, indent=2)
    if report.failure and report.failure.details.strip():
        page.gap()
        page.block("  | ", report.failure.details)


def _add_sentences(page: Page, report: Report, *, verbose: bool) -> None:
    overview = [] if report.verdict is Verdict.IDENTICAL else wording.overview(report)
    closing = wording.caveats(report, limit=None if verbose else 6)
    if verbose and report.environment:
        closing.append(("setting", ", ".join(f"{name}={value}" for name, value in report.environment.items())))
    if proof := wording.proof(report):
        closing.append(("proof", proof))
    width = max([len("fix"), *(len(label) for label, _ in overview + closing)])

    def add(label: str, sentence: str) -> None:
        page.sentence((f"  {label:{width}}  ", "bold"), sentence)

    for label, sentence in overview:
        add(label, sentence)
    if trial := report.fix_trial:
        add("fix", wording.fix_trial(trial))
        margin = " " * (width + 4)
        for number, remedy in enumerate(trial.remedies, 1):
            add_fix(page, f"{margin}{number}. ", remedy)
        for rejected in trial.rejected:
            page.sentence((f"{margin}did not help: ", "dim"), rejected, indent=len(margin) + 2)
    for label, sentence in closing:
        add(label, sentence)


def _add_summary(page: Page, reports: Sequence[Report]) -> None:
    width = max((len(wording.WORDS[report.verdict]) for report in reports), default=0)
    for number, report in enumerate(reports, 1):
        word = (f"  {wording.WORDS[report.verdict]:{width}}  ", _STYLES[report.verdict])
        page.sentence(word, f"{wording.audit_name(report, number)}: " + wording.answer(report).partition("\n")[0])
    page.line(_word(wording.overall_verdict(reports)), wording.summary(reports))


def _add_next_commands(page: Page, reports: Sequence[Report], saved: Path | None) -> None:
    failed = [report for report in reports if report.verdict.exit_status == 1]
    if not failed:
        return
    causes = (finding.cause for report in failed for level, finding in wording.ranked(report) if level.fails)
    for cause in dict.fromkeys(causes):
        page.line(("  why     ", "dim"), f"detaudit explain {cause}")
    untried = (report for report in failed if report.proof and not report.fix_trial)
    if any(all(finding.cause is not Cause.OUTSIDE_INPUT for finding in report.findings) for report in untried):
        page.line(("  fix     ", "dim"), "audit with --fix to try remedies")
    if saved is None:
        page.line(("  browse  ", "dim"), "add --html report.html")
    else:
        paths = [shlex.quote(phrases.visible(str(path))) for path in (saved, saved.parent / f"{saved.stem}.html")]
        page.line(("  browse  ", "dim"), f"detaudit report {paths[0]} --html {paths[1]}")


def _word(verdict: Verdict) -> tuple[str, str]:
    return f"{wording.WORDS[verdict]}: ", _STYLES[verdict]
