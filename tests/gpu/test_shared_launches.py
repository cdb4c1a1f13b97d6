"""When a device's op has its inputs hashed with its outputs. Each case has a write that no dispatcher sees."""

import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from detaudit.record import internals
from detaudit.record.values.hashing.device import Hasher
from detaudit.record.watch.ops import Ops
from detaudit.trace.plan import Depth, Plan, Run
from detaudit.trace.reader import open_run
from detaudit.workloads.child.worker import record

pytestmark = [pytest.mark.gpu, pytest.mark.late]
aten = torch.ops.aten


def write_unseen(tensor):
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        tensor.add_(1)


class WritesInside(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is aten.neg.default:
            write_unseen(args[0])
        return result


@contextmanager
def idle_thread():
    done = threading.Event()
    started = threading.Event()
    thread = threading.Thread(target=lambda: (started.set(), done.wait()))
    thread.start()
    started.wait()
    yield
    done.set()
    thread.join()


def between_ops(x):
    write_unseen(x)
    y = x.neg()
    write_unseen(x)
    write_unseen(y)
    return x + y


def in_a_hook(x):
    y = x.requires_grad_().exp()
    y.register_hook(write_unseen)
    torch.autograd.grad((y * y).sum(), x)


def in_place(x):
    x.neg_()
    write_unseen(x)
    x.neg_()


def cast(x):
    y = x.half()
    write_unseen(x)
    y.to(x.device, torch.float32).cpu()


def undeclared(x):
    mean, variance = x.sum(0), x.prod(0)
    write_unseen(mean)
    torch.batch_norm(x, None, None, mean, variance, True, 0.5, 1e-5, False)


def beside_a_thread(x):
    with idle_thread():
        between_ops(x)


def beside_a_stream(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        between_ops(x)
    torch.cuda.synchronize()


def in_another_mode(x):
    with WritesInside():
        x.neg()
        x.neg()


def over_another_mode(x):
    internals.add_mode(mode := WritesInside())
    x.neg()
    x.neg()
    internals.remove_mode(mode)


CASES = {
    between_ops: 2,  # how many of its ops take one launch, not two
    in_a_hook: 7,
    in_place: 0,
    cast: 2,
    undeclared: 2,
    beside_a_thread: 0,
    beside_a_stream: 0,
    in_another_mode: 2,  # the recorder is under it, so it writes between ops
    over_another_mode: 0,
}


def recorded(case):
    """The events, less the names of storages, and how often the hasher was called."""
    x = torch.arange(6.0).view(3, 2).cuda()
    submit = mock.patch.object(Hasher, "launch", autospec=True, side_effect=Hasher.launch)
    with tempfile.TemporaryDirectory() as folder, submit as calls:
        record(Run(plan=Plan(depth=Depth.OPS), number=1, folder=folder, store=folder), lambda _: case(x))
        (trace,) = open_run(Path(folder)).values()
        events = [
            [event.site.op, *([[value[0], *value[2:]] for value in each] for each in (event.inputs, event.outputs))]
            for event in trace.events()
        ]
    return events, calls.call_count


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_the_trace_is_as_if_inputs_were_hashed_first(case):
    events, launches = recorded(case)
    with mock.patch.object(Ops, "_inputs_will_stay", return_value=False):
        events_apart, launches_apart = recorded(case)
    assert events and events == events_apart
    assert launches_apart - launches == CASES[case]


def test_a_write_right_after_an_op_shows_at_the_next_use():
    events, _ = recorded(between_ops)
    (_, (x,), (y,)), (_, (x_again, y_again), _) = events
    assert x != x_again and y != y_again
