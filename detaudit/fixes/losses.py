"""The drop-ins for `cross_entropy` and `nll_loss`. On images, CUDA sums the pixels' losses with atomic adds."""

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

    reduction = private.chosen_reduction(size_average, reduce, reduction)
    return reduced(loss, input, target, weight, reduction, ignore_index)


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

    reduction = private.chosen_reduction(size_average, reduce, reduction)
    return reduced(loss, input, target, weight, reduction, ignore_index)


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
    if reduction not in ("mean", "sum") or not _has_a_class_for_each_pixel(input, target):
        return loss(reduction)
    losses = loss("none")
    summing = summing_dtype(losses.dtype)
    total = losses.sum(dtype=summing)
    if reduction == "mean":
        total = total / _total_weight(target.long(), weight, ignore_index, summing)
    return total.to(losses.dtype)


def _has_a_class_for_each_pixel(input: Tensor, target: Tensor) -> bool:
    """Return whether a loss is over pixels with class indices, which is the case that CUDA sums with atomic adds."""
    if input.dim() < 3 or input.numel() == 0:
        return False
    return not target.is_floating_point()


def _total_weight(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """Return what a mean divides by: the number of pixels that are not ignored, or the sum of their class weights."""
    counted = target != ignore_index
    if weight is None:
        return torch.count_nonzero(counted)
    # `ignore_index` need not be a class, so an ignored pixel looks up class 0, and its weight is then dropped.
    return weight.take(target * counted).where(counted, 0).sum(dtype=dtype)
