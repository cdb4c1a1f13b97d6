"""What recording costs a training step on a GPU, beside the least that a recorder in Python could cost.

    python benchmarks/gpu_steps.py [--tiny] [JOB...]

Each figure is the median ratio to the plain step of the same turn, up to the moment when the device is done and the
trace is written. The floor for ops is a dispatch mode that only hashes what each op makes. The floor for steps only
hashes the parameters and gradients. With --tiny the nets are small enough for the simulated runtime, where the figures
say nothing of a GPU.
"""

import argparse
import contextlib
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import gpu_host
import nets
import overhead
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from detaudit.record.internals import Mode
from detaudit.record.signatures import tensors_in
from detaudit.record.values.hashing.device import Hasher

GOALS = {"steps": 1.02, "ops": 1.8}
STEPS_A_TURN = 4


class Job(NamedTuple):
    full_size: Callable
    tiny: Callable
    autocast: bool


JOBS = {
    "resnet50": Job(nets.resnet50, nets.narrow_resnet, autocast=False),
    "gpt2": Job(functools.partial(nets.gpt2, batch=16, length=1024), nets.narrow_gpt2, autocast=True),
}


class OnlyHashing(Mode):
    """Hashes tensors, and keeps no more of that than is needed to wait for the last hash."""

    def __init__(self):
        super().__init__()
        self._hasher = Hasher(torch.device("cuda"), print)
        self._latest = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.submit(tensors_in([result]))
        return result

    def submit(self, tensors):
        dense = [tensor for tensor in tensors if tensor.is_cuda and tensor.numel() and tensor.is_contiguous()]
        if dense:
            self._latest = self._hasher.submit_many(dense)

    def fetch(self):
        self._latest[-1].value()


@contextlib.contextmanager
def hashing_outputs(model):
    with OnlyHashing() as hashing:
        yield hashing.fetch


@contextlib.contextmanager
def hashing_results(model):
    hashing = OnlyHashing()
    parameters = list(model.parameters())

    def after_update(*_):
        hashing.submit(parameters + [parameter.grad for parameter in parameters])

    with register_optimizer_step_post_hook(after_update):
        yield hashing.fetch


VARIANTS = {
    **overhead.OURS,
    "only hashing results": hashing_results,
    "idle mode": overhead.empty_mode,
    "only hashing outputs": hashing_outputs,
}


def measure(name, turns=3, tiny=False):
    """Return the plain step's milliseconds, each variant's ratio to it, and the launches that recording adds."""
    job = JOBS[name]
    torch.manual_seed(0)
    model, x = (part.cuda() for part in (job.tiny if tiny else job.full_size)())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def timed(steps, finish):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=job.autocast):
                scores = model(x).flatten(0, -2)
                targets = torch.zeros(len(scores), dtype=torch.int64, device="cuda")
                loss = torch.nn.functional.cross_entropy(scores, targets)
            loss.backward()
            optimizer.step()
        finish()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    timed(2, lambda: None)
    seconds = {key: [] for key in VARIANTS}
    for _ in range(turns):
        for key, variant in VARIANTS.items():
            with variant(model) as finish:
                _, later = [timed(steps, finish) for steps in (overhead.FIRST_STEPS, STEPS_A_TURN)]
                seconds[key].append(later)
    ratios = overhead.ratios_to_plain(seconds)
    # Counting uses torch's profiler, which may leave later steps slower. So it comes last.
    launches = {}
    for key, variant in overhead.OURS.items():
        with variant(model) as finish:
            for _ in range(overhead.FIRST_STEPS + 1):
                with gpu_host.counting() as counts:
                    timed(1, finish)
        launches[key] = counts["launches"]
    plain_launches = launches.pop("plain")
    return {
        "job": name,
        "simulated": gpu_host.IS_SIMULATED,
        **ratios,
        "goals missed": {key: goal for key, goal in GOALS.items() if ratios[key] > goal},
        "plain launches": plain_launches,
        "added launches": {key: count - plain_launches for key, count in launches.items()},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    for name in options.jobs:
        print(measure(name, options.turns, options.tiny), flush=True)


if __name__ == "__main__":
    main()
