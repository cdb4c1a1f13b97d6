"""Prints the report for a terminal or a CI log: the answer first, then the evidence.

A failure should fit on one screen. So it is laid out with more and more detail folded away, until it does.
"""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from detaudit.causes.table import CAUSES
from detaudit.report import layer_table, phrases, sides, wording
from detaudit.report.diagnostic import add_brief, add_diagnostic, add_fix
from detaudit.report.model import Finding, FixTrial, Report, Verdict
from detaudit.report.page import Fold, Page

MAX_WIDTH = 120
# A failure with one origin may take this many rows.
SCREEN = 40
ROWS_PER_FURTHER_ORIGIN = 20
_ROUNDING_ROWS = 8
# A folded report cuts a longer name, such as a command line, to this length.
_NAME_LENGTH = 40
_OVERVIEW_FOLDS = {"agreement": Fold.FIGURES, "growth": Fold.FIGURES, "results": Fold.CONTEXT, "attack": Fold.MOST}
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
    for number, report in enumerate(reports, 1):
        if len(reports) > 1:
            page.line((f"== {wording.audit_name(report, number)} ==", "bold"))
        page.fold = Fold.NOTHING if verbose else _fold_that_fits(report, page.width, console.encoding, saved)
        _add_report(page, report)
        if len(reports) > 1:
            page.gap()
    if len(reports) != 1:
        # The closing lines belong to no one audit, so they are never folded.
        page.fold = Fold.NOTHING
        _add_summary(page, reports)
    _add_next_commands(page, reports, saved)
    console.print(Text("\n").join(page.lines), soft_wrap=True)


def as_text(report: Report) -> str:
    """Return the report as plain text, as for the message of an assertion. It is not fitted to a screen."""
    page = Page(100, fold=Fold.REPEATS)
    _add_report(page, report)
    return "\n".join(line.plain for line in page.lines).rstrip()


def _fold_that_fits(report: Report, width: int, encoding: str, saved: Path | None) -> Fold:
    """Return the lowest level of folding at which a failure fits the screen."""
    if report.verdict.exit_status != 1:
        return Fold.REPEATS
    rows = SCREEN + ROWS_PER_FURTHER_ORIGIN * max(0, _failing(report) - 1)
    for fold in (Fold.REPEATS, Fold.FIGURES, Fold.CONTEXT):
        draft = Page(width, encoding, fold)
        _add_report(draft, report)
        _add_next_commands(draft, [report], saved)
        if draft.height() <= rows:
            return fold
    return Fold.MOST


def _failing(report: Report) -> int:
    return sum(level.fails for level, _ in wording.unfolded(report))


def _add_report(page: Page, report: Report) -> None:
    page.folded.clear()
    _add_answer(page, report)
    for level, finding in wording.unfolded(report):
        if level.fails or not page.folds(Fold.REPEATS, "accepted findings"):
            page.gap()
            add_diagnostic(page, finding, level, report.forecast)
        elif page.fold < Fold.CONTEXT:
            page.gap()
            add_brief(page, finding, level)
    if sides.rounding(report):
        page.gap()
        _add_rounding(page, report)
    if report.layers and page.fold is Fold.NOTHING and not sides.is_comparison(report):
        page.gap()
        layer_table.add_layer_table(page, report)
    if report.findings or report.verdict.exit_status:
        page.gap()
    _add_sentences(page, report)
    if report.verdict.exit_status == 1 and page.fold is not Fold.MOST:
        page.gap()
        page.line(_word(report.verdict), wording.tally(report))
    while not page.lines[-1].plain:
        page.lines.pop()


def _add_rounding(page: Page, report: Report) -> None:
    rows, level = sides.rounding(report), wording.rounding_level(report)
    page.sentence((f"{level}[rounding]: ", "bold red" if level.fails else "bold green"), sides.caption(rows), indent=4)
    limit = _ROUNDING_ROWS if page.fold < Fold.CONTEXT and not wording.unfolded(report) else 3
    shown = rows[:limit] if len(rows) > limit + 1 and page.folds(Fold.REPEATS, "layers") else rows
    table = [list(sides.HEADINGS), *map(sides.cells, shown)]
    widths = [max(page.measure(row[column]) for row in table) for column in range(len(sides.HEADINGS))]
    for number, row in enumerate(table):
        padded = (cell + " " * (width - page.measure(cell)) for cell, width in zip(row, widths, strict=True))
        page.line(("    " + "  ".join(padded), "" if number else "bold"))
    if len(shown) < len(rows):
        rest = rows[len(shown) :]
        page.line((f"    and {len(rest):,} more, at most {sides.error(rest[0].added)} each", "dim"))
    if level.fails:
        page.line(("    help: ", "bold blue"), "`--allow rounding` accepts these")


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
    name = report.name
    if len(name) > _NAME_LENGTH and page.folds(Fold.CONTEXT, "the command"):
        name = f"{name[: _NAME_LENGTH - 3]}..."
    if context := ": ".join(filter(None, [name, covered])):
        page.sentence("", context, "dim", indent=2)
    if report.failure and report.verdict is not Verdict.INCONCLUSIVE:
        page.sentence(("stopped early: ", "bold"), report.failure.message, indent=2)
    if report.failure and report.failure.details.strip() and not page.folds(Fold.CONTEXT, "the traceback"):
        page.gap()
        page.block("  | ", report.failure.details)


