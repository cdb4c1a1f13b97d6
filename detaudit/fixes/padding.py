"""Reflection and replication padding."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from detaudit.fixes.autograd import Map, drop_in, layout_of, linear, needs_backward, part


@drop_in
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`torch.nn.functional.pad`, with a gradient that does not depend on thread order."""
    return padded(lambda tensor: F.pad(tensor, pad, mode, value), input, pad, mode)


def padded(forward: Map, input: Tensor, widths: Sequence[int], mode: str) -> Tensor:
    """Run torch's `forward`, and give it a steady backward."""
    if mode not in ("reflect", "replicate") or not needs_backward(input) or input.numel() == 0:
        return forward(input)
    shape, layout, widths = input.shape, layout_of(input), [int(width) for width in widths]
    return linear(input, forward, lambda grad: _fold(grad, shape, layout, widths, mode == "reflect"))


class _Strip(NamedTuple):
    """A stretch of one padded axis, and the stretch of the input that it was copied from."""

    padded: slice
    source: slice
    to_fold: bool
    """It is padding, and more than one element wide."""


def _strips(size: int, before: int, after: int, reflect: bool) -> list[_Strip]:
    """The middle first. Positions count from the input's first element; a negative width crops."""
    first, end = -before, size + after
    strips = []
    for low, high, edge in (
        (max(first, 0), min(end, size), None),
        (first, min(end, 0), 0),
        (max(first, size), end, size - 1),
    ):
        if low < high:
            if edge is None:
                source = slice(low, high)
            else:
                source = slice(2 * edge - high + 1, 2 * edge - low + 1) if reflect else slice(edge, edge + 1)
            strips.append(_Strip(slice(low + before, high + before), source, edge is not None and high - low > 1))
    return strips


def _fold(grad: Tensor, shape: torch.Size, layout: torch.memory_format, widths: list[int], reflect: bool) -> Tensor:
    """Add each face, edge and corner of the padding onto its source, one after another."""
    axes = range(-(len(widths) // 2), 0)
    strips = [_strips(shape[axis], widths[-2 * axis - 2], widths[-2 * axis - 1], reflect) for axis in axes]
    result = torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout)
    blocks = itertools.product(*strips)
    if min(widths) < 0:
        result.zero_()
    else:
        result.copy_(part(grad, (strip.padded for strip in next(blocks))))
    for block in blocks:
        piece = part(grad, (strip.padded for strip in block))
        if outside := [axis for axis, strip in zip(axes, block, strict=True) if strip.to_fold]:
            piece = piece.flip(outside) if reflect else piece.sum(outside, keepdim=True)
        part(result, (strip.source for strip in block)).add_(piece)
    return result
