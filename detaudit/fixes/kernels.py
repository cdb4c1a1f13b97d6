"""The built-in kernels that `apply` stands in for.

A function of `torch.nn.functional` looks its kernel up on every call, so replacing the kernel reaches even
callers that imported the function earlier. Each stand-in takes the original kernel and then its arguments.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from detaudit.fixes.losses import reduced
from detaudit.fixes.padding import padded
from detaudit.fixes.pooling import average_pooled, max_pooled
from detaudit.fixes.private import KERNELS, REDUCTIONS
from detaudit.fixes.resizing import Filter, resized
from detaudit.fixes.sampling import sampled
from detaudit.fixes.taps import MODES, PADDINGS, Sampler

Call = Callable[..., Any]

# This gives the mode of `interpolate` that each kernel serves. The kernels that end in `_aa` antialias.
_RESIZING_MODES = {
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_trilinear3d": "trilinear",
    "upsample_bicubic2d": "bicubic",
    "_upsample_bilinear2d_aa": "bilinear",
    "_upsample_bicubic2d_aa": "bicubic",
    "_upsample_lanczos2d_aa": "lanczos",
}
_RESIZING_DROP_INS = ("interpolate", "Upsample")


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

    # One overload takes a list of scales. The other takes a scale for each axis, and the last ones may be left out.
    if len(scales) == 1 and isinstance(scales[0], list | tuple):
        scale_of_each_axis = scales[0]
    else:
        axes = input.dim() - 2
        scale_of_each_axis = (*scales, None, None, None)[:axes]
    return resized(forward, input, Filter(mode, antialias, align_corners), scale_of_each_axis)


def _sample(
    kernel: Call, input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    sampler = Sampler(MODES[interpolation_mode], PADDINGS[padding_mode], align_corners)
    return sampled(lambda *tensors: kernel(*tensors, *sampler.arguments), input, grid, sampler)


def _average_pool(axes: int, kernel: Call, input: Tensor, output_size: Any) -> Tensor:
    return average_pooled(lambda tensor: kernel(tensor, output_size), input, axes, output_size)


def _max_pool(axes: int, kernel: Call, input: Tensor, output_size: Any) -> tuple[Tensor, Tensor]:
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
    """Stand in for the kernel of `nll_loss`, or for that of `cross_entropy`, which also takes a label smoothing."""

    def loss(reduction: str) -> Any:
        return kernel(input, target, weight, REDUCTIONS.index(reduction), ignore_index, *smoothing, **named_smoothing)

    return reduced(loss, input, target, weight, REDUCTIONS[reduction], ignore_index)


def _resizing_kernels() -> Iterator[Kernel]:
    for name, mode in _RESIZING_MODES.items():
        # Lanczos is not in every version of torch.
        if hasattr(KERNELS, name):
            antialias = name.endswith("_aa")
            yield Kernel(KERNELS, name, _RESIZING_DROP_INS, partial(_resize, mode, antialias))


def _average_pooling_kernel(owner: Any, axes: int) -> Kernel:
    name = f"adaptive_avg_pool{axes}d"
    # `interpolate(mode="area")` is adaptive average pooling.
    return Kernel(owner, name, (name, *_RESIZING_DROP_INS), partial(_average_pool, axes))


def _max_pooling_kernel(owner: Any, axes: int) -> Kernel:
    name = f"adaptive_max_pool{axes}d"
    return Kernel(owner, name, (name,), partial(_max_pool, axes))


REPLACEABLE = (
    *_resizing_kernels(),
    Kernel(torch, "grid_sampler", ("grid_sample",), _sample),
    _average_pooling_kernel(F, axes=1),
    _average_pooling_kernel(KERNELS, axes=2),
    _average_pooling_kernel(KERNELS, axes=3),
    _max_pooling_kernel(torch, axes=1),
    _max_pooling_kernel(KERNELS, axes=2),
    _max_pooling_kernel(KERNELS, axes=3),
    Kernel(KERNELS, "pad", ("pad",), _pad),
    Kernel(KERNELS, "cross_entropy_loss", ("cross_entropy",), _loss),
    Kernel(KERNELS, "nll_loss_nd", ("nll_loss",), _loss),
)
# These are the names that `apply` accepts in `only`.
DROP_INS = frozenset(chain.from_iterable(kernel.drop_ins for kernel in REPLACEABLE))
