"""Computes the HTML report's plot of the error between the two setups of `--vary`, layer by layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from detaudit.causes.table import Cause
from detaudit.report.formats.charts import LogAxis, Tick, fits_log_axis, middle_of_cell
from detaudit.report.model import LayerError
from detaudit.report.phrases import module_label
from detaudit.report.sides import error_text

MAX_DOTS = 1000
# This many layers are named along the axis, each by at most the last `_NAME_LENGTH` characters of its path.
_NAMED_LAYERS = 4
_NAME_LENGTH = 24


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
    """Return the plot, or None if no layer has an error that can be drawn."""
    added = {index: layer.added for index, layer in enumerate(layers) if fits_log_axis(layer.added)}
    totals = {index: layer.total for index, layer in enumerate(layers) if layer.total and fits_log_axis(layer.total)}
    if not added and not totals:
        return None
    axis = LogAxis([*added.values(), *totals.values()])

    def across(index: int) -> float:
        return middle_of_cell(index, len(layers))

    def dot(index: int) -> Dot:
        layer = layers[index]
        title = f"{_name(layer)}, {layer.phase}: {error_text(layer.added)}"
        return Dot(across(index), axis.position(layer.added), layer.cause is Cause.ROUNDING, title)

    stride = 1 + len(totals) // MAX_DOTS
    drawn_totals = list(totals.items())[::stride]
    largest_first = sorted(added, key=lambda index: -added[index])
    return ErrorPlot(
        total=[(across(index), axis.position(total)) for index, total in drawn_totals],
        added=[dot(index) for index in largest_first[:MAX_DOTS]],
        decades=axis.ticks(),
        names=[Tick(across(index), _name(layers[index])[-_NAME_LENGTH:]) for index in _named_indices(len(layers))],
    )


def _named_indices(layers: int) -> list[int]:
    """Divide the layers into equal parts, and return the index in the middle of each."""
    middles = {(2 * part + 1) * layers // (2 * _NAMED_LAYERS) for part in range(_NAMED_LAYERS)}
    return sorted(middles)


def _name(layer: LayerError) -> str:
    return module_label(layer.module, None, layer.model)
