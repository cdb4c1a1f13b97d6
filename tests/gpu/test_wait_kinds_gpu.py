"""Each way of waiting, beside a twin that lacks the wait. One recorded run shows which waits are found missing."""

import warnings

import pytest
import torch

from detaudit.trace.notes import MissingWait
from detaudit.trace.plan import Depth, Plan, Run
from detaudit.trace.reader import open_run
from detaudit.workloads.child.worker import record

pytestmark = [pytest.mark.gpu, pytest.mark.late]
TWO = pytest.mark.gpu(count=2)
cuda = torch.cuda


def missing(folder, work):
    """The ops that lack a wait, each with the earlier op and the advice."""
    run = Run(plan=Plan(depth=Depth.OPS), folder=str(folder), store=str(folder))
    cuda.init()
    record(run, lambda recorder: work())
    for index in range(cuda.device_count()):
        cuda.synchronize(index)
    (trace,) = open_run(folder).values()
    list(trace.events())
    return [(note.site.op, note.earlier.op, note.wait) for note in trace.notes.of(MissingWait)]


def recorded(kind, stream):
    event = kind()
    event.record(stream)
    return event


def until_done(asked):
    while not asked.query():
        pass


def generic(stream):
    return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)


# Each takes the stream to wait for.
HOST_WAITS = {
    "device": lambda side: cuda.synchronize(),
    "accelerator": lambda side: torch.accelerator.synchronize(),
    "stream": lambda side: side.synchronize(),
    "generic stream": lambda side: generic(side).synchronize(),
    "event": lambda side: recorded(cuda.Event, side).synchronize(),
    "generic event": lambda side: recorded(torch.Event, generic(side)).synchronize(),
    "polled stream": until_done,
    "polled generic stream": lambda side: until_done(generic(side)),
    "polled event": lambda side: until_done(side.record_event()),
    "polled generic event": lambda side: until_done(generic(side).record_event()),
}
STREAM_WAITS = {
    "wait_stream": lambda side: cuda.current_stream().wait_stream(side),
    "generic wait_stream": lambda side: torch.accelerator.current_stream().wait_stream(generic(side)),
    "wait_event": lambda side: cuda.current_stream().wait_event(side.record_event()),
    "generic wait_event": lambda side: torch.accelerator.current_stream().wait_event(generic(side).record_event()),
    "event's wait": lambda side: side.record_event().wait(),
    "generic event's wait": lambda side: recorded(torch.Event, generic(side)).wait(),
}
WAITS = HOST_WAITS | STREAM_WAITS


@pytest.mark.parametrize("awaited", ["writer", "another"])
@pytest.mark.parametrize("name", WAITS)
def test_a_wait_covers_the_stream_that_it_is_for(tmp_path, name, awaited):
    def work():
        streams = {"writer": cuda.Stream(), "another": cuda.Stream()}
        with streams["writer"]:
            x = torch.ones(4, device="cuda")
        WAITS[name](streams[awaited])
        x.neg()

    covered = awaited == "writer" or name in ("device", "accelerator")
    assert [found[:2] for found in missing(tmp_path, work)] == ([] if covered else [("aten.neg", "aten.ones")])


@pytest.mark.parametrize("name", WAITS)
def test_only_a_wait_of_the_hosts_covers_a_read_of_the_hosts(tmp_path, name):
    def work():
        with cuda.Stream() as side:
            x = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
        WAITS[name](side)
        x.neg()

    assert bool(missing(tmp_path, work)) == (name in STREAM_WAITS)


def test_an_event_does_not_cover_what_is_queued_after_it(tmp_path):
    def work():
        side = cuda.Stream()
        with side:
            event = side.record_event()
            x = torch.ones(4, device="cuda")
        event.synchronize()
        x.neg()

    assert missing(tmp_path, work) == [("aten.neg", "aten.ones", "torch.cuda.current_stream().wait_stream(side)")]


