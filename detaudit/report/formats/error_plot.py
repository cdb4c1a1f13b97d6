"""Computes the HTML report's plot of the error between the two setups of `--vary`, layer by layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from detaudit.causes.table import Cause
from detaudit.report.formats.charts import Tick, round_numbers
from detaudit.report.model import LayerError
from detaudit.report.phrases import module_label
from detaudit.report.sides import error

MAX_DOTS = 1000
_NAMED = 4


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    is_rounding: bool
    title: str


@dataclass(frozen=True, kw_only=True)
class ErrorPlot:
    """A log plot with a line for the total error, and a dot for the error that each layer adds.

    Points are in percent, from the top left.
    """

    total: list[tuple[float, float]]
    added: list[Dot]
    decades: list[Tick]
    names: list[Tick]


def error_plot(layers: Sequence[LayerError]) -> ErrorPlot | None:
    values = [value for layer in layers for value in (layer.added, layer.total or 0) if 0 < value < math.inf]
    if not values:
        return None
    low = math.floor(math.log10(min(values)))
    high = max(low + 1, math.ceil(math.log10(max(values))))

    def across(index: int) -> float:
        return round(100 * (index + 0.5) / len(layers), 2)

    def down(exponent: float) -> float:
        return round(100 * (high - exponent) / (high - low), 2)

    def name(layer: LayerError) -> str:
        return module_label(layer.module, None, layer.model)

    def dot(index: int, layer: LayerError) -> Dot:
        title = f"{name(layer)}, {layer.phase}: {error(layer.added)}"
        return Dot(across(index), down(math.log10(layer.added)), layer.cause is Cause.ROUNDING, title)

    origins = sorted(((i, x) for i, x in enumerate(layers) if 0 < x.added < math.inf), key=lambda pair: -pair[1].added)
    totals = [(index, x.total) for index, x in enumerate(layers) if x.total and 0 < x.total < math.inf]
    landmarks = dict.fromkeys((2 * part + 1) * len(layers) // (2 * _NAMED) for part in range(_NAMED))
    return ErrorPlot(
        total=[(across(index), down(math.log10(total))) for index, total in totals[:: 1 + len(totals) // MAX_DOTS]],
        added=[dot(index, layer) for index, layer in origins[:MAX_DOTS]],
        decades=[Tick(down(power), f"1e{power}" if power else "1") for power in round_numbers(low, high)],
        names=[Tick(across(index), name(layers[index])[-24:]) for index in landmarks],
    )
