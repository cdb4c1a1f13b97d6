"""The drop-ins for adaptive average pooling and adaptive max pooling."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from detaudit.fixes import private
from detaudit.fixes.autograd import (
    Map,
    SliceBySlice,
    drop_in,
    has_no_values,
    layout_of,
    linear,
    needs_backward,
    slice_last_axes,
    summing_dtype,
)
from detaudit.fixes.sums import AxisMap, map_axes

OutputSize = int | Sequence[int | None]
MaxPool = Callable[[Tensor], tuple[Tensor, Tensor]]
Integers = TypeVar("Integers", int, Tensor)


@drop_in
def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool1d`, with a gradient that does not depend on thread order."""
    return _average(F.adaptive_avg_pool1d, 1, input, output_size)


@drop_in
def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool2d`, with a gradient that does not depend on thread order."""
    return _average(F.adaptive_avg_pool2d, 2, input, output_size)


@drop_in
def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool3d`, with a gradient that does not depend on thread order."""
    return _average(F.adaptive_avg_pool3d, 3, input, output_size)


@drop_in
def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool1d`, with a gradient that does not depend on thread order."""
    return _maximum(F.adaptive_max_pool1d, 1, input, output_size, return_indices)


@drop_in
def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool2d`, with a gradient that does not depend on thread order."""
    return _maximum(F.adaptive_max_pool2d, 2, input, output_size, return_indices)


@drop_in
def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`torch.nn.functional.adaptive_max_pool3d`, with a gradient that does not depend on thread order."""
    return _maximum(F.adaptive_max_pool3d, 3, input, output_size, return_indices)


def _average(pool: Map, axes: int, input: Tensor, output_size: OutputSize) -> Tensor:
    return average_pooled(lambda tensor: pool(tensor, output_size), input, axes, output_size)


def _maximum(pool: Callable[..., Any], axes: int, input: Tensor, output_size: OutputSize, return_indices: bool) -> Any:
    values, indices = max_pooled(lambda tensor: pool(tensor, output_size, True), input, axes, output_size)
    return (values, indices) if return_indices else values


def _can_keep_torchs_backward(input: Tensor, axes: int, output_size: OutputSize | None) -> bool:
    """Return whether torch's own backward pass is deterministic here. Its atomic adds meet only if windows overlap."""
    if not needs_backward(input) or has_no_values(input):
        return True
    # Under `use_deterministic_algorithms`, CUDA refuses even harmless shapes.
    if output_size is None or torch.are_deterministic_algorithms_enabled():
        return False
    new_sizes = output_size if isinstance(output_size, Sequence) else [output_size] * axes
    return not any(map(_windows_overlap, input.shape[-axes:], new_sizes))


def _windows_overlap(size: int, new_size: int | None) -> bool:
    """Return whether windows overlap along one axis. A `new_size` of None keeps the size."""
    if not new_size:
        return False
    return size % new_size != 0


def _divide_rounding_up(dividend: Integers, divisor: int) -> Integers:
    return -(-dividend // divisor)


def _grad_layout(input: Tensor, axes: int) -> torch.memory_format:
    """Return the memory format of the input's gradient. Only an input with a batch dimension can be channels-last."""
    is_batched = input.dim() == axes + 2
    return layout_of(input) if is_batched else torch.contiguous_format


def average_pooled(forward: Map, input: Tensor, axes: int, output_size: OutputSize | None) -> Tensor:
    """Run torch's `forward`, and give it a deterministic backward pass. `output_size` is None if not yet known."""
    if _can_keep_torchs_backward(input, axes, output_size):
        return forward(input)
    shape = input.shape
    layout = _grad_layout(input, axes)

    def transpose(grad: Tensor) -> Tensor:
        if grad.numel() == 0:
            return grad.new_zeros(shape)
        maps = []
        for size, new_size in zip(shape[-axes:], grad.shape[-axes:], strict=True):
            maps.append(_axis_map(size, new_size, summing_dtype(grad.dtype), grad.device))
        return map_axes(grad, maps, layout)

    return linear(input, forward, transpose)


@functools.lru_cache(maxsize=512)
def _axis_map(size: int, new_size: int, dtype: torch.dtype, device: torch.device) -> AxisMap | None:
    """Return the transpose of average pooling along one axis, or None if the axis keeps its size."""
    if size == new_size:
        return None
    # A recorder must see the same ops whether or not the cache holds this map.
    with private.unobserved():
        outputs = torch.arange(new_size, device="cpu")[:, None]
        starts = outputs * size // new_size
        ends = _divide_rounding_up((outputs + 1) * size, new_size)
        # Each output lists as many pixels as the widest window has. Those beyond its own window get no weight.
        widest = size // new_size + 2
        sources = starts + torch.arange(widest, device="cpu")
        weights = (sources < ends).to(dtype) / (ends - starts)
        return AxisMap.transposing(sources, weights, size, device)


def max_pooled(forward: MaxPool, input: Tensor, axes: int, output_size: OutputSize) -> tuple[Tensor, Tensor]:
    """Run torch's `forward`, and give it a deterministic backward pass."""
    if _can_keep_torchs_backward(input, axes, output_size):
        return forward(input)
    values, indices = _MaxPool.apply(input, forward, axes)
    return values, indices


class _MaxPool(SliceBySlice):
    """Adaptive max pooling. Given the indices of the maxima it is linear: `_pick`, whose transpose is `_put_back`."""

    @staticmethod
    def forward(input: Tensor, forward: MaxPool, axes: int) -> tuple[Tensor, Tensor]:
        values, indices = forward(input)
        return values.detach(), indices

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        input, _, axes = inputs
        values, indices = output
        ctx.pick = functools.partial(_pick, axes=axes)
        ctx.put_back = functools.partial(_put_back, axes=axes, shape=input.shape, layout=_grad_layout(input, axes))
        ctx.dtype = values.dtype
        ctx.mark_non_differentiable(indices)
        ctx.save_for_backward(indices)
        ctx.save_for_forward(indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        return linear(grad, ctx.put_back, ctx.pick, *ctx.saved_tensors), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> tuple[Tensor, None]:
        return linear(tangent, ctx.pick, ctx.put_back, *ctx.saved_tensors).to(ctx.dtype), None


def _pick(tensor: Tensor, indices: Tensor, *, axes: int) -> Tensor:
    """Return the element at the position of each window's maximum."""
    return tensor.flatten(-axes).gather(-1, indices.flatten(-axes)).view(indices.shape)


def _put_back(grad: Tensor, indices: Tensor, *, axes: int, shape: torch.Size, layout: torch.memory_format) -> Tensor:
    """Add each window's gradient to the position of its maximum.

    This scatters in several passes, each over windows too far apart to overlap, so that no pass meets an element twice.
    """
    result = torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout).zero_()
    flat = result.view(*shape[:-axes], -1)
    size_pairs = zip(shape[-axes:], grad.shape[-axes:], strict=True)
    groups_of_each_axis = [_disjoint_windows(size, new_size) for size, new_size in size_pairs]
    for windows in itertools.product(*groups_of_each_axis):
        flat.scatter_add_(
            dim=-1,
            index=slice_last_axes(indices, windows).flatten(-axes),
            src=slice_last_axes(grad, windows).flatten(-axes),
        )
    return result


def _disjoint_windows(size: int, new_size: int) -> list[slice]:
    """Split the windows along one axis into groups, within each of which no two overlap."""
    stride = 1
    if _windows_overlap(size, new_size):
        stride = min(new_size, _divide_rounding_up(new_size, size) + 1)
    return [slice(first, None, stride) for first in range(stride)]
