"""The built-in kernels that `apply` stands in for.

A function of `torch.nn.functional` looks its kernel up on every call, so replacing the kernel reaches even
callers that imported the function earlier. Each stand-in takes the original kernel and then its arguments.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from detaudit.fixes.losses import reduced
from detaudit.fixes.padding import padded
from detaudit.fixes.pooling import average_pooled, max_pooled
from detaudit.fixes.private import KERNELS, REDUCTIONS
from detaudit.fixes.resizing import resized
from detaudit.fixes.sampling import sampled
from detaudit.fixes.taps import MODES, PADDINGS, Sampler

Call = Callable[..., Any]


@dataclass(frozen=True)
class Kernel:
    """One built-in function, `owner.name`, and its stand-in."""

    owner: Any
    name: str
    drop_ins: tuple[str, ...]
    """Naming any of these switches the stand-in on."""
    stand_in: Call


def _resize(
    mode: str, antialias: bool, kernel: Call, input: Tensor, output_size: Any, align_corners: bool, *scales: Any
) -> Tensor:
    """Stand in for one of the `upsample_*` kernels."""

    def forward(tensor: Tensor) -> Any:
        return kernel(tensor, output_size, align_corners, *scales)

    # One overload takes a list of scales, the other a scale for each axis.
    listed = scales[0] if len(scales) == 1 and not isinstance(scales[0], int | float) else None
    each = (*scales, None, None, None)[: input.dim() - 2]
    return resized(forward, input, mode, antialias, align_corners, listed or each)


def _sample(
    kernel: Call, input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    sampler = Sampler(MODES[interpolation_mode], PADDINGS[padding_mode], align_corners)
    return sampled(lambda *tensors: kernel(*tensors, *sampler.arguments), input, grid, sampler)


def _average(axes: int, kernel: Call, input: Tensor, output_size: Any) -> Tensor:
    return average_pooled(lambda tensor: kernel(tensor, output_size), input, axes, output_size)


def _maximum(axes: int, kernel: Call, input: Tensor, output_size: Any) -> tuple[Tensor, Tensor]:
    return max_pooled(lambda tensor: kernel(tensor, output_size), input, axes, output_size)


def _pad(kernel: Call, input: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Tensor:
    return padded(lambda tensor: kernel(tensor, pad, mode, value), input, pad, mode)


def _loss(
    kernel: Call,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    *smoothing: float,
    **named_smoothing: float,
) -> Tensor:
    def loss(reduction: str) -> Any:
        return kernel(input, target, weight, REDUCTIONS.index(reduction), ignore_index, *smoothing, **named_smoothing)

    return reduced(loss, input, target, weight, REDUCTIONS[reduction], ignore_index)


def _kernels() -> Iterator[Kernel]:
    for name, mode in {
        "upsample_linear1d": "linear",
        "upsample_bilinear2d": "bilinear",
        "upsample_trilinear3d": "trilinear",
        "upsample_bicubic2d": "bicubic",
        "_upsample_bilinear2d_aa": "bilinear",
        "_upsample_bicubic2d_aa": "bicubic",
        "_upsample_lanczos2d_aa": "lanczos",
    }.items():
        # Lanczos is not in every version of torch.
        if hasattr(KERNELS, name):
            yield Kernel(KERNELS, name, ("interpolate", "Upsample"), partial(_resize, mode, name.endswith("_aa")))
    yield Kernel(torch, "grid_sampler", ("grid_sample",), _sample)
    for axes in (1, 2, 3):
        average, maximum = f"adaptive_avg_pool{axes}d", f"adaptive_max_pool{axes}d"
        # `interpolate(mode="area")` is adaptive average pooling.
        yield Kernel(
            F if axes == 1 else KERNELS, average, (average, "interpolate", "Upsample"), partial(_average, axes)
        )
        yield Kernel(torch if axes == 1 else KERNELS, maximum, (maximum,), partial(_maximum, axes))
    yield Kernel(KERNELS, "pad", ("pad",), _pad)
    yield Kernel(KERNELS, "cross_entropy_loss", ("cross_entropy",), _loss)
    yield Kernel(KERNELS, "nll_loss_nd", ("nll_loss",), _loss)


REPLACEABLE = tuple(_kernels())
DROP_INS = frozenset(name for kernel in REPLACEABLE for name in kernel.drop_ins)
