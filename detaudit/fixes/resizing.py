"""The drop-ins for `interpolate` and `Upsample`.

Resizing acts on each axis separately, so its backward pass is one sparse matrix for each axis.

The weights in those matrices are measured from torch's own kernel, whose rounding and special cases vary with device
and version. The kernel resizes combs: rows of zeros with a one, a tooth, in every `period` pixels. The teeth are
further apart than the filter is wide, so an output sees at most one tooth of each comb, and its value is the weight of
that pixel.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detaudit.fixes import private
from detaudit.fixes.autograd import (
    Map,
    drop_in,
    has_no_values,
    layout_of,
    linear,
    needs_backward,
    slice_last_axes,
    summing_dtype,
)
from detaudit.fixes.pooling import average_pooled
from detaudit.fixes.sums import AxisMap, map_axes

# Each filter reaches this many pixels to either side.
_REACH = {"linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2, "lanczos": 3}


class Filter(NamedTuple):
    """The settings of a resize that hold for every axis."""

    mode: str
    antialias: bool
    align_corners: bool


class _Axis(NamedTuple):
    """One axis of a resize. `number` is its place among the image's `axes`, without the batch and the channels."""

    number: int
    axes: int
    size: int
    new_size: int
    scale: float | None
    only_others_change: bool

    def for_each_axis(self, this: Any, others: Any) -> list[Any]:
        """Return a list with `this` in the place of this axis, and `others` in every other place."""
        values = [others] * self.axes
        values[self.number] = this
        return values


@drop_in
def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`torch.nn.functional.interpolate`, with a gradient that does not depend on thread order."""

    def forward(tensor: Tensor) -> Tensor:
        return F.interpolate(tensor, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)

    if mode == "area":
        return average_pooled(forward, input, input.dim() - 2, None)
    if mode not in _REACH:
        return forward(input)
    scales = None if recompute_scale_factor else scale_factor
    return resized(forward, input, Filter(mode, antialias, bool(align_corners)), scales)


class Upsample(nn.Upsample):
    """`torch.nn.Upsample`, with a gradient that does not depend on thread order."""

    def forward(self, input: Tensor) -> Tensor:
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


def resized(forward: Map, input: Tensor, filter: Filter, scales: Any) -> Tensor:
    """Run torch's `forward`, and give it a deterministic backward pass.

    `scales` is one scale for all axes, or a list with one for each. A scale is None where the sizes decide.
    """
    if not needs_backward(input) or has_no_values(input):
        return forward(input)
    sizes = input.shape[2:]
    layout = layout_of(input)
    if not isinstance(scales, list | tuple):
        scales = [scales] * len(sizes)
    scales = [_as_float(scale) for scale in scales]

    def transpose(grad: Tensor) -> Tensor:
        new_sizes = grad.shape[2:]
        dtype = summing_dtype(grad.dtype)
        maps = []
        for number, (size, new_size, scale) in enumerate(zip(sizes, new_sizes, scales, strict=True)):
            only_others_change = size == new_size and sizes != new_sizes
            axis = _Axis(number, len(sizes), size, new_size, scale, only_others_change)
            maps.append(_axis_map(axis, filter, dtype, grad.device))
        return map_axes(grad, maps, layout)

    return linear(input, forward, transpose)


def _as_float(scale: Any) -> float | None:
    return None if scale is None else float(scale)


@functools.lru_cache(maxsize=512)
def _axis_map(axis: _Axis, filter: Filter, dtype: torch.dtype, device: torch.device) -> AxisMap | None:
    """Return the transpose of resizing along one axis, or None if the axis is unchanged."""
    if axis.size == axis.new_size and axis.scale in (None, 1):
        return None
    margin = _margin(axis, filter)
    period = min(2 * margin + 1, axis.size)
    # A recorder must see the same ops whether or not the cache holds this map.
    with private.unobserved():
        weights = _measured_weights(axis, filter, period, dtype, device)
        sources = _teeth_seen(axis, filter, period, margin)
        return AxisMap.transposing(sources, weights, axis.size, device)


def _step(axis: _Axis, filter: Filter) -> float:
    """Return the distance from one output to the next, in the input's pixels."""
    if filter.align_corners:
        return (axis.size - 1) / max(axis.new_size - 1, 1)
    if axis.scale:
        return 1 / axis.scale
    return axis.size / axis.new_size


def _margin(axis: _Axis, filter: Filter) -> int:
    """Return a distance from an output's centre, in pixels, beyond which it surely reads nothing."""
    reach: float = _REACH[filter.mode]
    if filter.antialias:
        # Antialiasing widens the filter as much as the image shrinks.
        reach = (reach + 0.5) * max(_step(axis, filter), 1)
    # The kernel rounds positions to float32, which moves them further on a long axis.
    allowed_for_rounding = 2 + axis.size // 2**21
    return math.ceil(reach) + allowed_for_rounding


def _measured_weights(axis: _Axis, filter: Filter, period: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Resize `period` combs with torch's kernel, and return what each output saw of each comb, as [outputs, combs]."""
    first_teeth = torch.arange(period, device="cpu")[:, None]
    is_tooth = torch.arange(axis.size, device="cpu") % period == first_teeth
    # Each comb is an image with one channel, and two pixels along every other axis.
    combs = is_tooth.to(device, dtype).view(period, 1, *axis.for_each_axis(axis.size, 1))
    combs = combs.expand(period, 1, *axis.for_each_axis(axis.size, 2))

    # Kernels copy their input when no axis changes, so the combs have to change in size whenever the real input does.
    others_scale = 2 if axis.only_others_change else 1
    resize = functools.partial(
        F.interpolate, mode=filter.mode, align_corners=filter.align_corners, antialias=filter.antialias
    )
    if axis.scale:
        resized_combs = resize(combs, scale_factor=axis.for_each_axis(axis.scale, float(others_scale)))
    else:
        resized_combs = resize(combs, size=axis.for_each_axis(axis.new_size, 2 * others_scale))
    first_rows = slice_last_axes(resized_combs, axis.for_each_axis(slice(None), slice(1)))
    return first_rows.reshape(period, axis.new_size).t().cpu()


def _teeth_seen(axis: _Axis, filter: Filter, period: int, margin: int) -> Tensor:
    """Return the pixel of the tooth that each output saw of each comb, as [outputs, combs]."""
    step = _step(axis, filter)
    outputs = torch.arange(axis.new_size, dtype=torch.float64, device="cpu")
    centres = outputs * step if filter.align_corners else (outputs + 0.5) * step - 0.5
    # An output reads only from the `period` pixels that start at `lowest`, and each comb has one tooth among those.
    lowest = (centres.round().long() - margin).clamp(0, axis.size - period)[:, None]
    first_teeth = torch.arange(period, device="cpu")
    return lowest + (first_teeth - lowest) % period
