"""Shows how each layer differs: as a whole table, as one with its quiet stretches folded, or as a short summary."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

from detaudit.report import phrases, wording
from detaudit.report.model import Layer, Report, Status
from detaudit.report.page import Page
from detaudit.report.phrases import Row
from detaudit.terms import SizeKind

T = TypeVar("T")

HEADINGS = ("status", "runs", "elements", "share", "max abs", "max rel", "ULP", "tensor")
_LEFT_ALIGNED = ("status", "tensor")
# The `share` column is dropped only if names would get less than this width.
_NAME_WIDTH = 24
_LEAST_NAME_WIDTH = 8
_SHORTEST_FOLD = 3
_STYLES = {Status.IDENTICAL: "dim", Status.ORIGIN: "bold red", Status.INHERITED: "yellow"}


class _Family(NamedTuple):
    """Origins of one phase and type, whose paths differ only in their numbers."""

    name: str
    layers: list[Layer]


def fold(layers: Sequence[Layer]) -> list[Layer | str]:
    """Return the layers worth showing, with a count in place of each stretch of the others.

    Those worth showing are the origins, their neighbours, and the first and last layer that differ.
    """
    kept = near_origins([layer.status for layer in layers])
    differing = [index for index, layer in enumerate(layers) if layer.status is not Status.IDENTICAL]
    if differing:
        kept.update((differing[0], differing[-1]))
    rows: list[Layer | str] = []
    for stretch, is_folded in stretches(layers, kept):
        if is_folded:
            statuses = Counter(layer.status for layer in stretch)
            rows.append(", ".join(f"{number:,} {status}" for status, number in statuses.items()))
        else:
            rows += stretch
    return rows


def near_origins(statuses: Sequence[Status]) -> set[int]:
    """Return the indices of the origins and of their neighbours."""
    indices: set[int] = set()
    for index, status in enumerate(statuses):
        if status is Status.ORIGIN:
            indices.update((index - 1, index, index + 1))
    return indices


def stretches(items: Sequence[T], kept: set[int]) -> Iterator[tuple[list[T], bool]]:
    """Split the items into stretches, and say of each whether to fold it. The items at `kept` are never folded."""
    for is_kept, indices in groupby(range(len(items)), key=lambda index: index in kept):
        stretch = [items[index] for index in indices]
        is_folded = not is_kept and len(stretch) >= _SHORTEST_FOLD
        yield stretch, is_folded


def name(layer: Layer) -> str:
    return f"{_path(layer) or '<model>'} ({layer.module_type})"


def _path(layer: Layer) -> str:
    return phrases.qualified(layer.module, layer.model)


def cells(layer: Layer, runs: int) -> dict[str, str]:
    """Return a layer's cells, by heading."""
    row = dict.fromkeys(HEADINGS, "")
    row["status"] = layer.status.value
    if layer.runs_differing:
        row["runs"] = f"{layer.runs_differing}/{runs - 1}"
    size = layer.size
    if size is None:
        row["tensor"] = layer.tensor or ""
        return row
    row["tensor"] = size.tensor
    if size.kind is SizeKind.SHAPE:
        row["elements"] = "shape"
        return row
    row["elements"] = phrases.whole_number(size.differing)
    row["share"] = phrases.share(size)
    row["max abs"] = phrases.magnitude(size.max_abs)
    row["max rel"] = phrases.magnitude(size.max_rel)
    row["ULP"] = phrases.whole_number(size.max_ulp)
    return row


def summary(report: Report, limit: int) -> list[Row]:
    """Return up to `limit` sentences for the origins, and one for all the layers that inherit a difference.

    Repeated blocks share a sentence, and origins that fail the audit come first.
    """
    failing = {(finding.model, finding.module) for finding in wording.failing_findings(report)}
    families = _origin_families(report.layers)
    families.sort(key=lambda family: failing.isdisjoint(_modules_of(family.layers)))
    rows = [("origin", _family_sentence(family)) for family in families[:limit]]
    left_out: set[str] = set()
    for family in families[limit:]:
        left_out.update(map(_path, family.layers))
    if left_out:
        rows.append(("origin", f"in {phrases.count(len(left_out), 'more module')} (-v lists them)"))
    if inherited := _inherited_sentence(report):
        rows.append(("inherited", inherited))
    return rows


