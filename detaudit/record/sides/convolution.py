"""Makes the convolutions of a run in float64 quicker. On the CPU they are most of its time.

oneDNN has no kernel for float64, so torch unfolds the whole batch into one large matrix, and multiplies that.
"""

import math
from typing import Any

import torch
from torch import Tensor

from detaudit.record import internals
from detaudit.record.patching import pass_on
from detaudit.record.sides.values import is_usual
from detaudit.trace.sides import ProcessRecord, SideRun

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
# The allocator reuses a matrix of this size. A much larger one is fresh memory in each call.
UNFOLDED_BYTES = 1 << 24


class Convolutions:
    """Runs a convolution on a few samples at a time, or under `SideRun.narrows_convolutions` on each in float32."""

    def __init__(self, task: SideRun, record: ProcessRecord) -> None:
        self._task = task
        self._record = record

    def takes(self, func: Any, args: Any) -> bool:
        """Return whether this is a plain convolution of a batch. Where ops are compared, they stay the program's."""
        if internals.compiling() or func not in _CONVOLUTIONS:
            return False
        if len(args) < 2 or self._task.ops_in or internals.transforming():
            return False
        batch, weight = args[:2]
        return _is_wide(batch) and _is_wide(weight) and batch.dim() == weight.dim() and batch.numel() > 0

    def call(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        batch, *others = args
        if not self._task.narrows_convolutions:
            pieces = batch.split(_samples_at_once(batch, others[0]))
            return _joined([pass_on(func, (piece, *others), kwargs) for piece in pieces])
        self._record.has_narrowed_convolutions = True
        others = [_narrowed(value) for value in others]
        kwargs = {name: _narrowed(value) for name, value in kwargs.items()}
        return _joined([pass_on(func, (sample.float(), *others), kwargs) for sample in batch.split(1)]).double()


def _is_wide(value: object) -> bool:
    return isinstance(value, Tensor) and is_usual(value) and value.is_cpu and value.dtype is torch.float64


def _samples_at_once(batch: Tensor, weight: Tensor) -> int:
    """Return how many samples unfold into a small matrix. Each thread needs at least one."""
    bytes_per_sample = math.prod(batch.shape[2:]) * math.prod(weight.shape[1:]) * batch.element_size()
    return max(torch.get_num_threads(), UNFOLDED_BYTES // max(1, bytes_per_sample))


def _narrowed(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
