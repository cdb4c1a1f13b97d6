"""Calls through torch's public API for every row of the table of known ops, each with the forecast it should get."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

FLAGGED, REMARK, CLEAR = "flagged", "remark", "clear"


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


@dataclass(frozen=True)
class Case:
    row: str
    expected: str
    name: str
    run: Run
    needs: str | None = None  # a package
    on_cpu: bool = True  # the CPU can make this call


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
    keys: int, dtype: torch.dtype, *backends: SDPBackend, heads: int = 4, width: int = 64, **kwargs: Any
) -> Run:
    def attend(*inputs: Tensor) -> Tensor:
        torch.manual_seed(0)
        # The CPU has no kernel for the efficient and cuDNN backends, and falls back on math.
        fallback = [SDPBackend.MATH] if inputs[0].is_cpu else []
        if not backends:
            return F.scaled_dot_product_attention(*inputs, **kwargs)
        with sdpa_kernel([*backends, *fallback]):
            return F.scaled_dot_product_attention(*inputs, **kwargs)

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


def _row(row: str, *cases: tuple[str, str, Run], **options: Any) -> list[Case]:
    return [Case(row, *case, **options) for case in cases]


def _by_index(row: str, function: Callable[..., Any], *width: int, count: int = 8192) -> list[Case]:
    return _row(
        row,
        (FLAGGED, "repeated indices", indexed(function, count, 16, *width)),
        (CLEAR, "distinct indices", indexed(function, count, None, *width)),
    )


IMAGE, VOLUME, SIGNAL = (2, 8, 32, 32), (2, 4, 16, 16, 16), (8, 16, 128)
HALF, FLOAT = torch.float16, torch.float32
FLASH, EFFICIENT, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION

# fmt: off
CASES: list[Case] = [
    *_row("cuda-conv-backward",
        (REMARK, "default flags", convolution(F.conv2d)),
        (CLEAR, "cudnn.deterministic", convolution(F.conv2d, deterministic=True))),
    *_row("cuda-conv-transpose",
        (REMARK, "default flags", convolution(F.conv_transpose2d, backward=False)),
        (CLEAR, "cudnn.deterministic", convolution(F.conv_transpose2d, backward=False, deterministic=True))),
    *_row("cuda-conv-benchmark",
        (REMARK, "benchmark on", convolution(F.conv2d, backward=False, benchmark=True)),
        (CLEAR, "benchmark off", convolution(F.conv2d, backward=False))),
    *_row("cuda-flash-attention",
        (FLAGGED, "512 keys", attention(512, HALF, FLASH)),
        (CLEAR, "128 keys", attention(128, HALF, FLASH))),
    *_row("cuda-efficient-attention",
        (FLAGGED, "512 keys", attention(512, FLOAT)),
        (FLAGGED, "dropout", attention(512, FLOAT, dropout_p=0.1)),
        (CLEAR, "64 keys", attention(64, FLOAT)),
        (CLEAR, "float64", attention(300, torch.float64)),
        (CLEAR, "unaligned heads", attention(300, FLOAT, width=30))),
    *_row("cuda-cudnn-attention",
        (FLAGGED, "512 keys", attention(512, HALF, CUDNN)),
        (CLEAR, "64 keys", attention(64, HALF, CUDNN))),
    *_row("cuda-rnn", (REMARK, "LSTM", recurrent(torch.nn.LSTM)), (REMARK, "GRU", recurrent(torch.nn.GRU))),
    *_row("cuda-upsample-bilinear",
        (FLAGGED, "bilinear", resize(IMAGE, "bilinear", 2)),
        (FLAGGED, "trilinear", resize(VOLUME, "trilinear", 2)),
        (CLEAR, "halving", resize(IMAGE, "bilinear", 0.5)),
        (CLEAR, "same size", resize(IMAGE, "bilinear", 1))),
    *_row("cuda-upsample-other",
        (FLAGGED, "linear", resize(SIGNAL, "linear", 3)),
        (FLAGGED, "bicubic", resize(IMAGE, "bicubic", 2)),
        (FLAGGED, "antialiased bilinear", resize(IMAGE, "bilinear", 0.5, antialias=True)),
        (FLAGGED, "antialiased bicubic", resize(IMAGE, "bicubic", 0.5, antialias=True)),
        (CLEAR, "bicubic quartering", resize(IMAGE, "bicubic", 0.25))),
    *_row("cuda-grid-sample",
        (FLAGGED, "2-D", warp(IMAGE, 32)),
        (FLAGGED, "3-D", warp(VOLUME, 8)),
        (FLAGGED, "by cuDNN", warp(IMAGE, 32, align_corners=True)),
        (CLEAR, "gradient of the grid", warp(IMAGE, 32, of_grid=True)),
        (CLEAR, "few samples", warp((2, 2, 256, 256), 8))),
    *_row("cuda-adaptive-avg-pool2d",
        (FLAGGED, "32 to 13", layer(F.adaptive_avg_pool2d, IMAGE, 13)),
        (CLEAR, "32 to 8", layer(F.adaptive_avg_pool2d, IMAGE, 8)),
        (CLEAR, "1-D", layer(F.adaptive_avg_pool1d, SIGNAL, 50)),
        (CLEAR, "channels-last",
            layer(lambda x: F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 13), IMAGE))),
    *_row("cuda-adaptive-avg-pool3d",
        (FLAGGED, "16 to 7", layer(F.adaptive_avg_pool3d, VOLUME, 7)),
        (CLEAR, "16 to 8", layer(F.adaptive_avg_pool3d, VOLUME, 8))),
    *_row("cuda-adaptive-max-pool2d",
        (FLAGGED, "32 to 25", layer(F.adaptive_max_pool2d, IMAGE, 25)),
        (CLEAR, "32 to 8", layer(F.adaptive_max_pool2d, IMAGE, 8))),
    *_row("cuda-adaptive-max-pool3d",
        (FLAGGED, "16 to 13", layer(F.adaptive_max_pool3d, VOLUME, 13)),
        (CLEAR, "16 to 8", layer(F.adaptive_max_pool3d, VOLUME, 8))),
    *_row("cuda-avg-pool3d",
        (FLAGGED, "overlapping", layer(F.avg_pool3d, VOLUME, 3, 2)),
        (CLEAR, "stride 1", layer(F.avg_pool3d, VOLUME, 3, 1)),
        (CLEAR, "apart", layer(F.avg_pool3d, VOLUME, 2))),
    *_row("cuda-max-pool3d",
        (FLAGGED, "overlapping", layer(F.max_pool3d, VOLUME, 3, 1)),
        (CLEAR, "apart", layer(F.max_pool3d, VOLUME, 2))),
    *_row("cuda-fractional-max-pool",
        (FLAGGED, "2-D", fractional(F.fractional_max_pool2d, IMAGE, 4, 24)),
        (FLAGGED, "3-D", fractional(F.fractional_max_pool3d, VOLUME, 3, 12)),
        (CLEAR, "apart", fractional(F.fractional_max_pool2d, IMAGE, 2, 8))),
    *(case for device in ("cuda", "cpu") for case in _row(f"{device}-max-unpool",
        (FLAGGED, "repeated indices", unpool(repeated=True)),
        (CLEAR, "distinct indices", unpool(repeated=False)))),
    *_row("cuda-reflection-pad2d",
        (FLAGGED, "both axes", layer(F.pad, IMAGE, [3] * 4, "reflect")),
        (CLEAR, "one axis", layer(F.pad, IMAGE, [3, 3, 0, 0], "reflect"))),
    *_row("cuda-reflection-pad",
        (FLAGGED, "3-D", layer(F.pad, VOLUME, [2] * 6, "reflect")),
        (FLAGGED, "1-D, overlapping", layer(F.pad, SIGNAL, [100, 100], "reflect")),
        (CLEAR, "1-D", layer(F.pad, SIGNAL, [8, 8], "reflect"))),
    *_row("cuda-replication-pad",
        (FLAGGED, "1-D", layer(F.pad, SIGNAL, [40, 40], "replicate")),
        (FLAGGED, "2-D", layer(F.pad, IMAGE, [1] * 4, "replicate")),
        (FLAGGED, "3-D", layer(F.pad, VOLUME, [1] * 6, "replicate")),
        (CLEAR, "1-D by one", layer(F.pad, SIGNAL, [1, 1], "replicate"))),
    *_row("cuda-nll-loss2d",
        (FLAGGED, "batch of 32", pixel_loss(32, 16, 16)),
        (CLEAR, "batch of 2", pixel_loss(2, 16, 16)),
        (CLEAR, "not reduced", pixel_loss(32, 16, 16, reduction="none"))),
    *_row("cuda-ctc-loss",
        (FLAGGED, "long", ctc(256)),
        (CLEAR, "short", ctc(128)),
        (CLEAR, "distinct labels", ctc(256, repeats=False))),
    *_by_index("cuda-index-add", lambda x, i, v: x.index_add_(0, i, v), 8),
    *_row("cuda-index-add",
        (FLAGGED, "index_select", lambda d: d.gradients(lambda x: x.index_select(2, d.index(4, 64)), d.normal(*IMAGE))),
        (REMARK, "16 indices", indexed(lambda x, i, v: x.index_add(0, i, v), 16, 2, 1024)),
        (CLEAR, "pairs", lambda d: (d.normal(4096) * 0).index_add(0, d.distinct(8192) // 2, d.normal(8192)))),
    *_by_index("cuda-scatter-add", lambda x, i, v: x.scatter_add_(0, i, v)),
    *_row("cuda-scatter-add",
        (FLAGGED, "mean", indexed(lambda x, i, v: x.scatter_reduce(0, i, v, "mean"), 8192, 16)),
        (FLAGGED, "gather", lambda d: d.gradients(lambda x: x.gather(1, d.index(8, 16, 512)), d.normal(16, 8))),
        (CLEAR, "equal terms", indexed(lambda x, i, v: x.scatter_add(0, i, v * 0 + 0.1), 8192, 16))),
    *_by_index("cuda-scatter", lambda x, i, v: x.scatter_(0, i, v)),
    *_by_index("cuda-scatter-prod", lambda x, i, v: x.scatter_reduce(0, i, 1 + v / 100, "prod")),
    *_by_index("cuda-index-put", lambda x, i, v: x.index_put_((i,), v), 8),
    *_by_index("cuda-index-copy", lambda x, i, v: x.index_copy_(0, i, v), 8),
    *_by_index("cuda-index-reduce", lambda x, i, v: x.index_reduce_(0, i, v, "mean"), 8),
    *_by_index("cuda-put", lambda x, i, v: x.put_(i, v, accumulate=True)),
    *_row("cuda-put", (FLAGGED, "overwriting", indexed(lambda x, i, v: x.put_(i, v), 8192, 16))),
    *_by_index("cuda-bincount", lambda x, i, v: i.bincount(v)),
    *_row("cuda-embedding",
        (FLAGGED, "small table", embedding(64, 8192)),
        (CLEAR, "few lookups", embedding(64, 3072)),
        (CLEAR, "large table", embedding(600, 32768, 8))),
    *_row("cuda-embedding-bag-max", (FLAGGED, "shared rows", bags("max", 16)), (CLEAR, "own rows", bags("max", None))),
    *_row("cuda-histc",
        (REMARK, "huge bin", lambda d: d.uniform(1 << 16).expand(600, -1).histc(2, 0, 1.1)),
        (CLEAR, "small bins", lambda d: d.uniform(1 << 16).histc(8))),
    *_row("cuda-cumsum",
        (FLAGGED, "one long row", lambda d: d.normal(1 << 20).cumsum(0)),
        (CLEAR, "one short row", lambda d: d.normal(2048).cumsum(0)),
        (CLEAR, "whole numbers", lambda d: d.index(2, 1 << 20).float().cumsum(0))),
    *_row("cuda-cumprod",
        (FLAGGED, "cumprod", lambda d: (1 + d.normal(1 << 20) / 1000).cumprod(0)),
        (FLAGGED, "logcumsumexp", lambda d: d.normal(1 << 20).logcumsumexp(0)),
        (CLEAR, "two rows", lambda d: d.normal(1 << 17).expand(2, -1).logcumsumexp(1))),
    *_row("cuda-multinomial", (REMARK, "long", draws(1 << 20, 1 << 16)), (CLEAR, "short", draws(1000, 1 << 16))),
    *_row("cuda-median",
        (FLAGGED, "ties", lambda d: tuple(d.index(3, 64, 2048).float().median(1))),
        (CLEAR, "no ties", lambda d: tuple(d.distinct(1 << 14).view(8, -1).float().median(1)))),
    *_row("cuda-topk", (REMARK, "ties", lambda d: tuple(d.index(9, 512, 2048).float().topk(64))), needs="cutlass"),
    *_row("cuda-sparse-bmm",
        (REMARK, "sparse", lambda d: sparse(d, 2, 32, 2048).bmm(d.normal(2, 2048, 16))),
        (CLEAR, "dense", lambda d: d.normal(2, 32, 2048).bmm(d.normal(2, 2048, 16)))),
    *_row("cuda-sparse-mm",
        (REMARK, "COO", lambda d: torch.sparse.mm(sparse(d, 32, 4096), d.normal(4096, 16))),
        (REMARK, "CSR", lambda d: sparse(d, 32, 4096).to_sparse_csr() @ d.normal(4096, 16))),
    *_row("cuda-roi-align",
        (FLAGGED, "many boxes", roi("roi_align", 32)),
        (CLEAR, "one box, few samples", roi("roi_align", 1, sampling_ratio=2)), needs="torchvision"),
    *_row("cuda-roi-pool",
        *((FLAGGED, name, roi(name, 32)) for name in ("roi_pool", "ps_roi_align", "ps_roi_pool")),
        (CLEAR, "one box", roi("ps_roi_pool", 1)), needs="torchvision"),
    *_row("cuda-deform-conv",
        (FLAGGED, "gradient of the input", deform(of_input=True)),
        (CLEAR, "gradient of the offsets", deform(of_input=False)), needs="torchvision"),
    *_row("cuda-flash-attn",
        (FLAGGED, "default", flash_attn()),
        (CLEAR, "deterministic", flash_attn(deterministic=True)), needs="flash_attn", on_cpu=False),
    *_by_index("cpu-index-put", lambda x, i, v: x.index_put_((i,), v, accumulate=True), count=200_000),
    *_row("cpu-index-put",
        (FLAGGED, "overwriting", indexed(lambda x, i, v: x.index_put_((i,), v), 200_000, 16)),
        (CLEAR, "small", indexed(lambda x, i, v: x.index_put_((i,), v, accumulate=True), 32_767, 16)),
        (CLEAR, "float64", indexed(lambda x, i, v: x.double().index_put_((i,), v.double(), True), 200_000, 16))),
    *_by_index("cpu-put-accumulate", lambda x, i, v: x.put_(i, v, accumulate=True), count=200_000),
    *_by_index("cpu-put", lambda x, i, v: x.put_(i, v), count=200_000),
    *_by_index("cpu-index-copy", lambda x, i, v: x.index_copy_(0, i, v), count=200_000),
    *_row("cpu-lstsq",
        (FLAGGED if torch.__version__ < "2.14" else CLEAR, "default driver", least_squares(None)),
        (CLEAR, "gelsd", least_squares("gelsd"))),
    *_row("steady-nearest",
        (CLEAR, "nearest", resize(IMAGE, "nearest", 3)),
        (CLEAR, "nearest-exact", resize(VOLUME, "nearest-exact", 2.5))),
    *_row("steady-pool2d",
        (CLEAR, "max", layer(F.max_pool2d, IMAGE, 3, 1)), (CLEAR, "average", layer(F.avg_pool2d, IMAGE, 3, 1, 1))),
    *_row("steady-index", (CLEAR, "x[index]", lambda d: d.gradients(lambda x: x[d.index(16, 8192)], d.normal(16, 8)))),
    *_row("steady-embedding", (CLEAR, "large table", embedding(50_000, 8192, 8)), (CLEAR, "bags", bags("sum", 16))),
    *_row("steady-nll-loss",
        (CLEAR, "2-D", lambda d: d.gradients(lambda x: F.cross_entropy(x, d.index(10, 4096)), d.normal(4096, 10)))),
    *_row("steady-reduction",
        (CLEAR, "sum", layer(torch.sum, (1 << 20,))), (CLEAR, "global pool", layer(F.adaptive_avg_pool2d, IMAGE, 1))),
    *_row("steady-normalization", *(
        (CLEAR, name, lambda d, norm=norm: d.gradients(norm, d.normal(16, 32, 8, 32), d.normal(32), d.normal(32)))
        for name, norm in {
            "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
            "layer": lambda x, w, b: F.layer_norm(x, [32], w, b).softmax(1),
            "group": lambda x, w, b: F.group_norm(x, 4, w, b),
        }.items())),
    *_row("steady-matmul", (CLEAR, "long", lambda d: d.gradients(torch.mm, d.normal(16, 8192), d.normal(8192, 16)))),
    *_row("steady-attention",
        (CLEAR, "math", attention(512, FLOAT, SDPBackend.MATH)),
        (CLEAR, "forward", lambda d: F.scaled_dot_product_attention(*d.normal(3, 1, 4, 512, 64)))),
    *_row("steady-sort", *(
        (CLEAR, name, lambda d, name=name, k=k: tuple(getattr(torch, name)(d.index(9, 16, 4096).float(), k)))
        for name, k in (("sort", 1), ("topk", 100), ("kthvalue", 100)))),
    *_row("steady-cumsum", (CLEAR, "rows", layer(torch.cumsum, (4, 1 << 16), 1))),
    *_row("steady-scatter",
        (CLEAR, "amax", indexed(lambda x, i, v: x.scatter_reduce(0, i, v, "amax"), 8192, 16)),
        (CLEAR, "whole numbers", indexed(lambda x, i, v: x.round().index_add(0, i, (v * 9).round()), 8192, 16))),
    *_row("steady-windows",
        (CLEAR, "unfold", layer(F.unfold, IMAGE, 3)),
        (CLEAR, "Tensor.unfold", layer(Tensor.unfold, SIGNAL, 2, 8, 1)),
        (CLEAR, "pdist", layer(F.pdist, (128, 8))),
        (CLEAR, "cdist", layer(lambda x: torch.cdist(x, x.flip(1), p=1), (128, 8)))),
    *_row("steady-cudnn-ctc", (CLEAR, "int32 targets", ctc(256, concatenated=True)), on_cpu=False),
]
# fmt: on
