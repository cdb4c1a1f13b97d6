"""The drop-ins for `interpolate` and `Upsample`.

Resizing acts on each axis separately, so its backward pass is one sparse matrix for each axis.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detaudit.fixes import private
from detaudit.fixes.autograd import Map, drop_in, layout_of, linear, needs_backward, part, summing_dtype
from detaudit.fixes.pooling import average_pooled
from detaudit.fixes.sums import AxisMap, map_axes

# Each filter reaches this many pixels to either side.
_REACH = {"linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2, "lanczos": 3}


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
    return resized(forward, input, mode, antialias, bool(align_corners), scales)


class Upsample(nn.Upsample):
    """`torch.nn.Upsample`, with a gradient that does not depend on thread order."""

    def forward(self, input: Tensor) -> Tensor:
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


def resized(forward: Map, input: Tensor, mode: str, antialias: bool, align_corners: bool, scales: Any) -> Tensor:
    """Run torch's `forward`, and give it a deterministic backward pass."""
    if not needs_backward(input) or input.numel() == 0 or input.is_meta:
        return forward(input)
    sizes, layout = input.shape[2:], layout_of(input)
    if not isinstance(scales, list | tuple):
        scales = [scales] * len(sizes)
    scales = [None if scale is None else float(scale) for scale in scales]

    def transpose(grad: Tensor) -> Tensor:
        options = mode, antialias, align_corners, summing_dtype(grad.dtype), grad.device
        maps = [
            _axis_map(axis, len(sizes), size, new, scale, size == new and sizes != grad.shape[2:], *options)
            for axis, (size, new, scale) in enumerate(zip(sizes, grad.shape[2:], scales, strict=True))
        ]
        return map_axes(grad, maps, layout)

    return linear(input, forward, transpose)


@functools.lru_cache(maxsize=512)
def _axis_map(
    axis: int,
    axes: int,
    size: int,
    new_size: int,
    scale: float | None,
    only_others_change: bool,
    mode: str,
    antialias: bool,
    align_corners: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> AxisMap | None:
    """Return the transpose of resizing along one axis, or None if the axis is unchanged.

    The weights are measured from torch's own kernel, whose rounding and special cases vary with device and version. The
    kernel resizes combs: rows of zeros with a one, a tooth, in every `period` pixels. The teeth are further apart than
    the filter is wide, so an output sees at most one tooth of each comb, and its value is the weight of that pixel.
    """
    if size == new_size and scale in (None, 1):
        return None
    step = 1 / scale if scale else size / new_size
    if align_corners:
        step = (size - 1) / max(new_size - 1, 1)
    reach = (_REACH[mode] + 0.5) * max(step, 1) if antialias else _REACH[mode]
    # The last term allows for the kernel's rounding of positions to float32.
    margin = math.ceil(reach) + 2 + (size >> 21)
    period = min(2 * margin + 1, size)
    # Kernels copy their input when no axis changes, so the probe has to differ wherever the real call does.
    other = 2 if only_others_change else 1

    def per_axis(here: Any, elsewhere: Any) -> list[Any]:
        return [here if each == axis else elsewhere for each in range(axes)]

    # A recorder must see the same ops whether or not the cache holds this map.
    with private.unobserved():
        teeth = torch.arange(period, device="cpu")
        combs = (torch.arange(size, device="cpu") % period == teeth[:, None]).to(device, dtype)
        combs = combs.view(period, 1, *per_axis(size, 1)).expand(period, 1, *per_axis(size, 2))
        to = {"scale_factor": per_axis(scale, float(other))} if scale else {"size": per_axis(new_size, 2 * other)}
        seen = F.interpolate(combs, mode=mode, align_corners=align_corners, antialias=antialias, **to)  # type: ignore[arg-type]
        weights = part(seen, per_axis(slice(None), slice(1))).reshape(period, new_size).t().cpu()
        outputs = torch.arange(new_size, dtype=torch.float64, device="cpu")
        centres = outputs * step if align_corners else (outputs + 0.5) * step - 0.5
        # Of each comb, the tooth that an output saw is the one within the `period` pixels that start at `lowest`.
        lowest = (centres.round().long() - margin).clamp(0, size - period)[:, None]
        return AxisMap.transposing(lowest + (teeth - lowest) % period, weights, size, device)
