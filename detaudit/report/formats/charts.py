"""Computes the HTML report's maps, plots and module tree, which its templates then draw.

The maps and plots have a bounded size, however large the audit.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from detaudit.report.model import Growth, Layer, Report, Status, Stretch
from detaudit.report.phrases import count, percent, qualified
from detaudit.terms import Phase, Size

MAX_ROWS, MAX_COLUMNS = 120, 200
MAX_POINTS = 300
MAX_GRID = 64
# With at most this many rows, every row shows its name.
_NAMED_ROWS = 28
_RULED_COLUMNS = 50
_ROW_HEIGHT = 16
MAX_DEPTH = 16
# A list of at most this many sibling modules is never folded.
_UNFOLDED = 10
_MILDEST_FIRST = (Status.IDENTICAL, Status.INHERITED, Status.ORIGIN)


@dataclass(frozen=True)
class Tick:
    # The position is in percent of the axis.
    at: float
    text: str
    strong: bool = False


@dataclass(frozen=True, kw_only=True)
class SpreadMap:
    """A map of how a difference spreads in one phase, with layers down and steps across.

    `inherited`, `origin`, `rules` and `marks` are SVG paths, in units of one cell.
    """

    phase: Phase
    rows: int
    columns: int
    height: int
    inherited: str
    origin: str
    rules: str
    # If cells are too small to see, this has a dot where each named origin starts.
    marks: str
    names: list[Tick]
    steps: list[Tick]
    caption: str


@dataclass(frozen=True, kw_only=True)
class GrowthPlot:
    """A log plot of the largest difference at each step, with a line for each role of result.

    Points are in percent, from the top left.
    """

    lines: dict[str, list[tuple[float, float]]]
    decades: list[Tick]
    steps: list[Tick]
    # This counts the differences that cannot be drawn, such as infinite ones.
    left_out: int


@dataclass(frozen=True, kw_only=True)
class TensorMap:
    """A map of where in a tensor the elements differ."""

    rows: int
    columns: int
    # This has an SVG path for each opacity.
    shades: dict[float, str]
    peak: str


@dataclass
class Node:
    """A node of the module tree: a module, or a folded stretch of siblings that hold no origin.

    A module that is never called, such as a `ModuleList`, has no layers.
    """

    name: str
    module_type: str = ""
    layers: dict[Phase, Layer] = field(default_factory=dict)
    children: list["Node"] = field(default_factory=list)
    # This is the worst status in each phase, here or in any descendant.
    worst: dict[Phase, Status] = field(default_factory=dict)

    @property
    def status(self) -> Status:
        return _worst(self.worst.values())

    @property
    def holds_origin(self) -> bool:
        return any(child.status is Status.ORIGIN for child in self.children)


def spread_maps(report: Report) -> list[SpreadMap]:
    by_phase = defaultdict(list)
    for layer in report.layers:
        by_phase[layer.phase].append(layer)
    first = max(report.first_step or 0, 0)
    ends = (stretch.last + 1 for layer in report.layers for stretch in layer.history)
    # Steps whose layers were not recorded must not look identical.
    recorded = report.coverage.steps if report.coverage.steps_in_depth is None else 0
    steps = max(recorded, first + 1, max(ends, default=1))
    return [_spread_map(phase, layers, first, steps) for phase, layers in by_phase.items()]


def _spread_map(phase: Phase, layers: Sequence[Layer], first: int, steps: int) -> SpreadMap:
    rows, columns = min(len(layers), MAX_ROWS), min(steps, MAX_COLUMNS)
    # Each row is an integer with one bit for each cell. Origins are painted last, so merging cells never hides one.
    bits = {status: [0] * rows for status in Status}
    # This maps a row to the name of its origin, and the column where that starts.
    origins: dict[int, tuple[str, int]] = {}
    for index, layer in enumerate(layers):
        row = index * rows // len(layers)
        stretches = (Stretch(first=first, last=first, status=layer.status), *layer.history)
        for stretch in stretches:
            if 0 <= stretch.first <= stretch.last:
                left, right = stretch.first * columns // steps, stretch.last * columns // steps
                bits[stretch.status][row] |= (2 << right) - (1 << left)
                if stretch.status is Status.ORIGIN:
                    origins.setdefault(row, (qualified(layer.module, layer.model), left))
    names = _row_names(layers, rows, {row: name for row, (name, _) in origins.items()})
    small = rows > _NAMED_ROWS or columns > _RULED_COLUMNS
    caption = f"{count(len(layers), 'layer')}, {count(steps, 'step')}"
    if rows < len(layers) or columns < steps:
        merged = f"{count(-(-len(layers) // rows), 'layer')} and {count(-(-steps // columns), 'step')}"
        caption += f"; a cell shows the worst of up to {merged}"
    rules = [f"M0 {row}H{columns}" for row in range(1, rows) if rows <= _NAMED_ROWS]
    rules += [f"M{column} 0V{rows}" for column in range(1, columns) if columns <= _RULED_COLUMNS]
    return SpreadMap(
        phase=phase,
        rows=rows,
        columns=columns,
        height=_ROW_HEIGHT * min(rows, _NAMED_ROWS),
        inherited=_path(bits[Status.INHERITED]),
        origin=_path(bits[Status.ORIGIN]),
        rules="".join(rules),
        marks="".join(
            f"M{left + 0.5} {row + 0.5}h.001" for row, (_, left) in origins.items() if small and row in names
        ),
        names=list(names.values()),
        steps=[Tick(round(100 * (step + 0.5) / steps, 2), f"{step:,}") for step in round_numbers(0, steps - 1)],
        caption=caption,
    )


def _row_names(layers: Sequence[Layer], rows: int, origins: dict[int, str]) -> dict[int, Tick]:
    """Return as many names as fit beside the rows. Those of origins are chosen first."""
    landmarks = range(rows) if rows <= _NAMED_ROWS else [(rows - 1) * part // 6 for part in range(7)]
    names: dict[int, Tick] = {}
    for row in (*origins, *landmarks):
        if all(abs(row - other) * _NAMED_ROWS >= rows for other in names):
            layer = layers[-(-row * len(layers) // rows)]
            name = origins.get(row, qualified(layer.module, layer.model))
            names[row] = Tick(round(100 * (row + 0.5) / rows, 2), name or "<model>", row in origins)
    return names


def growth_plot(growth: Sequence[Growth]) -> GrowthPlot | None:
    """Return the plot, or None unless there is something to draw at two steps or more."""
    points = sorted((point for point in growth if 0 < point.max_abs < math.inf), key=lambda point: point.step)
    if not points or points[0].step == points[-1].step:
        return None
    first, span = points[0].step, points[-1].step - points[0].step
    low = math.floor(math.log10(min(point.max_abs for point in points)))
    high = max(low + 1, math.ceil(math.log10(max(point.max_abs for point in points))))

    def across(step: int) -> float:
        return round(100 * (step - first) / span, 2)

    def down(exponent: float) -> float:
        return round(100 * (high - exponent) / (high - low), 2)

    by_role = defaultdict(list)
    for point in points:
        by_role[point.role].append(point)
    lines = {}
    for role, series in by_role.items():
        bins = groupby(series, key=lambda point: (point.step - first) * MAX_POINTS // span)
        peaks = (max(group, key=lambda point: point.max_abs) for _, group in bins)
        lines[role] = [(across(point.step), down(math.log10(point.max_abs))) for point in peaks]
    return GrowthPlot(
        lines=lines,
        decades=[Tick(down(power), f"1e{power}" if power else "1") for power in round_numbers(low, high)],
        steps=[Tick(across(step), f"{step:,}") for step in round_numbers(first, first + span)],
        left_out=sum(point.max_abs != 0 for point in growth) - len(points),
    )


def tensor_map(size: Size | None) -> TensorMap | None:
    if size is None or not any(size.grid):
        return None
    height, width = len(size.grid), max(map(len, size.grid))
    rows, columns = min(height, MAX_GRID), min(width, MAX_GRID)
    cells: dict[tuple[int, int], float] = defaultdict(float)
    for y, row in enumerate(size.grid):
        for x, share in enumerate(row):
            if 0 < share <= 1:
                cell = x * columns // width, y * rows // height
                cells[cell] = max(cells[cell], share)
    peak = max(cells.values(), default=0.0)
    shades: dict[float, str] = defaultdict(str)
    for (x, y), share in cells.items():
        shades[round(0.2 + 0.8 * share / peak, 1)] += f"M{x} {y}h1v1h-1z"
    return TensorMap(rows=rows, columns=columns, shades=dict(shades), peak=percent(peak))


def _path(rows: Sequence[int]) -> str:
    """Return an SVG path that covers the set bits of each row with rectangles."""
    rectangles = []
    for y, bits in enumerate(rows):
        x = 0
        for bit, run in groupby(f"{bits:b}"[::-1]):
            width = len(list(run))
            if bit == "1":
                rectangles.append(f"M{x} {y}h{width}v1h-{width}z")
            x += width
    return "".join(rectangles)


def round_numbers(low: int, high: int) -> range:
    """Return at most seven ticks from `low` to `high`, spaced by 1, 2 or 5 times a power of ten."""
    strides = (factor * 10**power for power in range(len(str(high - low)) + 1) for factor in (1, 2, 5))
    stride = next(stride for stride in strides if high - low < 7 * stride)
    return range(-(-low // stride) * stride, high + 1, stride)


def module_tree(layers: Sequence[Layer]) -> Node:
    """Nest the layers by their dotted names, and return the root."""
    root = Node("<models>" if any(layer.model for layer in layers) else "<model>")
    nodes: dict[tuple[str, ...], Node] = {(): root}
    for layer in layers:
        path = tuple(layer.module.split(".", MAX_DEPTH)) if layer.module else ()
        path = (layer.model, *path) if layer.model else path
        for depth in range(len(path) + 1):
            if (node := nodes.get(path[:depth])) is None:
                node = nodes[path[:depth]] = Node(path[depth - 1])
                nodes[path[: depth - 1]].children.append(node)
            node.worst[layer.phase] = _worst([node.worst.get(layer.phase, layer.status), layer.status])
        nodes[path].module_type = layer.module_type
        if _worst([nodes[path].layers.get(layer.phase, layer).status, layer.status]) is layer.status:
            nodes[path].layers[layer.phase] = layer
    for node in nodes.values():
        node.children = _fold(node.children)
    return root


def _fold(siblings: list[Node]) -> list[Node]:
    """In a long list of siblings, put each stretch that is not next to an origin under one node."""
    if len(siblings) <= _UNFOLDED:
        return siblings
    near = {i + offset for i, node in enumerate(siblings) if node.status is Status.ORIGIN for offset in (-1, 0, 1)}
    rows = []
    for keep, indices in groupby(range(len(siblings)), key=near.__contains__):
        stretch = [siblings[index] for index in indices]
        if keep or len(stretch) < 3:
            rows += stretch
        else:
            worst = {p: _worst(found) for p in Phase if (found := [n.worst[p] for n in stretch if p in n.worst])}
            name = f"{stretch[0].name} … {stretch[-1].name}"
            rows.append(Node(name, f"{len(stretch):,} modules", children=stretch, worst=worst))
    return rows


def _worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=_MILDEST_FIRST.index, default=Status.IDENTICAL)
