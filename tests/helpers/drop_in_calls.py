"""Calls to compare the drop-ins with torch on, and a watch on the ops that they dispatch."""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

AVERAGES = [f"adaptive_avg_pool{axes}d" for axes in (1, 2, 3)]
MAXIMA = [f"adaptive_max_pool{axes}d" for axes in (1, 2, 3)]
LOSSES = ["cross_entropy", "nll_loss"]
NAMES = ["interpolate", "grid_sample", "pad", *AVERAGES, *MAXIMA, *LOSSES]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass
class Call:
    name: str
    tensors: list
    options: dict = field(default_factory=dict)

    def __repr__(self):
        return f"{self.name}({[(list(t.shape), t.stride()) for t in self.tensors]}, {self.options})"

    def to(self, device, dtype):
        def moved(value):
            if not isinstance(value, torch.Tensor):
                return value
            return value.to(device, dtype if value.is_floating_point() else value.dtype)

        return Call(self.name, [moved(t) for t in self.tensors], {k: moved(v) for k, v in self.options.items()})

    def leaves(self):
        return [t.detach().requires_grad_(t.is_floating_point()) for t in self.tensors]

    def function(self, module):
        def call(*tensors):
            result = getattr(module, self.name)(*tensors, **self.options)
            return result[0] if isinstance(result, tuple) else result

        return call

    def run(self, module, *, poison=False, create_graph=False):
        """Outputs, and gradients for a seeded random output gradient."""
        leaves = self.leaves()
        result = getattr(module, self.name)(*leaves, **self.options)
        outputs = list(result) if isinstance(result, tuple) else [result]
        grad = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(outputs[0])
        if poison:
            grad.view(-1)[grad.numel() // 3] = math.nan
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        return outputs, torch.autograd.grad(outputs[0], wanted, grad, create_graph=create_graph)


def draw(name, seed, largest=12):
    """A random valid call, in float64 on the CPU."""
    rng, generator = random.Random(f"{name}{seed}"), torch.Generator().manual_seed(seed)
    axes = int(name[-2]) if "pool" in name else rng.choice([2, 2, 3] if name == "grid_sample" else [1, 2, 2, 3])
    sizes = [rng.randint(1, largest) for _ in range(axes)]
    channels = rng.randint(1, 3)
    if largest > 8 and rng.random() < 0.4:  # Long rows take another path than short ones.
        sizes[-1], channels = rng.choice([(rng.randint(33, 70), channels), (sizes[-1], 33)])

    def new_sizes():
        return [rng.choice([size, *(rng.randint(1, n) for n in (3, largest, 2 * size))]) for size in sizes]

    def randn(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    input = randn(rng.randint(1, 2), channels, *sizes)
    layout = rng.choice(["contiguous", "channels last", "transposed"])
    if layout != "contiguous":
        axis = 1 if layout == "channels last" else 2
        input = input.movedim(axis, -1).contiguous().movedim(-1, axis)

    if name == "interpolate":
        modes = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][axes - 1]
        options = {"mode": rng.choice([*modes * 5, "area", "nearest", "nearest-exact"])}
        if options["mode"] in modes:
            options |= {"align_corners": rng.choice([None, False, True]), "antialias": axes == 2 and rng.random() < 0.4}
        if rng.random() < 0.5:
            return Call(name, [input], options | {"size": rng.choice([new_sizes(), rng.randint(1, largest)])})
        scales = [rng.choice([1.0, 1.05, 2.0, rng.uniform(1.001 / size, 2.5)]) for size in sizes]
        scale = rng.choice([scales, max(scales)])
        # Where a scale other than 1 leaves a size as it is, torch's own gradient can be wrong.
        pairs = zip(sizes, scales if scale is scales else [scale] * axes, strict=True)
        idle = any(factor != 1 and int(size * factor) == size for size, factor in pairs)
        suspect = options["mode"] in ("bicubic", "nearest", "nearest-exact") or options.get("antialias", False)
        recompute = rng.random() < 0.3 or (idle and suspect)
        return Call(name, [input], options | {"scale_factor": scale, "recompute_scale_factor": recompute})
    if name == "grid_sample":
        grid = randn(len(input), *(rng.randint(1, largest) for _ in sizes), axes) * rng.choice([0.5, 1, 4])
        options = {
            "mode": rng.choice(["bilinear", "nearest", "bicubic" if axes == 2 else "bilinear"]),
            "padding_mode": rng.choice(["zeros", "border", "reflection"]),
            "align_corners": rng.random() < 0.5,
        }
        return Call(name, [input, grid], options)
    if name in LOSSES:
        ignored = rng.choice([-100, 255, channels - 1 or -1])
        target = torch.randint(channels, (len(input), *sizes), generator=generator)
        target.view(-1)[1::3] = ignored
        target.view(-1)[0] = 0
        options = {"reduction": rng.choice(["mean", "mean", "sum", "none"])}
        options["weight"] = rng.choice([None, randn(channels).abs() + 0.5])
        if name == "cross_entropy":
            options["label_smoothing"] = rng.choice([0.0, 0.2])
            if rng.random() < 0.2:
                return Call(name, [input, randn(*input.shape).softmax(1)], options)
        return Call(name, [input.contiguous(), target], options | {"ignore_index": ignored})
    if rng.random() < 0.25:
        input = input[0]
    if name == "pad":
        mode = rng.choice(["reflect", "replicate"] * 4 + ["constant"])
        limits = [(-((size - 1) // 2), size - 1 if mode == "reflect" else 4) for size in reversed(sizes)]
        crops = rng.random() < 0.3
        widths = [rng.randint(low * crops, high) for low, high in limits for _ in range(2)]
        return Call(name, [input], {"pad": widths, "mode": mode})
    listed = [None if axes > 1 and rng.random() < 0.15 else size for size in new_sizes()]
    options = {"output_size": rng.choice([listed, listed, rng.randint(1, largest)])}
    return Call(name, [input], options | ({"return_indices": rng.random() < 0.5} if name in MAXIMA else {}))


def drawn(name, count, device, dtype=torch.float64, largest=12):
    count *= 6 if name in ("interpolate", "grid_sample", "pad") else 1
    return [draw(name, seed, largest).to(device, dtype) for seed in range(count)]


def close(actual, expected, call, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        scale = max(1, theirs.detach().nan_to_num().abs().max().item()) if theirs.numel() else 1
        assert_close(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True, msg=lambda m: f"{call}\n{m}")


def crowded_calls():
    """Calls above the CPU's thresholds for threading, in which many terms meet in each element."""
    generator = torch.Generator().manual_seed(0)
    signal, image, volume = (
        torch.randn(shape, generator=generator) for shape in [(4, 8, 1100), (4, 8, 33, 35), (4, 8, 11, 11, 11)]
    )
    flat, deep = (torch.randn(shape, generator=generator) for shape in [(4, 48, 48, 2), (4, 12, 12, 12, 3)])
    labels = torch.randint(8, (128, 17, 17), generator=generator)
    scores = torch.randn(128, 8, 17, 17, generator=generator)
    aligned = {"align_corners": True}
    return {
        "linear": Call("interpolate", [signal], {"scale_factor": 3.3, "mode": "linear"}),
        "bilinear": Call("interpolate", [image], {"scale_factor": 2, "mode": "bilinear"}),
        "bicubic": Call("interpolate", [image], {"scale_factor": 2, "mode": "bicubic", **aligned}),
        "trilinear": Call("interpolate", [volume], {"scale_factor": 2, "mode": "trilinear"}),
        "antialias": Call("interpolate", [image], {"size": 20, "mode": "bicubic", "antialias": True}),
        "area": Call("interpolate", [image], {"size": 50, "mode": "area"}),
        "grid 2d": Call("grid_sample", [image, flat], aligned),
        "grid border": Call("grid_sample", [image, flat * 3], {"padding_mode": "border", **aligned}),
        "grid wide": Call("grid_sample", [image.repeat(1, 3, 1, 1), flat], {"padding_mode": "border", **aligned}),
        "grid bicubic": Call("grid_sample", [image, flat], {"mode": "bicubic", **aligned}),
        "grid nearest": Call("grid_sample", [image, flat / 4], {"mode": "nearest", **aligned}),
        "grid 3d": Call("grid_sample", [volume, deep], {"padding_mode": "reflection", **aligned}),
        "average 1d": Call("adaptive_avg_pool1d", [signal], {"output_size": 4001}),
        "average 2d": Call("adaptive_avg_pool2d", [image], {"output_size": 50}),
        "average 3d": Call("adaptive_avg_pool3d", [volume], {"output_size": 15}),
        "max 1d": Call("adaptive_max_pool1d", [signal], {"output_size": 4001}),
        "max 2d": Call("adaptive_max_pool2d", [image], {"output_size": 50}),
        "max 3d": Call("adaptive_max_pool3d", [volume], {"output_size": 15}),
        "reflect 1d": Call("pad", [signal], {"pad": (1000, 1000), "mode": "reflect"}),
        "reflect 2d": Call("pad", [image], {"pad": (20,) * 4, "mode": "reflect"}),
        "replicate 2d": Call("pad", [image], {"pad": (20,) * 4, "mode": "replicate"}),
        "replicate 3d": Call("pad", [volume], {"pad": (3,) * 6, "mode": "replicate"}),
        "cross entropy": Call("cross_entropy", [scores, labels], {"label_smoothing": 0.1}),
        "nll": Call("nll_loss", [scores, labels], {"weight": torch.rand(8, generator=generator)}),
    }


CROWDED = crowded_calls()


class Ops(TorchDispatchMode):
    """Notes every op, and those that could race on CUDA or on a CPU with the arguments given."""

    def __init__(self):
        super().__init__()
        self.seen, self.racy = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__.strip("_")
        self.seen.append(name)
        if name in ("scatter", "scatter_add"):
            racy = (args[2].movedim(args[1], -1).sort().values.diff() == 0).any()
        elif name in ("grid_sampler_2d_backward", "grid_sampler_3d_backward"):
            racy = args[-1][0]
        elif name == "cumsum":
            racy = args[0].is_floating_point()
        elif name == "nll_loss2d_forward":
            racy = args[3] != 0
        elif name.endswith("_backward"):
            racy = any(word in name for word in ("upsample", "adaptive", "pad", "embedding", "grid_sampler"))
        else:
            racy = name.startswith(("index_add", "index_put", "index_copy", "put", "scatter_reduce"))
        if racy:
            self.racy.add(name)
        return func(*args, **(kwargs or {}))
