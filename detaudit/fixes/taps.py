"""Computes which pixels `grid_sample` reads for each point of a grid, and with what weights.

Each such read is a tap. In two dimensions a point has 1 tap for nearest sampling, 4 for bilinear and 16 for bicubic.

A coordinate is a number of the grid, from -1 to 1 across the image. A position is the same place measured in pixels.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from detaudit.fixes.sums import index_dtype

# Both tuples are in the order of torch's enums.
MODES = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection")

_TAPS_PER_AXIS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
# float32 holds every integer only up to this one.
_EXACT_IN_FLOAT32 = 2**24


@dataclass(frozen=True)
class Sampler:
    """The settings of one `grid_sample` call, and the geometry that follows from them."""

    mode: str
    padding: str
    align_corners: bool

    @property
    def arguments(self) -> tuple[int, int, bool]:
        """The settings as torch's kernels take them."""
        return MODES.index(self.mode), PADDINGS.index(self.padding), self.align_corners

    def taps_per_point(self, axes: int) -> int:
        return int(_TAPS_PER_AXIS[self.mode] ** axes)

    def taps(self, grid: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """Return the pixels and the weights of the taps, both [taps, points]. Nearest sampling has no weights.

        Pixels are numbered through the whole batch, and are negative outside the image. The weights are differentiable
        in `grid`.
        """
        batch = len(grid)
        axes = len(sizes)
        area = math.prod(sizes)
        points = grid.numel() // axes
        # This is so far below zero that a pixel's number stays negative when the other axes are added to it.
        outside = -batch * area
        # The dtype must hold a pixel that is outside along every axis, and the spare rows of `scatter_rows`.
        dtype = index_dtype(max((axes + 1) * batch * area, 2 * points * self.taps_per_point(axes)))
        # Every tap starts at the first pixel of its image, and each axis adds an offset to that.
        pixels = torch.arange(0, batch * area, area, dtype=dtype, device=grid.device).view(1, batch, 1)
        if self.mode == "nearest":
            pixels = pixels + self._nearest_pixels(grid.detach(), sizes, dtype, outside)
            return pixels.view(1, points), None

        weights = None
        for axis, size in enumerate(sizes):
            positions, axis_weights = self._taps_along(_coordinates(grid, axis), size)
            # The positions that clamping changes are outside the image, or are NaN.
            positions = positions.where(positions.clamp(0, size - 1) == positions, -1).to(dtype)
            stride = math.prod(sizes[axis + 1 :])
            offsets = (positions * stride).masked_fill_(positions < 0, outside)
            pixels = (pixels[:, None] + offsets).flatten(0, 1)
            weights = axis_weights if weights is None else _multiply_every_pair(weights, axis_weights)
        assert weights is not None
        return pixels.view(-1, points), weights.reshape(-1, points)

    def cells(self, grid: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return each point's cell, [points], and the weights of its corners, [corners, points], for bilinear sampling.

        An axis has one cell more than it has pixels: cell `i` lies between pixels `i - 1` and `i`. Cells are numbered
        through the whole batch, and are negative where no corner is in the image.
        """
        batch = len(grid)
        cell_counts = [size + 1 for size in sizes]
        area = math.prod(cell_counts)
        dtype = index_dtype(2 * max(batch * area, grid.numel()))
        # Every point starts at the first cell of its image, and each axis adds an offset to that.
        cells = torch.arange(0, batch * area, area, dtype=dtype, device=grid.device)[:, None]
        weights_by_axis = []
        is_inside_by_axis = []
        for axis, size in enumerate(sizes):
            position = self._padded(self._position(_coordinates(grid, axis), size), size)
            below = position.floor()
            fraction = position - below
            weights_by_axis.append(torch.stack([1 - fraction, fraction]))
            clamped = below.clamp(-1, size - 1)
            is_inside_by_axis.append(clamped == below)
            stride = math.prod(cell_counts[axis + 1 :])
            # The cell above pixel `i` is cell `i + 1`.
            cells = cells.add(clamped.add_(1).nan_to_num_().to(dtype), alpha=stride)
        cells = cells.where(functools.reduce(torch.logical_and, is_inside_by_axis), -1)
        return cells.flatten(), functools.reduce(_multiply_every_pair, weights_by_axis).flatten(1)

    def slopes(self, grid: Tensor, sizes: Sequence[int]) -> Iterator[Tensor]:
        """Yield the derivative of the taps' weights, [taps, points], by each of a point's coordinates."""
        # The grid lists a point's coordinates from the last axis to the first, and the slopes go in that order too.
        coordinates_by_axis = grid.reshape(-1, len(sizes)).unbind(1)[::-1]
        weights_by_axis = []
        for coordinates, size in zip(coordinates_by_axis, sizes, strict=True):
            weights_by_axis.append(self._taps_along(coordinates, size)[1])
        for axis in reversed(range(len(sizes))):
            # A weight is a product with one factor for each axis, of which only this axis's depends on the coordinate.
            factors = list(weights_by_axis)
            factors[axis] = self._slopes_along(coordinates_by_axis[axis], sizes[axis])
            yield functools.reduce(_multiply_every_pair, factors)

    def _nearest_pixels(self, grid: Tensor, sizes: Sequence[int], dtype: torch.dtype, outside: int) -> Tensor:
        """Return each point's nearest pixel within its image.

        Which way a tie falls depends on the rounding in torch's kernel, so that kernel samples an image of pixel
        numbers. They count from 1 there, since a point outside the image reads 0.
        """
        area = math.prod(sizes)
        numbers = torch.arange(1, area + 1, device=grid.device)
        if area < _EXACT_IN_FLOAT32:
            found = self._sample_integers(numbers[None], grid, sizes, dtype)[:, 0]
        else:
            # A number is split into a low and a high digit, each with a channel of its own.
            digits = torch.stack([numbers % _EXACT_IN_FLOAT32, numbers // _EXACT_IN_FLOAT32])
            found_digits = self._sample_integers(digits, grid, sizes, dtype)
            found = found_digits[:, 0] + found_digits[:, 1] * _EXACT_IN_FLOAT32
        return (found - 1).masked_fill_(found == 0, outside)

    def _sample_integers(self, integers: Tensor, grid: Tensor, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Sample one image of integers, [channels, pixels], with torch's kernel, and return [N, channels, points]."""
        images = integers.to(grid.dtype).view(1, -1, *sizes).expand(len(grid), -1, *sizes)
        return torch.grid_sampler(images, grid, *self.arguments).flatten(2).nan_to_num(0).to(dtype)

    def _taps_along(self, coordinates: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Return the taps' positions and weights along one axis, with the taps as a new first dimension."""
        if self.mode == "bicubic":
            return self._cubic_taps(self._position(coordinates, size), size)
        return _linear_taps(self._padded(self._position(coordinates, size), size))

    def _cubic_taps(self, position: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Return the taps of Keys' cubic convolution with a = -0.75. Here padding moves each tap, not the point."""
        below = position.detach().floor()
        near, far = _distances_to_cubic_taps(position - below)
        near = (1.25 * near - 2.25) * near * near + 1
        far = ((-0.75 * far + 3.75) * far - 6) * far + 3
        positions = torch.stack([below - 1, below, below + 1, below + 2])
        return self._padded(positions, size), torch.cat([far[:1], near, far[1:]])

    def _slopes_along(self, coordinates: Tensor, size: int) -> Tensor:
        """Return the derivative of the weights of `_taps_along` by the coordinate."""
        position = self._position(coordinates, size)
        if self.mode == "bicubic":
            return _cubic_slopes(position) * self._half_width(size)
        return self._linear_slopes(position.detach(), size)

    def _linear_slopes(self, position: Tensor, size: int) -> Tensor:
        slope = torch.full_like(position, self._half_width(size))
        if self.padding != "zeros":
            # A point that padding puts on the border does not move with its coordinate.
            padded = self._padded(position, size)
            slope = slope * _is_between_borders(padded, size)
        if self.padding == "reflection" and size > 1:
            # A point in a mirror image moves the other way.
            low, span = self._mirrors(size)
            is_unmirrored = (position - low).remainder(2 * span) < span
            slope = slope.where(is_unmirrored, -slope)
        return torch.stack([-slope, slope])

    def _half_width(self, size: int) -> float:
        """Return how many pixels a point moves when its coordinate grows by 1."""
        if self.align_corners:
            return (size - 1) / 2
        return size / 2

    def _position(self, coordinates: Tensor, size: int) -> Tensor:
        """Convert coordinates in [-1, 1] to positions in pixels."""
        from_edge = (coordinates + 1) * self._half_width(size)
        if self.align_corners:
            return from_edge
        # Here the image begins half a pixel before the centre of its first pixel.
        return from_edge - 0.5

    def _mirrors(self, size: int) -> tuple[float, int]:
        """Return the position of the lower edge at which padding reflects, and the distance to the upper one."""
        if self.align_corners:
            return 0.0, size - 1
        return -0.5, size

    def _padded(self, position: Tensor, size: int) -> Tensor:
        """Move positions into the image, as the padding mode says. Zero padding leaves them where they are."""
        if self.padding == "zeros":
            return position
        if self.padding == "reflection" and size > 1:
            # The image and its mirror image repeat with a period of twice the span.
            low, span = self._mirrors(size)
            within_period = (position - low).abs().fmod(2 * span)
            position = torch.minimum(within_period, 2 * span - within_period) + low
        clamped = position.detach().clamp(0, size - 1)
        if not position.requires_grad:
            return clamped
        # Unlike `clamp`, torch's kernel gives no gradient on the border itself.
        return position.where(_is_between_borders(position, size), clamped)


def _coordinates(grid: Tensor, axis: int) -> Tensor:
    """Return the points' coordinates along one axis of the image, as [N, points]. A grid lists the last axis first."""
    axes = grid.shape[-1]
    return grid.reshape(len(grid), -1, axes)[..., axes - 1 - axis]


def _is_between_borders(position: Tensor, size: int) -> Tensor:
    return (position > 0) & (position < size - 1)


def _linear_taps(position: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positions and the weights of the pixels below and above each position."""
    below = position.detach().floor()
    fraction = position - below
    return torch.stack([below, below + 1]), torch.stack([1 - fraction, fraction])


def _distances_to_cubic_taps(fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Return a point's distances to its two near taps and to its two far taps. The lower tap of each pair is first."""
    near = torch.stack([fraction, 1 - fraction])
    far = torch.stack([fraction + 1, 2 - fraction])
    return near, far


def _cubic_slopes(position: Tensor) -> Tensor:
    """Return the derivative of the weights of `Sampler._cubic_taps` by the position."""
    near, far = _distances_to_cubic_taps(position - position.detach().floor())
    near = (3.75 * near - 4.5) * near
    far = (-2.25 * far + 7.5) * far - 6
    # The distances to the two upper taps shrink as the position grows.
    return torch.stack([far[0], near[0], -near[1], -far[1]])


def _multiply_every_pair(first: Tensor, second: Tensor) -> Tensor:
    """Multiply each row of `first` by each row of `second`."""
    return (first[:, None] * second).flatten(0, 1)
