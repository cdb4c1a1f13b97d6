"""Prints the report for a terminal or a CI log: the answer first, then the evidence.

A failure should fit on one screen. So it is laid out with more and more detail folded away, until it does.
"""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from detaudit.causes.table import CAUSES
from detaudit.report import differences, layer_table, phrases, sides, wording
from detaudit.report.diagnostic import add_brief, add_diagnostic, add_fix
from detaudit.report.model import FixTrial, Report, Verdict
from detaudit.report.page import Fold, Page
from detaudit.report.phrases import Row

MAX_WIDTH = 120
# A failure with one origin may take this many rows.
SCREEN = 40
ROWS_PER_FURTHER_ORIGIN = 20
# A folded table of rounding has the first number of rows, or the second if it has to leave room for other text.
_ROUNDING_ROWS = 8
_FEW_ROUNDING_ROWS = 3
# A folded report cuts a longer name, such as a command line, to this length.
_NAME_LENGTH = 40
# This gives the level at which each row of the overview is left out. The other rows always stay.
_OVERVIEW_FOLDS = {"agreement": Fold.FIGURES, "growth": Fold.FIGURES, "results": Fold.CONTEXT, "attack": Fold.MOST}
# This gives the most lines on what was not compared, at each level.
_NOT_COMPARED_LIMITS = {Fold.NOTHING: None, Fold.REPEATS: 6, Fold.FIGURES: 6, Fold.CONTEXT: 2, Fold.MOST: 1}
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
        if not verbose:
            page.fold = _fold_that_fits(report, page.width, console.encoding, saved)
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
    if not report.verdict.is_failure:
        return Fold.REPEATS
    further_origins = max(0, _count_failing_origins(report) - 1)
    rows = SCREEN + ROWS_PER_FURTHER_ORIGIN * further_origins
    for fold in (Fold.REPEATS, Fold.FIGURES, Fold.CONTEXT):
        draft = Page(width, encoding, fold)
        _add_report(draft, report)
        _add_next_commands(draft, [report], saved)
        if draft.height() <= rows:
            return fold
    return Fold.MOST


def _count_failing_origins(report: Report) -> int:
    return len([level for level, _ in wording.ranked_without_rounding(report) if level.fails])


def _add_report(page: Page, report: Report) -> None:
    page.folded.clear()
    if report.verdict.is_pass:
        _add_pass(page, report)
    else:
        _add_answer(page, report)
        _add_failure(page, report)
    _add_findings(page, report)
    if sides.rounding(report):
        page.gap()
        _add_rounding(page, report)
    if _has_layers_to_show(report) and page.fold is Fold.NOTHING:
        page.gap()
        layer_table.add_layer_table(page, report)
    if report.findings or not report.verdict.is_pass:
        page.gap()
    _add_sentences(page, report)
    if report.verdict.is_failure and page.fold is not Fold.MOST:
        page.gap()
        page.line(_verdict_word(report.verdict), wording.tally(report))
    while not page.lines[-1].plain:
        page.lines.pop()


def _has_layers_to_show(report: Report) -> bool:
    """Return whether the report's layers are shown. A comparison of two sides has the table of rounding instead."""
    return bool(report.layers) and not sides.is_comparison(report)


def _add_pass(page: Page, report: Report) -> None:
    answer = wording.answer(report)
    if covered := wording.coverage(report):
        page.line(_verdict_word(report.verdict), answer, f" ({covered})")
    else:
        page.line(_verdict_word(report.verdict), answer)


def _add_answer(page: Page, report: Report) -> None:
    """Add the verdict of an audit that did not pass, and what was audited."""
    first_line, _, further_lines = wording.answer(report).partition("\n")
    # The verdict is never wrapped, so that it can be found with grep or `head -1`.
    page.line(_verdict_word(report.verdict), (first_line, "bold"))
    if further_lines:
        page.block("  ", further_lines)
    name = report.name
    if len(name) > _NAME_LENGTH and page.folds(Fold.CONTEXT, "the command"):
        name = f"{name[: _NAME_LENGTH - 3]}..."
    if context := phrases.join_nonempty(": ", name, wording.coverage(report)):
        page.sentence("", context, "dim", indent=2)


