"""An error of the program's own is never called a fault of detaudit's, nor the other way round."""

import os
import random
import re
import threading
import traceback

import numpy as np
import pytest
import torch

from detaudit.record.values.fingerprints import Fingerprints
from detaudit.trace.plan import Depth, Plan, Run
from detaudit.workloads.child.worker import record
from detaudit.workloads.failures import from_exception, from_log


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


MISTAKES = {
    "an op": lambda: torch.ones(2) @ torch.ones(3),
    "an op in place": lambda: torch.ones(2).add_(torch.ones(3)),
    "a view": lambda: torch.ones(2).view(3),
    "a draw": lambda: torch.randint(3, 1, (2,)),
    "a method": lambda: torch.ones(2, requires_grad=True).numpy(),
    "a generator": lambda: np.random.default_rng(0).normal(0, -1),
    "the global generator": lambda: np.random.normal(0, -1),
    "too few arguments": lambda: torch.manual_seed(),
    "too many arguments": lambda: os.path.exists(1, 2),
    "a wrong keyword": lambda: np.random.default_rng(random_state=1),
    "a wrong keyword for random": lambda: random.seed(seed=1),
    "an argument for a thread's start": lambda: threading.Thread().start(1),
    "a Function's arguments": lambda: Doubled.apply(),
    "an optimizer's arguments": lambda: torch.optim.Optimizer([]),
}


def worded(folder, mistake):
    """The failure as it is worded for a model, and for a script."""
    with pytest.raises(Exception) as raised:
        record(Run(plan=Plan(depth=Depth.OPS), folder=str(folder), store=str(folder)), lambda recorder: mistake())
    return from_exception(raised.value), from_log("it failed", "".join(traceback.format_exception(raised.value)))


@pytest.mark.parametrize("name", MISTAKES)
def test_a_call_that_was_only_passed_on_is_the_programs(tmp_path, name):
    for error in worded(tmp_path, MISTAKES[name]):
        assert "detaudit itself" not in str(error)
        assert not re.search(r"\._[a-z]\w*\(\) (got|takes|missing)", error.details), "it names a wrapper"
        assert __file__ in error.details and "patching.py" not in error.details


def test_a_fault_in_the_recorder_is_owned_up_to(tmp_path, monkeypatch):
    monkeypatch.setattr(Fingerprints, "of_all", None)
    for error in worded(tmp_path, lambda: torch.ones(2) + 1):
        assert "detaudit itself failed" in str(error)
