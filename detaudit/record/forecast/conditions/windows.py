"""Conditions of resampling, pooling and padding, whose backward passes add overlapping windows."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detaudit.record.forecast.conditions import collisions
from detaudit.record.forecast.conditions.call import FEWEST_TERMS, Call, Condition, Risk, race

# `grid_sample` passes its interpolation mode as one of these numbers.
_BILINEAR = 0
_NEAREST = 1
_BICUBIC = 2
# It passes its padding mode as one of these, or as 1 for the border.
_ZEROS = 0
_REFLECTION = 2
# In each mode, a sample reads the pixels at these offsets from its own.
_TAP_OFFSETS = {_BILINEAR: (0, 1), _NEAREST: (0,), _BICUBIC: (-1, 0, 1, 2)}


class _Sampling(NamedTuple):
    """The options of `grid_sample`."""

    mode: int
    padding: int
    aligns_corners: bool


def _overlap(row: str, call: Call, terms_per_axis: Iterable[int], *, seen_to_vary: bool = True) -> Risk:
    """Return the risk of a backward op, given the most gradients that meet in one element along each axis."""
    terms = math.prod(terms_per_axis)
    gradient = call["grad_output"]
    if terms < FEWEST_TERMS or not gradient.any():
        return Risk(row, None)
    reason = f"up to {terms:,} gradients are added into one input element"
    if not seen_to_vary:
        return Risk(row, f"{reason}, but this kernel repeated when it was checked on a GPU", certain=False)
    return race(row, reason, gradient.numel())


def _highest_count(positions: Iterable[int] | np.ndarray) -> int:
    """Return how often the most frequent position occurs."""
    return int(np.bincount(np.fromiter(positions, dtype=np.int64), minlength=1).max())


def _deepest_overlap(windows: Iterable[range]) -> int:
    """Return the greatest number of windows that cover one position."""
    return _highest_count(itertools.chain.from_iterable(windows))


def _rank(call: Call) -> int:
    """Return the number of spatial dimensions, which the op has in its name."""
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in call.op)


def _upsample(call: Call) -> Risk:
    antialias = "_aa_" in call.op
    cubic = "cubic" in call.op
    rank = _rank(call)
    row = "cuda-upsample-bilinear"
    if antialias or cubic or rank == 1:
        row = "cuda-upsample-other"
    in_sizes = list(call["input_size"][2:])
    out_sizes = list(call["output_size"])
    if in_sizes == out_sizes:
        return Risk(row, None)
    # An output reads the inputs that are nearer to its centre than this.
    radius = 2 if cubic else 1
    terms = []
    for in_size, out_size, factor in zip(in_sizes, out_sizes, _scale_factors(call, rank), strict=True):
        terms.append(_resampled_terms(in_size, out_size, factor, call["align_corners"], radius, antialias))
    return _overlap(row, call, terms, seen_to_vary=cubic or not antialias)


def _scale_factors(call: Call, rank: int) -> list[float | None]:
    if rank == 1:
        return [call["scales"]]
    return [call[f"scales_{axis}"] for axis in "dhw"[-rank:]]


def _resampled_terms(
    in_size: int, out_size: int, factor: float | None, aligns_corners: bool, radius: int, antialias: bool
) -> int:
    """Return the greatest number of outputs that read one input position, along one axis."""
    step = _step_between_outputs(in_size, out_size, factor, aligns_corners)
    outputs = np.arange(out_size)
    # Positions are measured to the middle of a pixel, unless the corners are aligned.
    shift = 0.0 if aligns_corners and not antialias else 0.5
    centres = (outputs + shift) * step - shift
    if radius == 1 and not antialias:
        centres = centres.clip(min=0)
    stretch = max(step, 1.0) if antialias else 1.0
    reach = math.ceil(radius * stretch)
    taps = np.floor(centres)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(taps - centres[:, None]) / stretch
    # The cubic weight is also zero at a distance of 1.
    has_weight = (distance < radius) & (distance != 1)
    if antialias:
        has_weight &= (taps >= 0) & (taps < in_size)
    # Taps beyond the edge fall on one position, where a thread adds its own in turn. So each pair of an output and a
    # position counts once.
    pairs = taps.clip(0, in_size - 1) + in_size * outputs[:, None]
    return _highest_count(np.unique(pairs[has_weight]) % in_size)


def _step_between_outputs(in_size: int, out_size: int, factor: float | None, aligns_corners: bool) -> float:
    """Return the distance between two neighbouring outputs, in input pixels."""
    if aligns_corners and out_size <= 1:
        return 0.0
    if aligns_corners:
        return (in_size - 1) / (out_size - 1)
    if factor:
        return 1 / factor
    return in_size / out_size


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and tensor.shape[1] > 1 and tensor.stride(1) < tensor.stride(3) <= tensor.stride(2)


def _adaptive_avg_pool(call: Call) -> Risk:
    rank = _rank(call)
    row = f"cuda-adaptive-avg-pool{rank}d"
    if rank == 2 and _is_channels_last(call["self"]):
        return Risk(row, None)
    terms = []
    for in_size, out_size in zip(call["self"].shape[-rank:], call["grad_output"].shape[-rank:], strict=True):
        windows = (_adaptive_window(output, in_size, out_size) for output in range(out_size))
        terms.append(_deepest_overlap(windows))
    return _overlap(row, call, terms)


def _adaptive_window(output: int, in_size: int, out_size: int) -> range:
    """Return the inputs that one output covers. The start is rounded down, and the end up."""
    start = output * in_size // out_size
    end = ((output + 1) * in_size + out_size - 1) // out_size
    return range(start, end)


def _avg_pool3d(call: Call) -> Risk:
    kernel = _for_three_axes(call["kernel_size"])
    stride = _for_three_axes(call["stride"] or call["kernel_size"])
    padding = _for_three_axes(call["padding"])
    if stride == [1, 1, 1] and not any(padding):
        return Risk("cuda-avg-pool3d", None)
    axes = zip(call["self"].shape[-3:], call["grad_output"].shape[-3:], kernel, stride, padding, strict=True)
    terms = []
    for in_size, out_size, width, step, pad in axes:
        starts = (output * step - pad for output in range(out_size))
        windows = (range(max(start, 0), min(start + width, in_size)) for start in starts)
        terms.append(_deepest_overlap(windows))
    return _overlap("cuda-avg-pool3d", call, terms, seen_to_vary=False)


def _for_three_axes(values: list[int]) -> list[int]:
    """Return three values, of an argument that has either three or one for all axes."""
    return list(values) * (3 // len(values))


def _max_pool(call: Call) -> Risk:
    rank = _rank(call)
    if "adaptive" in call.op:
        row = f"cuda-adaptive-max-pool{rank}d"
    elif "fractional" in call.op:
        row = "cuda-fractional-max-pool"
    else:
        row = "cuda-max-pool3d"
    updates = collisions.of_pooling(call["indices"], call["grad_output"], tuple(call["self"].shape[-rank:]))
    reason = None
    if collisions.rounding_reason(updates):
        reason = "three or more windows share a maximum"
    return race(row, reason, updates.size)


def _pad(call: Call) -> Risk:
    reflects = "reflection" in call.op
    padding = call["padding"]
    terms = []
    for size, before, after in zip(reversed(call["self"].shape), padding[::2], padding[1::2], strict=False):
        positions = np.arange(-before, size + after)
        last = size - 1
        sources = last - abs(last - abs(positions)) if reflects else positions.clip(0, last)
        terms.append(_highest_count(sources))
    if not reflects:
        row = "cuda-replication-pad"
    elif len(terms) == 2:
        row = "cuda-reflection-pad2d"
    else:
        row = "cuda-reflection-pad"
    return _overlap(row, call, terms)


def _grid_sample(call: Call) -> Risk:
    is_cudnn_op = "cudnn" in call.op
    image = call.args[0] if is_cudnn_op else call.args[1]
    gradient = call["grad_output"]
    # cuDNN's op has no options, and always works as these defaults say.
    sampling = _Sampling(
        mode=call.get("interpolation_mode", _BILINEAR),
        padding=call.get("padding_mode", _ZEROS),
        aligns_corners=call.get("align_corners", True),
    )
    would_use_cudnn = call.device.type == "cpu" and _fits_cudnn(image, sampling)
    op = "aten.cudnn_grid_sampler_backward" if would_use_cudnn else None
    row = "cuda-cudnn-grid-sample" if would_use_cudnn or is_cudnn_op else "cuda-grid-sample"
    image_needs_gradient = call.get("output_mask", [image.requires_grad])[0]
    if not image_needs_gradient or gradient.numel() == 0:
        return Risk(row, None, op=op)
    has_gradient = (gradient != 0).any(1)
    most = _most_samples_on_a_pixel(image, call["grid"], has_gradient, sampling)
    reason = None
    if most >= FEWEST_TERMS:
        reason = f"up to {most:,} samples touch one pixel"
    return race(row, reason, has_gradient.numel(), op)


def _fits_cudnn(image: Tensor, sampling: _Sampling) -> bool:
    if not torch.backends.cudnn.enabled or sampling != _Sampling(_BILINEAR, _ZEROS, aligns_corners=True):
        return False
    return image.dim() == 4 and image.shape[1] <= 1024 and image.dtype != torch.bfloat16


def _most_samples_on_a_pixel(image: Tensor, grid: Tensor, has_gradient: Tensor, sampling: _Sampling) -> int:
    """Return the greatest number of samples with a gradient that read one pixel."""
    sizes = image.shape[2:]
    # The grid has its coordinates in the reverse order of the image's axes.
    taps_by_axis = [_taps(grid[..., -1 - axis].float(), size, sampling) for axis, size in enumerate(sizes)]
    spatial_axes = [1] * len(sizes)
    images = torch.arange(len(image), device=grid.device).view(-1, *spatial_axes)
    counts = torch.zeros(len(image) * math.prod(sizes), dtype=torch.long, device=grid.device)
    for corner in itertools.product(*taps_by_axis):
        slots = images
        used = has_gradient
        for size, (tap, has_weight) in zip(sizes, corner, strict=True):
            slots = slots * size + tap
            used = used & has_weight
        counts += slots[used].bincount(minlength=len(counts))
    return int(counts.max())


def _taps(coordinates: Tensor, size: int, sampling: _Sampling) -> list[tuple[Tensor, Tensor]]:
    """Return the pixels that the samples read along one axis, each with whether its weight is non-zero."""
    positions = _in_pixels(coordinates, size, sampling)
    base = positions.round() if sampling.mode == _NEAREST else positions.floor()
    taps = []
    for offset in _TAP_OFFSETS[sampling.mode]:
        tap = base.long() + offset
        has_weight = (tap >= 0) & (tap < size)
        if offset != 0:
            # A sample that lies exactly on a pixel gives that pixel's neighbours no weight.
            has_weight &= positions != base
        taps.append((tap, has_weight))
    return taps


def _in_pixels(coordinates: Tensor, size: int, sampling: _Sampling) -> Tensor:
    """Turn coordinates from -1 to 1 into positions along an axis, and apply the padding."""
    if sampling.aligns_corners:
        positions = (coordinates + 1) / 2 * (size - 1)
        low = 0.0
        span = max(size - 1, 1)
    else:
        positions = ((coordinates + 1) * size - 1) / 2
        low = -0.5
        span = size
    if sampling.padding == _REFLECTION:
        # The positions are mirrored at `low` and at `low + span`.
        positions = low + span - ((positions - low) % (2 * span) - span).abs()
    # No tap reaches the image from three pixels outside it.
    positions = positions.nan_to_num(-3)
    if sampling.padding == _ZEROS:
        return positions.clamp(-3, size + 2)
    return positions.clamp(0, size - 1)


CUDA: dict[str, Condition] = {
    "aten.upsample_linear1d_backward": _upsample,
    "aten.upsample_bilinear2d_backward": _upsample,
    "aten.upsample_trilinear3d_backward": _upsample,
    "aten.upsample_bicubic2d_backward": _upsample,
    "aten._upsample_bilinear2d_aa_backward": _upsample,
    "aten._upsample_bicubic2d_aa_backward": _upsample,
    "aten._adaptive_avg_pool2d_backward": _adaptive_avg_pool,
    "aten._adaptive_avg_pool3d_backward": _adaptive_avg_pool,
    "aten.avg_pool3d_backward": _avg_pool3d,
    "aten.adaptive_max_pool2d_backward": _max_pool,
    "aten.adaptive_max_pool3d_backward": _max_pool,
    "aten.max_pool3d_with_indices_backward": _max_pool,
    "aten.fractional_max_pool2d_backward": _max_pool,
    "aten.fractional_max_pool3d_backward": _max_pool,
    "aten.reflection_pad1d_backward": _pad,
    "aten.reflection_pad2d_backward": _pad,
    "aten.reflection_pad3d_backward": _pad,
    "aten.replication_pad1d_backward": _pad,
    "aten.replication_pad2d_backward": _pad,
    "aten.replication_pad3d_backward": _pad,
    "aten.grid_sampler_2d_backward": _grid_sample,
    "aten.grid_sampler_3d_backward": _grid_sample,
    "aten.cudnn_grid_sampler_backward": _grid_sample,
}