def _modules_of(layers: Sequence[Layer]) -> set[tuple[str | None, str]]:
    return {(layer.model, layer.module) for layer in layers}


def _origin_families(layers: Sequence[Layer]) -> list[_Family]:
    by_phase_and_type: dict[tuple[str, str], dict[str, Layer]] = {}
    for layer in layers:
        if layer.status is Status.ORIGIN:
            by_path = by_phase_and_type.setdefault((layer.phase, layer.module_type), {})
            by_path[_path(layer)] = layer
    families = []
    for by_path in by_phase_and_type.values():
        for family_name, paths in phrases.families(by_path).items():
            families.append(_Family(family_name, [by_path[path] for path in paths]))
    return families


def _family_sentence(family: _Family) -> str:
    first = family.layers[0]
    sentence = f"{family.name or '<model>'} ({first.module_type}), {first.phase}"
    if len(family.layers) > 1:
        sentence += f", {len(family.layers):,} modules"
    return phrases.join_nonempty(", ", sentence, _largest_difference(family.layers))


def _inherited_sentence(report: Report) -> str | None:
    downstream = wording.downstream(report)
    if not downstream:
        return None
    inheriting = [layer for layer in report.layers if layer.status is Status.INHERITED]
    layers = [layer for layer in inheriting if (layer.model, layer.module) in downstream]
    modules = phrases.count(len(_modules_of(report.layers)), "module")
    parts = [f"{len(downstream):,} of {modules}"]
    if report.first_step is not None:
        parts.append(f"step {report.first_step}")
    phases = dict.fromkeys(layer.phase for layer in layers)
    parts.append(" and ".join(phases))
    return phrases.join_nonempty(", ", *parts, _largest_difference(layers))


def _largest_difference(layers: Sequence[Layer]) -> str | None:
    sizes = [layer.size.max_abs for layer in layers if layer.size and layer.size.max_abs is not None]
    if not sizes:
        return None
    return f"max abs {phrases.magnitude(max(sizes))}"


def add_layer_table(page: Page, report: Report) -> None:
    """Add a table of every layer with its figures, one phase after another."""
    step = "" if report.first_step is None else f"step {report.first_step}, "
    longest_title = len(f"{step}optimizer")
    longest_name = max(longest_title, *(page.measure(name(layer)) for layer in report.layers))
    widths = _column_widths(page, report, longest_name)
    name_width = max(_LEAST_NAME_WIDTH, min(longest_name, _room_for_names(page, widths)))

    def add_row(label: str, row: dict[str, str], style: str) -> None:
        if page.measure(label) > name_width:
            page.line((f"  {label}", style))
            label = ""
        columns = [page.pad(label, name_width)]
        columns += [_aligned(row[heading], heading, width) for heading, width in widths.items()]
        page.line(("  " + "  ".join(columns), style))

    for phase, layers in groupby(report.layers, key=lambda layer: layer.phase):
        add_row(f"{step}{phase}", {heading: heading for heading in HEADINGS}, "bold")
        for layer in layers:
            add_row(name(layer), cells(layer, report.runs), _STYLES[layer.status])
        page.gap()


def _column_widths(page: Page, report: Report, longest_name: int) -> dict[str, int]:
    """Return the width of each column that is not empty. On a narrow page, some make way for the names."""
    table = [cells(layer, report.runs) for layer in report.layers]
    widths = {}
    for heading in HEADINGS:
        column = [row[heading] for row in table]
        if any(column):
            widths[heading] = max(map(page.measure, [heading, *column]))
    if _room_for_names(page, widths) < longest_name:
        widths.pop("tensor", None)
    if _room_for_names(page, widths) < min(longest_name, _NAME_WIDTH):
        widths.pop("share", None)
    return widths


def _room_for_names(page: Page, widths: dict[str, int]) -> int:
    return page.width - 2 - sum(width + 2 for width in widths.values())


def _aligned(cell: str, heading: str, width: int) -> str:
    if heading in _LEFT_ALIGNED:
        return cell.ljust(width)
    return cell.rjust(width)
