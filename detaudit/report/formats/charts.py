"""Computes the HTML report's maps, plots and module tree, which its templates then draw.

The maps and plots have a bounded size, however large the audit.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from detaudit.report.layer_table import near_origins, stretches
from detaudit.report.model import Growth, Layer, Report, Status, Stretch
from detaudit.report.phrases import count, percent, qualified
from detaudit.terms import Phase, Size

MAX_ROWS = 120
MAX_COLUMNS = 200
MAX_POINTS = 300
MAX_GRID = 64
# With at most this many rows, every row shows its name.
_NAMED_ROWS = 28
# With at most this many columns, lines are drawn between them.
_RULED_COLUMNS = 50
_ROW_HEIGHT = 16
# The module tree nests no deeper than this.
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


class LogAxis:
    """A vertical log axis between the powers of ten that enclose some values. Positions are in percent from the top."""

    def __init__(self, values: Sequence[float]) -> None:
        self._lowest_power = math.floor(math.log10(min(values)))
        self._highest_power = max(self._lowest_power + 1, math.ceil(math.log10(max(values))))

    def position(self, value: float) -> float:
        return self._position_of_power(math.log10(value))

    def ticks(self) -> list[Tick]:
        ticks = []
        for power in _round_numbers(self._lowest_power, self._highest_power):
            text = f"1e{power}" if power else "1"
            ticks.append(Tick(self._position_of_power(power), text))
        return ticks

    def _position_of_power(self, power: float) -> float:
        return round(100 * (self._highest_power - power) / (self._highest_power - self._lowest_power), 2)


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

    def add_status(self, phase: Phase, status: Status) -> None:
        self.worst[phase] = _worst([self.worst.get(phase, status), status])


def fits_log_axis(value: float) -> bool:
    return 0 < value < math.inf


def middle_of_cell(index: int, cells: int) -> float:
    """Return the position of a cell's middle, in percent of an axis that has `cells` of them."""
    return round(100 * (index + 0.5) / cells, 2)


def _round_numbers(low: int, high: int) -> range:
    """Return at most seven ticks from `low` to `high`, spaced by 1, 2 or 5 times a power of ten."""
    power_of_ten = 1
    while True:
        for stride in (power_of_ten, 2 * power_of_ten, 5 * power_of_ten):
            if high - low < 7 * stride:
                return range(_divide_up(low, stride) * stride, high + 1, stride)
        power_of_ten *= 10


def _divide_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def spread_maps(report: Report) -> list[SpreadMap]:
    """Return a map for each phase."""
    first_step = max(report.first_step or 0, 0)
    steps = first_step + 1
    # Steps whose layers were not recorded must not look identical.
    if report.coverage.steps_in_depth is None:
        steps = max(steps, report.coverage.steps)
    by_phase = defaultdict(list)
    for layer in report.layers:
        by_phase[layer.phase].append(layer)
        for stretch in layer.history:
            steps = max(steps, stretch.last + 1)
    return [_SpreadGrid(layers, first_step, steps).as_map(phase) for phase, layers in by_phase.items()]


