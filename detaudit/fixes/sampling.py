"""The drop-in for `grid_sample`.

Each point of the grid reads a few pixels, and each such read is a tap. Torch adds the taps' gradients into the input
with atomic adds. Here the taps are sorted by pixel, and each pixel's share is summed in that order.

Each gradient is computed in one of two ways. The fast way cannot be differentiated again, and the composed way can.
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
        # The signal is sampled as an image with one row. A second coordinate of 0 is the middle of that row.
        image = input[:, :, None]
        image_grid = F.pad(grid, (0, 1))[:, None]
        return grid_sample(image, image_grid, mode, padding_mode, align_corners)[:, :, 0]

    def forward(input: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(input, grid, mode, padding_mode, align_corners)

    return sampled(forward, input, grid, Sampler(mode, padding_mode, bool(align_corners)))


def sampled(forward: Forward, input: Tensor, grid: Tensor, sampler: Sampler) -> Tensor:
    """Run torch's `forward`, and give it a deterministic backward pass."""
    is_differentiated = needs_backward(input) or needs_backward(grid)
    if not is_differentiated or input.is_meta:
        return forward(input, grid)
    return cast(Tensor, _Sample.apply(input, grid, forward, sampler))


class _Sample(SliceBySlice):
    """The autograd function behind `sampled`."""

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
        needs_input_grad, needs_grid_grad = ctx.needs_input_grad[:2]
        if grad.numel() == 0:
            return torch.zeros_like(input), torch.zeros_like(grid), None, None
        # If the backward pass may itself be differentiated or transformed, it must be composed of ops that allow that.
        must_compose = torch.is_grad_enabled() or private.under_func_transform()
        input_grad = None
        if needs_input_grad:
            compute = _composed_input_grad if must_compose else _fast_input_grad
            input_grad = compute(grad, input, grid, ctx.sampler)
        grid_grad = None
        if needs_grid_grad:
            # Under `use_deterministic_algorithms`, CUDA refuses torch's kernel even for the grid's gradient.
            is_kernel_refused = torch.are_deterministic_algorithms_enabled() and not grad.is_cpu
            compute = _composed_grid_grad if must_compose or is_kernel_refused else _fast_grid_grad
            grid_grad = compute(grad, input, grid, ctx.sampler)
        return input_grad, grid_grad, None, None


def _fast_input_grad(grad: Tensor, input: Tensor, grid: Tensor, sampler: Sampler) -> Tensor:
    """Return the input's gradient: sort the points by where they read, then sum each pixel's share."""
    result = torch.empty(input.shape, dtype=input.dtype, device=input.device, memory_format=layout_of(input))
    sizes = input.shape[2:]
    # Border padding sends every point beyond a corner to one pixel.
    crowded = sampler.padding == "border" and not grad.is_cpu
    is_cheaper_by_cell = sampler.mode == "bilinear" and input.shape[1] <= _FEW_CHANNELS
    sum_group = _sum_by_cell if is_cheaper_by_cell else _sum_by_tap

    group_size = _images_per_group(grad, sampler)
    groups = zip(grad.split(group_size), grid.split(group_size), result.split(group_size), strict=True)
    for group_grad, group_grid, group_result in groups:
        points = group_grid.to(summing_dtype(grad.dtype))
        _copy(sum_group(group_grad, points, sizes, sampler, crowded), into=group_result)
    return result


