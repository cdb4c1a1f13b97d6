"""Decides whether the order of indexed updates can change their result.

The arguments of each kind of op are first brought into one form, `Updates`. Then `clash` judges updates that overwrite,
and `rounding` judges those that add or multiply.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from detaudit.record.forecast.conditions.call import inexact


@dataclass(frozen=True)
class Updates:
    """Row `i` of `values` goes to the slot `slots[i]`, a flat position among the leading dimensions of the target.

    `slots` has the shape `[n]`, `values` has `[n, ...]`, and `target` has `[*shape, ...]`. `target` is None if it
    starts out empty.
    """

    slots: Tensor
    values: Tensor
    shape: tuple[int, ...]
    target: Tensor | None = None

    @property
    def size(self) -> int:
        return self.values.numel()


def along(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Updates:
    """Return the updates of `index_add` and its relatives."""
    target, source = (torch.atleast_1d(tensor).movedim(dim, 0) for tensor in (target, source))
    return Updates(_wrapped(index.reshape(-1), len(target)), source, (len(target),), target)


def scattered(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Updates:
    """Return the updates of `scatter` and its relatives."""
    target, index, source = torch.atleast_1d(target, index, source)
    source = source[tuple(map(slice, index.shape))]
    others = [axis for axis in range(index.dim()) if axis != dim % index.dim()]
    if all(index.stride(axis) == 0 and index.shape[axis] == target.shape[axis] for axis in others):
        # Graph libraries expand one index over whole rows, which are far cheaper to count.
        return along(target, dim, index.movedim(dim, -1)[(0,) * len(others)], source)
    slots = torch.zeros((), dtype=torch.long, device=index.device)
    for axis, size in enumerate(target.shape):
        if axis == dim % target.dim():
            position = _wrapped(index, size)
        else:
            position = torch.arange(index.shape[axis], device=index.device).view(-1, *[1] * (index.dim() - axis - 1))
        slots = slots * size + position
    return Updates(slots.reshape(-1), source.reshape(-1), tuple(target.shape), target)


def flat(target: Tensor, index: Tensor, source: Tensor) -> Updates:
    """Return the updates of `put`."""
    target = torch.atleast_1d(target)
    return Updates(_wrapped(index.reshape(-1), target.numel()), source.reshape(-1), tuple(target.shape), target)


def per_plane(indices: Tensor, values: Tensor, plane: tuple[int, ...]) -> Updates:
    """Return the updates of a pooling op, whose indices count within each channel's plane."""
    size = math.prod(plane)
    rows = _wrapped(indices, size).flatten(-len(plane)).flatten(0, -2)
    slots = rows + size * torch.arange(len(rows), device=rows.device)[:, None]
    return Updates(slots.reshape(-1), values.reshape(-1), (len(rows) * size,))


def indexed(target: Tensor, indices: list[Tensor | None], values: Tensor) -> Updates | None:
    """Return the updates of `index_put`, or None if masks alone pick the slots, which then cannot repeat."""
    masks = (torch.bool, torch.uint8)
    if all(index is None or index.dtype in masks for index in indices):
        return None
    expanded: list[Tensor | None] = []
    for index in indices:
        expanded += index.nonzero().unbind(1) if index is not None and index.dtype in masks else [index]
    picked = {axis: index.to(target.device) for axis, index in enumerate(expanded) if index is not None}
    axes = list(picked)
    slots = torch.zeros((), dtype=torch.long, device=target.device)
    for axis, index in picked.items():
        slots = slots * target.shape[axis] + _wrapped(index, target.shape[axis])
    target = target.movedim(axes, list(range(len(axes))))
    rest = target.shape[len(axes) :]
    # As in NumPy, the indices' dimensions stay in place when they are adjacent, and come first otherwise.
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    shape = (*rest[:first], *slots.shape, *rest[first:])
    values = values.to(target.device).reshape(values.shape[max(0, values.dim() - len(shape)) :]).expand(shape)
    values = values.movedim(list(range(first, first + slots.dim())), list(range(slots.dim())))
    return Updates(slots.reshape(-1), values.reshape(slots.numel(), *rest), target.shape[: len(axes)], target)


