"""GitHub-flavoured Markdown, for a job summary or a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from detaudit.report import differences, layer_table, phrases, sides, wording
from detaudit.report.model import Finding, FixTrial, Report, Status, Verdict
from detaudit.report.phrases import Row
from detaudit.report.wording import Level
from detaudit.terms import Fix

# GitHub shows nothing of a job summary above 1 MiB.
MAX_BYTES = 1_000_000
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#$]")
# GitHub finds mentions, emoji and links after it has read the Markdown, anywhere but in code.
_AUTOLINKED = re.compile(r"@\w|:[\w+-]+:|://|www\.|#\d")
_CODE_SPAN = re.compile(r"(?<!`)`([^`]+)`(?!`)")


def dumps(reports: Sequence[Report]) -> str:
    kept = []
    size = 0
    for block in _blocks(reports):
        size += len(block.encode()) + 2
        if size > MAX_BYTES:
            kept.append("The rest is too long for a job summary; `--json` and `--html` hold all of it.")
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _blocks(reports: Sequence[Report]) -> Iterator[str]:
    """Yield the headings, paragraphs and tables. The text can be cut short after any of them."""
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
    name = _code(report.name) if report.name else None
    if context := phrases.join_nonempty(": ", name, _text(wording.coverage(report))):
        yield f"Audited {context}"
    yield from _failure(report)
    for level, finding in wording.ranked_without_rounding(report):
        yield from _finding(finding, level, report)
    yield from _rounding(report)
    yield from _summary(report)
    if report.fix_trial:
        yield from _fix_trial(report.fix_trial)
    has_differing_layer = any(layer.status is not Status.IDENTICAL for layer in report.layers)
    if has_differing_layer and not sides.is_comparison(report):
        yield _layers(report)


def _failure(report: Report) -> Iterator[str]:
    if report.failure is None:
        return
    # The heading of an inconclusive report has this message already.
    if report.verdict is not Verdict.INCONCLUSIVE:
        yield f"Stopped early: {_prose(report.failure.message)}"
    if report.failure.details.strip():
        yield _fence(report.failure.details, "text")


def _finding(finding: Finding, level: Level, report: Report) -> Iterator[str]:
    yield f"### {level}\\[{finding.cause}\\]: {_prose(finding.headline)}"
    place = _text(phrases.whereabouts(finding))
    if location := phrases.location(finding):
        place = f"{_code(location)}, {place}"
    yield f"At {place}"
    if finding.source and finding.source.strip():
        yield _fence(finding.source.strip(), "python")
    rows = phrases.facts(finding, report.forecast) + phrases.related_lines(finding)
    callers = [phrases.frame_label(frame) for frame in phrases.user_callers(finding)]
    if callers:
        rows.append(("from", phrases.listing(callers, 3)))
    if finding.repro:
        rows.append(("repro", finding.repro))
    yield _bullets(rows)
    if finding.fix:
        yield from _fix("help", finding.fix)


def _rounding(report: Report) -> Iterator[str]:
    layers = sides.rounding(report)
    if not layers:
        return
    yield f"### {wording.rounding_level(report)}\\[rounding\\]: {_text(sides.caption(layers))}"
    rows = [[_code(name), *figures] for name, *figures in map(sides.cells, layers)]
    yield _collapsed("Layers", _table(list(sides.HEADINGS), rows))


def _summary(report: Report) -> Iterator[str]:
    rows = differences.overview(report) + wording.caveats(report)
    if proof := wording.proof(report):
        rows.append(("proof", proof))
    if not rows:
        return
    if report.findings:
        yield "### Summary"
    yield _bullets(rows)


def _fix_trial(trial: FixTrial) -> Iterator[str]:
    yield "### Fix trial"
    yield f"Outcome: {_text(wording.fix_trial(trial))}"
    for remedy in trial.remedies:
        yield from _fix("remedy", remedy)
    if trial.rejected:
        yield _bullets(("did not help", rejected) for rejected in trial.rejected)


def _fix(label: str, fix: Fix) -> Iterator[str]:
    yield f"**{label}:** {_prose(fix.summary)} ({_text(phrases.fix_status(fix))})"
    for edit in fix.edits:
        yield f"Where: {_prose(edit.where)}\n\n{_fence(edit.code, 'python')}"


def _layers(report: Report) -> str:
    title = "Layers"
    if report.first_step is not None:
        title += f" at step {report.first_step}"
    return _collapsed(title, _table(["layer", "phase", *layer_table.HEADINGS], _layer_rows(report)))


def _layer_rows(report: Report) -> Iterator[list[str]]:
    empty_cells = [""] * len(layer_table.HEADINGS)
    for phase, layers in groupby(report.layers, key=lambda layer: layer.phase):
        for row in layer_table.fold(list(layers)):
            if isinstance(row, str):
                yield [f"... {row}", phase, *empty_cells]
                continue
            cells = {heading: _text(cell) for heading, cell in layer_table.cells(row, report.runs).items()}
            if row.status is Status.ORIGIN:
                cells["status"] = f"**{row.status}**"
            yield [_code(layer_table.name(row)), phase, *cells.values()]


def _collapsed(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{content}\n\n</details>"


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    rule = ["---"] * len(headings)
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, rule, *rows])


def _bullets(rows: Iterable[Row]) -> str:
    lines = []
    for label, text in rows:
        escaped = _code(text) if label == "op" else _prose(text)
        lines.append(f"- **{label}:** {escaped}")
    return "\n".join(lines)


def _fence(code: str, language: str) -> str:
    """Return a code block whose fence is longer than any run of backticks inside it."""
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{phrases.visible(code.rstrip(), lines=True)}\n{fence}"


def _code(text: str) -> str:
    text = phrases.visible(text)
    # A code span cannot hold a bar in a way that reads the same inside and outside a table.
    if re.fullmatch(r"[^`|]+", text):
        return f"`{text}`"
    return f"<code>{_escape(text)}</code>"


def _prose(text: str) -> str:
    """Escape a sentence in which backticks mark code."""
    parts = _CODE_SPAN.split(phrases.visible(text))
    # Splitting leaves the plain text at the even indices, and the code at the odd ones.
    parts[::2] = map(_text, parts[::2])
    parts[1::2] = map(_code, parts[1::2])
    sentence = ""
    for part in parts:
        # Two code spans that touch would read as one.
        if sentence.endswith("`") and part.startswith("`"):
            sentence += "<!---->"
        sentence += part
    return sentence


def _text(text: str) -> str:
    """Escape text for the middle of a line, where no list or heading can start."""
    return " ".join(map(_word, phrases.visible(text).split(" ")))


def _word(word: str) -> str:
    if _AUTOLINKED.search(word):
        return _code(word)
    return _escape(word)


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)
