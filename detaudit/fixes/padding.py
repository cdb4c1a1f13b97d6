"""The drop-in for reflection and replication padding."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from detaudit.fixes.autograd import Map, drop_in, layout_of, linear, needs_backward


@drop_in
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`torch.nn.functional.pad`, with a gradient that does not depend on thread order."""
    return padded(lambda tensor: F.pad(tensor, pad, mode, value), input, pad, mode)


def padded(forward: Map, input: Tensor, widths: Sequence[int], mode: str) -> Tensor:
    """Run torch's `forward`, and give it a deterministic backward pass."""
    if mode not in ("reflect", "replicate"):
        return forward(input)
    if not needs_backward(input) or input.numel() == 0:
        return forward(input)
    shape = input.shape
    layout = layout_of(input)
    widths = [int(width) for width in widths]

    def transpose(grad: Tensor) -> Tensor:
        # The widths come in pairs, of which the first is for the last axis.
        for pair in range(len(widths) // 2):
            axis = -1 - pair
            before = widths[2 * pair]
            after = widths[2 * pair + 1]
            if before or after:
                grad = _fold(grad, axis, shape[axis], before, after, mode, layout)
        return grad

    return linear(input, forward, transpose)


def _fold(
    grad: Tensor, axis: int, size: int, before: int, after: int, mode: str, layout: torch.memory_format
) -> Tensor:
    """Add the gradient of one axis's padding onto the elements that it was copied from, one side after the other."""
    if min(before, after) < 0:
        # A negative width crops, and what was cropped may still be the source of the other side's padding.
        later_axes = (0, 0) * (-1 - axis)
        uncropped = F.pad(grad, (*later_axes, max(-before, 0), max(-after, 0)))
        return _fold(uncropped, axis, size, max(before, 0), max(after, 0), mode, layout)

    # These are the first elements that each side was copied from. A reflection leaves out the edge itself.
    if mode == "reflect":
        source_before = 1
        source_after = size - 1 - after
    else:
        source_before = 0
        source_after = size - 1
    result = grad.narrow(axis, before, size).clone(memory_format=layout)
    if before:
        _add_side(result, axis, source_before, grad.narrow(axis, 0, before), mode)
    if after:
        _add_side(result, axis, source_after, grad.narrow(axis, before + size, after), mode)
    return result


def _add_side(result: Tensor, axis: int, start: int, side: Tensor, mode: str) -> None:
    """Add the gradient of one side's padding to `result`, from the element `start` on."""
    if side.shape[axis] > 1:
        side = side.flip(axis) if mode == "reflect" else side.sum(axis, keepdim=True)
    result.narrow(axis, start, side.shape[axis]).add_(side)
