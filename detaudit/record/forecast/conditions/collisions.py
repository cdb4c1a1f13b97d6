"""Decides whether the order of indexed updates can change their result.

The arguments of each kind of op are first brought into one form, `Updates`. Then `overwrite_reason` judges updates that
overwrite, and `rounding_reason` judges those that add or multiply.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from detaudit.record.forecast.conditions.call import FEWEST_TERMS, is_inexact

_MASK_DTYPES = (torch.bool, torch.uint8)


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


def of_index_add(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Updates:
    """Return the updates of `index_add` and its relatives."""
    target = torch.atleast_1d(target).movedim(dim, 0)
    source = torch.atleast_1d(source).movedim(dim, 0)
    return Updates(_wrapped(index.reshape(-1), len(target)), source, (len(target),), target)


def of_scatter(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Updates:
    """Return the updates of `scatter` and its relatives."""
    target, index, source = torch.atleast_1d(target, index, source)
    # The source may be larger than the index, and the rest of it is not used.
    source = source[tuple(slice(size) for size in index.shape)]
    others = [axis for axis in range(index.dim()) if axis != dim % index.dim()]
    if all(index.stride(axis) == 0 and index.shape[axis] == target.shape[axis] for axis in others):
        # Graph libraries expand one index over whole rows, which are far cheaper to count.
        first_row = index.movedim(dim, -1)[(0,) * len(others)]
        return of_index_add(target, dim, first_row, source)
    slots = torch.zeros((), dtype=torch.long, device=index.device)
    for axis, size in enumerate(target.shape):
        if axis == dim % target.dim():
            position = _wrapped(index, size)
        else:
            later_axes = [1] * (index.dim() - axis - 1)
            position = torch.arange(index.shape[axis], device=index.device).view(-1, *later_axes)
        slots = slots * size + position
    return Updates(slots.reshape(-1), source.reshape(-1), tuple(target.shape), target)


def of_put(target: Tensor, index: Tensor, source: Tensor) -> Updates:
    """Return the updates of `put`."""
    target = torch.atleast_1d(target)
    return Updates(_wrapped(index.reshape(-1), target.numel()), source.reshape(-1), tuple(target.shape), target)


def of_pooling(indices: Tensor, values: Tensor, plane: tuple[int, ...]) -> Updates:
    """Return the updates of a pooling op, whose indices count within each channel's plane."""
    size = math.prod(plane)
    rows = _wrapped(indices, size).flatten(-len(plane)).flatten(0, -2)
    slots = rows + size * torch.arange(len(rows), device=rows.device)[:, None]
    return Updates(slots.reshape(-1), values.reshape(-1), (len(rows) * size,))


def of_index_put(target: Tensor, indices: list[Tensor | None], values: Tensor) -> Updates | None:
    """Return the updates of `index_put`, or None if masks alone pick the slots, which then cannot repeat."""
    if all(index is None or index.dtype in _MASK_DTYPES for index in indices):
        return None
    by_axis = _indices_by_axis(indices, target.device)
    slots = torch.zeros((), dtype=torch.long, device=target.device)
    for axis, index in by_axis.items():
        slots = slots * target.shape[axis] + _wrapped(index, target.shape[axis])
    axes = list(by_axis)
    target = target.movedim(axes, list(range(len(axes))))
    indexed_shape = target.shape[: len(axes)]
    row_shape = target.shape[len(axes) :]
    # As in NumPy, the indices' dimensions stay in place when they are adjacent, and come first otherwise.
    are_adjacent = axes[-1] - axes[0] == len(axes) - 1
    first = axes[0] if are_adjacent else 0
    values = _broadcast(values.to(target.device), (*row_shape[:first], *slots.shape, *row_shape[first:]))
    values = values.movedim(list(range(first, first + slots.dim())), list(range(slots.dim())))
    return Updates(slots.reshape(-1), values.reshape(slots.numel(), *row_shape), indexed_shape, target)


