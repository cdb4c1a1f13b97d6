"""One finding, laid out as a compiler lays out an error."""

from detaudit.report import phrases
from detaudit.report.model import Finding
from detaudit.report.page import Page
from detaudit.report.wording import Level
from detaudit.terms import Fix

CALLERS = 3
_COLOURS = {Level.ERROR: "red", Level.PREDICTED: "yellow", Level.TOLERATED: "yellow", Level.ALLOWED: "green"}
_FRAME = "bold blue"


def add_diagnostic(page: Page, finding: Finding, level: Level, forecast: str | None, *, verbose: bool) -> None:
    accent = f"bold {_COLOURS[level]}"
    gutter = " " * max(2, *(len(str(line)) for line in [finding.line or 0, *(r.frame.line for r in finding.related)]))
    page.sentence((f"{level}[{finding.cause}]: ", accent), finding.headline, "bold", indent=4)
    if where := phrases.location(finding):
        page.line((f"{gutter}--> ", _FRAME), where)
    if finding.source and finding.source.strip():
        _add_source(page, gutter, finding.line, finding.source, ("^", accent), phrases.place(finding))
    else:
        page.sentence((f"{gutter} = at: " if where else f"{gutter}--> ", _FRAME), phrases.place(finding))
    for related in finding.related:
        frame = related.frame
        if frame.source.strip():
            page.line((f"{gutter}--> ", _FRAME), f"{frame.file}:{frame.line}")
            _add_source(page, gutter, frame.line, frame.source, ("-", _FRAME), related.label)
        else:
            page.sentence((f"{gutter} = see: ", _FRAME), f"{frame.file}:{frame.line}: {related.label}")

    for label, sentence in phrases.facts(finding, forecast, limit=None if verbose else 4):
        page.sentence((f"{gutter} = {label}: ", _FRAME), sentence)
    frames = [phrases.frame_label(frame) for frame in phrases.callers(finding, libraries=verbose)]
    if not verbose and len(frames) > CALLERS + 1:
        frames[CALLERS:] = [f"... {len(frames) - CALLERS:,} more (-v lists them)"]
    for index, name in enumerate(frames):
        page.line((f"{gutter} {'       ' if index else '= from:'} ", _FRAME), name)
    if finding.fix:
        add_fix(page, f"{gutter} = help: ", finding.fix)
    if finding.repro:
        page.line((f"{gutter} = repro: ", _FRAME), finding.repro)


def add_brief(page: Page, finding: Finding, level: Level) -> None:
    """A finding that does not fail the audit, in short."""
    page.sentence((f"{level}[{finding.cause}]: ", f"bold {_COLOURS[level]}"), finding.headline, indent=4)
    page.sentence(("  --> ", _FRAME), ", ".join(filter(None, [phrases.location(finding), phrases.place(finding)])))
    if finding.allowed_reason:
        page.sentence(("   = reason: ", _FRAME), finding.allowed_reason)


def add_fix(page: Page, lead: str, fix: Fix) -> None:
    margin = " " * len(lead)
    page.sentence((lead, _FRAME), fix.summary)
    page.line(margin, (f"({phrases.fix_status(fix)})", {True: "green", False: "red", None: "dim"}[fix.verified]))
    for edit in fix.edits:
        page.sentence(margin, f"{edit.where}:")
        page.block(margin + "    ", edit.code, "cyan")


def _add_source(page: Page, gutter: str, line: int | None, source: str, mark: tuple[str, str], label: str) -> None:
    bar = (f"{gutter} | ", _FRAME)
    code = source.strip()
    page.line(bar)
    page.line((f"{line or '':>{len(gutter)}} | ", _FRAME), code)
    room = page.width - len(bar[0])
    marks = mark[0] * min(page.measure(code), room)
    if len(marks) + 1 + page.measure(label) <= room:
        page.line(bar, (f"{marks} {label}", mark[1]))
    else:
        page.line(bar, (marks, mark[1]))
        page.sentence(bar, label, mark[1])
    page.line(bar)
