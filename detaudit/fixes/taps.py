"""Computes which pixels `grid_sample` reads for each point of a grid, and with what weights.

Each such read is a tap. In two dimensions a point has 1 tap for nearest sampling, 4 for bilinear and 16 for bicubic.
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
        return int({"nearest": 1, "bilinear": 2, "bicubic": 4}[self.mode] ** axes)

    def taps(self, grid: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """Return the pixels and the weights of the taps, both [taps, points]. Nearest sampling has no weights.

        Pixels are numbered through the whole batch, and are negative outside the image. The weights are differentiable
        in `grid`.
        """
        batch, axes, area = len(grid), len(sizes), math.prod(sizes)
        points = grid.numel() // axes
        dtype = index_dtype(max((axes + 1) * batch * area, 2 * points * self.taps_per_point(axes)))
        pixels = torch.arange(0, batch * area, area, dtype=dtype, device=grid.device).view(1, batch, 1)
        # This is so far below zero that a pixel's number stays negative when the other axes are added to it.
        outside = -batch * area
        if self.mode == "nearest":
            return (pixels + self._nearest(grid.detach(), sizes, dtype, outside)).view(1, points), None
        weights = None
        for axis, size in enumerate(sizes):
            places, shares = self._along(grid.reshape(batch, -1, axes)[..., axes - 1 - axis], size)
            places = places.where(places.clamp(0, size - 1) == places, -1).to(dtype)
            steps = (places * math.prod(sizes[axis + 1 :])).masked_fill_(places < 0, outside)
            pixels = (pixels[:, None] + steps).flatten(0, 1)
            weights = shares if weights is None else _every_pair(weights, shares)
        assert weights is not None
        return pixels.view(-1, points), weights.reshape(-1, points)

    def cells(self, grid: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return each point's cell, [points], and the weights of its corners, [corners, points], for bilinear sampling.

        An axis has one cell more than it has pixels: cell `i` lies between pixels `i - 1` and `i`. Cells are numbered
        through the whole batch, and are negative where no corner is in the image.
        """
        batch, axes, area = len(grid), len(sizes), math.prod(size + 1 for size in sizes)
        dtype = index_dtype(2 * max(batch * area, grid.numel()))
        cells = torch.arange(0, batch * area, area, dtype=dtype, device=grid.device)[:, None]
        shares, inside = [], []
        for axis, size in enumerate(sizes):
            position = self._bounded(self._position(grid.reshape(batch, -1, axes)[..., axes - 1 - axis], size), size)
            below = position.floor()
            t = position - below
            shares.append(torch.stack([1 - t, t]))
            cell = below.clamp(-1, size - 1)
            inside.append(cell == below)
            cells = cells.add(cell.add_(1).nan_to_num_().to(dtype), alpha=math.prod(n + 1 for n in sizes[axis + 1 :]))
        cells = cells.where(functools.reduce(torch.logical_and, inside), -1)
        return cells.flatten(), functools.reduce(_every_pair, shares).flatten(1)

    def _nearest(self, grid: Tensor, sizes: Sequence[int], dtype: torch.dtype, outside: int) -> Tensor:
        """Return each point's nearest pixel within its image.

        Which way a tie falls depends on the rounding in torch's kernel, so that kernel samples an image of pixel
        numbers.
        """
        area = math.prod(sizes)
        # float32 holds every integer only up to here, so a pixel's number may take two channels.
        exact = 2**24
        numbers = torch.arange(1, area + 1, device=grid.device)
        digits = numbers[None] if area < exact else torch.stack([numbers % exact, numbers // exact])
        image = digits.to(grid.dtype).view(1, -1, *sizes).expand(len(grid), -1, *sizes)
        read = torch.grid_sampler(image, grid, *self.arguments).flatten(2).nan_to_num(0).to(dtype)
        found = read[:, 0] if area < exact else read[:, 0] + read[:, 1] * exact
        return (found - 1).masked_fill_(found == 0, outside)

    def slopes(self, grid: Tensor, sizes: Sequence[int]) -> Iterator[Tensor]:
        """Yield the derivative of the taps' weights, [taps, points], by each of a point's coordinates."""
        coordinates = grid.reshape(-1, len(sizes)).unbind(1)[::-1]
        shares = [self._along(each, size)[1] for each, size in zip(coordinates, sizes, strict=True)]
        for axis in reversed(range(len(sizes))):
            factors = [*shares[:axis], self._slope(coordinates[axis], sizes[axis]), *shares[axis + 1 :]]
            yield functools.reduce(_every_pair, factors)

    def _position(self, coordinates: Tensor, size: int) -> Tensor:
        """Convert coordinates in [-1, 1] to positions in pixels."""
        if self.align_corners:
            return (coordinates + 1) * ((size - 1) / 2)
        return (coordinates + 1) * (size / 2) - 0.5

    def _along(self, coordinates: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Return the taps' positions and weights along one axis, with the taps as a new first dimension."""
        position = self._position(coordinates, size)
        if self.mode == "bilinear":
            position = self._bounded(position, size)
        below = position.detach().floor()
        t = position - below
        if self.mode == "bilinear":
            return torch.stack([below, below + 1]), torch.stack([1 - t, t])
        # This is Keys' cubic convolution with a = -0.75. Here padding moves each tap, not the point.
        near, far = torch.stack([t, 1 - t]), torch.stack([t + 1, 2 - t])
        near = (1.25 * near - 2.25) * near * near + 1
        far = ((-0.75 * far + 3.75) * far - 6) * far + 3
        places = torch.stack([below - 1, below, below + 1, below + 2])
        return self._bounded(places, size), torch.cat([far[:1], near, far[1:]])

    def _slope(self, coordinates: Tensor, size: int) -> Tensor:
        """Return the derivative of the weights of `_along` by the coordinate."""
        position = self._position(coordinates, size)
        stretch = (size - self.align_corners) / 2
        if self.mode == "bicubic":
            t = position - position.detach().floor()
            near, far = torch.stack([t, 1 - t]), torch.stack([t + 1, 2 - t])
            near, far = (3.75 * near - 4.5) * near, (-2.25 * far + 7.5) * far - 6
            return torch.stack([far[0], near[0], -near[1], -far[1]]) * stretch
        position = position.detach()
        slope = torch.full_like(position, stretch)
        if self.padding != "zeros":
            bounded = self._bounded(position, size)
            slope = slope * ((bounded > 0) & (bounded < size - 1))
        if self.padding == "reflection" and size > 1:
            low, span = self._mirrors(size)
            slope = slope.where((position - low).remainder(2 * span) < span, -slope)
        return torch.stack([-slope, slope])

    def _mirrors(self, size: int) -> tuple[float, int]:
        """Return the position of the lower edge at which padding reflects, and the distance to the upper one."""
        return (0.0, size - 1) if self.align_corners else (-0.5, size)

    def _bounded(self, position: Tensor, size: int) -> Tensor:
        """Move positions into the image, as the padding mode says. Zero padding leaves them where they are."""
        if self.padding == "zeros":
            return position
        if self.padding == "reflection" and size > 1:
            low, span = self._mirrors(size)
            lap = (position - low).abs().fmod(2 * span)
            position = torch.minimum(lap, 2 * span - lap) + low
        clamped = position.detach().clamp(0, size - 1)
        if not position.requires_grad:
            return clamped
        # Unlike `clamp`, torch's kernel gives no gradient on the border itself.
        return position.where((position > 0) & (position < size - 1), clamped)


def _every_pair(first: Tensor, second: Tensor) -> Tensor:
    """Multiply each row of `first` by each row of `second`."""
    return (first[:, None] * second).flatten(0, 1)
