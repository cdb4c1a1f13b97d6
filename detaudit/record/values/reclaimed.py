"""Finds tensors that the program still holds, though CUDA graph trees have taken their memory back.

The outputs of such a graph, gradients among them, last only until its next run. Torch raises at any later read.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from detaudit.record import internals, tensor_parts

TREES_MODULE = "torch._inductor.cudagraph_trees"


def without_reclaimed(tensors: Sequence[Any]) -> Sequence[Any]:
    """Return `tensors` with None in place of each whose memory was taken back."""
    if TREES_MODULE not in sys.modules:
        return tensors
    return [None if tensor is None or is_reclaimed(tensor) else tensor for tensor in tensors]


def is_reclaimed(tensor: torch.Tensor) -> bool:
    if type(tensor) not in internals.PLAIN:
        plain_parts = (part for part in tensor_parts.innermost(tensor) if type(part) in internals.PLAIN)
        return any(map(is_reclaimed, plain_parts))
    try:
        internals.data_ptr(tensor)
    except RuntimeError as error:
        # A sparse tensor has no address either, so the message decides.
        return "CUDAGraph" in str(error)
    return False
