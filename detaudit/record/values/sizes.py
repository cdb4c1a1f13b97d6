"""Measures how far apart two values of a tensor are."""

import math

import torch

from detaudit.record import internals, tensor_parts
from detaudit.tensors import label
from detaudit.terms import Size, SizeKind, Tolerance

# Chunks of this many elements are small enough for the temporaries to stay in the cache.
CHUNK = 1 << 15
GRID = (16, 48)
MAX_SORTED = 1 << 24
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense CPU copy of the values, which the caller owns."""
    with internals.plain_torch():
        tensor = tensor_parts.unwrap(tensor).detach()
        if tensor.layout is not torch.strided and not tensor.is_nested:
            tensor = tensor.to_dense()
        elif (parts := tensor_parts.parts(tensor)) is not None:
            return on_host(parts[0]) if len(parts) == 1 else torch.cat([on_host(part).flatten() for part in parts])
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return copy.copy_(tensor.cpu())


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    # torch.equal on the values would reject matching NaNs and accept -0.0 for 0.0.
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first.layout is not torch.strided:
        first, second = on_host(first), on_host(second)
    with internals.syncs_allowed():
        return torch.equal(_bits(first), _bits(second))


def measure(first: torch.Tensor, second: torch.Tensor, tolerance: Tolerance | None = None) -> tuple[Size, bool]:
    """Return the size of the difference between two CPU tensors, and whether `tolerance` covers it."""
    name, elements = label(first.dtype, first.shape), first.numel()
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        name = f"{name} and {label(second.dtype, second.shape)}"
        return Size(tensor=name, kind=SizeKind.SHAPE, elements=elements, differing=elements), False
    differs = _bits(first) != _bits(second)
    differs = differs.view(elements, 2).any(1) if first.is_complex() else differs
    non_finite = beyond = max_ulp = 0
    max_abs = max_rel = scale = 0.0
    for a, b, mask in zip(*(t.reshape(-1).split(CHUNK) for t in (first, second, differs)), strict=True):
        x, y = _wide(a), _wide(b)
        reference, other = x.abs(), y.abs()
        peak = _peak(reference)
        # Equal finite elements add nothing to any figure, and picking out the others takes longer than all the rest.
        if not math.isfinite(peak + _peak(other)):
            finite = x.isfinite() & y.isfinite()
            peak = _peak(reference.nan_to_num(0.0, 0.0, 0.0))
            non_finite += int((mask & ~finite).sum())
            a, b = (_bits(t).view(len(t), -1)[finite].view(t.dtype).reshape(-1) for t in (a, b))
            x, y, reference, other = (t[finite] for t in (x, y, reference, other))
        gap = (x - y).abs()
        if a.dtype is torch.int64:
            # Neighbouring integers above 2**53 are equal as floats, but differ by at least 1.
            gap = torch.maximum(gap, mask)
        scale, max_abs = max(scale, peak), max(max_abs, _peak(gap))
        max_rel = max(max_rel, _peak((gap / torch.maximum(reference, other)).nan_to_num(0.0)))
        if a.is_floating_point():
            max_ulp = max(max_ulp, _ulps(_bits(a), _bits(b)))
        if tolerance:
            beyond += int((gap > tolerance.atol + tolerance.rtol * reference).sum())
    differing = int(differs.count_nonzero())
    size = Size(
        tensor=name,
        kind=_kind(first, second, max_abs, scale, non_finite),
        elements=elements,
        differing=differing,
        non_finite=non_finite,
        max_abs=max_abs,
        max_rel=max_rel,
        max_ulp=max_ulp if first.is_floating_point() else None,
        grid=_grid(differs, first.shape),
    )
    return size, tolerance is not None and beyond + non_finite <= tolerance.max_fraction * elements


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements as flat integers with the same bits. A complex element gives two."""
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
    return flat.view(_BITS[flat.element_size()])


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _peak(tensor: torch.Tensor) -> float:
    return float(tensor.amax()) if tensor.numel() else 0.0


def _ulps(first: torch.Tensor, second: torch.Tensor) -> int:
    """Return the largest distance in units of the last place. Floats are ordered like their bits, but for the sign."""
    magnitude = torch.iinfo(first.dtype).max
    a, b = (first & magnitude).long(), (second & magnitude).long()
    # Below 64 bits, the difference fits in an int64.
    if first.element_size() < 8:
        return int(_peak((a * first.sign() - b * second.sign()).abs()))
    return int(_peak(torch.where((first < 0) == (second < 0), (a - b).abs().double(), a.double() + b.double())))


def _kind(first: torch.Tensor, second: torch.Tensor, max_abs: float, scale: float, non_finite: int) -> SizeKind:
    """Classify a difference as rounding, as the same values in other places, or as gross."""
    if (first.is_floating_point() or first.is_complex()) and not non_finite:
        # The tensor's scale is the yardstick, since cancellation leaves small elements with many wrong bits.
        epsilon = torch.finfo(first.dtype).eps
        if max_abs <= scale * epsilon * (1024 if epsilon < 1e-6 else 8):
            return SizeKind.ROUNDING
    a, b = _bits(first), _bits(second)
    if len(a) <= MAX_SORTED and a.sum() == b.sum() and torch.equal(a.sort().values, b.sort().values):
        return SizeKind.REORDERED
    return SizeKind.GROSS


def _grid(differs: torch.Tensor, shape: torch.Size) -> tuple[tuple[float, ...], ...]:
    """Return the share of differing elements in each cell of a coarse grid, with the last dimension across."""
    if not differs.numel():
        return ()
    plane = differs.view(-1, shape[-1] if shape else 1)
    bands = torch.stack([band.sum(0) / len(band) for band in plane.tensor_split(min(GRID[0], len(plane)))])
    cells = torch.stack([cell.mean(1) for cell in bands.tensor_split(min(GRID[1], plane.shape[1]), dim=1)], dim=1)
    # Shares are rounded up, so that a cell with one differing element never reads as clean.
    return tuple(tuple(math.ceil(share * 1000) / 1000 for share in row) for row in cells.tolist())
