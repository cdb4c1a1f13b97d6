"""Measures the device hash on the current CUDA device: `python benchmarks/hash_kernel.py`."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from detaudit.record.values.hashing.device import Hasher

MIB = 1 << 20
SIZES = (1 * MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB, 1024 * MIB)
POOL = 1024 * MIB  # far larger than any L2 cache
REPEATS = 7


def measure() -> dict[str, Any]:
    """The hash's bandwidth at several sizes, against a copy's (bytes read plus written), and its cost to the host."""
    device = torch.device("cuda", torch.cuda.current_device())
    notices: list[str] = []
    started = time.perf_counter()
    hasher = Hasher(device, notices.append)
    start_up = time.perf_counter() - started
    source = torch.empty(POOL + 16, dtype=torch.uint8, device=device).random_(generator=torch.Generator(device))
    target = torch.empty_like(source)
    small = source[:4096]
    return {
        "device": torch.cuda.get_device_name(device),
        "torch": str(torch.__version__),
        "uses_kernel": hasher.uses_kernel,
        "notices": notices,
        "start_up_s": round(start_up, 2),
        "bandwidth": [_bandwidth(hasher, source, target, size, 0) for size in SIZES],
        "misaligned_bandwidth": _bandwidth(hasher, source, target, 256 * MIB, 1),
        "host_us": {
            "submit": _host_us(lambda: hasher.submit(small)),
            **{f"submit_many_{n}": _host_us(lambda n=n: hasher.submit_many([small] * n)) for n in (1, 2, 4, 8)},
            "torch_add_": _host_us(lambda: small.add_(1)),  # the cheapest kind of op, for scale
        },
    }


def _bandwidth(hasher: Hasher, source: torch.Tensor, target: torch.Tensor, size: int, skew: int) -> dict[str, float]:
    # Each call gets another part of the pool, so that none finds its data in cache.
    starts = [index * size % POOL for index in range(64 if size < 256 * MIB else 8)]
    hashed = [source[start + skew : start + skew + size] for start in starts]
    copied = [(target[start : start + size], source[start : start + size]) for start in starts]
    hash_s = _device_seconds(lambda: [hasher.submit(part) for part in hashed], target) / len(starts)
    copy_s = _device_seconds(lambda: [to.copy_(part) for to, part in copied], target) / len(starts)
    return {
        "mib": size // MIB,
        "hash_us": round(hash_s * 1e6, 1),
        "hash_gb_s": round(size / hash_s / 1e9),
        "copy_gb_s": round(2 * size / copy_s / 1e9),
        "share_of_copy": round(copy_s / (2 * hash_s), 3),
    }


def _device_seconds(work: Callable[[], object], ballast: torch.Tensor) -> float:
    times = []
    for _ in range(REPEATS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(8):  # keeps the device busy while the host queues the work, and flushes the cache
            ballast.zero_()
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return float(statistics.median(times))


def _host_us(call: Callable[..., object]) -> float:
    calls = 500  # too few to fill the launch queue, which would make the host wait
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        times.append(time.perf_counter() - started)
    return round(statistics.median(times) / calls * 1e6, 2)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device, and torch finds none.")
    print(json.dumps(measure(), indent=2))


if __name__ == "__main__":
    main()
