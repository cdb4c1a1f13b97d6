"""Lays out one finding for the terminal, as a compiler lays out an error."""

from collections.abc import Iterator

from detaudit.report import phrases
from detaudit.report.model import Evidence, Finding
from detaudit.report.page import Fold, Page
from detaudit.report.phrases import Row
from detaudit.report.wording import Level
from detaudit.terms import Fix

_COLOURS = {Level.ERROR: "red", Level.PREDICTED: "yellow", Level.TOLERATED: "yellow", Level.ALLOWED: "green"}
_FIX_STYLES = {True: "green", False: "red", None: "dim"}
_MARGIN_STYLE = "bold blue"


def add_diagnostic(page: Page, finding: Finding, level: Level, forecast: str | None) -> None:
    """Add a finding in full: its headline, its source line, the facts about it, its callers and its fix."""
    accent = f"bold {_COLOURS[level]}"
    gutter = _gutter(finding)
    page.sentence((f"{level}[{finding.cause}]: ", accent), finding.headline, "bold", indent=4)
    _add_place(page, gutter, finding, accent)
    _add_related(page, gutter, finding)
    for label, sentence in _facts(page, finding, forecast):
        page.sentence((f"{gutter} = {label}: ", _MARGIN_STYLE), sentence)
    lead = f"{gutter} = from: "
    for caller in _callers(page, finding):
        page.line((lead, _MARGIN_STYLE), caller)
        lead = " " * len(lead)
    if finding.fix:
        add_fix(page, f"{gutter} = help: ", finding.fix)
    if finding.repro:
        page.line((f"{gutter} = repro: ", _MARGIN_STYLE), finding.repro)


def add_brief(page: Page, finding: Finding, level: Level) -> None:
    """Add the short form of a finding, for one that does not fail the audit."""
    page.sentence((f"{level}[{finding.cause}]: ", f"bold {_COLOURS[level]}"), finding.headline, indent=4)
    place = phrases.join_nonempty(", ", phrases.location(finding), phrases.whereabouts(finding))
    page.sentence(("  --> ", _MARGIN_STYLE), place)
    if finding.allowed_reason:
        page.sentence(("   = reason: ", _MARGIN_STYLE), finding.allowed_reason)
    if finding.evidence is Evidence.OBSERVED and not finding.confirmed:
        page.sentence(("   = note: ", _MARGIN_STYLE), phrases.certainty(finding, None))


def add_fix(page: Page, lead: str, fix: Fix) -> None:
    margin = " " * len(lead)
    status = f"({phrases.fix_status(fix)})"
    if page.fold >= Fold.CONTEXT:
        page.sentence((lead, _MARGIN_STYLE), f"{fix.summary} {status}")
    else:
        page.sentence((lead, _MARGIN_STYLE), fix.summary)
        page.line(margin, (status, _FIX_STYLES[fix.verified]))
    for edit in fix.edits:
        page.sentence(margin, f"{edit.where}:")
        page.block(margin + "    ", edit.code, "cyan")


def _gutter(finding: Finding) -> str:
    """Return a margin of spaces that is as wide as the longest line number that the finding shows."""
    line_numbers = [finding.line or 0]
    line_numbers += [related.frame.line for related in finding.related]
    digits = max(len(str(number)) for number in line_numbers)
    return " " * max(2, digits)


def _add_place(page: Page, gutter: str, finding: Finding, accent: str) -> None:
    """Add the origin's file, line of source and module, as far as they are known."""
    location = phrases.location(finding)
    whereabouts = phrases.whereabouts(finding)
    if location:
        page.line((f"{gutter}--> ", _MARGIN_STYLE), location)
    if finding.source and finding.source.strip():
        _add_source(page, gutter, finding.line, finding.source, whereabouts, mark="^", style=accent)
    elif location:
        page.sentence((f"{gutter} = at: ", _MARGIN_STYLE), whereabouts)
    else:
        page.sentence((f"{gutter}--> ", _MARGIN_STYLE), whereabouts)