class _SpreadGrid:
    """The cells of a `SpreadMap`. If there are too many layers or steps, several share a cell."""

    def __init__(self, layers: Sequence[Layer], first_step: int, steps: int) -> None:
        self._layers = layers
        self._steps = steps
        self._rows = min(len(layers), MAX_ROWS)
        self._columns = min(steps, MAX_COLUMNS)
        # Each row is an integer with one bit for each cell. Origins are drawn last, so a shared cell never hides one.
        self._bits = {status: [0] * self._rows for status in Status}
        # These give the name of each row's first origin, and the column where that starts.
        self._origin_names: dict[int, str] = {}
        self._origin_columns: dict[int, int] = {}
        for index, layer in enumerate(layers):
            row = index * self._rows // len(layers)
            at_first_step = Stretch(first=first_step, last=first_step, status=layer.status)
            for stretch in (at_first_step, *layer.history):
                self._fill(row, layer, stretch)

    def as_map(self, phase: Phase) -> SpreadMap:
        names = self._row_names()
        step_ticks = _round_numbers(0, self._steps - 1)
        return SpreadMap(
            phase=phase,
            rows=self._rows,
            columns=self._columns,
            height=_ROW_HEIGHT * min(self._rows, _NAMED_ROWS),
            inherited=_svg_path(self._bits[Status.INHERITED]),
            origin=_svg_path(self._bits[Status.ORIGIN]),
            rules=self._rules(),
            marks=self._marks(names),
            names=list(names.values()),
            steps=[Tick(middle_of_cell(step, self._steps), f"{step:,}") for step in step_ticks],
            caption=self._caption(),
        )

    def _fill(self, row: int, layer: Layer, stretch: Stretch) -> None:
        if not 0 <= stretch.first <= stretch.last:
            return
        left = stretch.first * self._columns // self._steps
        right = stretch.last * self._columns // self._steps
        # This sets the bits from `left` to `right`, both included.
        self._bits[stretch.status][row] |= (2 << right) - (1 << left)
        if stretch.status is Status.ORIGIN and row not in self._origin_names:
            self._origin_names[row] = qualified(layer.module, layer.model)
            self._origin_columns[row] = left

    def _row_names(self) -> dict[int, Tick]:
        """Return as many names as fit beside the rows. Those of origins are chosen first."""
        landmarks = list(range(self._rows))
        if self._rows > _NAMED_ROWS:
            landmarks = [(self._rows - 1) * sixth // 6 for sixth in range(7)]
        names: dict[int, Tick] = {}
        for row in (*self._origin_names, *landmarks):
            has_room = all(abs(row - other) * _NAMED_ROWS >= self._rows for other in names)
            if not has_room:
                continue
            first_layer = self._layers[_divide_up(row * len(self._layers), self._rows)]
            name = self._origin_names.get(row, qualified(first_layer.module, first_layer.model))
            names[row] = Tick(middle_of_cell(row, self._rows), name or "<model>", strong=row in self._origin_names)
        return names

    def _rules(self) -> str:
        rules = []
        if self._rows <= _NAMED_ROWS:
            rules += [f"M0 {row}H{self._columns}" for row in range(1, self._rows)]
        if self._columns <= _RULED_COLUMNS:
            rules += [f"M{column} 0V{self._rows}" for column in range(1, self._columns)]
        return "".join(rules)

    def _marks(self, names: dict[int, Tick]) -> str:
        has_large_cells = self._rows <= _NAMED_ROWS and self._columns <= _RULED_COLUMNS
        if has_large_cells:
            return ""
        dots = [f"M{column + 0.5} {row + 0.5}h.001" for row, column in self._origin_columns.items() if row in names]
        return "".join(dots)

    def _caption(self) -> str:
        caption = f"{count(len(self._layers), 'layer')}, {count(self._steps, 'step')}"
        layers_in_cell = _divide_up(len(self._layers), self._rows)
        steps_in_cell = _divide_up(self._steps, self._columns)
        if layers_in_cell > 1 or steps_in_cell > 1:
            shared = f"{count(layers_in_cell, 'layer')} and {count(steps_in_cell, 'step')}"
            caption += f"; a cell shows the worst of up to {shared}"
        return caption


def _svg_path(rows: Sequence[int]) -> str:
    """Return an SVG path that covers the set bits of each row with rectangles."""
    rectangles = []
    for y, bits in enumerate(rows):
        x = 0
        for bit, run in groupby(reversed(f"{bits:b}")):
            width = len(list(run))
            if bit == "1":
                rectangles.append(f"M{x} {y}h{width}v1h-{width}z")
            x += width
    return "".join(rectangles)


def growth_plot(growth: Sequence[Growth]) -> GrowthPlot | None:
    """Return the plot, or None unless there is something to draw at two steps or more."""
    differing = [point for point in growth if point.max_abs != 0]
    points = [point for point in differing if fits_log_axis(point.max_abs)]
    points.sort(key=lambda point: point.step)
    if not points or points[0].step == points[-1].step:
        return None
    first_step = points[0].step
    span = points[-1].step - first_step
    axis = LogAxis([point.max_abs for point in points])

    def across(step: int) -> float:
        return round(100 * (step - first_step) / span, 2)

    by_role = defaultdict(list)
    for point in points:
        by_role[point.role].append(point)
    lines = {}
    for role, series in by_role.items():
        # A long series is divided into bins, and only the largest difference of each is drawn.
        bins = groupby(series, key=lambda point: (point.step - first_step) * MAX_POINTS // span)
        peaks = [max(group, key=lambda point: point.max_abs) for _, group in bins]
        lines[role] = [(across(point.step), axis.position(point.max_abs)) for point in peaks]
    return GrowthPlot(
        lines=lines,
        decades=axis.ticks(),
        steps=[Tick(across(step), f"{step:,}") for step in _round_numbers(first_step, first_step + span)],
        left_out=len(differing) - len(points),
    )


def tensor_map(size: Size | None) -> TensorMap | None:
    if size is None or not any(size.grid):
        return None
    height = len(size.grid)
    width = max(map(len, size.grid))
    rows = min(height, MAX_GRID)
    columns = min(width, MAX_GRID)
    cells: dict[tuple[int, int], float] = defaultdict(float)
    for y, row in enumerate(size.grid):
        for x, share in enumerate(row):
            if 0 < share <= 1:
                cell = (x * columns // width, y * rows // height)
                cells[cell] = max(cells[cell], share)
    peak = max(cells.values(), default=0.0)
    shades: dict[float, str] = defaultdict(str)
    for (x, y), share in cells.items():
        opacity = round(0.2 + 0.8 * share / peak, 1)
        shades[opacity] += f"M{x} {y}h1v1h-1z"
    return TensorMap(rows=rows, columns=columns, shades=dict(shades), peak=percent(peak))


def module_tree(layers: Sequence[Layer]) -> Node:
    """Nest the layers by their dotted names, and return the root."""
    has_several_models = any(layer.model for layer in layers)
    root_name = "<models>" if has_several_models else "<model>"
    nodes: dict[tuple[str, ...], Node] = {(): Node(root_name)}
    for layer in layers:
        _add_to_tree(nodes, layer)
    for node in nodes.values():
        node.children = _fold(node.children)
    return nodes[()]


def _add_to_tree(nodes: dict[tuple[str, ...], Node], layer: Layer) -> None:
    """Give the layer a node, and pass its status up to every ancestor. `nodes` has the nodes by their paths."""
    path = _tree_path(layer)
    for depth in range(len(path) + 1):
        prefix = path[:depth]
        if prefix not in nodes:
            nodes[prefix] = Node(prefix[-1])
            nodes[prefix[:-1]].children.append(nodes[prefix])
        nodes[prefix].add_status(layer.phase, layer.status)
    node = nodes[path]
    node.module_type = layer.module_type
    # Of several layers with one path and phase, the node shows the worst.
    shown = node.layers.get(layer.phase, layer)
    if _worst([shown.status, layer.status]) is layer.status:
        node.layers[layer.phase] = layer


def _tree_path(layer: Layer) -> tuple[str, ...]:
    path = []
    if layer.model:
        path.append(layer.model)
    if layer.module:
        path += layer.module.split(".", MAX_DEPTH)
    return tuple(path)


def _fold(siblings: list[Node]) -> list[Node]:
    """In a long list of siblings, put each stretch that is not next to an origin under one node."""
    if len(siblings) <= _UNFOLDED:
        return siblings
    rows = []
    for stretch, is_folded in stretches(siblings, near_origins([node.status for node in siblings])):
        if is_folded:
            rows.append(_node_for_stretch(stretch))
        else:
            rows += stretch
    return rows


def _node_for_stretch(stretch: list[Node]) -> Node:
    parent = Node(f"{stretch[0].name} … {stretch[-1].name}", f"{len(stretch):,} modules", children=stretch)
    for child in stretch:
        for phase, status in child.worst.items():
            parent.add_status(phase, status)
    return parent


def _worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=_MILDEST_FIRST.index, default=Status.IDENTICAL)
