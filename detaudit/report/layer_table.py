"""The per-layer table, with its quiet stretches folded."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from detaudit.report import phrases
from detaudit.report.model import Layer, Report, Status
from detaudit.report.page import Page
from detaudit.terms import SizeKind

HEADINGS = ("status", "runs", "elements", "share", "max abs", "max rel", "ULP", "tensor")
_DROPPED_FIRST = ("tensor", "share")
_NAME_WIDTH = 24  # the least that names get before other columns are dropped
_SHORTEST_FOLD = 3
_STYLES = {Status.IDENTICAL: "dim", Status.ORIGIN: "bold red", Status.INHERITED: "yellow"}


def fold(layers: Sequence[Layer]) -> list[Layer | str]:
    """Keep the origins, their neighbours and the two ends of what differs; count the layers in between."""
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
    """A layer's row, by heading."""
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


def add_layer_table(page: Page, report: Report, *, verbose: bool) -> None:
    sections = [
        (phase, list(layers) if verbose else fold(list(layers)))
        for phase, layers in groupby(report.layers, key=lambda layer: layer.phase)
    ]
    shown = [row for _, rows in sections for row in rows if isinstance(row, Layer)]
    step = "" if report.first_step is None else f"step {report.first_step}, "
    widest = max([len(f"{step}optimizer"), *(page.measure(name(layer)) for layer in shown)])
    table = [cells(layer, report.runs) for layer in shown]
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

    hint = " (-v lists them)"
    for phase, rows in sections:
        add_row(f"{step}{phase}", {heading: heading for heading in HEADINGS}, "bold")
        for row in rows:
            if isinstance(row, str):
                page.line((f"  ... {row}{hint}", "dim"))
                hint = ""
            else:
                add_row(name(row), cells(row, report.runs), _STYLES[row.status])
        page.gap()


def name(layer: Layer) -> str:
    return f"{phrases.qualified(layer.module, layer.model) or '<model>'} ({layer.module_type})"


def _room(page: Page, widths: dict[str, int]) -> int:
    return page.width - 2 - sum(width + 2 for width in widths.values())
