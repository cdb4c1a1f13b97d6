"""What recording costs: one forward and backward pass, as a ratio to the plain one measured beside it.

python benchmarks/overhead.py [--device cuda] [--train] [NET...]

With --train, each pass is followed by an update with SGD. The nets are those of `nets.py`, such as `gpt2`.
"""

import argparse
import contextlib
import statistics
import tempfile
import time

import nets
import torch

from detaudit.record.internals import Mode
from detaudit.record.process.process import Process
from detaudit.record.recorder import Recorder
from detaudit.trace.plan import Depth, Plan, RecordRun, Run, Setup, WorkloadKind

SECONDS_A_TURN = 0.15
# These steps of a recording are not timed, since they look up each line of code and check for NaN. They must be called
# from the same line as the others, or the code would count as new again.
FIRST_STEPS = 2


@contextlib.contextmanager
def plain(model):
    yield lambda: None


def recording(depth):
    @contextlib.contextmanager
    def variant(model):
        with tempfile.TemporaryDirectory() as folder:
            process = Process(Run(plan=Plan(depth=depth), number=1, folder=folder, store=folder))
            with process.undo:
                process.start()
                recorder = Recorder(process)
                recorder.install(process.undo)
                recorder.watch(model, (), {})
                yield process.log.writer.flush  # so that fetching and writing the trace are counted
                process.finish()

    return variant


@contextlib.contextmanager
def recording_steps(model):
    """As `detaudit record --depth steps` has it, well into a job."""
    plan = Plan(setup=Setup(workload=WorkloadKind.SCRIPT), kind=RecordRun(), depth=Depth.STEPS)
    with tempfile.TemporaryDirectory() as folder:
        process = Process(Run(plan=plan, folder=folder, store=folder))
        with process.undo:
            process.start()
            Recorder(process).install(process.undo)
            process.log.set_step(1025)
            yield process.log.writer.flush
            process.finish()


@contextlib.contextmanager
def cloning_hooks(model):
    copies = []

    def keep(module, inputs, output):
        for tensor in output if isinstance(output, tuple) else [output]:
            if isinstance(tensor, torch.Tensor):
                copies.append(tensor.detach().clone())
                tensor.register_hook(lambda gradient: copies.append(gradient.clone()))

    handles = [model.register_forward_pre_hook(lambda *_: copies.clear())]
    handles += [module.register_forward_hook(keep) for module in model.modules()]
    yield lambda: None
    for handle in handles:
        handle.remove()


class EmptyMode(Mode):
    """What it costs to see each op in Python, and do nothing."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def empty_mode(model):
    with EmptyMode():
        yield lambda: None


@contextlib.contextmanager
def debug_mode(model):
    from torch.utils._debug_mode import DebugMode

    with DebugMode(record_nn_module=True, record_stack_trace=True), DebugMode.log_tensor_hashes(hash_inputs=True):
        yield lambda: None


OURS = {"plain": plain, "steps": recording_steps, "layers": recording(Depth.LAYERS), "ops": recording(Depth.OPS)}
OTHERS = {"empty mode": empty_mode, "cloning hooks": cloning_hooks, "DebugMode": debug_mode}


def measure(net, device="cpu", turns=9, variants=OURS, train=False):
    """The plain step's milliseconds, and each variant's median ratio to the plain step of the same turn."""
    torch.manual_seed(0)
    model, x = (part.to(device) for part in getattr(nets, net)())
    clock = time.process_time if device == "cpu" else time.perf_counter

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3) if train else None

    def timed(steps, finish):
        started = clock()
        for _ in range(steps):
            model.zero_grad()
            model(x).square().mean().backward()
            if optimizer:
                optimizer.step()
        finish()
        if device != "cpu":
            torch.accelerator.synchronize()
        return (clock() - started) / steps

    timed(2, lambda: None)
    steps = max(1 if device == "cpu" else 5, round(SECONDS_A_TURN / timed(1, lambda: None)))
    seconds = {name: [] for name in variants}
    for _ in range(turns):
        for name, variant in variants.items():
            with variant(model) as finish:
                counts = FIRST_STEPS, min(steps, 3) if name == "DebugMode" else steps
                _, later = [timed(count, finish) for count in counts]
                seconds[name].append(later)
    return ratios_to_plain(seconds)


def ratios_to_plain(seconds):
    """`seconds` has each variant's time in each turn."""
    base = seconds.pop("plain")
    ratios = {
        name: statistics.median(t / b for t, b in zip(times, base, strict=True)) for name, times in seconds.items()
    }
    return {"plain ms": round(1000 * statistics.median(base), 2), **{name: round(r, 3) for name, r in ratios.items()}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=["conv", "resnet18", "transformer"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--only-ours", action="store_true")
    parser.add_argument("--train", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for net in options.nets:
        variants = OURS if options.only_ours else OURS | OTHERS
        print(net, measure(net, options.device, options.turns, variants, options.train), flush=True)


if __name__ == "__main__":
    main()