CALLS = [
    "x.sum().item()",
    "x.tolist()",
    "repr(x)",
    "x.cpu()",
    "x.to('cpu', non_blocking=True)",
    "host.cuda()",
    "host.cuda(non_blocking=True)",
    "x.clone()",
    "torch.tensor([1.0], device='cuda')",
    "torch.allclose(x, x)",
    "x.nonzero()",
    "x.unique()",
    "x[mask]",
    "x[index]",
    "x[[0, 1]]",
    "x[mask] = 1",
    "x[index] = 1",
    "x[0] = 1",
    "x[index] = x[:2].clone()",
    "index.repeat_interleave(index)",
    "index.repeat_interleave(index, output_size=1)",
]


@pytest.mark.parametrize("call", CALLS)
def test_a_call_counts_as_a_wait_if_torch_says_that_it_is_one(tmp_path, call):
    x = torch.randn(4, 4, device="cuda")
    names = {"torch": torch, "x": x, "host": x.cpu(), "mask": x > 0, "index": torch.arange(2, device="cuda")}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cuda.set_sync_debug_mode("warn")
        try:
            exec(call, names)
        finally:
            cuda.set_sync_debug_mode("default")
    waits = any("called a synchronizing" in str(warning.message) for warning in caught)

    def work():
        copy = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
        exec(call, names)
        copy.neg()

    assert bool(missing(tmp_path, work)) != waits


class Tapped(torch.autograd.Function):
    """Calls `tap` with the gradient, in the backward pass."""

    @staticmethod
    def forward(ctx, x, tap):
        ctx.tap = tap
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.tap(gradient)
        return gradient * 1, None


def on_two_streams(x, left, right):
    main, side = cuda.current_stream(), cuda.Stream()
    shared = x.tanh()
    side.wait_stream(main)
    with side:
        aside = left(shared)
    here = right(shared)
    main.wait_stream(side)
    return (aside + here).sum()


@pytest.mark.parametrize("how", ["backward", "grad"])
def test_autograd_orders_the_gradients_that_pass_between_streams(tmp_path, how):
    def work():
        x, weight = (torch.randn(4, device="cuda", requires_grad=True) for _ in range(2))
        loss = on_two_streams(x, lambda shared: (shared * weight).sin().view(4), torch.cos)
        if how == "backward":
            loss.backward()
        gradients = (x.grad, weight.grad) if how == "backward" else torch.autograd.grad(loss, (x, weight))
        torch.add(*gradients)

    assert missing(tmp_path, work) == []


def test_autograd_does_not_order_branches_that_share_a_buffer(tmp_path):
    def work():
        total = torch.zeros(4, device="cuda")
        x = torch.randn(4, device="cuda", requires_grad=True)
        branch = lambda shared: Tapped.apply(shared, total.add_)  # noqa: E731
        on_two_streams(x, branch, branch).backward()

    assert [found[:2] for found in missing(tmp_path, work)] == [("aten.add_", "aten.add_")]


@TWO
@pytest.mark.parametrize("awaited", [0, 1])
@pytest.mark.parametrize("wait", [cuda.synchronize, lambda index: torch.ones(1, device=index).item()])
def test_a_wait_for_one_device_does_not_cover_another(tmp_path, wait, awaited):
    def work():
        copy = torch.ones(4, device="cuda:1").to("cpu", non_blocking=True)
        wait(awaited)
        copy.neg()

    advice = [found[2] for found in missing(tmp_path, work)]
    assert advice == ([] if awaited == 1 else ["torch.cuda.synchronize(1)"])


@TWO
def test_the_advice_names_the_device_of_the_stream_that_must_wait(tmp_path):
    def work():
        side = cuda.Stream(1)
        with side:
            x = torch.ones(4, device="cuda:1")
        cuda.current_stream().wait_stream(side)
        x.neg()

    assert [found[2] for found in missing(tmp_path, work)] == ["torch.cuda.current_stream(1).wait_stream(side)"]


@TWO
def test_a_copy_between_devices_orders_their_current_streams(tmp_path):
    def work():
        with cuda.Stream(0):
            x = torch.ones(4, device="cuda:0")
            copy = x.to("cuda:1")
        copy.neg().cpu()
        x.neg()

    assert missing(tmp_path, work) == []
