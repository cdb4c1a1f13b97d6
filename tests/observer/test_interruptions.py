"""Signal handlers and finalizers, which may run at any moment, work as they do plainly."""

import _signal
import asyncio
import gc
import random
import signal
import sys
import weakref
from contextlib import ExitStack

import pytest
import torch
from outcomes import PLANS
from support import script
from torch import nn

from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.patching import wrap
from detaudit.record.random import torch_generators
from detaudit.record.store import Store
from detaudit.record.values.fingerprints import Fingerprints
from detaudit.record.values.stored import store_tensor
from detaudit.trace import writer
from detaudit.trace.plan import Run
from detaudit.trace.reader import open_run
from detaudit.workloads.child.worker import record


def learn():
    """What a handler or a finalizer may do. Inside an op it would find autograd switched off."""
    weight = torch.ones(2, requires_grad=True)
    nn.Tanh()(weight * 2).sum().backward()
    return weight.grad.tolist(), random.Random(0).random()


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR2)
    yield lambda handler: signal.signal(signal.SIGUSR2, handler)
    signal.signal(signal.SIGUSR2, before)


# Places in the middle of an event.
MIDDLES = {
    "hashing": (Fingerprints, "_of_ready"),
    "a draw": (torch_generators, "_state"),
    "a new site": (LoggedSite, "of"),
    "a flush": (writer, "_note_fields"),
}


def interrupt(monkeypatch, middle, interruption):
    """Have the recorder call `interruption` at this place, once each time that the returned list gets an item."""
    owner, name = MIDDLES[middle]
    original, armed = getattr(owner, name), []

    def interrupted(*args):
        if armed:
            armed.pop()
            interruption()
        return original(*args)

    monkeypatch.setattr(owner, name, interrupted)
    monkeypatch.setattr(writer, "BATCH", 1)
    return armed


def record_and_read(folder, work):
    record(Run(plan=PLANS["ops"], folder=str(folder), store=str(folder)), lambda _: work())
    (trace,) = open_run(folder).values()
    ops = [event.site.op for event in trace.events()]
    assert trace.end and not list(folder.glob("*.failed"))
    return ops


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_signal_in_the_middle_of_an_event_is_handled_after_the_op(tmp_path, monkeypatch, handle, middle):
    armed, seen = interrupt(monkeypatch, middle, lambda: signal.raise_signal(signal.SIGUSR2)), []

    def work():
        handle(lambda *_: seen.append((learn(), torch.rand(2).tolist())))
        torch.manual_seed(0)
        armed.append(True)
        drawn = torch.rand(3)
        seen.append(drawn.tolist())

    ops = record_and_read(tmp_path, work)
    torch.manual_seed(0)
    drawn = torch.rand(3).tolist()
    assert seen == [(learn(), torch.rand(2).tolist()), drawn]
    assert ops[0] == "aten.rand" and "aten.tanh_backward" in ops


def test_two_signals_in_one_event_are_handled_once_as_they_are_after_a_plain_op(tmp_path, monkeypatch, handle):
    def twice():
        signal.raise_signal(signal.SIGUSR2)
        signal.raise_signal(signal.SIGUSR2)

    armed, seen = interrupt(monkeypatch, "hashing", twice), []

    def work():
        handle(lambda *_: seen.append("handled"))
        armed.append(True)
        torch.ones(2)

    record_and_read(tmp_path, work)
    assert seen == ["handled"]


def test_a_signal_waits_for_a_whole_backward_pass_that_runs_no_code_of_the_programs(tmp_path, monkeypatch, handle):
    armed, seen = interrupt(monkeypatch, "hashing", lambda: signal.raise_signal(signal.SIGUSR2)), []

    def work():
        x = torch.ones(2, requires_grad=True)
        loss, gradient = x.sin().prod().exp(), torch.ones(())
        handle(lambda *_: seen.append((learn(), x.grad is not None)))
        armed.append(True)
        loss.backward(gradient)

    record_and_read(tmp_path, work)
    assert seen == [(learn(), True)]


@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt])
def test_a_handler_that_raises_leaves_the_event_whole(tmp_path, monkeypatch, handle, middle, error):
    armed = interrupt(monkeypatch, middle, lambda: signal.raise_signal(signal.SIGUSR2))

    def give_up(*_):
        raise error

    def work():
        handle(give_up)
        with pytest.raises(error):
            armed.append(True)
            torch.rand(3).tolist()
        torch.ones(2)

    assert record_and_read(tmp_path, work) == ["aten.rand", "aten.ones"]


def test_a_signal_waits_while_the_recorder_calls_a_function_that_it_has_wrapped(tmp_path, handle):
    seen = []

    def save(_, value, file):
        signal.raise_signal(signal.SIGUSR2)
        seen.append("saved")

    def work():
        handle(lambda *_: seen.append("handled"))
        with ExitStack() as undo:
            wrap(undo, torch, "save", save)
            store_tensor(Store(tmp_path), torch.ones(2).to_sparse())

    record_and_read(tmp_path, work)
    assert seen == ["saved", "handled"]