def _add_sentences(page: Page, report: Report) -> None:
    """Add the labelled sentences that follow the findings, ending with a list of what was folded."""
    opening = [*_layers(page, report), *_overview(page, report)]
    closing = list(_limits(page, report))
    if report.verdict.exit_status == 1:
        page.folds(Fold.REPEATS, "settings")
        page.folds(Fold.MOST, "hints")
    width = max(map(len, ["folded" if page.folded else "fix", *(label for label, _ in opening + closing)]))

    # At the highest level of folding, labels are not aligned, which makes the lines longer and so fewer.
    width, indent = (0, 4) if page.fold is Fold.MOST else (width, None)

    def add(label: str, sentence: str) -> None:
        page.sentence((f"  {label.ljust(width)}  ", "bold"), sentence, indent=indent)

    for label, sentence in opening:
        add(label, sentence)
    if trial := report.fix_trial:
        add("fix", wording.fix_trial(trial))
        _add_remedies(page, " " * (width + 4), trial, report)
    for label, sentence in closing:
        add(label, sentence)
    if page.folded:
        add("folded", f"-v shows {', '.join(page.folded)}")


def _layers(page: Page, report: Report) -> list[tuple[str, str]]:
    if sides.is_comparison(report):
        return []
    if report.layers and report.verdict is Verdict.DIVERGED and page.folds(Fold.REPEATS, "layers"):
        per_origin = 3 if page.fold < Fold.CONTEXT else 1
        return layer_table.summary(report, limit=per_origin * max(1, _failing(report)))
    return []


def _overview(page: Page, report: Report) -> Iterator[tuple[str, str]]:
    """Yield labelled sentences on how the runs differ."""
    if report.verdict is Verdict.IDENTICAL:
        return
    sentences = dict(wording.overview(report))
    for label, write in (("results", wording.results), ("agreement", wording.agreement)):
        whole, short = write(report, None), write(report, 3 if page.fold < Fold.FIGURES else 1)
        if whole and short:
            sentences[label] = short if short != whole and page.folds(Fold.REPEATS, "figures") else whole
    for label, sentence in sentences.items():
        if label not in _OVERVIEW_FOLDS or not page.folds(_OVERVIEW_FOLDS[label], "figures"):
            yield label, sentence
    shown = [result for result in report.results if wording.versions(result) and not result.tolerated]
    for result in shown[: None if page.fold is Fold.NOTHING else 2]:
        yield "differs", f"{wording.result_label(result)}: {wording.versions(result)}"


def _limits(page: Page, report: Report) -> Iterator[tuple[str, str]]:
    """Yield what the verdict rests on and what limits it. Only the list of what was not compared is shortened."""
    yield from wording.caveats(report, limit={Fold.NOTHING: None, Fold.CONTEXT: 2, Fold.MOST: 1}.get(page.fold, 6))
    if page.fold is Fold.NOTHING and report.environment:
        yield "setting", ", ".join(f"{name}={value}" for name, value in report.environment.items())
    if proof := wording.proof(report):
        yield "proof", proof


def _add_remedies(page: Page, margin: str, trial: FixTrial, report: Report) -> None:
    shown = [finding.fix for level, finding in wording.ranked(report) if level.fails]
    for number, remedy in enumerate(trial.remedies, 1):
        if remedy in shown and page.fold is not Fold.NOTHING:
            page.sentence(f"{margin}{number}. ", "the help above" if len(shown) == 1 else f"as above: {remedy.summary}")
        else:
            add_fix(page, f"{margin}{number}. ", remedy)
    if trial.rejected and not page.folds(Fold.CONTEXT, "remedies that did not help"):
        for rejected in trial.rejected:
            page.sentence((f"{margin}did not help: ", "dim"), rejected, indent=len(margin) + 2)


def _add_summary(page: Page, reports: Sequence[Report]) -> None:
    width = max((len(wording.WORDS[report.verdict]) for report in reports), default=0)
    for number, report in enumerate(reports, 1):
        word = (f"  {wording.WORDS[report.verdict]:{width}}  ", _STYLES[report.verdict])
        page.sentence(word, f"{wording.audit_name(report, number)}: " + wording.answer(report).partition("\n")[0])
    page.line(_word(wording.overall_verdict(reports)), wording.summary(reports))


def _add_next_commands(page: Page, reports: Sequence[Report], saved: Path | None) -> None:
    """Add the commands that a user may want to run after a failure."""
    failed = [report for report in reports if report.verdict.exit_status == 1]
    if not failed or page.fold is Fold.MOST:
        return
    causes = (finding.cause for report in failed for level, finding in wording.ranked(report) if level.fails)
    for cause in dict.fromkeys(causes):
        page.line(("  why     ", "dim"), f"detaudit explain {cause}")
    untried = (report for report in failed if report.proof and not report.fix_trial)
    if any(_has_remedy(finding) for report in untried for finding in report.findings):
        page.line(("  fix     ", "dim"), "audit with --fix to try remedies")
    if saved is None:
        page.line(("  browse  ", "dim"), "add --html report.html")
    else:
        paths = [shlex.quote(phrases.visible(str(path))) for path in (saved, saved.parent / f"{saved.stem}.html")]
        page.line(("  browse  ", "dim"), f"detaudit report {paths[0]} --html {paths[1]}")


def _word(verdict: Verdict) -> tuple[str, str]:
    return f"{wording.WORDS[verdict]}: ", _STYLES[verdict]


def _has_remedy(finding: Finding) -> bool:
    return CAUSES[finding.cause].has_remedy or bool(finding.fix and finding.fix.edits)
