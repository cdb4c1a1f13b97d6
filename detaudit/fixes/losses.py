"""`cross_entropy` and `nll_loss`. On images, CUDA sums the pixels' losses with atomic adds."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from detaudit.fixes import private
from detaudit.fixes.autograd import drop_in, summing_dtype


@drop_in
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, with a value that does not depend on thread order."""

    def loss(reduction: str) -> Tensor:
        return F.cross_entropy(input, target, weight, None, ignore_index, None, reduction, label_smoothing)

    return reduced(loss, input, target, weight, private.reduction(size_average, reduce, reduction), ignore_index)


@drop_in
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`torch.nn.functional.nll_loss`, with a value that does not depend on thread order."""

    def loss(reduction: str) -> Tensor:
        return F.nll_loss(input, target, weight, None, ignore_index, None, reduction)

    return reduced(loss, input, target, weight, private.reduction(size_average, reduce, reduction), ignore_index)


def reduced(
    loss: Callable[[str], Tensor],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
) -> Tensor:
    """Take torch's loss for each pixel, and reduce it with `sum`, which has a fixed order.

    `loss` computes torch's own loss with the reduction that it is given.
    """
    if reduction not in ("mean", "sum") or input.dim() < 3 or target.is_floating_point() or input.numel() == 0:
        return loss(reduction)
    losses = loss("none")
    summing = summing_dtype(losses.dtype)
    total = losses.sum(dtype=summing)
    if reduction == "mean":
        target = target.long()
        counted = target != ignore_index
        if weight is None:
            total = total / torch.count_nonzero(counted)
        else:
            total = total / weight.take(target * counted).where(counted, 0).sum(dtype=summing)
    return total.to(losses.dtype)
