"""Weighted sums of rows, in a fixed order.

`embedding_bag` gives each output element to one thread, which adds its terms as listed. Unlike a matrix
product it ignores TF32 and autocast, and a NaN reaches only the sums that list it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from detaudit.fixes.autograd import summing_dtype

# Rows shorter than this leave most of a warp or a vector register idle.
_SHORT_ROW = 32
# Where long sums are cut into pieces, one thread adds at most this many terms.
_PIECE_BITS = 7
_PIECE = 2**_PIECE_BITS


def sum_rows(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    """Return a tensor whose row `i` is the weighted sum of `table[rows[starts[i]:starts[i + 1]]]`."""
    # The defaults ask for sums. The op's other results serve only its own backward pass.
    return torch.embedding_bag(table.detach(), rows, starts, per_sample_weights=weights)[0]


def index_dtype(largest: int) -> torch.dtype:
    """Return the narrowest dtype for indices up to `largest`."""
    return torch.int32 if largest < 2**31 else torch.int64


def scatter_rows(table: Tensor, targets: Tensor, weights: Tensor | None, count: int, *, crowded: bool) -> Tensor:
    """Add `weights[k, p] * table[p]` to row `targets[k, p]` of `count` rows. Negative targets are left out.

    `crowded` says that a few rows may get very many terms, which one GPU thread would be slow to add.
    """
    targets = targets.flatten()
    terms = len(targets)
    # Negative targets go to spare rows after the real ones, at most `_PIECE` terms to a row. Counting them would make
    # the host wait for the device.
    spare_rows = _arange_like(targets, terms).bitwise_right_shift_(_PIECE_BITS).add_(count)
    spare_count = terms // _PIECE + 1
    targets, order = torch.where(targets < 0, spare_rows, targets).sort(stable=True)
    # Each tensor here is as long as all the terms, so it is freed as soon as it has been used.
    del spare_rows
    starts = _starts(targets, count + spare_count)
    if weights is not None:
        weights = weights.flatten().index_select(0, order)
    rows = order.to(targets.dtype).remainder_(len(table))
    del order, targets
    if crowded:
        return _sum_rows_in_pieces(table, rows, starts, weights)[:count]
    return sum_rows(table, rows, starts, weights)[:count]


def _sum_rows_in_pieces(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    """Do the work of `sum_rows` in two steps: sum pieces of at most `_PIECE` terms, and then the pieces of each row."""
    # A piece starts wherever a row does, and at every multiple of `_PIECE`.
    cuts = _arange_like(rows, 0, len(rows), _PIECE)
    piece_starts = torch.cat([starts, cuts]).sort().values
    pieces = sum_rows(table, rows, piece_starts, weights)
    first_pieces = torch.searchsorted(piece_starts, starts).to(starts.dtype)
    return sum_rows(pieces, _arange_like(rows, len(piece_starts)), first_pieces, None)


def _arange_like(indices: Tensor, *arguments: int) -> Tensor:
    """Return `torch.arange(*arguments)` with the dtype and the device of `indices`."""
    return torch.arange(*arguments, dtype=indices.dtype, device=indices.device)


def _starts(ordered: Tensor, count: int) -> Tensor:
    """Return the index at which each number below `count` would first appear in a sorted tensor."""
    if ordered.is_cpu:
        # Counting is many times faster than a search, but on CUDA it makes the host wait.
        counts = torch.bincount(ordered, minlength=count)
        return (counts.cumsum(0) - counts).to(ordered.dtype)
    numbers = _arange_like(ordered, count)
    return torch.searchsorted(ordered, numbers, out_int32=ordered.dtype == torch.int32)


@dataclass(frozen=True)
class AxisMap:
    """A sparse matrix for one axis, in the form that `sum_rows` takes."""

    rows: Tensor
    starts: Tensor
    weights: Tensor

    @staticmethod
    def transposing(sources: Tensor, weights: Tensor, size: int, device: torch.device) -> "AxisMap":
        """Return the transpose of `output[o] = sum(weights[o] * input[sources[o]])`, for an input of `size`."""
        outputs, taps = weights.nonzero(as_tuple=True)
        sources, order = sources[outputs, taps].sort(stable=True)
        starts = torch.searchsorted(sources, torch.arange(size, device=sources.device))
        return AxisMap(
            rows=outputs[order].int().to(device),
            starts=starts.int().to(device),
            weights=weights[outputs, taps][order].to(device),
        )

    def along(self, tensor: Tensor, axis: int) -> Tensor:
        """Apply the matrix to one axis of a contiguous tensor."""
        sizes_before = tensor.shape[:axis]
        size = tensor.shape[axis]
        sizes_after = tensor.shape[axis + 1 :]
        rows = self.rows
        starts = self.starts
        weights = self.weights
        # The tensor is a table with a block of `size` rows for each index into the earlier axes. The matrix is repeated
        # for every block.
        blocks = math.prod(sizes_before)
        if blocks > 1:
            dtype = index_dtype(blocks * max(size, len(rows)))
            block_numbers = torch.arange(blocks, dtype=dtype, device=rows.device)[:, None]
            starts = torch.add(starts, block_numbers, alpha=len(rows)).view(-1)
            rows = torch.add(rows, block_numbers, alpha=size).view(-1)
            weights = weights.expand(blocks, -1).contiguous().view(-1)
        table = tensor.view(blocks * size, -1)
        return sum_rows(table, rows, starts, weights).view(*sizes_before, -1, *sizes_after)


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a contiguous tensor of `dtype`, making at most one copy."""
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


