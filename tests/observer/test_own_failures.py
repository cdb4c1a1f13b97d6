"""A failure inside the recorder is owned up to, whatever the program makes of it. The program's own never is."""

import platform
import random
import textwrap
import threading
from contextlib import suppress

import numpy as np
import pytest
import torch
from support import detaudit as command
from support import script, write
from torch import nn

import detaudit
from detaudit.record.log.event_log import EventLog
from detaudit.record.process.threads import Threads
from detaudit.record.values.fingerprints import Fingerprints
from detaudit.record.watch.results import Results
from detaudit.trace.plan import SearchRun

VERSIONS = f"detaudit {detaudit.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
# The planted bug shows only for a tensor of seven elements, so the rest of the run is recorded as ever.
BUG = """
    from detaudit.record.values.fingerprints import Fingerprints
    hash_all = Fingerprints.of_all
    def broken(self, tensors, *more):
        if any(tensor is not None and tensor.numel() == 7 for tensor in tensors):
            raise ValueError("planted")
        return hash_all(self, tensors, *more)
    Fingerprints.of_all = broken

    def attempt(size):
        try:
            nn.Tanh()(torch.ones(size))
        except Exception:
            pass
"""
PLACES = {
    "uncaught": "nn.Tanh()(torch.ones({size}))",
    "caught": "attempt({size})",
    "a thread": "import threading; t = threading.Thread(target=attempt, args=({size},)); t.start(); t.join()",
    "a child": "p = torch.multiprocessing.Process(target=attempt, args=({size},)); p.start(); p.join()",
}


def program(place, size=7):
    return f"{textwrap.dedent(BUG)}\n{PLACES[place].format(size=size)}\nprint(torch.ones(2).sum().item())\n"


def assert_owned_up(answer):
    text = " ".join((answer.out + answer.err).replace("|", " ").split())
    assert answer.status == 3 and "detaudit itself failed; please report this (ValueError: planted)" in text, answer
    assert VERSIONS in text and "Traceback" in text and "in broken" in text, answer


@pytest.mark.parametrize("place", PLACES)
def test_script_owns_up(tmp_path, place):
    assert_owned_up(script(tmp_path, program(place))[1])


def test_the_twin_in_which_the_bug_is_not_met_passes(tmp_path):
    _, answer = script(tmp_path, program("a child", size=8))
    assert answer.status == 0, answer


def test_record_owns_up_and_so_does_a_diff_of_its_recording(tmp_path):
    path = write(tmp_path, program("caught"), "train.py")
    assert_owned_up(command(tmp_path, "record", "-o", "saved", path))
    assert_owned_up(command(tmp_path, "diff", "saved", "saved"))
    write(tmp_path, program("caught", size=8), "train.py")
    assert command(tmp_path, "record", "-o", "saved", "--overwrite", path).status == 0


def test_run_owns_up(tmp_path):
    model = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Tanh()

        def forward(self, x):
            try:
                self.inner(torch.ones(7))
            except Exception:
                pass
            return x * 2

    model = Net()
    """
    assert_owned_up(command(tmp_path, "run", write(tmp_path, BUG + model), "--input", "2x2"))


def step():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    torch.optim.SGD([weight], lr=0.1).step()


# Each way into the recorder, and a method that it comes to.
WAYS_IN = {
    "an op": (lambda: torch.ones(2), Fingerprints, "of_all"),
    "a detour": (lambda: torch.matmul(MATRIX, MATRIX), Fingerprints, "of_all"),
    "a module": (lambda: nn.Identity()(MATRIX), Results, "record"),
    "a read": (lambda: MATRIX.tolist(), Results, "record"),
    "an update": (step, Results, "record"),
    "random": (lambda: random.random(), EventLog, "site"),
    "a generator of NumPy's": (lambda: np.random.default_rng(0).random(), EventLog, "site"),
}
MATRIX = torch.ones(2, 2)


@pytest.mark.parametrize("caught", [True, False])
@pytest.mark.parametrize("name", WAYS_IN)
def test_the_api_owns_up_and_does_not_raise(monkeypatch, name, caught):
    call, owner, method = WAYS_IN[name]

    def audited():
        with monkeypatch.context() as patches, suppress(Exception if caught else ()):
            # The error comes from outside detaudit, as that of a library which the recorder calls.
            patches.setattr(owner, method, lambda *args, **kwargs: 1 / 0)
            call()
        return MATRIX + 1

    report = detaudit.run(audited, runs=2)
    assert report.verdict.exit_status == 3 and "detaudit itself failed" in report.failure.message
    assert VERSIONS in report.failure.details and "ZeroDivisionError" in report.failure.details


def test_a_failure_as_the_recorder_starts_is_owned_up_to(monkeypatch):
    monkeypatch.setattr(Threads, "install", lambda *_: 1 / 0)
    report = detaudit.run(lambda: MATRIX + 1, runs=2)
    assert report.verdict.exit_status == 3 and "detaudit itself failed" in report.failure.message


def test_a_failure_during_the_search_is_told_beside_the_difference(monkeypatch):
    site = EventLog.site
    monkeypatch.setattr(
        EventLog,
        "site",
        lambda log, *args, **kwargs: 1 / 0 if log.plan.kind == SearchRun() else site(log, *args, **kwargs),
    )
    report = detaudit.run(lambda: torch.tensor(np.random.default_rng().random(4)), runs=2)
    assert report.verdict.exit_status == 1 and "detaudit itself failed" in report.failure.message


class Unsaveable:
    def __getstate__(self):
        raise TypeError("not this one")


class Failing(nn.Module):
    def forward(self):
        raise KeyError("its own")


class Wrong(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        raise KeyError("its own")


MISTAKES = {
    "an op": lambda: MATRIX @ torch.ones(3),
    "an op on a detour": lambda: torch.linalg.svdvals(torch.ones(3)),
    "an index": lambda: MATRIX.clone().index_put_((torch.tensor([5, 5]),), torch.ones(2), accumulate=True),
    "a module": lambda: Failing()(),
    "a backward pass": lambda: Wrong.apply(torch.ones(1, requires_grad=True)).backward(),
    "a read": lambda: MATRIX.item(),
    "a save": lambda: torch.save(Unsaveable(), "/dev/null"),
    "a draw": lambda: np.random.default_rng(0).normal(0, -1),
    "a thread": lambda: threading.main_thread().start(),
    "an import": lambda: __import__("safetensors.absent"),
    "a loader": lambda: next(iter(torch.utils.data.DataLoader([]))),
}


def test_the_errors_that_a_program_makes_and_catches_are_its_own():
    def audited():
        for mistake in MISTAKES.values():
            with pytest.raises(Exception):  # noqa: B017
                mistake()
        return MATRIX + 1

    report = detaudit.run(audited, runs=2)
    assert report.verdict.exit_status == 0, report.failure