def overwrite_reason(updates: Updates) -> str | None:
    """Return why it matters which update is written last, or None if it cannot matter."""
    for chosen in _colliding(updates):
        # After sorting, the updates of one slot are neighbours.
        slots, order = updates.slots[chosen].sort()
        values = updates.values[chosen][order].reshape(len(slots), -1)
        both_nan = values[1:].isnan() & values[:-1].isnan()
        values_differ = ((values[1:] != values[:-1]) & ~both_nan).any(1)
        conflicts = (slots[1:] == slots[:-1]) & values_differ
        if conflicts.any():
            first_slot = slots[1:][conflicts][0]
            writers = int((slots == first_slot).sum())
            return f"{writers:,} of the indices write different values to one place"
    return None


def rounding_reason(updates: Updates, *, product: bool = False) -> str | None:
    """Return why the order in which the updates are added, or multiplied, matters. Return None if it cannot."""
    if not is_inexact(updates.values):
        return None
    for chosen in _colliding(updates):
        if count := _most_terms_whose_order_matters(updates, chosen, product):
            return f"{count:,} of the indices meet in one place"
    return None


def exact_limit(dtype: torch.dtype) -> float:
    """Return the bound up to which a floating-point dtype holds every whole number."""
    return 2 / torch.finfo(dtype).eps


def _most_terms_whose_order_matters(updates: Updates, chosen: Tensor, product: bool) -> int:
    """Return the most chosen updates that meet in an element whose result depends on their order, or 0 if none does."""
    slots, slot_of_term = updates.slots[chosen].unique(return_inverse=True)
    terms = _columns(updates.values[chosen], product)
    neutral = 1.0 if product else 0.0
    if updates.target is None:
        start = terms.new_full((len(slots), terms.shape[1]), neutral)
    else:
        start = _columns(updates.target[_coordinates(slots, updates.shape)], product)

    def per_slot(values: Tensor, reduction: str) -> Tensor:
        index = slot_of_term[:, None].expand_as(values)
        return values.new_zeros(start.shape).scatter_reduce_(0, index, values, reduction, include_self=False)

    has_effect = terms != neutral
    counts = per_slot(has_effect.int(), "sum")
    # The value that the target starts with is one more term.
    matters = counts + (start != neutral).int() >= FEWEST_TERMS
    # Equal terms can be swapped for each other.
    least = per_slot(terms.where(has_effect, math.inf), "amin")
    greatest = per_slot(terms.where(has_effect, -math.inf), "amax")
    matters &= least < greatest
    if product:
        # A product with a zero is zero in any order.
        matters &= (per_slot(terms.abs(), "amin") > 0) & (start != 0)
    else:
        # A sum of small enough whole numbers is exact.
        are_whole = (per_slot(terms.frac().abs(), "amax") == 0) & (start.frac() == 0)
        bound = per_slot(terms.abs(), "amax") * counts + start.abs()
        matters &= ~(are_whole & (bound <= exact_limit(updates.values.dtype)))
    if not matters.any():
        return 0
    return int(counts[matters].max())


def _colliding(updates: Updates) -> Iterator[Tensor]:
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
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    return values.reshape(len(values), -1).to(dtype)


def _indices_by_axis(indices: list[Tensor | None], device: torch.device) -> dict[int, Tensor]:
    """Return the integer index of each axis that has one. A mask gives one for each of its dimensions."""
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in _MASK_DTYPES:
            expanded.extend(index.nonzero().unbind(1))
        else:
            expanded.append(index)
    return {axis: index.to(device) for axis, index in enumerate(expanded) if index is not None}


def _broadcast(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Expand the values to `shape`. Like an assignment, this first drops surplus leading dimensions of size 1."""
    surplus = max(0, values.dim() - len(shape))
    return values.reshape(values.shape[surplus:]).expand(shape)


def _coordinates(slots: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Turn flat positions into one index for each axis."""
    return tuple(slots // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def _wrapped(index: Tensor, size: int) -> Tensor:
    """Make negative indices positive. One that is out of range wraps too, since the op has its own error for it."""
    return index.long() % max(size, 1)
