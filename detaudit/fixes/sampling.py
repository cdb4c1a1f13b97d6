"""The drop-in for `grid_sample`.

Each point of the grid reads a few pixels, and each such read is a tap. Torch adds the taps' gradients into the input
with atomic adds. Here the taps are sorted by pixel, and each pixel's share is summed in that order.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from detaudit.fixes import private
from detaudit.fixes.autograd import SliceBySlice, drop_in, layout_of, linear, needs_backward, summing_dtype
from detaudit.fixes.sums import dense, scatter_rows
from detaudit.fixes.taps import Sampler

Forward = Callable[[Tensor, Tensor], Tensor]

# A batch is sorted in groups of about this many taps. That bounds memory, and on a CPU keeps a group in cache.
_GROUP_ON_CPU = 2**17
_GROUP_ELSEWHERE = 2**23
# With at most this many channels, sorting costs more than summing.
_FEW_CHANNELS = 8
# An image with at least this many elements is worth a copy call of its own.
_LARGE_IMAGE = 2**13


@drop_in
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """`torch.nn.functional.grid_sample`, with gradients that do not depend on thread order.

    It also samples in one dimension: an input [N, C, L] and a grid [N, P, 1] give [N, C, P].
    """
    if input.dim() == 3:
        if grid.dim() != 3 or grid.shape[-1] != 1:
            raise ValueError(f"grid_sample: an input [N, C, L] needs a grid [N, P, 1], but got {list(grid.shape)}")
        return grid_sample(input[:, :, None], F.pad(grid, (0, 1))[:, None], mode, padding_mode, align_corners)[:, :, 0]

    def forward(input: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(input, grid, mode, padding_mode, align_corners)

    return sampled(forward, input, grid, Sampler(mode, padding_mode, bool(align_corners)))


def sampled(forward: Forward, input: Tensor, grid: Tensor, sampler: Sampler) -> Tensor:
    """Run torch's `forward`, and give it a deterministic backward pass."""
    if not (needs_backward(input) or needs_backward(grid)) or input.is_meta:
        return forward(input, grid)
    return cast(Tensor, _Sample.apply(input, grid, forward, sampler))


class _Sample(SliceBySlice):
    @staticmethod
    def forward(input: Tensor, grid: Tensor, forward: Forward, sampler: Sampler) -> Tensor:
        return forward(input, grid)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        input, grid, _, ctx.sampler = inputs
        ctx.save_for_backward(input, grid)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        input, grid = ctx.saved_tensors
        for_input, for_grid = ctx.needs_input_grad[:2]
        if grad.numel() == 0:
            return torch.zeros_like(input), torch.zeros_like(grid), None, None
        # If the backward pass may itself be differentiated or transformed, it must be composed of ops that allow that.
        composed = torch.is_grad_enabled() or private.under_func_transform()
        input_grad = grid_grad = None
        if for_input:
            input_grad = (_composed_input_grad if composed else _input_grad)(grad, input, grid, ctx.sampler)
        if for_grid:
            # Under `use_deterministic_algorithms`, CUDA refuses torch's kernel even for the grid's gradient.
            refused = torch.are_deterministic_algorithms_enabled() and not grad.is_cpu
            grid_grad = (_composed_grid_grad if composed or refused else _grid_grad)(grad, input, grid, ctx.sampler)
        return input_grad, grid_grad, None, None


def _rows(tensor: Tensor) -> Tensor:
    """Reshape [N, C, ...] into one row of channels for each pixel."""
    return dense(tensor.movedim(1, -1), summing_dtype(tensor.dtype)).view(-1, tensor.shape[1])


