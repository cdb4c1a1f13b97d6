"""Conditions of resampling, pooling and padding, whose backward passes add overlapping windows."""

import itertools
import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from detaudit.record.forecast.conditions import collisions
from detaudit.record.forecast.conditions.call import Call, Condition, Risk, race


def _overlap(row: str, call: Call, terms_per_axis: Iterable[int], *, seen_to_vary: bool = True) -> Risk:
    """Return the risk of a backward op, given the most gradients that meet in one element along each axis.

    It takes three terms for their order to matter.
    """
    terms, gradient = math.prod(terms_per_axis), call["grad_output"]
    reason = f"up to {terms:,} gradients are added into one input element" if terms >= 3 and gradient.any() else None
    if reason and not seen_to_vary:
        return Risk(row, f"{reason}, but this kernel repeated when it was checked on a GPU", certain=False)
    return race(row, reason, gradient.numel())


def _most(positions: Iterable[int] | np.ndarray) -> int:
    """Return how often the most frequent position occurs."""
    return int(np.bincount(np.fromiter(positions, dtype=np.int64), minlength=1).max())


def _rank(call: Call) -> int:
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in call.op)


def _resampled_terms(size: int, out: int, factor: float | None, corners: bool, radius: int, antialias: bool) -> int:
    """Return the greatest number of outputs that read one input position, along one axis."""
    step = 1 / factor if factor else size / out
    if corners:
        step = (size - 1) / (out - 1) if out > 1 else 0.0
    centres = np.arange(out) * step if corners and not antialias else (np.arange(out) + 0.5) * step - 0.5
    if radius == 1 and not antialias:
        centres = centres.clip(min=0)
    stretch = max(step, 1.0) if antialias else 1.0
    reach = math.ceil(radius * stretch)
    taps = np.floor(centres)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(taps - centres[:, None]) / stretch
    # The cubic weight is also zero at a distance of 1.
    weighted = (distance < radius) & (distance != 1)
    if antialias:
        weighted &= (taps >= 0) & (taps < size)
    # Taps beyond the edge fall on one position, where a thread adds its own in turn.
    pairs = taps.clip(0, size - 1) + size * np.arange(out)[:, None]
    return _most(np.unique(pairs[weighted]) % size)


def _upsample(call: Call) -> Risk:
    antialias, cubic, rank = "_aa_" in call.op, "cubic" in call.op, _rank(call)
    row = "cuda-upsample-other" if antialias or cubic or rank == 1 else "cuda-upsample-bilinear"
    sizes, outs = list(call["input_size"][2:]), list(call["output_size"])
    if sizes == outs:
        return Risk(row, None)
    factors = [call["scales"]] if rank == 1 else [call[f"scales_{axis}"] for axis in "dhw"[-rank:]]
    axes = zip(sizes, outs, factors, strict=True)
    terms = (_resampled_terms(*axis, call["align_corners"], 1 + cubic, antialias) for axis in axes)
    return _overlap(row, call, terms, seen_to_vary=cubic or not antialias)


