"""An op that was seen to give two outcomes passes only if neither of them changes a result."""

import planted
import pytest
import torch
from long_job import Job
from planted import Call
from support import brief

import detaudit

X = torch.linspace(1, 2, 40_000)
INDEX = torch.arange(40_000) % 16  # so `put` is known to race, and is repeated


@pytest.fixture
def odd_calls():
    """The numbers of the calls in which `put` gives its second outcome."""
    odd, calls = set(), iter(range(10**9))
    library = torch.library.Library("aten", "IMPL")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    with planted.warnings_off():
        library.impl("put", lambda x, *rest: x + (next(calls) in odd), "CPU")
    yield odd
    library._destroy()
    torch.set_num_threads(threads)


def scattered(x):
    return torch.ones(16).put(INDEX, x)


def dropped(x):
    scattered(x)
    return x * 2


# The second run's own call is the odd one, so its repeat gives the first run's outcome. The race never comes back.
@pytest.mark.parametrize("runs", [2, 3])
def test_a_repeat_that_gives_the_first_runs_outcome_hides_no_race(odd_calls, runs):
    odd_calls.add(1)
    report = detaudit.run(scattered, X, runs=runs)
    assert (report.verdict, brief(report, "op")) == ("diverged", [("aten.put",)]), report


@pytest.mark.parametrize("odd", [1, 2], ids=["the call", "its repeat"])
def test_a_models_last_run_hides_none_either(odd_calls, odd):
    odd_calls.add(odd)
    report = detaudit.run(Call(scattered), X, loop="forward", runs=2)
    assert report.verdict == "diverged", report


@pytest.mark.parametrize("target", [dropped, Call(dropped)], ids=["function", "model"])
def test_two_outcomes_that_reach_no_result_pass(odd_calls, target):
    odd_calls.add(1)
    options = {"loop": "forward"} if isinstance(target, Call) else {}
    report = detaudit.run(target, X, runs=2, **options)
    assert report.verdict == "identical" and any("varied, but" in remark for remark in report.remarks), report


def test_an_op_with_one_outcome_takes_no_further_run(odd_calls):
    report = detaudit.run(scattered, X, runs=2)
    assert (report.verdict, report.runs) == ("identical", 2), report


# Only one launch has the race, in a step whose ops are repeated and not recorded.
RARE = """
    torch.set_num_threads(2)
    library, calls = torch.library.Library("aten", "IMPL"), iter(range(10**9))
    with planted.warnings_off():
        library.impl("put", lambda x, *rest: x + (launch == {launch} and next(calls) == 1), "CPU")
    probe = planted.Call(lambda x: torch.ones(16).put(torch.arange(40_000) % 16, x))
"""


@pytest.mark.long
@pytest.mark.parametrize(("launch", "passes"), [(1, False), (None, True)])
def test_a_race_that_does_not_come_back_once_its_ops_are_recorded_is_no_pass(tmp_path, launch, passes):
    job = Job(tmp_path, before=RARE.format(launch=launch), after="print(probe(torch.randn(40_000)).sum().item())")
    answer = job.audit("--runs", 2)
    assert (answer.status == 0) == passes, answer
    assert passes or "`put` at train.py" in answer.report["failure"]["message"], answer
