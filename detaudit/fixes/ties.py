"""Puts a rasterizer's faces in an order that does not depend on which thread found them first."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor


class Resolved(NamedTuple):
    fragments: tuple[Tensor, ...]
    """The tensors given, in the order given, each cut to `k` faces a pixel."""
    unsure: Tensor
    """True at each pixel where a face that the rasterizer left out might tie with the last one kept."""


def resolve_ties(faces: Tensor, depths: Tensor, *others: Tensor, k: int, warn: bool = True) -> Resolved:
    """Keep each pixel's `k` nearest faces, ordered by depth and then by face index, with empty slots last.

    Ask the rasterizer for more than `k` faces a pixel. `faces` (-1 in an empty slot) and `depths` are
    [..., slots]; each of `others`, such as barycentric coordinates, is [..., slots] or [..., slots, ...].
    Gradients pass through. If the spare slots were too few to be sure, this warns; `warn=False` saves the
    wait for the device that the check costs.
    """
    _check(faces, depths, others, k)
    empty = faces < 0
    # Adding zero turns -0.0 into 0.0, which some sorts tell apart.
    distance = (depths.detach() + 0).masked_fill(empty | depths.isnan(), torch.inf)
    # Two stable sorts, by face and then by depth, leave faces of equal depth in the order of their indices.
    by_face = faces.masked_fill(empty, torch.iinfo(faces.dtype).max).argsort(dim=-1, stable=True)
    distance, by_depth = distance.gather(-1, by_face).sort(dim=-1, stable=True)
    order = by_face.gather(-1, by_depth[..., :k])

    unsure = ~empty.any(-1) & (distance[..., k - 1] == distance[..., -1])
    if warn and (count := int(unsure.sum())):
        warnings.warn(
            f"resolve_ties: at {count:,} of {unsure.numel():,} pixels no spare slot holds a face beyond the {k} kept, "
            f"so the rasterizer may have left out one that ties; ask it for more than {faces.shape[-1]} faces a pixel",
            RuntimeWarning,
            stacklevel=2,
        )

    def kept(tensor: Tensor) -> Tensor:
        rest = tensor.shape[faces.dim() :]
        # No slot is taken twice, so the gradient of `gather` adds nothing up.
        return tensor.gather(faces.dim() - 1, order[(..., *(None for _ in rest))].expand(*order.shape, *rest))

    return Resolved(tuple(kept(tensor) for tensor in (faces, depths, *others)), unsure)


def _check(faces: Tensor, depths: Tensor, others: tuple[Tensor, ...], k: int) -> None:
    if faces.is_floating_point() or not faces.is_signed() or not depths.is_floating_point():
        raise TypeError(
            "resolve_ties: give signed integer faces and then floating-point depths, "
            f"not {faces.dtype} and {depths.dtype}"
        )
    shape = list(faces.shape)
    if not shape or depths.shape != faces.shape:
        raise ValueError(f"resolve_ties: faces {shape} and depths {list(depths.shape)} need one shape, [..., slots]")
    for place, other in enumerate(others, 3):
        if other.shape[: faces.dim()] != faces.shape:
            raise ValueError(f"resolve_ties: tensor {place} is {list(other.shape)}; its shape must begin with {shape}")
    if not 1 <= k <= shape[-1]:
        raise ValueError(f"resolve_ties: k is {k}, but must be from 1 to the {shape[-1]} slots that a pixel has")
