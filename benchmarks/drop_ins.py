"""Time and memory of each drop-in, forward plus backward, as ratios to the torch op that it replaces.

python benchmarks/drop_ins.py [--device cuda] [--json FILE] [WORD ...]
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from detaudit import fixes


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    """For a CPU. An accelerator gets a batch `BATCH_FACTOR` times as large, to have work for all of it."""
    options: dict[str, Any] = field(default_factory=dict)
    channels_last: bool = False


BATCH_FACTOR = 16
IMAGE, FEATURES, VOLUME, SIGNAL = (2, 3, 256, 256), (2, 64, 64, 64), (1, 16, 32, 32, 32), (2, 64, 4096)
CASES = (
    Case("interpolate", SIGNAL, {"scale_factor": 2, "mode": "linear"}),
    Case("interpolate", FEATURES, {"scale_factor": 2, "mode": "bilinear"}),
    Case("interpolate", FEATURES, {"scale_factor": 2, "mode": "bilinear"}, channels_last=True),
    Case("interpolate", IMAGE, {"scale_factor": 2, "mode": "bilinear"}),
    Case("interpolate", FEATURES, {"scale_factor": 2, "mode": "bicubic"}),
    Case("interpolate", VOLUME, {"scale_factor": 2, "mode": "trilinear"}),
    Case("interpolate", IMAGE, {"size": 100, "mode": "bilinear", "antialias": True}),
    Case("interpolate", IMAGE, {"size": 100, "mode": "area"}),
    Case("grid_sample", FEATURES),
    Case("grid_sample", FEATURES, {"padding_mode": "border"}),
    Case("grid_sample", FEATURES, {"mode": "bicubic"}),
    Case("grid_sample", FEATURES, {"mode": "nearest"}),
    Case("grid_sample", IMAGE),
    Case("grid_sample", VOLUME),
    Case("adaptive_avg_pool1d", SIGNAL, {"output_size": 100}),
    Case("adaptive_avg_pool2d", FEATURES, {"output_size": 7}),
    Case("adaptive_avg_pool3d", VOLUME, {"output_size": 7}),
    Case("adaptive_max_pool1d", SIGNAL, {"output_size": 100}),
    Case("adaptive_max_pool2d", FEATURES, {"output_size": 7}),
    Case("adaptive_max_pool3d", VOLUME, {"output_size": 7}),
    Case("pad", SIGNAL, {"pad": (3, 3), "mode": "reflect"}),
    Case("pad", FEATURES, {"pad": (1, 1, 1, 1), "mode": "reflect"}),
    Case("pad", FEATURES, {"pad": (3, 3, 3, 3), "mode": "replicate"}),
    Case("pad", VOLUME, {"pad": (1,) * 6, "mode": "replicate"}),
    Case("cross_entropy", (2, 21, 128, 128)),
    Case("nll_loss", (2, 21, 128, 128)),
)

Step = Callable[[], object]


def steps(case: Case, shape: tuple[int, ...], device: torch.device) -> Iterator[Step]:
    """One forward and backward pass of torch's op, then one of the drop-in, on the same tensors."""
    generator = torch.Generator(device).manual_seed(0)
    input = torch.randn(shape, generator=generator, device=device)
    if case.channels_last:
        input = input.contiguous(memory_format=torch.channels_last)
    args, options = [input.requires_grad_()], dict(case.options)
    if case.name == "grid_sample":
        # A warp: each point moves by a pixel or two, and some leave the image.
        axes = len(shape) - 2
        identity = torch.eye(axes, axes + 1, device=device).expand(shape[0], -1, -1)
        grid = F.affine_grid(identity, list(shape), align_corners=False)
        args.append(
            (grid + torch.randn(grid.shape, generator=generator, device=device) * 3 / shape[-1]).requires_grad_()
        )
        options["align_corners"] = False
    elif case.name in ("cross_entropy", "nll_loss"):
        args.append(torch.randint(shape[1], (shape[0], *shape[2:]), generator=generator, device=device))
    grad = torch.empty_like(getattr(F, case.name)(*args, **options)).normal_(generator=generator)
    wanted = [arg for arg in args if arg.requires_grad]
    for module in (F, fixes):
        yield lambda op=getattr(module, case.name): torch.autograd.grad(op(*args, **options), wanted, grad)  # noqa: B008


def seconds(step: Step, device: torch.device) -> float:
    if device.type == "cpu":
        start = time.process_time()
        step()
        return time.process_time() - start
    calls = 10
    torch.accelerator.synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / calls


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that torch's allocator held during a step, beyond what it held before."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        step()
        return torch.accelerator.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def measure(device: str | torch.device = "cpu", cases: Sequence[Case] = CASES, rounds: int = 9) -> list[dict[str, Any]]:
    """One row for each case. The two ops take turns, and times are medians; a CPU runs one thread."""
    device = torch.device(device)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return [_row(case, device, rounds) for case in cases]
    finally:
        torch.set_num_threads(threads)


def _row(case: Case, device: torch.device, rounds: int) -> dict[str, Any]:
    shape = case.shape if device.type == "cpu" else (case.shape[0] * BATCH_FACTOR, *case.shape[1:])
    pair = list(steps(case, shape, device))
    times = [[seconds(step, device) for step in pair] for _ in range(rounds + 2)][2:]
    theirs, ours = (statistics.median(column) for column in zip(*times, strict=True))
    their_bytes, our_bytes = (peak_bytes(step, device) for step in pair)
    options = [f"{key}={value}" for key, value in case.options.items()] + ["channels_last"] * case.channels_last
    return {
        "name": case.name,
        "options": ", ".join(options),
        "shape": "x".join(map(str, shape)),
        "torch_ms": theirs * 1e3,
        "drop_in_ms": ours * 1e3,
        "time_ratio": ours / theirs,
        "torch_bytes": their_bytes,
        "drop_in_bytes": our_bytes,
        "memory_ratio": our_bytes / their_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="measure only the drop-ins whose names hold one of these")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args = parser.parse_args()
    cases = [case for case in CASES if not args.words or any(word in case.name for word in args.words)]
    if not cases:
        parser.error(f"no drop-in's name holds {' or '.join(args.words)}")
    rows = measure(args.device, cases)
    print(f"torch {torch.__version__}, {args.device}\n")
    print("| Drop-in | Options | Input | torch, ms | Drop-in, ms | Time | Memory |\n|---|---|---|---|---|---|---|")
    for row in rows:
        print(
            "| `{name}` | {options} | {shape} | {torch_ms:.2f} | {drop_in_ms:.2f} "
            "| {time_ratio:.2f} | {memory_ratio:.2f} |".format(**row)
        )
    if args.json:
        args.json.write_text(json.dumps({"schema_version": 1, "torch": torch.__version__, "rows": rows}, indent=2))


if __name__ == "__main__":
    main()
