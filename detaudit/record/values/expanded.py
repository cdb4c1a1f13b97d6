"""Reads and writes expanded tensors, in which many elements share one place in memory."""

import torch


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of an expanded tensor that has each element only once."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def copy_without_repeats(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Like `tensor.copy_(values)`, which refuses to write to an expanded tensor."""
    target = without_repeats(tensor)
    same_part = tuple(slice(0, length) for length in target.shape)
    target.copy_(values[same_part])