def _images_per_group(grad: Tensor, sampler: Sampler) -> int:
    points_per_image = math.prod(grad.shape[2:])
    taps_per_image = points_per_image * sampler.taps_per_point(grad.dim() - 2)
    taps_per_group = _GROUP_ON_CPU if grad.is_cpu else _GROUP_ELSEWHERE
    return max(1, taps_per_group // taps_per_image)


def _sum_by_tap(grad: Tensor, grid: Tensor, sizes: torch.Size, sampler: Sampler, crowded: bool) -> Tensor:
    """Return the input's gradient by sorting every tap by its pixel."""
    batch, channels = grad.shape[:2]
    pixels, weights = sampler.taps(grid, sizes)
    # The table has a row of channels for each point.
    table = grad.movedim(1, -1)
    if not table.is_contiguous() or table.dtype != grid.dtype:
        table = grid.new_empty(table.shape)
        _copy(grad, into=table.movedim(-1, 1))
    sums = scatter_rows(table.view(-1, channels), pixels, weights, batch * math.prod(sizes), crowded=crowded)
    return sums.view(batch, *sizes, -1).movedim(-1, 1)


def _sum_by_cell(grad: Tensor, grid: Tensor, sizes: torch.Size, sampler: Sampler, crowded: bool) -> Tensor:
    """Return the input's gradient for bilinear sampling, by sorting the points by cell (see `Sampler.cells`).

    That sorts one number for each point instead of one for each tap, at the price of a row for all its corners.
    """
    batch = len(grad)
    cells, weights = sampler.cells(grid, sizes)
    corners, points = weights.shape
    cell_counts = [size + 1 for size in sizes]
    # This product is [corners, channels, N, points of an image]. Large tensors are freed as soon as they are used.
    table = weights.view(corners, 1, batch, -1) * grad.flatten(2).transpose(0, 1)
    table = table.reshape(-1, points)
    del weights
    # The table has a row for each point, with the channels of all its corners.
    table = table.t().contiguous()
    sums = scatter_rows(table, cells, None, batch * math.prod(cell_counts), crowded=crowded)
    del table
    sums = sums.t().contiguous().view(-1, batch, *cell_counts)
    # Along each axis, a pixel is the upper corner of one cell and the lower corner of the next.
    for axis, size in enumerate(sizes, 2):
        lower, upper = sums.chunk(2)
        sums = lower.narrow(axis, 1, size) + upper.narrow(axis, 0, size)
    return sums.transpose(0, 1)


def _copy(source: Tensor, *, into: Tensor) -> None:
    """Copy [N, C, ...] between layouts. The CPU has a fast transpose, but only for two axes."""
    if not source.is_cpu or source.shape[1:].numel() < _LARGE_IMAGE:
        into.copy_(source)
        return
    for image, target in zip(source.flatten(2), into.view(*into.shape[:2], -1), strict=True):
        if target.is_contiguous():
            target.copy_(image)
        else:
            target.t().copy_(image.t())


def _fast_grid_grad(grad: Tensor, input: Tensor, grid: Tensor, sampler: Sampler) -> Tensor:
    """Return the grid's gradient from torch's kernel. That half is deterministic, since each point has one thread."""
    aten = torch.ops.aten
    kernel = aten.grid_sampler_2d_backward if input.dim() == 4 else aten.grid_sampler_3d_backward
    only_for_grid = [False, True]
    # Autocast may have run the forward in a wider type than that of its arguments.
    _, grid_grad = kernel.default(grad, input.to(grad.dtype), grid.to(grad.dtype), *sampler.arguments, only_for_grid)
    return cast(Tensor, grid_grad)


def _composed_input_grad(grad: Tensor, input: Tensor, grid: Tensor, sampler: Sampler) -> Tensor:
    """Return the input's gradient, with ops that can be differentiated again. It is slower, and holds every tap."""
    batch, channels, *sizes = input.shape
    table = _as_table(grad)
    pixels, weights = sampler.taps(grid.to(table.dtype), sizes)
    if weights is not None:
        table = (weights[..., None] * table).flatten(0, 1)
    add_to_pixels = functools.partial(_add_to_pixels, count=input.numel() // channels)
    sums = linear(table, add_to_pixels, _read_pixels, pixels.flatten())
    return sums.view(batch, *sizes, -1).movedim(-1, 1)


def _composed_grid_grad(grad: Tensor, input: Tensor, grid: Tensor, sampler: Sampler) -> Tensor:
    """Return the grid's gradient, with ops that can be differentiated again. It is slower, and holds every tap."""
    if sampler.mode == "nearest":
        return torch.zeros_like(grid)
    sizes = input.shape[2:]
    grad_table = _as_table(grad)
    image_table = _as_table(input).to(grad_table.dtype)
    points = grid.to(grad_table.dtype)
    pixels, _ = sampler.taps(points.detach(), sizes)
    add_to_pixels = functools.partial(_add_to_pixels, count=len(image_table))

    def weight_grad(pixels_of_tap: Tensor) -> Tensor:
        return (linear(image_table, _read_pixels, add_to_pixels, pixels_of_tap) * grad_table).sum(1)

    # This is the chain rule: from the output to each tap's weight, and from the weights to each coordinate.
    weight_grads = torch.stack([weight_grad(pixels_of_tap) for pixels_of_tap in pixels])
    coordinate_grads = [(weight_grads * slopes).sum(0) for slopes in sampler.slopes(points, sizes)]
    return torch.stack(coordinate_grads, 1).view(grid.shape)


def _as_table(tensor: Tensor) -> Tensor:
    """Reshape [N, C, ...] into one row of channels for each pixel."""
    return dense(tensor.movedim(1, -1), summing_dtype(tensor.dtype)).view(-1, tensor.shape[1])


def _read_pixels(table: Tensor, pixels: Tensor) -> Tensor:
    """Return the table's row for each pixel, or zeros for a pixel outside the image."""
    rows = table.index_select(0, pixels.clamp(min=0))
    return rows.masked_fill_(pixels[:, None] < 0, 0)


def _add_to_pixels(table: Tensor, pixels: Tensor, *, count: int) -> Tensor:
    """Add each row of the table to its pixel, of which there are `count`. This is the transpose of `_read_pixels`."""
    return scatter_rows(table.contiguous(), pixels, None, count, crowded=True)