def _input_grad(grad: Tensor, input: Tensor, grid: Tensor, sampler: Sampler) -> Tensor:
    """Return the input's gradient: sort the points by where they read, then sum each pixel's share."""
    result = torch.empty(input.shape, dtype=input.dtype, device=input.device, memory_format=layout_of(input))
    taps = math.prod(grad.shape[2:]) * sampler.taps_per_point(input.dim() - 2)
    group = max(1, (_GROUP_ON_CPU if grad.is_cpu else _GROUP_ELSEWHERE) // taps)
    # Border padding sends every point beyond a corner to one pixel.
    crowded = sampler.padding == "border" and not grad.is_cpu
    summed = _by_cell if sampler.mode == "bilinear" and input.shape[1] <= _FEW_CHANNELS else _by_tap
    for grads, points, images in zip(grad.split(group), grid.split(group), result.split(group), strict=True):
        _copy(summed(grads, points.to(summing_dtype(grad.dtype)), input.shape[2:], sampler, crowded), images)
    return result


def _by_tap(grad: Tensor, grid: Tensor, sizes: torch.Size, sampler: Sampler, crowded: bool) -> Tensor:
    """Return the input's gradient by sorting every tap by its pixel."""
    pixels, weights = sampler.taps(grid, sizes)
    table = grad.movedim(1, -1)
    if not table.is_contiguous() or table.dtype != grid.dtype:
        table = grid.new_empty(table.shape)
        _copy(grad, table.movedim(-1, 1))
    sums = scatter_rows(table.view(-1, grad.shape[1]), pixels, weights, len(grad) * math.prod(sizes), crowded=crowded)
    return sums.view(len(grad), *sizes, -1).movedim(-1, 1)


def _by_cell(grad: Tensor, grid: Tensor, sizes: torch.Size, sampler: Sampler, crowded: bool) -> Tensor:
    """Return the input's gradient for bilinear sampling, by sorting the points by cell (see `Sampler.cells`).

    That sorts one number for each point instead of one for each tap, at the price of a row for all its corners.
    """
    cells, weights = sampler.cells(grid, sizes)
    shape = len(grad), *(size + 1 for size in sizes)
    table = (weights.view(len(weights), 1, len(grad), -1) * grad.flatten(2).transpose(0, 1)).reshape(-1, len(cells))
    del weights
    table = table.t().contiguous()
    sums = scatter_rows(table, cells, None, math.prod(shape), crowded=crowded)
    del table
    sums = sums.t().contiguous().view(-1, *shape)
    # Along each axis, a pixel is the upper corner of one cell and the lower corner of the next.
    for axis, size in enumerate(sizes, 2):
        lower, upper = sums.chunk(2)
        sums = lower.narrow(axis, 1, size) + upper.narrow(axis, 0, size)
    return sums.transpose(0, 1)


def _copy(source: Tensor, target: Tensor) -> None:
    """Copy [N, C, ...] between layouts. The CPU has a fast transpose, but only for two axes."""
    if not source.is_cpu or source.shape[1:].numel() < _LARGE_IMAGE:
        target.copy_(source)
        return
    for image, into in zip(source.flatten(2), target.view(*target.shape[:2], -1), strict=True):
        if into.is_contiguous():
            into.copy_(image)
        else:
            into.t().copy_(image.t())


def _grid_grad(grad: Tensor, input: Tensor, grid: Tensor, sampler: Sampler) -> Tensor:
    """Return the grid's gradient from torch's kernel. That half is deterministic, since each point has one thread."""
    kernel = torch.ops.aten.grid_sampler_2d_backward if input.dim() == 4 else torch.ops.aten.grid_sampler_3d_backward
    # Autocast may have run the forward in a wider type than that of its arguments.
    grads = kernel.default(grad, input.to(grad.dtype), grid.to(grad.dtype), *sampler.arguments, [False, True])
    return cast(Tensor, grads[1])


def _read(table: Tensor, pixels: Tensor) -> Tensor:
    """Return the table's row for each pixel, or zeros for a pixel outside the image."""
    return table.index_select(0, pixels.clamp(min=0)).masked_fill_(pixels[:, None] < 0, 0)


def _write(table: Tensor, pixels: Tensor, *, count: int) -> Tensor:
    """Add each row of the table to its pixel. This is the transpose of `_read`."""
    return scatter_rows(table.contiguous(), pixels, None, count, crowded=True)


def _composed_input_grad(grad: Tensor, input: Tensor, grid: Tensor, sampler: Sampler) -> Tensor:
    """Return what `_input_grad` does, with ops that can be differentiated again. It is slower, and holds every tap."""
    table = _rows(grad)
    pixels, weights = sampler.taps(grid.to(table.dtype), input.shape[2:])
    if weights is not None:
        table = (weights[..., None] * table).flatten(0, 1)
    write = functools.partial(_write, count=input.numel() // input.shape[1])
    return linear(table, write, _read, pixels.flatten()).view(len(input), *input.shape[2:], -1).movedim(-1, 1)


def _composed_grid_grad(grad: Tensor, input: Tensor, grid: Tensor, sampler: Sampler) -> Tensor:
    """Return what `_grid_grad` does, with ops that can be differentiated again. It is slower, and holds every tap."""
    if sampler.mode == "nearest":
        return torch.zeros_like(grid)
    table = _rows(grad)
    image = _rows(input).to(table.dtype)
    points, sizes = grid.to(table.dtype), input.shape[2:]
    pixels, _ = sampler.taps(points.detach(), sizes)
    write = functools.partial(_write, count=len(image))
    per_tap = torch.stack([(linear(image, _read, write, tap) * table).sum(1) for tap in pixels])
    return torch.stack([(per_tap * slopes).sum(0) for slopes in sampler.slopes(points, sizes)], 1).view(grid.shape)
