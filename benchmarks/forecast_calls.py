"""Seeded calls through torch's public API, from which the checks of the table build their cases."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


class Draw:
    """Seeded inputs on one device. After `rewind` it hands out copies of the same ones again."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._generator = torch.Generator().manual_seed(0)
        self._drawn: list[Tensor] = []
        self._next = 0

    def rewind(self) -> "Draw":
        self._next = 0
        return self

    def _take(self, make: Callable[..., Tensor]) -> Tensor:
        if self._next == len(self._drawn):
            self._drawn.append(make(generator=self._generator).to(self.device))
        self._next += 1
        return self._drawn[self._next - 1].clone()

    def normal(self, *shape: int) -> Tensor:
        return self._take(partial(torch.randn, shape))

    def uniform(self, *shape: int) -> Tensor:
        return self._take(partial(torch.rand, shape))

    def index(self, high: int, *shape: int) -> Tensor:
        return self._take(partial(torch.randint, high, shape))

    def distinct(self, count: int) -> Tensor:
        return self._take(partial(torch.randperm, count))

    def gradients(self, function: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        output = function(*(each.requires_grad_() for each in inputs))
        return output, *torch.autograd.grad(output, inputs, self.normal(*output.shape).to(output.dtype))


Run = Callable[[Draw], Any]


def layer(function: Callable[..., Tensor], shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Run:
    return lambda d: d.gradients(lambda x: function(x, *args, **kwargs), d.normal(*shape))


def resize(shape: tuple[int, ...], mode: str, factor: float, **kwargs: Any) -> Run:
    return layer(F.interpolate, shape, scale_factor=factor, mode=mode, **kwargs)


def indexed(function: Callable[..., Any], count: int, rows: int | None, *width: int) -> Run:
    """Call `function(target, index, source)`, with indices into `rows` rows, or distinct ones."""
    return lambda d: function(
        d.normal(rows or count, *width), d.index(rows, count) if rows else d.distinct(count), d.normal(count, *width)
    )


def attention(
    keys: int,
    dtype: torch.dtype,
    *backends: SDPBackend,
    heads: int = 4,
    width: int = 64,
    masked: bool = False,
    **kwargs: Any,
) -> Run:
    def attend(*inputs: Tensor) -> Tensor:
        torch.manual_seed(0)
        mask = {"attn_mask": torch.arange(keys, device=inputs[0].device).expand(keys, -1) < keys - 8} if masked else {}
        if not backends:
            return F.scaled_dot_product_attention(*inputs, **mask, **kwargs)
        # The CPU has no kernel for the efficient and cuDNN backends, and falls back on math.
        fallback = [SDPBackend.MATH] if inputs[0].is_cpu else []
        with sdpa_kernel([*backends, *fallback], set_priority=bool(fallback)):
            return F.scaled_dot_product_attention(*inputs, **mask, **kwargs)

    return lambda d: d.gradients(attend, *(d.normal(1, heads, keys, width).to(dtype) for _ in range(3)))


def convolution(function: Callable[..., Tensor], *, backward: bool = True, **flags: bool) -> Run:
    def run(d: Draw) -> Any:
        inputs = d.normal(8, 16, 32, 32), d.normal(16, 16, 3, 3)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, **flags):
            return d.gradients(function, *inputs) if backward else function(*inputs)

    return run


def recurrent(kind: Callable[..., Any]) -> Run:
    def run(d: Draw) -> Any:
        torch.manual_seed(0)
        model = kind(32, 64, 2).to(d.device)
        return d.gradients(lambda x, *_: model(x)[0], d.normal(20, 16, 32), *model.parameters())

    return run


def embedding(rows: int, lookups: int, width: int = 32, **kwargs: Any) -> Run:
    return lambda d: d.gradients(lambda w: F.embedding(d.index(rows, lookups), w, **kwargs), d.normal(rows, width))


def bags(mode: str, rows: int | None) -> Run:
    def pool(d: Draw, weight: Tensor) -> Tensor:
        return F.embedding_bag(d.index(rows, 512, 4) if rows else d.distinct(2048).view(512, 4), weight, mode=mode)

    return lambda d: d.gradients(partial(pool, d), d.normal(rows or 2048, 32))


def warp(image: tuple[int, ...], samples: int, *, of_grid: bool = False, **kwargs: Any) -> Run:
    def run(d: Draw) -> Any:
        rank = len(image) - 2
        x, grid = d.normal(*image), d.uniform(image[0], *[samples] * rank, rank) * 2 - 1
        sample = partial(F.grid_sample, **{"align_corners": False, **kwargs})
        return d.gradients(partial(sample, x), grid) if of_grid else d.gradients(lambda x: sample(x, grid), x)

    return run


def fractional(function: Callable[..., Tensor], shape: tuple[int, ...], kernel: int, out: int) -> Run:
    return lambda d: d.gradients(
        lambda x: function(x, kernel, out, _random_samples=d.uniform(*shape[:2], len(shape) - 2)), d.normal(*shape)
    )


def unpool(*, repeated: bool) -> Run:
    def run(d: Draw) -> Tensor:
        indices = d.index(64, 1, 1, 256, 256) if repeated else d.distinct(65536).view(1, 1, 256, 256)
        return F.max_unpool2d(d.normal(1, 1, 256, 256), indices, 2)

    return run


def pixel_loss(batch: int, *size: int, **kwargs: Any) -> Run:
    return lambda d: F.cross_entropy(d.normal(batch, 5, *size), d.index(5, batch, *size), **kwargs)


def ctc(frames: int, *, repeats: bool = True, concatenated: bool = False) -> Run:
    def run(d: Draw) -> Any:
        targets = (d.index(3, 4, 40) if repeats else d.distinct(40).repeat(4, 1)) + 1
        targets = targets.flatten().int().cpu() if concatenated else targets
        scores = d.normal(frames, 4, 48)
        return d.gradients(lambda x: F.ctc_loss(x.log_softmax(2), targets, [frames] * 4, [40] * 4), scores)

    return run


def draws(classes: int, count: int) -> Run:
    return lambda d: torch.multinomial(
        d.uniform(classes), count, replacement=True, generator=torch.Generator(d.device).manual_seed(0)
    )


def sparse(d: Draw, *shape: int) -> Tensor:
    return (d.normal(*shape) * (d.uniform(*shape) < 0.3)).to_sparse()


def roi(name: str, boxes: int, **kwargs: Any) -> Run:
    def run(d: Draw) -> Any:
        corner = d.uniform(boxes, 2) * 8
        rois = [torch.cat([corner, corner + 20], 1)]
        pool = getattr(importlib.import_module("torchvision.ops"), name)
        return d.gradients(lambda x: pool(x, rois, 2, **kwargs), d.normal(1, 64, 32, 32))

    return run


def deform(*, of_input: bool) -> Run:
    def run(d: Draw) -> Any:
        x, offset, weight = d.normal(2, 4, 16, 16), d.normal(2, 18, 14, 14), d.normal(4, 4, 3, 3)
        convolve = partial(importlib.import_module("torchvision.ops").deform_conv2d, weight=weight)
        return d.gradients(lambda x: convolve(x, offset), x) if of_input else d.gradients(partial(convolve, x), offset)

    return run


def flash_attn(**kwargs: Any) -> Run:
    return lambda d: d.gradients(
        partial(importlib.import_module("flash_attn").flash_attn_func, **kwargs),
        *(d.normal(1, 1024, 4, 64).half() for _ in range(3)),
    )


def least_squares(driver: str | None) -> Run:
    return lambda d: torch.linalg.lstsq(d.normal(20, 6), d.normal(20, 2), driver=driver).solution
