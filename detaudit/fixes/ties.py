"""Puts a rasterizer's faces in an order that does not depend on which thread found them first."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor


class Resolved(NamedTuple):
    """The result of `resolve_ties`."""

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
    _check_arguments(faces, depths, others, k)
    empty = faces < 0
    # Adding zero turns -0.0 into 0.0, which some sorts tell apart.
    distance = (depths.detach() + 0).masked_fill(empty | depths.isnan(), torch.inf)
    # Two stable sorts, by face and then by depth, leave faces of equal depth in the order of their indices.
    by_face = faces.masked_fill(empty, torch.iinfo(faces.dtype).max).argsort(dim=-1, stable=True)
    distance, by_depth = distance.gather(-1, by_face).sort(dim=-1, stable=True)
    order = by_face.gather(-1, by_depth[..., :k])

    # A face can have been left out only where every slot is taken. It is no nearer than the last slot, so it can tie
    # with the last face kept only if that slot does.
    unsure = ~empty.any(-1) & (distance[..., k - 1] == distance[..., -1])
    if warn:
        _warn_if_unsure(unsure, k, slots=faces.shape[-1])
    fragments = tuple(_take_slots(tensor, order) for tensor in (faces, depths, *others))
    return Resolved(fragments, unsure)


def _take_slots(tensor: Tensor, order: Tensor) -> Tensor:
    """Return the slots that `order` lists for each pixel. `tensor` may have further dimensions after the slots."""
    further_sizes = tensor.shape[order.dim() :]
    new_axes = [None] * len(further_sizes)
    index = order[(..., *new_axes)].expand(*order.shape, *further_sizes)
    # No slot is taken twice, so the gradient of `gather` adds nothing up.
    return tensor.gather(order.dim() - 1, index)


def _warn_if_unsure(unsure: Tensor, k: int, slots: int) -> None:
    if count := int(unsure.sum()):
        warnings.warn(
            f"resolve_ties: at {count:,} of {unsure.numel():,} pixels no spare slot holds a face beyond the {k} kept, "
            f"so the rasterizer may have left out one that ties; ask it for more than {slots} faces a pixel",
            RuntimeWarning,
            # The warning names the line that called `resolve_ties`.
            stacklevel=3,
        )


def _check_arguments(faces: Tensor, depths: Tensor, others: tuple[Tensor, ...], k: int) -> None:
    faces_are_signed_integers = not faces.is_floating_point() and faces.is_signed()
    if not faces_are_signed_integers or not depths.is_floating_point():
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
