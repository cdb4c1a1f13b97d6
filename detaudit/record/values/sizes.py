"""Measures how far apart two values of a tensor are. Both measures give a `Size`, and judge rounding alike.

`measure` gives every figure that a finding shows, and works in float64. `distance` gives only the largest difference.
It is quick enough for every layer of a model, and takes tensors of different dtypes, as `--vary` needs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from detaudit.ops.rounding import rounding_bound, rounding_bound_across_setups
from detaudit.record.values.host import bits_of, same_bits
from detaudit.tensors import dtype_and_shape
from detaudit.terms import Size, SizeKind, Tolerance

# This many elements are compared at a time, so that the temporaries stay in the CPU's cache. `measure` has more of
# them than `distance`.
_MEASURE_CHUNK = 1 << 15
_DISTANCE_CHUNK = 1 << 17
_GRID_ROWS = 16
_GRID_COLUMNS = 48
# A larger tensor is not sorted to see whether its values were only reordered.
_MAX_SORTED = 1 << 24
# Values this large may be the fill of a mask, which would make every other difference look small.
_MASK_LIKE = 1e4
# At most this many bytes are stored for figures that no verdict depends on.
BUDGET = 1 << 30


def is_sampled(step: int) -> bool:
    """Return whether to measure `step`, counted from the first difference: the first 32, then 8 for each doubling."""
    if step < 32:
        return step >= 0
    spacing = 1 << (step.bit_length() - 4)
    return step % spacing == 0


def epsilon_of(dtype: torch.dtype) -> float:
    """Return the dtype's precision, which is 0 for integers."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.finfo(dtype).eps
    return 0.0


def peak(tensor: torch.Tensor) -> float:
    """Return the largest magnitude. It is not finite if any element is not."""
    if not tensor.numel():
        return 0.0
    low, high = _real(tensor, _working_dtype(tensor.dtype)).aminmax()
    return max(-float(low), float(high))


def _working_dtype(dtype: torch.dtype) -> torch.dtype:
    is_narrow_float = dtype.is_floating_point and dtype.itemsize <= 4
    return torch.float32 if is_narrow_float else torch.float64


