"""A program that recurses to Python's limit works as it does plainly."""

import random
import sys
import threading
from contextlib import suppress

import pytest
import torch
from outcomes import PLANS, Raised, plainly, recorded
from support import detaudit, write
from torch import nn

at_each_depth = pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)


class Again(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x, depth):
        return self(x, depth - 1) if depth else self.linear(x)


class Inner(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, depth):
        return Inner.apply(x, depth - 1) if depth else x * 2


def function(depth):
    return function(depth - 1) if depth else torch.randn(2).sum().item() + random.Random(0).random()


def nested_modules(depth):
    model = nn.Linear(2, 2)
    for _ in range(depth):
        model = nn.Sequential(model)
    model(torch.ones(2)).sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def nested_lists(depth):
    value = torch.ones(2)
    for _ in range(depth):
        value = [value]
    return len(repr(nn.Identity()(value)))


def in_a_thread(depth):
    outcome = []

    def run():
        with suppress(RecursionError):
            outcome.append(function(depth))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return outcome[0]


RECURSIONS = {
    "a function": function,
    "a module": lambda depth: Again()(torch.ones(2), depth),
    "nested modules": nested_modules,
    "a Function": lambda depth: Inner.apply(torch.ones(2), depth),
    "nested lists": nested_lists,
    "a thread": in_a_thread,
}
SLOW = ("nested modules", "a Function")


def deepest(recursion):
    """The greatest depth that works plainly."""
    works, fails = 0, sys.getrecursionlimit()
    while fails - works > 1:
        middle = (works + fails) // 2
        (outcome,) = plainly([lambda: recursion(middle)])  # noqa: B023
        works, fails = (works, middle) if isinstance(outcome, Raised) else (middle, fails)
    return works


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.long] * (name in SLOW)) for name in RECURSIONS])
def test_the_deepest_recursion_that_works_plainly_works_at_each_depth(name):
    depth = deepest(RECURSIONS[name])
    assert depth > 100
    calls = [lambda: RECURSIONS[name](depth)]
    for plan in PLANS.values():
        assert recorded(calls, plan)[0] == plainly(calls)


@at_each_depth
@pytest.mark.parametrize("name", ["a function", "a module", pytest.param("a Function", marks=pytest.mark.long)])
def test_endless_recursion_is_the_programs_error_and_it_may_go_on(plan, name):
    calls = [lambda: RECURSIONS[name](-1), lambda: RECURSIONS[name](3)]
    (endless, after), _ = recorded(calls, plan)
    assert endless.kind == "RecursionError" and after == plainly(calls)[1]


@at_each_depth
def test_a_long_graph_is_no_recursion(plan):
    def chain():
        x = y = torch.ones(1, requires_grad=True)
        for _ in range(2 * sys.getrecursionlimit()):
            y = y * 1.0001
        y.backward()
        return x.grad

    assert recorded([chain], plan)[0] == plainly([chain])


def test_the_limit_looks_as_it_does_plainly_and_is_left_as_the_program_set_it():
    before = sys.getrecursionlimit()
    calls = [
        lambda: sys.getrecursionlimit(),
        lambda: sys.setrecursionlimit(0),
        lambda: sys.setrecursionlimit("many"),
        lambda: (sys.setrecursionlimit(2**31 - 1), sys.getrecursionlimit()),
        lambda: (sys.setrecursionlimit(before + 2000), function(before + 1500), sys.getrecursionlimit()),
    ]
    try:
        expected = plainly(calls)
        sys.setrecursionlimit(before)
        assert recorded(calls, PLANS["ops"])[0] == expected
        assert sys.getrecursionlimit() == before + 2000
    finally:
        sys.setrecursionlimit(before)


@pytest.mark.long
def test_a_program_may_import_dynamo_which_looks_at_the_limits_functions(tmp_path):
    path = write(tmp_path, "import torch._dynamo\nprint(torch.ones(2).sum())", "train.py")
    answer = detaudit(tmp_path, "record", "-o", "saved", path, preloaded="command")
    assert answer.status == 0, answer


@pytest.mark.long
def test_a_deep_model_is_audited(tmp_path):
    model = """
        model = nn.Linear(2, 2)
        for _ in range(220):
            model = nn.Sequential(model)
    """
    answer = detaudit(tmp_path, "run", write(tmp_path, model), "--input", "1x2", "--runs", "2")
    assert answer.status == 0, answer
