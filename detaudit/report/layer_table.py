"""Shows how each layer differs: as a whole table, as one with its quiet stretches folded, or as a short summary."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from detaudit.report import phrases, wording
from detaudit.report.model import Layer, Report, Status
from detaudit.report.page import Page
from detaudit.terms import SizeKind

HEADINGS = ("status", "runs", "elements", "share", "max abs", "max rel", "ULP", "tensor")
# On a narrow page, these columns are dropped to make room for the names.
_DROPPED_FIRST = ("tensor", "share")
# The `share` column is dropped only if names would get less than this width.
_NAME_WIDTH = 24
_SHORTEST_FOLD = 3
_STYLES = {Status.IDENTICAL: "dim", Status.ORIGIN: "bold red", Status.INHERITED: "yellow"}


def fold(layers: Sequence[Layer]) -> list[Layer | str]:
    """Return the layers worth showing, with a count in place of each stretch of the others.

    Those worth showing are the origins, their neighbours, and the first and last layer that differ.
    """
    differing = [index for index, layer in enumerate(layers) if layer.status is not Status.IDENTICAL]
    kept = {*differing[:1], *differing[-1:]}
    for index in differing:
        if layers[index].status is Status.ORIGIN:
            kept.update((index - 1, index, index + 1))
    rows: list[Layer | str] = []
    for keep, indices in groupby(range(len(layers)), key=kept.__contains__):
        stretch = [layers[index] for index in indices]
        if keep or len(stretch) < _SHORTEST_FOLD:
            rows += stretch
        else:
            statuses = Counter(layer.status for layer in stretch)
            rows.append(", ".join(f"{number:,} {status}" for status, number in statuses.items()))
    return rows


def cells(layer: Layer, runs: int) -> dict[str, str]:
    """Return a layer's cells, by heading."""
    row = dict.fromkeys(HEADINGS, "") | {"status": layer.status.value, "tensor": layer.tensor or ""}
    if layer.runs_differing:
        row["runs"] = f"{layer.runs_differing}/{runs - 1}"
    if (size := layer.size) is not None:
        row["tensor"] = size.tensor
        if size.kind is SizeKind.SHAPE:
            return row | {"elements": "shape"}
        row["elements"], row["share"] = phrases.whole(size.differing), phrases.share(size)
        row["max abs"], row["max rel"] = phrases.magnitude(size.max_abs), phrases.magnitude(size.max_rel)
        row["ULP"] = phrases.whole(size.max_ulp)
    return row


def summary(report: Report, limit: int) -> list[tuple[str, str]]:
    """Return labelled sentences: up to `limit` for the origins, and one for all the layers that inherit a difference.

    Repeated blocks share a sentence, and origins that fail the audit come first.
    """
    origins = _origin_families(report.layers)
    failing = {(finding.model, finding.module) for level, finding in wording.ranked(report) if level.fails}
    origins.sort(key=lambda family: failing.isdisjoint((layer.model, layer.module) for layer in family[1]))
    rows = []
    for family, layers in origins[:limit]:
        parts = [f"{family or '<model>'} ({layers[0].module_type})", layers[0].phase]
        parts += [f"{len(layers):,} modules"] if len(layers) > 1 else []
        rows.append(("origin", ", ".join([*parts, *_largest(layers)])))
    if others := {_path(layer) for _, layers in origins[limit:] for layer in layers}:
        rows.append(("origin", f"in {phrases.count(len(others), 'more module')} (-v lists them)"))
    downstream = wording.downstream(report)
    if inherited := [x for x in report.layers if x.status is Status.INHERITED and (x.model, x.module) in downstream]:
        modules = phrases.count(len({(layer.model, layer.module) for layer in report.layers}), "module")
        parts = [f"{len(downstream):,} of {modules}"]
        parts += [] if report.first_step is None else [f"step {report.first_step}"]
        parts.append(" and ".join(dict.fromkeys(layer.phase for layer in inherited)))
        rows.append(("inherited", ", ".join([*parts, *_largest(inherited)])))
    return rows


def _origin_families(layers: Sequence[Layer]) -> list[tuple[str, list[Layer]]]:
    """Group the origins that have the same phase and type, and whose paths differ only in their numbers."""
    kinds: dict[tuple[str, str], dict[str, Layer]] = {}
    for layer in layers:
        if layer.status is Status.ORIGIN:
            kinds.setdefault((layer.phase, layer.module_type), {})[_path(layer)] = layer
    return [
        (family, [by_path[path] for path in paths])
        for by_path in kinds.values()
        for family, paths in phrases.families(by_path).items()
    ]


def _largest(layers: Sequence[Layer]) -> list[str]:
    sizes = [layer.size.max_abs for layer in layers if layer.size and layer.size.max_abs is not None]
    return [f"max abs {phrases.magnitude(max(sizes))}"] if sizes else []


def add_layer_table(page: Page, report: Report) -> None:
    """Add a table of every layer with its figures, one phase after another."""
    step = "" if report.first_step is None else f"step {report.first_step}, "
    widest = max([len(f"{step}optimizer"), *(page.measure(name(layer)) for layer in report.layers)])
    table = [cells(layer, report.runs) for layer in report.layers]
    widths = {
        heading: max(len(heading), *(page.measure(row[heading]) for row in table))
        for heading in HEADINGS
        if any(row[heading] for row in table)
    }
    for heading in _DROPPED_FIRST:
        if _room(page, widths) < (widest if heading == "tensor" else min(widest, _NAME_WIDTH)):
            widths.pop(heading, None)
    name_width = max(8, min(widest, _room(page, widths)))

    def add_row(label: str, row: dict[str, str], style: str) -> None:
        if page.measure(label) > name_width:
            page.line((f"  {label}", style))
            label = ""
        columns = [row[h].ljust(w) if h in ("status", "tensor") else row[h].rjust(w) for h, w in widths.items()]
        page.line(("  ".join(["", label + " " * (name_width - page.measure(label)), *columns]), style))

    for phase, layers in groupby(report.layers, key=lambda layer: layer.phase):
        add_row(f"{step}{phase}", {heading: heading for heading in HEADINGS}, "bold")
        for layer in layers:
            add_row(name(layer), cells(layer, report.runs), _STYLES[layer.status])
        page.gap()


def name(layer: Layer) -> str:
    return f"{_path(layer) or '<model>'} ({layer.module_type})"


def _path(layer: Layer) -> str:
    return phrases.qualified(layer.module, layer.model)


def _room(page: Page, widths: dict[str, int]) -> int:
    """Return the width that the other columns leave for the names."""
    return page.width - 2 - sum(width + 2 for width in widths.values())