def test_a_signal_waits_while_torch_looks_for_the_mode(tmp_path, handle):
    seen, true_handler_of = [], _signal.getsignal

    def arriving(frame, event, _):
        """Do as Python does when a signal comes just as this frame begins."""
        if event == "call" and frame.f_code.co_name == "find_torch_dispatch_rule":
            true_handler_of(signal.SIGUSR2)(signal.SIGUSR2, frame)

    def work():
        loss, gradient = torch.ones(2, requires_grad=True).sin().sum(), torch.ones(())
        handle(lambda *_: seen.append(torch.is_grad_enabled()))
        sys.setprofile(arriving)
        try:
            loss.backward(gradient)
        finally:
            sys.setprofile(None)

    record_and_read(tmp_path, work)
    assert set(seen) == {True}


def test_a_signal_in_the_programs_own_code_is_handled_at_once(tmp_path, handle):
    seen = []

    class Signalling(nn.Module):
        def forward(self):
            signal.raise_signal(signal.SIGUSR2)
            seen.append("went on")

    def handler(*_):
        seen.append("handled")

    def work():
        handle(handler)
        assert signal.getsignal(signal.SIGUSR2) is handler and handle(handler) is handler
        assert signal.getsignal(signal.SIGINT) is before
        Signalling()()

    before = signal.getsignal(signal.SIGINT)
    record_and_read(tmp_path, work)
    assert seen == ["handled", "went on"]
    assert signal.getsignal(signal.SIGUSR2) is handler and signal.getsignal(signal.SIGINT) is before


def test_an_event_loop_hears_of_a_signal_once(tmp_path, monkeypatch, handle):
    armed, seen = interrupt(monkeypatch, "hashing", lambda: signal.raise_signal(signal.SIGUSR2)), []

    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, seen.append, "heard")
        armed.append(True)
        torch.ones(2)
        for _ in range(5):
            await asyncio.sleep(0)

    record_and_read(tmp_path, lambda: asyncio.run(main()))
    assert seen == ["heard"]


@pytest.mark.parametrize("middle", MIDDLES)
def test_finalizers_in_the_middle_of_an_event_work_and_leave_the_trace_whole(tmp_path, monkeypatch, middle):
    armed, seen = interrupt(monkeypatch, middle, lambda: gc.collect(0)), []

    class Cycle:
        def __del__(self):
            seen.append(learn())

    def work():
        garbage = Cycle()
        garbage.itself = garbage
        weakref.finalize(garbage, lambda: seen.append(learn()))
        del garbage
        armed.append(True)
        torch.rand(3).exp()

    gc.disable()
    try:
        ops = record_and_read(tmp_path, work)
    finally:
        gc.enable()
    assert seen == [learn(), learn()]
    assert [op for op in ops if op.startswith("aten.")] == ["aten.rand", "aten.exp"]


# The planted hook raises the signal in the middle of each event, so that no timer is needed.
SIGNALLED = """
    import signal
    from detaudit.record.values.fingerprints import Fingerprints

    hash_all, armed = Fingerprints.of_all, False

    def signalling(*args):
        if armed:
            signal.raise_signal(signal.SIGUSR2)
        return hash_all(*args)

    def handler(*_):
        with open("heartbeat", "w") as file:
            file.write("alive")

    class Down(nn.Module):
        def forward(self, x, depth):
            return self(x, depth - 1) if depth else x.tanh()

    Fingerprints.of_all = signalling
    signal.signal(signal.SIGUSR2, handler)
    torch.manual_seed(0)
    armed = True
    x = Down()(nn.Linear(4, 4)(torch.randn(2, 4)), -1 if "endless" in sys.argv else 230)
    if "faulty" in sys.argv:
        x = x + torch.tensor(np.random.rand(4))
    x.sum().backward()
    print(x.tolist(), open("heartbeat").read())
"""


@pytest.mark.long
def test_a_deep_program_whose_handler_writes_a_file_passes(tmp_path):
    _, answer = script(tmp_path, SIGNALLED)
    assert answer.status == 0, answer


@pytest.mark.long
def test_its_twin_with_a_fault_is_blamed_for_that_alone(tmp_path):
    _, answer = script(tmp_path, SIGNALLED, "faulty")
    assert answer.brief("cause") == [("random-state",)], answer


def test_its_twin_with_endless_recursion_fails_by_its_own_error(tmp_path):
    _, answer = script(tmp_path, SIGNALLED, "endless")
    assert answer.status == 3 and "RecursionError" in answer.out and "itself" not in answer.out, answer