def _add_failure(page: Page, report: Report) -> None:
    if report.failure is None:
        return
    # The answer of an inconclusive report is this message already.
    if report.verdict is not Verdict.INCONCLUSIVE:
        page.sentence(("stopped early: ", "bold"), report.failure.message, indent=2)
    if report.failure.details.strip() and not page.folds(Fold.CONTEXT, "the traceback"):
        page.gap()
        page.block("  | ", report.failure.details)


def _add_findings(page: Page, report: Report) -> None:
    for level, finding in wording.ranked_without_rounding(report):
        if level.fails or not page.folds(Fold.REPEATS, "accepted findings"):
            page.gap()
            add_diagnostic(page, finding, level, report.forecast)
        elif page.fold < Fold.CONTEXT:
            page.gap()
            add_brief(page, finding, level)


def _add_rounding(page: Page, report: Report) -> None:
    layers = sides.rounding(report)
    level = wording.rounding_level(report)
    style = "bold red" if level.fails else "bold green"
    page.sentence((f"{level}[rounding]: ", style), sides.caption(layers), indent=4)

    limit = _ROUNDING_ROWS
    if page.fold >= Fold.CONTEXT or wording.ranked_without_rounding(report):
        limit = _FEW_ROUNDING_ROWS
    shown = layers
    if len(layers) > limit + 1 and page.folds(Fold.REPEATS, "layers"):
        shown = layers[:limit]
    _add_table(page, sides.HEADINGS, [sides.cells(layer) for layer in shown])
    if left_out := layers[len(shown) :]:
        page.line((f"    and {len(left_out):,} more, at most {sides.error_text(left_out[0].added)} each", "dim"))
    if level.fails:
        page.line(("    help: ", "bold blue"), "`--allow rounding` accepts these")


