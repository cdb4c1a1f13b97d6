"""Formats numbers, names, places and findings, so that every format writes them the same way."""

import math
import re
from collections.abc import Iterable, Sequence

from detaudit.report.model import Evidence, Finding, Skipped
from detaudit.terms import Fix, Frame, Size, SizeKind

# A row is a label and its sentence, such as ("size", "3 of 8 elements differ").
Row = tuple[str, str]

_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_SIZE_KINDS = {
    SizeKind.ROUNDING: "rounding in the last bits",
    SizeKind.REORDERED: "the same values in another order",
    SizeKind.GROSS: "more than rounding",
    SizeKind.SHAPE: "shapes or dtypes differ",
}
# Only a stored report can have the role `label`.
_NOUNS_OF_ROLES = {"read": "read value", "saved": "saved value", "label": "saved label", "returned": "returned value"}
_FIX_STATUSES = {True: "verified by a trial", False: "failed in a trial", None: "untried"}


def visible(text: str, *, lines: bool = False) -> str:
    """Escape control characters, and all else that does not print. With `lines`, line breaks stay."""
    if lines:
        return "\n".join(visible(line) for line in text.replace("\r\n", "\n").split("\n"))
    if text.isprintable():
        return text
    return "".join(map(_visible_character, text.expandtabs(4)))


def _visible_character(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def join_nonempty(separator: str, *parts: str | None) -> str:
    return separator.join(part for part in parts if part)


def count(number: int, noun: str, plural: str | None = None) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or noun + 's'}"


def listing(items: Sequence[str], limit: int | None = None) -> str:
    """Join items with commas, and count those past the limit."""
    if limit is None or len(items) <= limit + 1:
        return ", ".join(items)
    return f"{', '.join(items[:limit])} and {len(items) - limit:,} more"


def result_label(role: str, name: str) -> str:
    if name.startswith(role):
        return name
    return f"{role} {name}".strip()


def magnitude(value: float | None) -> str:
    if value is None:
        return "-"
    if value == 0 or 0.01 <= abs(value) < 999:
        return f"{value:.3g}"
    return f"{value:.1e}"


def whole_number(value: int | None) -> str:
    if value is None:
        return "-"
    if value < 1_000_000:
        return f"{value:,}"
    return f"{value:.1e}"


def percent(fraction: float) -> str:
    """Format a share, so that it reads 0% or 100% only when it is exactly that."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    if 0.99 < fraction < 1:
        return ">99%"
    if fraction >= 0.0995 or fraction == 0:
        return f"{fraction:.0%}"
    return f"{fraction:.1%}"


def share(size: Size) -> str:
    """Return the percentage of a tensor's elements that differ."""
    if not size.elements:
        return "-"
    return percent(size.differing / size.elements)


def size_sentence(size: Size) -> str:
    kind = _SIZE_KINDS[size.kind]
    if size.kind is SizeKind.SHAPE:
        return f"{kind} ({size.tensor} in the first run)"
    verb = "differs" if size.differing == 1 else "differ"
    parts = [f"{size.differing:,} of {count(size.elements, 'element')} of {size.tensor} {verb} ({share(size)})"]
    if size.max_abs is not None:
        parts.append(f"max abs {magnitude(size.max_abs)}")
    if size.max_rel is not None:
        parts.append(f"max rel {magnitude(size.max_rel)}")
    if size.max_ulp is not None:
        parts.append(f"{whole_number(size.max_ulp)} ULP")
    if size.non_finite:
        parts.append(f"{size.non_finite:,} NaN or infinite")
    return f"{', '.join(parts)}: {kind}"


def qualified(module: str, model: str | None) -> str:
    """Return a module's dotted path, which starts with its model's name if there are several models."""
    return join_nonempty(".", model, module)


def module_label(module: str | None, module_type: str | None = None, model: str | None = None) -> str:
    if module is None:
        return "outside any module"
    name = qualified(module, model) or "the model itself"
    if module_type:
        return f"{name} ({module_type})"
    return name


def families(names: Iterable[str]) -> dict[str, list[str]]:
    """Gather dotted names that differ only in their numbers, under a name such as `layers.{0..11}.mlp`."""
    by_pattern: dict[tuple[str | None, ...], list[str]] = {}
    for name in dict.fromkeys(names):
        pattern = tuple(map(_unless_index, name.split(".")))
        by_pattern.setdefault(pattern, []).append(name)
    return {_family_name(members): members for members in by_pattern.values()}


def _unless_index(part: str) -> str | None:
    return None if _INDEX.fullmatch(part) else part