def _channels_last(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and tensor.shape[1] > 1 and tensor.stride(1) < tensor.stride(3) <= tensor.stride(2)


def _adaptive_avg_pool(call: Call) -> Risk:
    rank = _rank(call)
    row = f"cuda-adaptive-avg-pool{rank}d"
    if rank == 2 and _channels_last(call["self"]):
        return Risk(row, None)
    terms = (
        _most(at for window in range(out) for at in range(window * size // out, -(-(window + 1) * size // out)))
        for size, out in zip(call["self"].shape[-rank:], call["grad_output"].shape[-rank:], strict=True)
    )
    return _overlap(row, call, terms)


def _avg_pool3d(call: Call) -> Risk:
    kernel, stride, padding = (
        list(values) * (3 // len(values))
        for values in (call["kernel_size"], call["stride"] or call["kernel_size"], call["padding"])
    )
    if stride == [1, 1, 1] and not any(padding):
        return Risk("cuda-avg-pool3d", None)
    axes = zip(call["self"].shape[-3:], call["grad_output"].shape[-3:], kernel, stride, padding, strict=True)
    terms = (
        _most(at for i in range(out) for at in range(max(i * step - pad, 0), min(i * step - pad + width, size)))
        for size, out, width, step, pad in axes
    )
    return _overlap("cuda-avg-pool3d", call, terms, seen_to_vary=False)


def _max_pool(call: Call) -> Risk:
    rank = _rank(call)
    if "adaptive" in call.op:
        row = f"cuda-adaptive-max-pool{rank}d"
    else:
        row = "cuda-fractional-max-pool" if "fractional" in call.op else "cuda-max-pool3d"
    updates = collisions.per_plane(call["indices"], call["grad_output"], tuple(call["self"].shape[-rank:]))
    return race(row, collisions.rounding(updates) and "three or more windows share a maximum", updates.size)


def _pad(call: Call) -> Risk:
    reflect, padding = "reflection" in call.op, call["padding"]
    terms = []
    for size, before, after in zip(reversed(call["self"].shape), padding[::2], padding[1::2], strict=False):
        at = np.arange(-before, size + after)
        terms.append(_most(size - 1 - abs(size - 1 - abs(at)) if reflect else at.clip(0, size - 1)))
    if not reflect:
        return _overlap("cuda-replication-pad", call, terms)
    return _overlap("cuda-reflection-pad2d" if len(terms) == 2 else "cuda-reflection-pad", call, terms)


def _taps(grid: Tensor, size: int, mode: int, padding: int, corners: bool) -> list[tuple[Tensor, Tensor]]:
    """Return the positions that the samples read along one axis, each with whether its weight is non-zero.

    `mode` is 0 for bilinear, 1 for nearest and 2 for bicubic. `padding` is 0 for zeros, 1 for border and 2 for
    reflection.
    """
    at = (grid + 1) / 2 * (size - 1) if corners else ((grid + 1) * size - 1) / 2
    if padding == 2:
        low, span = (0, max(size - 1, 1)) if corners else (-0.5, size)
        at = low + span - ((at - low) % (2 * span) - span).abs()
    at = at.nan_to_num(-3).clamp(0, size - 1) if padding else at.nan_to_num(-3).clamp(-3, size + 2)
    base = at.round() if mode == 1 else at.floor()
    taps = []
    for offset in {0: (0, 1), 1: (0,), 2: (-1, 0, 1, 2)}[mode]:
        tap = base.long() + offset
        taps.append((tap, (tap >= 0) & (tap < size) & ((at != base) | (offset == 0))))
    return taps


def _grid_sample(call: Call) -> Risk:
    image, grid, gradient = call.args[0 if "cudnn" in call.op else 1], call["grid"], call["grad_output"]
    mode, padding = call.get("interpolation_mode", 0), call.get("padding_mode", 0)
    corners, sizes = call.get("align_corners", True), image.shape[2:]
    by_cudnn = (mode, padding, corners, len(sizes)) == (0, 0, True, 2) and image.shape[1] <= 1024
    by_cudnn &= call.device.type == "cpu" and torch.backends.cudnn.enabled and image.dtype != torch.bfloat16
    op = "aten.cudnn_grid_sampler_backward" if by_cudnn else None
    row = "cuda-cudnn-grid-sample" if by_cudnn or "cudnn" in call.op else "cuda-grid-sample"
    if not call.get("output_mask", [image.requires_grad])[0] or gradient.numel() == 0:
        return Risk(row, None, op=op)
    axes = [_taps(grid[..., -1 - axis].float(), size, mode, padding, corners) for axis, size in enumerate(sizes)]
    counts = torch.zeros(len(image) * math.prod(sizes), dtype=torch.long, device=grid.device)
    carries = (gradient != 0).any(1)
    for corner in itertools.product(*axes):
        slots, used = torch.arange(len(image), device=grid.device).view(-1, *[1] * len(sizes)), carries
        for size, (tap, weighted) in zip(sizes, corner, strict=True):
            slots, used = slots * size + tap, used & weighted
        counts += slots[used].bincount(minlength=len(counts))
    most = int(counts.max())
    return race(row, f"up to {most:,} samples touch one pixel" if most >= 3 else None, carries.numel(), op)


CUDA: dict[str, Condition] = {
    "aten.upsample_linear1d_backward aten.upsample_bilinear2d_backward aten.upsample_trilinear3d_backward "
    "aten.upsample_bicubic2d_backward aten._upsample_bilinear2d_aa_backward "
    "aten._upsample_bicubic2d_aa_backward": _upsample,
    "aten._adaptive_avg_pool2d_backward aten._adaptive_avg_pool3d_backward": _adaptive_avg_pool,
    "aten.avg_pool3d_backward": _avg_pool3d,
    "aten.adaptive_max_pool2d_backward aten.adaptive_max_pool3d_backward aten.max_pool3d_with_indices_backward "
    "aten.fractional_max_pool2d_backward aten.fractional_max_pool3d_backward": _max_pool,
    "aten.reflection_pad1d_backward aten.reflection_pad2d_backward aten.reflection_pad3d_backward "
    "aten.replication_pad1d_backward aten.replication_pad2d_backward aten.replication_pad3d_backward": _pad,
    "aten.grid_sampler_2d_backward aten.grid_sampler_3d_backward aten.cudnn_grid_sampler_backward": _grid_sample,
}