def map_axes(tensor: Tensor, maps: Sequence[AxisMap | None], layout: torch.memory_format) -> Tensor:
    """Apply one map to each of the last axes (None keeps an axis), and give the result in `layout`."""
    dtype = tensor.dtype
    summing = summing_dtype(dtype)
    first_axis = tensor.dim() - len(maps)
    is_channels_last = layout != torch.contiguous_format
    if is_channels_last:
        tensor = tensor.movedim(1, -1)
        first_axis = 1
    stages = _stages(tensor.shape, maps, first_axis)

    # Each step assigns to `tensor`, which frees the result of the step before.
    for axis, axis_map in stages.shrinking.items():
        tensor = axis_map.along(dense(tensor, summing), axis)
    if stages.with_short_rows:
        # These axes are brought to the front, which lengthens their rows. That takes two copies, so it is done while
        # the tensor is smallest.
        split = min(stages.with_short_rows)
        leading_sizes = tensor.shape[:split]
        tensor = _move_leading_axes_to_end(tensor, split, summing)
        for axis, axis_map in stages.with_short_rows.items():
            tensor = axis_map.along(tensor, axis - split)
        tensor = _restore_leading_axes(tensor, leading_sizes)
    for axis, axis_map in reversed(stages.growing.items()):
        tensor = axis_map.along(dense(tensor, summing), axis)

    if is_channels_last:
        tensor = tensor.movedim(-1, 1)
    return tensor.to(dtype)


class _Stages(NamedTuple):
    """The maps of `map_axes`, by axis, in the three stages in which they are applied.

    Shrinking axes go first and growing ones last, which keeps the tensor small.
    """

    shrinking: dict[int, AxisMap]
    with_short_rows: dict[int, AxisMap]
    growing: dict[int, AxisMap]


def _stages(shape: torch.Size, maps: Sequence[AxisMap | None], first_axis: int) -> _Stages:
    by_axis = {axis: axis_map for axis, axis_map in enumerate(maps, first_axis) if axis_map is not None}
    final_shape = list(shape)
    for axis, axis_map in by_axis.items():
        final_shape[axis] = len(axis_map.starts)

    stages = _Stages(shrinking={}, with_short_rows={}, growing={})
    for axis, axis_map in by_axis.items():
        grows = final_shape[axis] > shape[axis]
        # A row is all that lies after the axis. By the turn of a growing axis, the later axes have their final sizes.
        shape_at_its_turn = final_shape if grows else shape
        row_length = math.prod(shape_at_its_turn[axis + 1 :])
        if row_length < _SHORT_ROW:
            stages.with_short_rows[axis] = axis_map
        elif grows:
            stages.growing[axis] = axis_map
        else:
            stages.shrinking[axis] = axis_map
    return stages


def _move_leading_axes_to_end(tensor: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Return a contiguous tensor of `dtype` whose last axis is the first `count` axes of `tensor`, merged."""
    matrix = tensor.reshape(math.prod(tensor.shape[:count]), -1)
    return dense(matrix.t(), dtype).view(*tensor.shape[count:], -1)


def _restore_leading_axes(tensor: Tensor, leading_sizes: torch.Size) -> Tensor:
    """Undo `_move_leading_axes_to_end`."""
    matrix = tensor.flatten(0, -2)
    return matrix.t().contiguous().view(*leading_sizes, *tensor.shape[:-1])