def _add_table(page: Page, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    columns = zip(headings, *rows, strict=True)
    widths = [max(map(page.measure, column)) for column in columns]

    def add_row(cells: Sequence[str], style: str) -> None:
        padded = map(page.pad, cells, widths)
        page.line(("    " + "  ".join(padded), style))

    add_row(headings, "bold")
    for row in rows:
        add_row(row, "")


def _add_sentences(page: Page, report: Report) -> None:
    """Add the labelled sentences that follow the findings, ending with a list of what was folded."""
    opening = _layer_rows(page, report)
    if report.verdict is not Verdict.IDENTICAL:
        opening += _overview_rows(page, report)
        opening += _differing_text_rows(page, report)
    closing = _limit_rows(page, report)
    if report.verdict.is_failure:
        page.note_if_folded(Fold.REPEATS, "settings")
        page.note_if_folded(Fold.MOST, "hints")
    label_width = _label_width(page, opening + closing)

    _add_rows(page, opening, label_width)
    if trial := report.fix_trial:
        _add_rows(page, [("fix", wording.fix_trial(trial))], label_width)
        _add_remedies(page, " " * (label_width + 4), trial, report)
    _add_rows(page, closing, label_width)
    if page.folded:
        _add_rows(page, [("folded", f"-v shows {', '.join(page.folded)}")], label_width)


def _label_width(page: Page, rows: Sequence[Row]) -> int:
    # At the highest level of folding, labels are not aligned, which makes the lines longer and so fewer.
    if page.fold is Fold.MOST:
        return 0
    labels = ["fix", *(label for label, _ in rows)]
    if page.folded:
        labels.append("folded")
    return max(map(len, labels))


def _add_rows(page: Page, rows: Sequence[Row], label_width: int) -> None:
    indent = 4 if page.fold is Fold.MOST else None
    for label, sentence in rows:
        page.sentence((f"  {label.ljust(label_width)}  ", "bold"), sentence, indent=indent)


def _layer_rows(page: Page, report: Report) -> list[Row]:
    """Return a summary of the layers, if their table is folded."""
    if report.verdict is not Verdict.DIVERGED or not _has_layers_to_show(report):
        return []
    if not page.folds(Fold.REPEATS, "layers"):
        return []
    rows_per_origin = 3 if page.fold < Fold.CONTEXT else 1
    return layer_table.summary(report, limit=rows_per_origin * max(1, _count_failing_origins(report)))


def _overview_rows(page: Page, report: Report) -> list[Row]:
    """Return as much of `differences.overview` as the page's level of folding keeps."""
    sentences = dict(differences.overview(report))
    limit = 3 if page.fold < Fold.FIGURES else 1
    for label, write in (("results", differences.results), ("agreement", differences.agreement)):
        whole = write(report, None)
        short = write(report, limit)
        if not whole or not short:
            continue
        is_shortened = short != whole and page.folds(Fold.REPEATS, "figures")
        sentences[label] = short if is_shortened else whole
    rows = []
    for label, sentence in sentences.items():
        is_left_out = label in _OVERVIEW_FOLDS and page.folds(_OVERVIEW_FOLDS[label], "figures")
        if not is_left_out:
            rows.append((label, sentence))
    return rows


def _differing_text_rows(page: Page, report: Report) -> list[Row]:
    """Return the two versions of each printed line or file that differs, or of the first two if the page is folded."""
    rows = []
    for result in report.results:
        versions = differences.versions(result)
        if versions and not result.tolerated:
            rows.append(("differs", f"{differences.result_label(result)}: {versions}"))
    if page.fold is Fold.NOTHING:
        return rows
    return rows[:2]


def _limit_rows(page: Page, report: Report) -> list[Row]:
    """Return what the verdict rests on and what limits it. Only the list of what was not compared is shortened."""
    rows = wording.caveats(report, limit=_NOT_COMPARED_LIMITS[page.fold])
    if page.fold is Fold.NOTHING and report.environment:
        rows.append(("setting", ", ".join(f"{name}={value}" for name, value in report.environment.items())))
    if proof := wording.proof(report):
        rows.append(("proof", proof))
    return rows


def _add_remedies(page: Page, margin: str, trial: FixTrial, report: Report) -> None:
    fixes_above = [finding.fix for finding in wording.failing_findings(report)]
    for number, remedy in enumerate(trial.remedies, 1):
        lead = f"{margin}{number}. "
        if page.fold is Fold.NOTHING or remedy not in fixes_above:
            add_fix(page, lead, remedy)
        elif len(fixes_above) == 1:
            page.sentence(lead, "the help above")
        else:
            page.sentence(lead, f"as above: {remedy.summary}")
    if trial.rejected and not page.folds(Fold.CONTEXT, "remedies that did not help"):
        for rejected in trial.rejected:
            page.sentence((f"{margin}did not help: ", "dim"), rejected, indent=len(margin) + 2)


def _add_summary(page: Page, reports: Sequence[Report]) -> None:
    width = max((len(wording.WORDS[report.verdict]) for report in reports), default=0)
    for number, report in enumerate(reports, 1):
        word = (f"  {wording.WORDS[report.verdict]:{width}}  ", _STYLES[report.verdict])
        first_line = wording.answer(report).partition("\n")[0]
        page.sentence(word, f"{wording.audit_name(report, number)}: {first_line}")
    page.line(_verdict_word(wording.overall_verdict(reports)), wording.summary(reports))


def _add_next_commands(page: Page, reports: Sequence[Report], saved: Path | None) -> None:
    """Add the commands that a user may want to run after a failure."""
    failed = [report for report in reports if report.verdict.is_failure]
    if not failed or page.fold is Fold.MOST:
        return
    causes = []
    for report in failed:
        causes += [finding.cause for finding in wording.failing_findings(report)]
    for cause in dict.fromkeys(causes):
        page.line(("  why     ", "dim"), f"detaudit explain {cause}")
    if any(_has_untried_remedy(report) for report in failed):
        page.line(("  fix     ", "dim"), "audit with --fix to try remedies")
    if saved is None:
        page.line(("  browse  ", "dim"), "add --html report.html")
    else:
        html = saved.parent / f"{saved.stem}.html"
        page.line(("  browse  ", "dim"), f"detaudit report {_shell_word(saved)} --html {_shell_word(html)}")


def _has_untried_remedy(report: Report) -> bool:
    if report.proof is None or report.fix_trial is not None:
        return False
    for finding in report.findings:
        if CAUSES[finding.cause].has_remedy:
            return True
        if finding.fix and finding.fix.edits:
            return True
    return False


def _shell_word(path: Path) -> str:
    return shlex.quote(phrases.visible(str(path)))


def _verdict_word(verdict: Verdict) -> tuple[str, str]:
    return f"{wording.WORDS[verdict]}: ", _STYLES[verdict]
