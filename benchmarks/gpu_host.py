"""What recording one op costs the host, on a GPU or on the simulated CUDA runtime.

    python benchmarks/gpu_host.py [NET...]
    CUDASIM_LATE=1 tests/cudasim/run python benchmarks/gpu_host.py [NET...]

Each figure is what a training step adds to the same step under a dispatch mode that does nothing, divided by the
number of recorded ops. The time inside torch's kernels is left out, and so is the wait for the device. Writing the
trace is counted. Times are those of the fastest step, so they leave out full collections of garbage.

The simulated runtime must run its work late, or the time of the hash kernel would count as ours.
"""

import argparse
import contextlib
import ctypes
import functools
import time
from collections import Counter
from unittest import mock

import nets
import overhead
import torch

from detaudit.record import internals
from detaudit.record.watch import dispatch
from detaudit.record.watch.ops import Ops

# The host's work does not depend on the size of a tensor, and the simulated runtime computes on the CPU.
NETS = ("transformer", "narrow_resnet", "narrow_gpt2")
STEPS_A_TURN = 3
_runtime = ctypes.CDLL(None)
IS_SIMULATED = hasattr(_runtime, "cudasim_launches")
_kernel = internals.kernel


class KernelClock:
    """Adds up the time that the program's ops spend below the dispatch mode."""

    def __init__(self):
        self.seconds = 0.0

    @functools.cache  # noqa: B019
    def kernel(self, func):
        call = _kernel(func)

        def timed(*args, **kwargs):
            started = time.perf_counter()
            result = call(*args, **kwargs)
            self.seconds += time.perf_counter() - started
            return result

        return timed


class IdleMode(internals.Mode):
    def __init__(self, clock):
        super().__init__()
        self._clock = clock
        self._kernels = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if id(func) not in self._kernels:
            self._kernels[id(func)] = self._clock.kernel(func)
        return self._kernels[id(func)](*args, **kwargs or {})


@contextlib.contextmanager
def counting():
    """Yield a counter that gets the launches, allocations and waits of the block."""
    counts = Counter()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    if IS_SIMULATED:
        counts.subtract(launches=_runtime.cudasim_launches(), waits=_runtime.cudasim_waits())
        yield counts
        counts.update(launches=_runtime.cudasim_launches(), waits=_runtime.cudasim_waits())
    else:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield counts
        for row in profile.key_averages():
            if "LaunchKernel" in row.key or row.key in ("cudaMemcpyAsync", "cudaMemsetAsync"):
                counts["launches"] += row.count
            elif "Synchronize" in row.key:
                counts["waits"] += row.count
    counts["allocations"] = torch.cuda.memory_stats()["allocation.all.allocated"] - allocations


def measure(net, turns=9, autocast=False):
    """Return the figures for each recorded op of this net."""
    torch.manual_seed(0)
    model, x = (part.cuda() for part in getattr(nets, net)())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    clock = KernelClock()

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(x).square().mean()
        loss.backward()
        optimizer.step()

    def host_seconds(work):
        torch.cuda.synchronize()
        started = time.perf_counter() - clock.seconds
        work()
        return time.perf_counter() - clock.seconds - started

    def seconds_a_step(finish):
        steps = [host_seconds(step) for _ in range(STEPS_A_TURN)]
        return min(steps) + host_seconds(finish) / STEPS_A_TURN

    @contextlib.contextmanager
    def idle(model):
        with IdleMode(clock):
            yield lambda: None

    step()
    recording = overhead.OURS["ops"]
    variants = {"idle": idle, "ours": recording}
    seconds = {name: [] for name in variants}
    counts = {}
    with mock.patch.object(internals, "kernel", clock.kernel), mock.patch.dict(dispatch._SIGNATURES, clear=True):
        for name, variant in variants.items():
            with variant(model) as finish:
                for _ in range(2):
                    with counting() as counts[name]:
                        for _ in range(STEPS_A_TURN):
                            step()
                        finish()
        with mock.patch.object(Ops, "compute", autospec=True, side_effect=Ops.compute) as compute, recording(model):
            step()
        for _ in range(turns):
            for name, variant in variants.items():
                with variant(model) as finish:
                    # The first time also looks up each line of code, and writes the sites.
                    _, later = [seconds_a_step(finish) for _ in range(2)]
                    seconds[name].append(later)
    ops = compute.call_count
    idle_us, recorded_us = (1e6 * min(seconds[name]) / ops for name in variants)
    row = {"net": net, "autocast": autocast, "simulated": IS_SIMULATED, "ops a step": ops}
    row["idle mode us"] = round(idle_us, 1)
    row["our us"] = round(recorded_us - idle_us, 1)
    for key in ("launches", "allocations", "waits"):
        row[key] = round((counts["ours"][key] - counts["idle"][key]) / (STEPS_A_TURN * ops), 4)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nets", nargs="*", default=NETS)
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    for net in options.nets:
        for autocast in (False, True):
            print(measure(net, options.turns, autocast), flush=True)


if __name__ == "__main__":
    main()