def _family_name(members: Sequence[str]) -> str:
    paths = [name.split(".") for name in members]
    columns = [set(column) for column in zip(*paths, strict=True)]
    # Ranges would name modules that are not members, unless every combination is one.
    has_every_combination = math.prod(map(len, columns)) == len(members)
    parts = []
    for column in columns:
        if len(column) == 1:
            parts.append(column.pop())
        elif has_every_combination:
            parts.append(_index_set(column))
        else:
            parts.append("*")
    return ".".join(parts)


def _index_set(indices: Iterable[str]) -> str:
    """Write a set of indices as a range such as `{0..11}`, as a short list, or else as `*`."""
    numbers = sorted(map(int, indices))
    are_consecutive = numbers[-1] - numbers[0] == len(numbers) - 1
    if are_consecutive and len(numbers) > 2:
        return "{" + f"{numbers[0]}..{numbers[-1]}" + "}"
    if len(numbers) <= 4:
        return "{" + ",".join(map(str, numbers)) + "}"
    return "*"


def skipped_sentence(skipped: Skipped) -> str:
    noun = _NOUNS_OF_ROLES.get(skipped.role, skipped.role)
    sentence = f"{count(skipped.count, noun)} {skipped.reason}"
    if skipped.example:
        sentence += f" ({skipped.example})"
    return sentence


def location(finding: Finding) -> str | None:
    if finding.file is None or finding.line is None:
        return finding.file
    return f"{finding.file}:{finding.line}"


def frame_label(frame: Frame) -> str:
    label = f"{frame.file}:{frame.line}"
    if frame.function:
        label += f" in {frame.function}"
    return label


def whereabouts(finding: Finding) -> str:
    """Say when and where in the model the origin is, as in `step 0, forward, encoder.pool (Pool)`."""
    parts = []
    if finding.rank is not None:
        parts.append(f"rank {finding.rank}")
    if finding.step is not None:
        parts.append(f"step {finding.step}")
    parts.append(finding.phase)
    parts.append(module_label(finding.module, finding.module_type, finding.model))
    return ", ".join(parts)


def user_callers(finding: Finding) -> list[Frame]:
    """Return the user's frames, innermost first, apart from the lines that the finding shows anyway."""
    shown = {(finding.file, finding.line)}
    shown.update((related.frame.file, related.frame.line) for related in finding.related)
    return [frame for frame in reversed(finding.stack) if frame.user and (frame.file, frame.line) not in shown]


def call(finding: Finding) -> str:
    """Return the finding's op with its arguments."""
    if finding.arguments:
        return f"{finding.op}({', '.join(finding.arguments)})"
    return finding.op or ""


def fix_status(fix: Fix) -> str:
    status = _FIX_STATUSES[fix.verified]
    if fix.device:
        status += f"; for {fix.device}"
    return status


def certainty(finding: Finding, forecast: str | None) -> str:
    if finding.evidence is Evidence.PREDICTED:
        device = f" for {forecast}" if forecast else ""
        return f"predicted{device}, not seen in these runs"
    if finding.confirmed:
        return "confirmed: holding it fixed removed its difference"
    return "suspected: not confirmed by holding it fixed"


def facts(finding: Finding, forecast: str | None) -> list[Row]:
    """Return what is known of a finding."""
    return [row for rows in facts_by_subject(finding, forecast).values() for row in rows]


def facts_by_subject(finding: Finding, forecast: str | None) -> dict[str, list[Row]]:
    """Return the same facts in groups, so that the terminal can fold some away."""
    groups = {}
    if finding.op:
        groups["op"] = [("op", call(finding))]
    if finding.why:
        groups["why"] = [("why", finding.why)]
    if finding.size:
        groups["size"] = [("size", size_sentence(finding.size))]
    if len(finding.modules) > 1:
        names = [module_label(module) for module in finding.modules]
        groups["modules"] = [("note", f"in {len(names):,} modules: {listing(names, 4)}")]
    if finding.notes:
        groups["notes"] = [("note", note) for note in finding.notes]
    groups["certainty"] = [("note", certainty(finding, forecast))]
    if finding.allowed:
        groups["allowed"] = [("allowed", finding.allowed_reason or "no reason given")]
    return groups


def related_lines(finding: Finding) -> list[Row]:
    return [("see", f"{frame_label(related.frame)}: {related.label}") for related in finding.related]


def description(finding: Finding, forecast: str | None) -> str:
    """Return a finding as lines of plain text, for formats that show its source line themselves."""
    rows = [("at", whereabouts(finding)), *facts(finding, forecast), *related_lines(finding)]
    if finding.fix:
        rows.append(("help", f"{finding.fix.summary} ({fix_status(finding.fix)})"))
    lines = [finding.headline]
    lines += [f"{label}: {sentence}" for label, sentence in rows]
    return "\n".join(map(visible, lines))