def _real(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the elements in a real dtype. A complex element gives two."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor).reshape(-1)
    return tensor.to(dtype)


def _chunks(length: int, *tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(tensor.reshape(-1).split(length) for tensor in tensors), strict=True)


def measure(first: torch.Tensor, second: torch.Tensor, tolerance: Tolerance | None = None) -> tuple[Size, bool]:
    """Return the size of the difference between two CPU tensors, and whether `tolerance` covers it."""
    name = dtype_and_shape(first.dtype, first.shape)
    elements = first.numel()
    if first.shape != second.shape or first.dtype != second.dtype:
        name = f"{name} and {dtype_and_shape(second.dtype, second.shape)}"
        return Size(tensor=name, kind=SizeKind.SHAPE, elements=elements, differing=elements), False
    differs = bits_of(first) != bits_of(second)
    if first.is_complex():
        differs = differs.view(elements, 2).any(1)
    figures = _Figures(tolerance)
    for chunks in _chunks(_MEASURE_CHUNK, first, second, differs):
        figures.add(*chunks)
    size = Size(
        tensor=name,
        kind=_kind(first, second, figures),
        elements=elements,
        differing=int(differs.count_nonzero()),
        non_finite=figures.non_finite,
        max_abs=figures.max_abs,
        max_rel=figures.max_rel,
        max_ulp=figures.max_ulp if first.is_floating_point() else None,
        grid=_grid(differs, first.shape),
    )
    if tolerance is None:
        return size, False
    return size, figures.beyond_tolerance + figures.non_finite <= tolerance.max_fraction * elements


@dataclass
class _Figures:
    """What `measure` has found in the chunks so far. The maxima cover the pairs in which both values are finite."""

    tolerance: Tolerance | None
    # This is the first tensor's largest finite magnitude.
    scale: float = 0.0
    max_abs: float = 0.0
    max_rel: float = 0.0
    max_ulp: int = 0
    non_finite: int = 0
    beyond_tolerance: int = 0

    def add(self, first: torch.Tensor, second: torch.Tensor, differs: torch.Tensor) -> None:
        wide = torch.complex128 if first.is_complex() else torch.float64
        wide_first = first.to(wide)
        wide_second = second.to(wide)
        first_magnitudes = wide_first.abs()
        magnitudes = torch.maximum(first_magnitudes, wide_second.abs())
        gaps = (wide_first - wide_second).abs()
        # Equal finite elements add nothing to any figure, and picking out the others takes longer than all the rest.
        if math.isfinite(peak(magnitudes)):
            self.scale = max(self.scale, peak(first_magnitudes))
        else:
            self.scale = max(self.scale, peak(first_magnitudes.nan_to_num(0.0, 0.0, 0.0)))
            finite = wide_first.isfinite() & wide_second.isfinite()
            self.non_finite += int((differs & ~finite).sum())
            first = _picked(first, finite)
            second = _picked(second, finite)
            first_magnitudes = first_magnitudes[finite]
            magnitudes = magnitudes[finite]
            gaps = gaps[finite]
        if first.dtype is torch.int64:
            # Neighbouring integers above 2**53 are equal as floats, but differ by at least 1.
            gaps = torch.maximum(gaps, differs)
        self.max_abs = max(self.max_abs, peak(gaps))
        self.max_rel = max(self.max_rel, peak((gaps / magnitudes).nan_to_num(0.0)))
        if first.is_floating_point():
            self.max_ulp = max(self.max_ulp, _ulps(bits_of(first), bits_of(second)))
        if self.tolerance:
            allowed = self.tolerance.atol + self.tolerance.rtol * first_magnitudes
            self.beyond_tolerance += int((gaps > allowed).sum())


def _picked(tensor: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return `tensor[mask]`. It goes by way of the bits, since torch cannot index some narrow floats."""
    return bits_of(tensor).view(len(tensor), -1)[mask].view(tensor.dtype).reshape(-1)


def _ulps(first_bits: torch.Tensor, second_bits: torch.Tensor) -> int:
    """Return the largest distance in units of the last place. Floats are ordered like their bits, but for the sign."""
    all_but_sign = torch.iinfo(first_bits.dtype).max
    first = (first_bits & all_but_sign).long()
    second = (second_bits & all_but_sign).long()
    # Below 64 bits, the difference fits in an int64.
    if first_bits.element_size() < 8:
        return int(peak(first * first_bits.sign() - second * second_bits.sign()))
    same_sign = (first_bits < 0) == (second_bits < 0)
    return int(peak(torch.where(same_sign, (first - second).double(), first.double() + second.double())))


def _kind(first: torch.Tensor, second: torch.Tensor, figures: _Figures) -> SizeKind:
    """Classify a difference as rounding, as the same values in other places, or as gross."""
    epsilon = epsilon_of(first.dtype)
    if epsilon and not figures.non_finite and figures.max_abs <= figures.scale * rounding_bound(epsilon):
        return SizeKind.ROUNDING
    first_bits = bits_of(first)
    second_bits = bits_of(second)
    may_be_reordered = len(first_bits) <= _MAX_SORTED and first_bits.sum() == second_bits.sum()
    if may_be_reordered and torch.equal(first_bits.sort().values, second_bits.sort().values):
        return SizeKind.REORDERED
    return SizeKind.GROSS


def _grid(differs: torch.Tensor, shape: torch.Size) -> tuple[tuple[float, ...], ...]:
    """Return the share of differing elements in each cell of a coarse grid, with the last dimension across."""
    if not differs.numel():
        return ()
    width = shape[-1] if shape else 1
    plane = differs.view(-1, width)
    bands = plane.tensor_split(min(_GRID_ROWS, len(plane)))
    rows = torch.stack([band.sum(0) / len(band) for band in bands])
    columns = rows.tensor_split(min(_GRID_COLUMNS, width), dim=1)
    cells = torch.stack([column.mean(1) for column in columns], dim=1)
    # Shares are rounded up, so that a cell with one differing element never reads as clean.
    return tuple(tuple(math.ceil(share * 1000) / 1000 for share in row) for row in cells.tolist())


class Distance(NamedTuple):
    """How far apart two tensors are."""

    size: Size
    # The difference is measured against this magnitude.
    scale: float
    # This is the precision of the coarser dtype, or 0 for integers.
    epsilon: float

    @property
    def error(self) -> float:
        if self.size.non_finite:
            return math.inf
        return (self.size.max_abs or 0.0) / (self.scale or 1.0)

    @property
    def is_near(self) -> bool:
        return self.size.kind is SizeKind.ROUNDING


def distance(first: torch.Tensor, second: torch.Tensor) -> Distance | None:
    """Measure two CPU tensors of one shape against each other. Return None if they are equal."""
    dtype = torch.promote_types(_working_dtype(first.dtype), _working_dtype(second.dtype))
    max_abs = 0.0
    scale = 0.0
    differing = 0
    non_finite = 0
    for first_chunk, second_chunk in _chunks(_DISTANCE_CHUNK, first, second):
        reference = _real(first_chunk, dtype)
        other = _real(second_chunk, dtype)
        gaps = reference - other
        largest_gap = peak(gaps)
        if not math.isfinite(largest_gap):
            not_finite = ~(reference.isfinite() & other.isfinite())
            both_nan = reference.isnan() & other.isnan()
            non_finite += int((not_finite & (reference != other) & ~both_nan).sum())
            gaps = gaps.nan_to_num().masked_fill_(not_finite, 0)
            reference = reference.masked_fill(not_finite, 0)
            largest_gap = peak(gaps)
        if largest_gap:
            differing += int(gaps.count_nonzero())
        max_abs = max(max_abs, largest_gap)
        scale = max(scale, peak(reference))
    has_equal_values = not differing and not non_finite
    if has_equal_values and (first.dtype != second.dtype or same_bits(first, second)):
        return None

    epsilon = max(epsilon_of(first.dtype), epsilon_of(second.dtype))
    scale = max(scale, max_abs)
    if epsilon and scale >= _MASK_LIKE:
        beside_mask = _distance_beside_mask(first, second, scale)
        if beside_mask and beside_mask.error > max_abs / scale:
            max_abs = beside_mask.size.max_abs or 0.0
            scale = beside_mask.scale
    is_rounding = epsilon and not non_finite and max_abs <= scale * rounding_bound_across_setups(epsilon)
    size = Size(
        tensor=dtype_and_shape(second.dtype, tuple(second.shape)),
        kind=SizeKind.ROUNDING if is_rounding else SizeKind.GROSS,
        elements=second.numel(),
        differing=min(second.numel(), max(1, differing + non_finite)),
        non_finite=non_finite,
        max_abs=max_abs,
    )
    return Distance(size, scale, epsilon)


def _distance_beside_mask(first: torch.Tensor, second: torch.Tensor, largest: float) -> Distance | None:
    """Return the distance of the other elements, if the largest ones stand far apart, as the fill of a mask does."""
    magnitudes = first.abs().double()
    others = magnitudes < largest / 4
    if others.all() or peak(magnitudes[others]) > largest / 50:
        return None
    return distance(first[others], second[others])


def unlike(shape: tuple[int, ...], second: torch.Tensor) -> Distance:
    """Return the distance between `second` and a tensor of another shape."""
    elements = max(math.prod(shape), second.numel())
    name = dtype_and_shape(second.dtype, shape)
    size = Size(tensor=name, kind=SizeKind.SHAPE, elements=elements, differing=elements, max_abs=1)
    return Distance(size, scale=1.0, epsilon=0.0)


def factor(first: torch.Tensor, second: torch.Tensor) -> float | None:
    """Return the number by which `first` must be multiplied to give `second`, if its first chunk has one."""
    reference = _real(first.reshape(-1)[:_DISTANCE_CHUNK], torch.float64)
    other = _real(second.reshape(-1)[:_DISTANCE_CHUNK], torch.float64)
    ratio = float(reference @ other / (reference @ reference))
    if math.isfinite(ratio) and peak(reference * ratio - other) <= 1e-4 * peak(reference - other):
        return ratio
    return None
