"""Formats numbers, names and places, so that every format writes them the same way."""

import math
import re
from collections.abc import Iterable, Sequence

from detaudit.report.model import Evidence, Finding, Skipped
from detaudit.terms import Fix, Frame, Size, SizeKind

_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_KINDS = {
    SizeKind.ROUNDING: "rounding in the last bits",
    SizeKind.REORDERED: "the same values in another order",
    SizeKind.GROSS: "more than rounding",
    SizeKind.SHAPE: "shapes or dtypes differ",
}


def visible(text: str, *, lines: bool = False) -> str:
    """Escape control characters, and all else that does not print. With `lines`, line breaks stay."""
    if lines:
        return "\n".join(visible(line) for line in text.replace("\r\n", "\n").split("\n"))
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text.expandtabs(4))


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listing(items: Sequence[str], limit: int | None = None) -> str:
    """Join items with commas, and count those past the limit."""
    if limit is None or len(items) <= limit + 1:
        return ", ".join(items)
    return f"{', '.join(items[:limit])} and {len(items) - limit:,} more"


def result_label(role: str, name: str) -> str:
    return name if name.startswith(role) else f"{role} {name}".strip()


def magnitude(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3g}" if value == 0 or 0.01 <= abs(value) < 999 else f"{value:.1e}"


def whole(value: int | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if value < 1_000_000 else f"{value:.1e}"


def percent(fraction: float) -> str:
    """Format a share, so that it reads 0% or 100% only when it is exactly that."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    if 0.99 < fraction < 1:
        return ">99%"
    return f"{fraction:.0%}" if fraction >= 0.0995 or fraction == 0 else f"{fraction:.1%}"


def share(size: Size) -> str:
    return percent(size.differing / size.elements) if size.elements else "-"


def size_sentence(size: Size) -> str:
    if size.kind is SizeKind.SHAPE:
        return f"{_KINDS[size.kind]} ({size.tensor} in the first run)"
    figures = [f"max abs {magnitude(size.max_abs)}"] if size.max_abs is not None else []
    figures += [f"max rel {magnitude(size.max_rel)}"] if size.max_rel is not None else []
    figures += [f"{whole(size.max_ulp)} ULP"] if size.max_ulp is not None else []
    figures += [f"{size.non_finite:,} NaN or infinite"] if size.non_finite else []
    verb = "differs" if size.differing == 1 else "differ"
    elements = f"{size.differing:,} of {count(size.elements, 'element')} of {size.tensor} {verb} ({share(size)})"
    return f"{', '.join([elements, *figures])}: {_KINDS[size.kind]}"


def qualified(module: str, model: str | None) -> str:
    return ".".join(filter(None, [model, module]))


def module_label(module: str | None, module_type: str | None = None, model: str | None = None) -> str:
    if module is None:
        return "outside any module"
    name = qualified(module, model) or "the model itself"
    return f"{name} ({module_type})" if module_type else name


def families(names: Iterable[str]) -> dict[str, list[str]]:
    """Gather dotted names that differ only in their numbers, under a name such as `layers.{0..11}.mlp`."""
    alike: dict[tuple[str | None, ...], list[str]] = {}
    for name in dict.fromkeys(names):
        alike.setdefault(tuple(None if _INDEX.fullmatch(part) else part for part in name.split(".")), []).append(name)
    return {_family_name(members): members for members in alike.values()}


def _family_name(members: Sequence[str]) -> str:
    columns = [set(column) for column in zip(*(name.split(".") for name in members), strict=True)]
    # Ranges would name modules that are not members, unless every combination is one.
    complete = math.prod(map(len, columns)) == len(members)
    return ".".join(min(column) if len(column) == 1 else _numbers(column) if complete else "*" for column in columns)


def _numbers(column: Iterable[str]) -> str:
    """Write a set of indices as a range such as `{0..11}`, as a short list, or else as `*`."""
    numbers = sorted(map(int, column))
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return f"{{{','.join(map(str, numbers))}}}" if len(numbers) <= 4 else "*"


def skipped_sentence(skipped: Skipped) -> str:
    nouns = {"read": "read value", "saved": "saved value", "label": "saved label", "returned": "returned value"}
    example = f" ({skipped.example})" if skipped.example else ""
    return f"{count(skipped.count, nouns.get(skipped.role, skipped.role))} {skipped.reason}{example}"


def location(finding: Finding) -> str | None:
    if finding.file is None:
        return None
    return finding.file if finding.line is None else f"{finding.file}:{finding.line}"


def frame_label(frame: Frame) -> str:
    return f"{frame.file}:{frame.line}" + (f" in {frame.function}" if frame.function else "")


def whereabouts(finding: Finding) -> str:
    """Say when and where in the model the origin is, as in `step 0, forward, encoder.pool (Pool)`."""
    parts = [] if finding.rank is None else [f"rank {finding.rank}"]
    parts += [] if finding.step is None else [f"step {finding.step}"]
    return ", ".join([*parts, finding.phase, module_label(finding.module, finding.module_type, finding.model)])


def callers(finding: Finding, *, libraries: bool = False) -> list[Frame]:
    """Return the stack, innermost first. Without `libraries`, keep only the user's lines not shown elsewhere."""
    frames = finding.stack[::-1]
    if libraries:
        return list(frames)
    shown = {(finding.file, finding.line), *((each.frame.file, each.frame.line) for each in finding.related)}
    return [frame for frame in frames if frame.user and (frame.file, frame.line) not in shown]


def call(finding: Finding) -> str:
    return f"{finding.op}({', '.join(finding.arguments)})" if finding.arguments else finding.op or ""


def fix_status(fix: Fix) -> str:
    status = {True: "verified by a trial", False: "failed in a trial", None: "untried"}[fix.verified]
    return f"{status}; for {fix.device}" if fix.device else status


def certainty(finding: Finding, forecast: str | None) -> str:
    if finding.evidence is Evidence.PREDICTED:
        return f"predicted{f' for {forecast}' if forecast else ''}, not seen in these runs"
    if finding.confirmed:
        return "confirmed: holding it fixed removed its difference"
    return "suspected: not confirmed by holding it fixed"


def facts(finding: Finding, forecast: str | None) -> list[tuple[str, str]]:
    """Return what is known of a finding, as labelled sentences."""
    found = []
    if finding.op:
        found.append(("op", call(finding)))
    if finding.why:
        found.append(("why", finding.why))
    if finding.size:
        found.append(("size", size_sentence(finding.size)))
    if len(finding.modules) > 1:
        names = [module_label(module) for module in finding.modules]
        found.append(("note", f"in {len(names):,} modules: {listing(names, 4)}"))
    found += [("note", note) for note in finding.notes]
    found.append(("note", certainty(finding, forecast)))
    if finding.allowed:
        found.append(("allowed", finding.allowed_reason or "no reason given"))
    return found


def description(finding: Finding, forecast: str | None) -> str:
    """Return a finding as lines of plain text, for formats that show its source line themselves."""
    rows = [("at", whereabouts(finding)), *facts(finding, forecast)]
    rows += [("see", f"{frame_label(related.frame)}: {related.label}") for related in finding.related]
    rows += [("help", f"{finding.fix.summary} ({fix_status(finding.fix)})")] if finding.fix else []
    return "\n".join(map(visible, [finding.headline, *(f"{label}: {sentence}" for label, sentence in rows)]))
