"""Weighted sums of rows, in a fixed order.

`embedding_bag` gives each output element to one thread, which adds its terms as listed. Unlike a matrix
product it ignores TF32 and autocast, and a NaN reaches only the sums that list it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from detaudit.fixes.autograd import summing_dtype

# Rows shorter than this leave most of a warp or a vector register idle.
_SHORT_ROW = 32
# Where long sums are cut into pieces, one thread adds at most this many terms.
_PIECE = 128


def sum_rows(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    """Return a tensor whose row `i` is the weighted sum of `table[rows[starts[i]:starts[i + 1]]]`."""
    return torch.embedding_bag(table.detach(), rows, starts, False, 0, False, weights)[0]


def index_dtype(largest: int) -> torch.dtype:
    return torch.int32 if largest < 2**31 else torch.int64


def scatter_rows(table: Tensor, targets: Tensor, weights: Tensor | None, count: int, *, crowded: bool) -> Tensor:
    """Add `weights[k, p] * table[p]` to row `targets[k, p]` of `count` rows. Negative targets are left out.

    `crowded` says that a few rows may get very many terms, which one GPU thread would be slow to add.
    """
    targets = targets.flatten()
    terms = len(targets)
    like: dict[str, Any] = {"dtype": targets.dtype, "device": targets.device}
    # Negative targets go to spare rows, a few terms each. Counting them would make the host wait for the device.
    spare = torch.arange(terms, **like).bitwise_right_shift_(_PIECE.bit_length() - 1).add_(count)
    targets, order = torch.where(targets < 0, spare, targets).sort(stable=True)
    del spare
    starts = _starts(targets, count + terms // _PIECE + 1)
    if weights is not None:
        weights = weights.flatten().index_select(0, order)
    rows = order.to(targets.dtype).remainder_(len(table))
    del order, targets
    if not crowded:
        return sum_rows(table, rows, starts, weights)[:count]
    # Each long sum is cut into pieces. The pieces are summed first, and then the pieces of each row.
    cuts = torch.cat([starts, torch.arange(0, terms, _PIECE, **like)]).sort().values
    pieces = sum_rows(table, rows, cuts, weights)
    first_piece = torch.searchsorted(cuts, starts).to(starts.dtype)
    return sum_rows(pieces, torch.arange(len(cuts), **like), first_piece, None)[:count]


def _starts(ordered: Tensor, count: int) -> Tensor:
    """Return the index at which each number below `count` would first appear in a sorted tensor."""
    if ordered.is_cpu:
        # Counting is many times faster than a search, but on CUDA it makes the host wait.
        counts = torch.bincount(ordered, minlength=count)
        return (counts.cumsum(0) - counts).to(ordered.dtype)
    numbers = torch.arange(count, dtype=ordered.dtype, device=ordered.device)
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
        parts = outputs[order].int(), starts.int(), weights[outputs, taps][order]
        return AxisMap(*(part.to(device) for part in parts))

    def along(self, tensor: Tensor, axis: int) -> Tensor:
        """Apply the matrix to one axis of a contiguous tensor."""
        before, size, after = tensor.shape[:axis], tensor.shape[axis], tensor.shape[axis + 1 :]
        rows, starts, weights = self.rows, self.starts, self.weights
        if (blocks := math.prod(before)) > 1:
            block = torch.arange(blocks, dtype=index_dtype(blocks * max(size, len(rows))), device=rows.device)[:, None]
            starts = torch.add(starts, block, alpha=len(rows)).view(-1)
            rows = torch.add(rows, block, alpha=size).view(-1)
            weights = weights.expand(blocks, -1).contiguous().view(-1)
        return sum_rows(tensor.view(blocks * size, -1), rows, starts, weights).view(*before, -1, *after)


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a contiguous tensor of `dtype`, making at most one copy."""
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


def map_axes(tensor: Tensor, maps: Sequence[AxisMap | None], layout: torch.memory_format) -> Tensor:
    """Apply one map to each of the last axes (None keeps an axis), and give the result in `layout`."""
    dtype, summing = tensor.dtype, summing_dtype(tensor.dtype)
    channels_last = layout != torch.contiguous_format
    first = 1 if channels_last else tensor.dim() - len(maps)
    todo = {axis: each for axis, each in enumerate(maps, first) if each is not None}
    if channels_last:
        tensor = tensor.movedim(1, -1)
    shape = tensor.shape
    final = [len(todo[axis].starts) if axis in todo else size for axis, size in enumerate(shape)]
    # Shrinking axes go first and growing ones last, when the axes after them have their final sizes.
    rows = {axis: math.prod((final if final[axis] > shape[axis] else shape)[axis + 1 :]) for axis in todo}
    short = {axis: todo.pop(axis) for axis, row in rows.items() if row < _SHORT_ROW}

    # Axes with short rows are brought to the front. That takes two copies, made when the tensor is smallest.
    for axis, each in todo.items():
        if final[axis] <= shape[axis]:
            tensor = each.along(dense(tensor, summing), axis)
    if short:
        split = min(short)
        front = tensor.shape[:split]
        tensor = dense(tensor.reshape(math.prod(front), -1).t(), summing).view(*tensor.shape[split:], -1)
        for axis, each in short.items():
            tensor = each.along(tensor, axis - split)
        tensor = tensor.flatten(0, -2).t().contiguous().view(*front, *tensor.shape[:-1])
    for axis, each in reversed(todo.items()):
        if final[axis] > shape[axis]:
            tensor = each.along(dense(tensor, summing), axis)
    return (tensor.movedim(-1, 1) if channels_last else tensor).to(dtype)
