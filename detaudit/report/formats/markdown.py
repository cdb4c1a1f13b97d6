"""GitHub-flavoured Markdown, for a job summary or a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

from detaudit.report import layer_table, phrases, sides, wording
from detaudit.report.model import Finding, Report, Status
from detaudit.report.wording import Level
from detaudit.terms import Fix

# GitHub shows nothing of a job summary above 1 MiB.
MAX_BYTES = 1_000_000
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#$]")
# GitHub finds mentions, emoji and links after it has read the Markdown, anywhere but in code.
_LIVE = re.compile(r"@\w|:[\w+-]+:|://|www\.|#\d")
_SPAN = re.compile(r"(?<!`)`([^`]+)`(?!`)")


def dumps(reports: Sequence[Report]) -> str:
    kept, size = [], 0
    for block in _blocks(reports):
        size += len(block.encode()) + 2
        if size > MAX_BYTES:
            kept.append("The rest is too long for a job summary; `--json` and `--html` hold all of it.")
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _blocks(reports: Sequence[Report]) -> Iterator[str]:
    if len(reports) == 1:
        yield from _report(reports[0], "detaudit")
        return
    yield f"# detaudit {wording.WORDS[wording.overall_verdict(reports)]}: {wording.summary(reports)}"
    names = [_code(wording.audit_name(report, number)) for number, report in enumerate(reports, 1)]
    named = list(zip(names, reports, strict=True))
    rows = ([name, wording.WORDS[report.verdict], _text(wording.answer(report))] for name, report in named)
    yield _table(["audit", "verdict", "answer"], rows)
    for name, report in named:
        yield from _report(report, name)


def _report(report: Report, title: str) -> Iterator[str]:
    yield f"## {title} {_text(wording.verdict_line(report))}"
    if context := ": ".join(filter(None, [report.name and _code(report.name), _text(wording.coverage(report))])):
        yield f"Audited {context}"
    if report.failure and report.verdict.exit_status != 3:
        yield f"Stopped early: {_prose(report.failure.message)}"
    if report.failure and report.failure.details.strip():
        yield _fence(report.failure.details, "text")
    for level, finding in wording.unfolded(report):
        yield from _finding(finding, level, report)
    if rounding := sides.rounding(report):
        yield f"### {wording.rounding_level(report)}\\[rounding\\]: {_text(sides.caption(rounding))}"
        cells = ([_code(name), *rest] for name, *rest in map(sides.cells, rounding))
        yield f"<details><summary>Layers</summary>\n\n{_table(list(sides.HEADINGS), cells)}\n\n</details>"
    proof = [("proof", sentence)] if (sentence := wording.proof(report)) else []
    if rows := wording.overview(report) + wording.caveats(report) + proof:
        yield from ["### Summary"] if report.findings else []
        yield _bullets(rows)
    if trial := report.fix_trial:
        yield from ("### Fix trial", f"Outcome: {_text(wording.fix_trial(trial))}")
        for remedy in trial.remedies:
            yield from _fix("remedy", remedy)
        if trial.rejected:
            yield _bullets(("did not help", rejected) for rejected in trial.rejected)
    if any(layer.status is not Status.IDENTICAL for layer in report.layers) and not sides.is_comparison(report):
        step = "" if report.first_step is None else f" at step {report.first_step}"
        table = _table(["layer", "phase", *layer_table.HEADINGS], _layer_rows(report))
        yield f"<details><summary>Layers{step}</summary>\n\n{table}\n\n</details>"


def _finding(finding: Finding, level: Level, report: Report) -> Iterator[str]:
    yield f"### {level}\\[{finding.cause}\\]: {_prose(finding.headline)}"
    where = phrases.location(finding)
    yield f"At {f'{_code(where)}, ' if where else ''}{_text(phrases.whereabouts(finding))}"
    if finding.source and finding.source.strip():
        yield _fence(finding.source.strip(), "python")
    rows = phrases.facts(finding, report.forecast)
    rows += [("see", f"{phrases.frame_label(related.frame)}: {related.label}") for related in finding.related]
    if frames := [phrases.frame_label(frame) for frame in phrases.callers(finding)]:
        rows.append(("from", phrases.listing(frames, 3)))
    yield _bullets(rows + ([("repro", finding.repro)] if finding.repro else []))
    if finding.fix:
        yield from _fix("help", finding.fix)


def _fix(label: str, fix: Fix) -> Iterator[str]:
    yield f"**{label}:** {_prose(fix.summary)} ({_text(phrases.fix_status(fix))})"
    for edit in fix.edits:
        yield f"Where: {_prose(edit.where)}\n\n{_fence(edit.code, 'python')}"


def _layer_rows(report: Report) -> Iterator[list[str]]:
    for phase, layers in groupby(report.layers, key=lambda layer: layer.phase):
        for row in layer_table.fold(list(layers)):
            if isinstance(row, str):
                yield [f"... {row}", phase, *[""] * len(layer_table.HEADINGS)]
                continue
            cells = {heading: _text(cell) for heading, cell in layer_table.cells(row, report.runs).items()}
            if row.status is Status.ORIGIN:
                cells["status"] = f"**{row.status}**"
            yield [_code(layer_table.name(row)), phase, *cells.values()]


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def _bullets(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- **{label}:** {(_code if label == 'op' else _prose)(text)}" for label, text in rows)


def _fence(code: str, language: str) -> str:
    """Return a code block whose fence is longer than any run of backticks inside it."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", code))])
    return f"{fence}{language}\n{phrases.visible(code.rstrip(), lines=True)}\n{fence}"


def _code(text: str) -> str:
    text = phrases.visible(text)
    # A code span cannot hold a bar in a way that reads the same inside and outside a table.
    return f"`{text}`" if re.fullmatch(r"[^`|]+", text) else f"<code>{_escape(text)}</code>"


def _prose(text: str) -> str:
    """Escape a sentence in which backticks mark code."""
    parts = _SPAN.split(phrases.visible(text))
    drawn = [_code(part) if index % 2 else _text(part) for index, part in enumerate(parts)]
    # Two code spans that touch would read as one.
    return "".join(b + "<!---->" * (b.endswith("`") and a.startswith("`")) for b, a in pairwise([*drawn, ""]))


def _text(text: str) -> str:
    """Escape text for the middle of a line, where no list or heading can start."""
    words = phrases.visible(text).split(" ")
    return " ".join(_code(word) if _LIVE.search(word) else _escape(word) for word in words)


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)