def _add_related(page: Page, gutter: str, finding: Finding) -> None:
    shown = finding.related
    if len(shown) > 1 and page.folds(Fold.MOST, "related lines"):
        shown = shown[:1]
    for related in shown:
        frame = related.frame
        if frame.source.strip() and not page.folds(Fold.CONTEXT, "related lines"):
            page.line((f"{gutter}--> ", _MARGIN_STYLE), f"{frame.file}:{frame.line}")
            _add_source(page, gutter, frame.line, frame.source, related.label, mark="-", style=_MARGIN_STYLE)
        else:
            page.sentence((f"{gutter} = see: ", _MARGIN_STYLE), f"{frame.file}:{frame.line}: {related.label}")


def _facts(page: Page, finding: Finding, forecast: str | None) -> Iterator[Row]:
    """Yield the rows of `phrases.facts` that the page's level of folding keeps."""
    groups = phrases.facts_by_subject(finding, forecast)
    if "op" in groups and page.folds(Fold.FIGURES, "the op"):
        del groups["op"]
    if "size" in groups and page.folds(Fold.MOST, "figures"):
        del groups["size"]
    if "modules" in groups:
        groups["modules"] = [("note", _modules(page, finding))]
    if "notes" in groups and page.folds(Fold.MOST, phrases.count(len(finding.notes), "note")):
        del groups["notes"]
    for rows in groups.values():
        yield from rows


def _modules(page: Page, finding: Finding) -> str:
    names = [phrases.module_label(module) for module in finding.modules]
    lead = f"in {len(names):,} modules"
    if not page.folds(Fold.REPEATS, "layers"):
        return f"{lead}: {', '.join(names)}"
    if page.fold >= Fold.CONTEXT:
        return f"{lead} (-v lists them)"
    families = list(phrases.families(names).items())
    sentence = f"{lead}: {', '.join(name for name, _ in families[:2])}"
    if left_out := sum(len(members) for _, members in families[2:]):
        sentence += f" and {left_out:,} more"
    return sentence


def _callers(page: Page, finding: Finding) -> list[str]:
    """Return a line for each frame of the stack, or if folded, one with the user's nearest caller and counts."""
    if page.fold is Fold.NOTHING:
        return [phrases.frame_label(frame) for frame in reversed(finding.stack)]
    user_frames = phrases.user_callers(finding)
    library_frames = [frame for frame in finding.stack if not frame.user]
    if not user_frames and not library_frames:
        return []
    if page.folds(Fold.CONTEXT, "frames"):
        return []
    parts = []
    if user_frames:
        parts.append(phrases.frame_label(user_frames[0]))
    if len(user_frames) > 1:
        parts.append(f"{len(user_frames) - 1:,} more of yours")
        page.note_if_folded(Fold.REPEATS, "frames")
    if library_frames:
        parts.append(phrases.count(len(library_frames), "library frame"))
        page.note_if_folded(Fold.REPEATS, "frames")
    return [", ".join(parts)]


def _add_source(page: Page, gutter: str, line: int | None, source: str, label: str, *, mark: str, style: str) -> None:
    """Add a line of source, underlined with the character `mark` and labelled."""
    margin = f"{gutter} | "
    bar = (margin, _MARGIN_STYLE)
    code = source.strip()
    is_roomy = page.fold < Fold.FIGURES
    if is_roomy:
        page.line(bar)
    line_number = str(line or "").rjust(len(gutter))
    page.line((f"{line_number} | ", _MARGIN_STYLE), code)
    room = page.width - len(margin)
    underline = mark * min(page.measure(code), room)
    if len(underline) + 1 + page.measure(label) <= room:
        page.line(bar, (f"{underline} {label}", style))
    elif is_roomy:
        page.line(bar, (underline, style))
        page.sentence(bar, label, style)
    else:
        page.sentence(bar, f"{mark} {label}", style)
    if is_roomy:
        page.line(bar)
