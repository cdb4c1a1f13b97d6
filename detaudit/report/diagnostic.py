"""Lays out one finding for the terminal, as a compiler lays out an error."""

from collections.abc import Iterator

from detaudit.report import phrases
from detaudit.report.model import Evidence, Finding
from detaudit.report.page import Fold, Page
from detaudit.report.wording import Level
from detaudit.terms import Fix

_COLOURS = {Level.ERROR: "red", Level.PREDICTED: "yellow", Level.TOLERATED: "yellow", Level.ALLOWED: "green"}
_FRAME = "bold blue"


def add_diagnostic(page: Page, finding: Finding, level: Level, forecast: str | None) -> None:
    """Add a finding in full: its headline, its source line, the facts about it, its callers and its fix."""
    accent = f"bold {_COLOURS[level]}"
    gutter = " " * max(2, *(len(str(line)) for line in [finding.line or 0, *(r.frame.line for r in finding.related)]))
    page.sentence((f"{level}[{finding.cause}]: ", accent), finding.headline, "bold", indent=4)
    if where := phrases.location(finding):
        page.line((f"{gutter}--> ", _FRAME), where)
    if finding.source and finding.source.strip():
        _add_source(page, gutter, finding.line, finding.source, ("^", accent), phrases.whereabouts(finding))
    else:
        page.sentence((f"{gutter} = at: " if where else f"{gutter}--> ", _FRAME), phrases.whereabouts(finding))
    _add_related(page, gutter, finding)
    for label, sentence in _facts(page, finding, forecast):
        page.sentence((f"{gutter} = {label}: ", _FRAME), sentence)
    for index, name in enumerate(_callers(page, finding)):
        page.line((f"{gutter} {'       ' if index else '= from:'} ", _FRAME), name)
    if finding.fix:
        add_fix(page, f"{gutter} = help: ", finding.fix)
    if finding.repro:
        page.line((f"{gutter} = repro: ", _FRAME), finding.repro)


def add_brief(page: Page, finding: Finding, level: Level) -> None:
    """Add the short form of a finding, for one that does not fail the audit."""
    page.sentence((f"{level}[{finding.cause}]: ", f"bold {_COLOURS[level]}"), finding.headline, indent=4)
    page.sentence(
        ("  --> ", _FRAME), ", ".join(filter(None, [phrases.location(finding), phrases.whereabouts(finding)]))
    )
    if finding.allowed_reason:
        page.sentence(("   = reason: ", _FRAME), finding.allowed_reason)
    if finding.evidence is Evidence.OBSERVED and not finding.confirmed:
        page.sentence(("   = note: ", _FRAME), phrases.certainty(finding, None))


def add_fix(page: Page, lead: str, fix: Fix) -> None:
    margin = " " * len(lead)
    status = f"({phrases.fix_status(fix)})"
    if page.fold >= Fold.CONTEXT:
        page.sentence((lead, _FRAME), f"{fix.summary} {status}")
    else:
        page.sentence((lead, _FRAME), fix.summary)
        page.line(margin, (status, {True: "green", False: "red", None: "dim"}[fix.verified]))
    for edit in fix.edits:
        page.sentence(margin, f"{edit.where}:")
        page.block(margin + "    ", edit.code, "cyan")


def _add_related(page: Page, gutter: str, finding: Finding) -> None:
    shown = finding.related
    if len(shown) > 1 and page.folds(Fold.MOST, "related lines"):
        shown = shown[:1]
    for related in shown:
        frame = related.frame
        if frame.source.strip() and not page.folds(Fold.CONTEXT, "related lines"):
            page.line((f"{gutter}--> ", _FRAME), f"{frame.file}:{frame.line}")
            _add_source(page, gutter, frame.line, frame.source, ("-", _FRAME), related.label)
        else:
            page.sentence((f"{gutter} = see: ", _FRAME), f"{frame.file}:{frame.line}: {related.label}")


def _facts(page: Page, finding: Finding, forecast: str | None) -> Iterator[tuple[str, str]]:
    if finding.op and not page.folds(Fold.FIGURES, "the op"):
        yield "op", phrases.call(finding)
    if finding.why:
        yield "why", finding.why
    if finding.size and not page.folds(Fold.MOST, "figures"):
        yield "size", phrases.size_sentence(finding.size)
    if len(finding.modules) > 1:
        yield "note", _modules(page, finding)
    if finding.notes and not page.folds(Fold.MOST, phrases.count(len(finding.notes), "note")):
        yield from (("note", note) for note in finding.notes)
    yield "note", phrases.certainty(finding, forecast)
    if finding.allowed:
        yield "allowed", finding.allowed_reason or "no reason given"


def _modules(page: Page, finding: Finding) -> str:
    names = [phrases.module_label(module) for module in finding.modules]
    lead = f"in {len(names):,} modules"
    if not page.folds(Fold.REPEATS, "layers"):
        return f"{lead}: {', '.join(names)}"
    if page.fold >= Fold.CONTEXT:
        return f"{lead} (-v lists them)"
    families = list(phrases.families(names).items())
    others = sum(len(members) for _, members in families[2:])
    return f"{lead}: {', '.join(name for name, _ in families[:2])}" + (f" and {others:,} more" if others else "")


def _callers(page: Page, finding: Finding) -> list[str]:
    """Return a line for each frame of the stack, or if folded, one with the user's nearest caller and counts."""
    stack = phrases.callers(finding, libraries=True)
    if page.fold is Fold.NOTHING:
        return [phrases.frame_label(frame) for frame in stack]
    own, libraries = phrases.callers(finding), sum(not frame.user for frame in stack)
    if not (own or libraries) or page.folds(Fold.CONTEXT, "frames"):
        return []
    parts = [phrases.frame_label(frame) for frame in own[:1]]
    parts += [f"{len(own) - 1:,} more of yours"] if own[1:] else []
    parts += [phrases.count(libraries, "library frame")] if libraries else []
    if libraries or own[1:]:
        # This is called only to note that frames were left out.
        page.folds(Fold.REPEATS, "frames")
    return [", ".join(parts)]


def _add_source(page: Page, gutter: str, line: int | None, source: str, mark: tuple[str, str], label: str) -> None:
    """Add a line of source with a labelled underline. `mark` is the underline's character and its style."""
    bar = (f"{gutter} | ", _FRAME)
    code = source.strip()
    roomy = page.fold < Fold.FIGURES
    if roomy:
        page.line(bar)
    page.line((f"{line or '':>{len(gutter)}} | ", _FRAME), code)
    room = page.width - len(bar[0])
    marks = mark[0] * min(page.measure(code), room)
    if len(marks) + 1 + page.measure(label) <= room:
        page.line(bar, (f"{marks} {label}", mark[1]))
    elif roomy:
        page.line(bar, (marks, mark[1]))
        page.sentence(bar, label, mark[1])
    else:
        page.sentence(bar, f"{mark[0]} {label}", mark[1])
    if roomy:
        page.line(bar)
