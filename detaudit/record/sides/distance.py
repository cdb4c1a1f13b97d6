"""Measures two values of a tensor against each other, quickly enough for every layer, and whatever their dtypes."""

import math
from typing import NamedTuple

import torch

from detaudit.record.values.sizes import same_bits
from detaudit.tensors import label
from detaudit.terms import Size, SizeKind
from detaudit.trace.sides import rounding_bound

# This many elements are compared at a time, so that the temporaries stay in the CPU's cache.
CHUNK = 1 << 17
# Values this large may be the fill of a mask, which would make every other difference look small.
MASK_LIKE = 1e4


class Distance(NamedTuple):
    """How far two tensors are apart.

    `scale` is the magnitude that the difference is measured against. `epsilon` is that of the coarser dtype, or 0 for
    integers.
    """

    size: Size
    scale: float
    epsilon: float

    @property
    def error(self) -> float:
        return math.inf if self.size.non_finite else (self.size.max_abs or 0.0) / (self.scale or 1.0)

    @property
    def is_near(self) -> bool:
        return self.size.kind is SizeKind.ROUNDING


def epsilon_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def peak(tensor: torch.Tensor) -> float:
    """Return the largest magnitude. It is not finite if any element is not."""
    if not tensor.numel():
        return 0.0
    low, high = _real(tensor, tensor.dtype).aminmax()
    return max(-float(low), float(high))


def distance(first: torch.Tensor, second: torch.Tensor) -> Distance | None:
    """Measure two CPU tensors of one shape against each other. Return None if they are equal."""
    dtype = torch.promote_types(_summable(first.dtype), _summable(second.dtype))
    max_abs = scale = 0.0
    differing = non_finite = 0
    for chunks in zip(first.reshape(-1).split(CHUNK), second.reshape(-1).split(CHUNK), strict=True):
        a, b = (_real(chunk, dtype) for chunk in chunks)
        delta = a - b
        largest, magnitude = peak(delta), peak(a)
        if not math.isfinite(largest):
            finite = a.isfinite() & b.isfinite()
            non_finite += int((~finite & (a != b) & ~(a.isnan() & b.isnan())).sum())
            delta, a = delta.nan_to_num().masked_fill_(~finite, 0), a.masked_fill(~finite, 0)
            largest, magnitude = peak(delta), peak(a)
        differing += int(delta.count_nonzero()) if largest else 0
        max_abs, scale = max(max_abs, largest), max(scale, magnitude)
    if not (differing or non_finite) and (first.dtype != second.dtype or same_bits(first, second)):
        return None
    epsilon, scale = max(epsilon_of(first.dtype), epsilon_of(second.dtype)), max(scale, max_abs)
    beside = _beside_mask(first, second, scale) if epsilon and scale >= MASK_LIKE else None
    if beside and beside.error > max_abs / scale:
        max_abs, scale = beside.size.max_abs or 0.0, beside.scale
    near = bool(epsilon) and not non_finite and max_abs <= scale * rounding_bound(epsilon)
    size = Size(
        tensor=label(second.dtype, tuple(second.shape)),
        kind=SizeKind.ROUNDING if near else SizeKind.GROSS,
        elements=second.numel(),
        differing=min(second.numel(), max(1, differing + non_finite)),
        non_finite=non_finite,
        max_abs=max_abs,
    )
    return Distance(size, scale, epsilon)


def _beside_mask(first: torch.Tensor, second: torch.Tensor, largest: float) -> Distance | None:
    """Return the distance of the other elements, if the largest ones stand far apart, as the fill of a mask does."""
    sizes = first.abs().double()
    rest = sizes < largest / 4
    if rest.all() or peak(sizes[rest]) > largest / 50:
        return None
    return distance(first[rest], second[rest])


def unlike(shape: tuple[int, ...], second: torch.Tensor) -> Distance:
    """Return the distance between `second` and a tensor of another shape."""
    elements = max(math.prod(shape), second.numel())
    size = Size(
        tensor=label(second.dtype, shape), kind=SizeKind.SHAPE, elements=elements, differing=elements, max_abs=1
    )
    return Distance(size, scale=1.0, epsilon=0.0)


def factor(first: torch.Tensor, second: torch.Tensor) -> float | None:
    """Return the number by which `first` must be multiplied to give `second`, if there is one.

    Only the first `CHUNK` elements are examined.
    """
    a, b = (_real(each.reshape(-1)[:CHUNK], torch.float64) for each in (first, second))
    ratio = float(a @ b / (a @ a))
    return ratio if math.isfinite(ratio) and peak(a * ratio - b) <= 1e-4 * peak(a - b) else None


def _summable(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize <= 4 else torch.float64


def _real(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.view_as_real(tensor).reshape(-1) if tensor.is_complex() else tensor
    usable = dtype in (torch.float32, torch.float64)
    return tensor.to(dtype if usable else _summable(dtype))
