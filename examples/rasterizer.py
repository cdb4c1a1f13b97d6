"""A z-buffer rasterizer drawing a sheet that has a front and a back face at every point.

As in PyTorch3D's, threads gather the faces in the order in which they arrive, and the nearest is then chosen by depth
alone. So among faces at equal depth, the first to arrive wins. `fixed` sorts them by number too.
"""

from typing import NamedTuple

import torch
from torch import nn

from detaudit import fixes

if torch.cuda.is_available():
    import atomic_slots

HEIGHT, WIDTH = 384, 512
BOX = (4, 8)  # no face is larger than this many pixels
ROWS, COLUMNS = HEIGHT // BOX[0], WIDTH // BOX[1]


class Fragments(NamedTuple):
    """The nearest faces at each pixel, nearest first; -1 where there are none left."""

    pix_to_face: torch.Tensor  # [height, width, faces_per_pixel]
    zbuf: torch.Tensor


def cover(triangles):
    """The pixel, face and depth of every pixel centre that lies inside a triangle."""
    box = torch.cartesian_prod(*(torch.arange(size, device=triangles.device) for size in BOX))
    points = triangles[:, :, :2].amin(1, keepdim=True).floor() + box + 0.5
    a, b, c = (triangles[:, None, corner, :2] - points for corner in range(3))
    areas = torch.stack([p[..., 0] * q[..., 1] - p[..., 1] * q[..., 0] for p, q in ((b, c), (c, a), (a, b))], -1)
    weights = areas / areas.sum(-1, keepdim=True)
    inside = (weights > 0).all(-1)
    pixel = (points[..., 0].long() * WIDTH + points[..., 1].long())[inside]
    return pixel, inside.nonzero()[:, 0], (weights * triangles[:, None, :, 2]).sum(-1)[inside]


def append(lists, pixel):
    """Put the number of each fragment in its pixel's row of `lists`, in whatever order the threads get there."""
    if lists.is_cuda:
        atomic_slots.append(lists, pixel)
        return
    # No op of torch's hands out slots. Here all write to the next one, and those that were written over try again.
    waiting = torch.arange(len(pixel), dtype=lists.dtype, device=lists.device)
    for slot in lists.unbind(1):
        slot[pixel[waiting]] = waiting
        waiting = waiting[slot[pixel[waiting]] != waiting]


class Rasterizer(nn.Module):
    def __init__(self, faces_per_pixel=1):
        super().__init__()
        self.faces_per_pixel = faces_per_pixel

    @torch.no_grad()
    def forward(self, triangles):
        pixel, face, depth = cover(triangles)
        slots = max(self.faces_per_pixel, int(pixel.bincount().max()))
        lists = torch.full((HEIGHT * WIDTH, slots), -1, dtype=torch.int32, device=pixel.device)
        append(lists, pixel)
        zbuf, order = depth[lists].masked_fill(lists < 0, torch.inf).sort(stable=True)
        kept = lists.gather(1, order[:, : self.faces_per_pixel])
        parts = face[kept], zbuf[:, : self.faces_per_pixel]
        return Fragments(*(part.masked_fill(kept < 0, -1).view(HEIGHT, WIDTH, -1) for part in parts))


class Renderer(nn.Module):
    def __init__(self, faces_per_pixel=1):
        super().__init__()
        self.rasterizer = Rasterizer(faces_per_pixel)
        self.colours = nn.Embedding(1 + 4 * ROWS * COLUMNS, 3)  # the background's comes first

    def forward(self, triangles):
        fragments = self.rasterizer(triangles)
        return self.colours(fragments.pix_to_face[..., 0] + 1).sigmoid()


class TieFreeRasterizer(Rasterizer):
    """Asks for two spare faces a pixel, and keeps the nearest by depth and then by number."""

    def __init__(self, faces_per_pixel=1):
        super().__init__(faces_per_pixel + 2)

    def forward(self, triangles):
        return Fragments(*fixes.resolve_ties(*super().forward(triangles), k=self.faces_per_pixel - 2).fragments)


def fixed(faces_per_pixel=1):
    renderer = Renderer(faces_per_pixel)
    renderer.rasterizer = TieFreeRasterizer(faces_per_pixel)
    return renderer


def get_model(faces_per_pixel=1):
    return Renderer(faces_per_pixel)


def get_inputs():
    """Triangles as [face, corner, (row, column, depth)]. The back repeats the front."""
    rows, columns = torch.meshgrid(torch.arange(ROWS + 1.0), torch.arange(COLUMNS + 1.0), indexing="ij")
    grid = torch.stack([rows * BOX[0], columns * BOX[1], 1 + torch.rand(rows.shape)], -1)
    upper = torch.stack([grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:]], 2)
    lower = torch.stack([grid[:-1, :-1], grid[1:, 1:], grid[1:, :-1]], 2)
    front = torch.stack([upper, lower], 2).view(-1, 3, 3)
    # Shuffled, so that any two threads have ties between them, and any change in their timing shows.
    return [torch.cat([front, front])[torch.randperm(2 * len(front))]]