def clash(updates: Updates) -> str | None:
    """Return why it matters which update is written last, or None if it cannot matter."""
    for chosen in _crowds(updates):
        slots, order = updates.slots[chosen].sort()
        values = updates.values[chosen][order].reshape(len(slots), -1)
        both_nan = values[1:].isnan() & values[:-1].isnan()
        differ = (slots[1:] == slots[:-1]) & ((values[1:] != values[:-1]) & ~both_nan).any(1)
        if differ.any():
            writers = int((slots == slots[1:][differ][0]).sum())
            return f"{writers:,} of the indices write different values to one place"
    return None


def rounding(updates: Updates, *, product: bool = False) -> str | None:
    """Return why the order in which the updates are added, or multiplied, matters. Return None if it cannot."""
    if not inexact(updates.values):
        return None
    for chosen in _crowds(updates):
        slots, group = updates.slots[chosen].unique(return_inverse=True)
        terms = _columns(updates.values[chosen], product)
        neutral = float(product)
        if updates.target is None:
            start = terms.new_full((len(slots), terms.shape[1]), neutral)
        else:
            start = _columns(updates.target[_coordinates(slots, updates.shape)], product)

        def each(values: Tensor, how: str, group: Tensor = group, start: Tensor = start) -> Tensor:
            index = group[:, None].expand_as(values)
            return values.new_zeros(start.shape).scatter_reduce_(0, index, values, how, include_self=False)

        counts = terms != neutral
        meeting = each(counts.int(), "sum")
        # Two terms commute, and equal terms can be swapped for each other.
        matters = meeting + (start != neutral) >= 3
        matters &= each(terms.where(counts, math.inf), "amin") < each(terms.where(counts, -math.inf), "amax")
        # A product with a zero is zero in any order, and a sum of small enough whole numbers is exact.
        if product:
            matters &= (each(terms.abs(), "amin") > 0) & (start != 0)
        else:
            whole = (each(terms.frac().abs(), "amax") == 0) & (start.frac() == 0)
            bound = each(terms.abs(), "amax") * meeting + start.abs()
            matters &= ~(whole & (bound <= exact_limit(updates.values.dtype)))
        if matters.any():
            return f"{int(meeting[matters].max()):,} of the indices meet in one place"
    return None


def exact_limit(dtype: torch.dtype) -> float:
    """Return the bound up to which a floating-point dtype holds every whole number."""
    return 2 / torch.finfo(dtype).eps


def _crowds(updates: Updates) -> Iterator[Tensor]:
    """Yield masks of the updates that share a slot.

    The first has only the busiest slot, which usually settles the question. The second has all shared slots.
    """
    if updates.size == 0:
        return
    slots = updates.slots
    # Counting is faster than sorting, unless the target is far larger than the update.
    if math.prod(updates.shape) > 16 * len(slots):
        slots = slots.unique(return_inverse=True)[1]
    counts = slots.bincount()
    if counts.max() > 1:
        yield slots == counts.argmax()
        yield counts[slots] > 1


def _columns(values: Tensor, product: bool) -> Tensor:
    """Return the values as a real matrix with one row for each update."""
    if values.is_complex():
        # A complex sum is two real ones. Of a product's factors, the sizes tell enough.
        values = values.abs() if product else torch.view_as_real(values.resolve_conj())
    return values.reshape(len(values), -1).to(torch.float64 if values.dtype == torch.float64 else torch.float32)


def _coordinates(slots: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    return tuple(slots // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def _wrapped(index: Tensor, size: int) -> Tensor:
    # This also keeps an index that is out of range from failing here. The op has its own error for that.
    return index.long() % max(size, 1)
