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
    if mode not in ("reflect", "replicate") or not needs_backward(input) or input.numel() == 0:
        return forward(input)
    shape, layout, widths = input.shape, layout_of(input), [int(width) for width in widths]

    def transpose(grad: Tensor) -> Tensor:
        for pair in range(len(widths) // 2):
            axis, before, after = -1 - pair, widths[2 * pair], widths[2 * pair + 1]
            if before or after:
                grad = _fold(grad, axis, shape[axis], before, after, mode == "reflect", layout)
        return grad

    return linear(input, forward, transpose)


def _fold(
    grad: Tensor, axis: int, size: int, before: int, after: int, reflect: bool, layout: torch.memory_format
) -> Tensor:
    """Add the gradient of one axis's padding onto the elements that it was copied from, one side after the other."""
    if min(before, after) < 0:
        # A negative width crops, and what was cropped may still be the source of the other side's padding.
        whole = F.pad(grad, (0, 0) * (-1 - axis) + (max(-before, 0), max(-after, 0)))
        return _fold(whole, axis, size, max(before, 0), max(after, 0), reflect, layout)
    result = grad.narrow(axis, before, size).clone(memory_format=layout)
    for start, width, source in ((0, before, 1), (before + size, after, size - 1 - after)):
        if width:
            side = grad.narrow(axis, start, width)
            if width > 1:
                side = side.flip(axis) if reflect else side.sum(axis, keepdim=True)
            edge = size - 1 if start else 0
            result.narrow(axis, source if reflect else edge, side.shape[axis]).add_(side)
    return result
