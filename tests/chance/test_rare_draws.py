"""An unseeded draw that rarely matters is found, and one that never does is not."""

import textwrap

import numpy as np
import pytest
import torch
from preload import lasting_file
from support import detaudit, line_with, script
from torch import nn

from detaudit import run


def without_torch(folder, text, *flags):
    path = folder / "program.py"
    path.write_text("import os, random, tempfile, time\n" + textwrap.dedent(text))
    return path, detaudit(folder, "script", *flags, path)


@pytest.mark.long
@pytest.mark.parametrize(
    "rare", ["random.random() < 1e-6", "random.uniform(0, 1) > 1 - 1e-6", "random.randint(1, 10**6) == 10**6"]
)
def test_a_rare_branch_is_named_at_its_draw_and_not_at_a_harmless_one(tmp_path, rare):
    program = f"""
        time.sleep(random.random() / 100)
        rate = 1.0
        if {rare}:
            rate /= 2
        time.sleep(random.random() / 50)
        print(rate)
    """
    path, answer = without_torch(tmp_path, program, "--runs", "2")
    assert answer.brief("cause", "line") == [("random-state", line_with(path, rare))], answer
    assert answer.report["explained"]


def counting_launches(text):
    """The program finds the number of its launch in `launch`, and so can act out what chance or timing would do."""
    counter = f"""
        with open({str(lasting_file())!r}, "a") as launches:
            launch = launches.tell() + 1
            launches.write("x")
    """
    return textwrap.dedent(counter) + textwrap.dedent(text)


@pytest.mark.long
@pytest.mark.parametrize("is_late", ["launch == 3", "launch in (3, 7)"])
def test_a_draw_is_not_blamed_for_output_that_differs_now_and_then(tmp_path, is_late):
    program = f"""
        time.sleep(random.random() / 1000)
        print("done")
        if {is_late}:
            print("still writing")
    """
    path, answer = without_torch(tmp_path, counting_launches(program))
    assert answer.status == 1, answer
    assert answer.brief("line") == [(line_with(path, "still writing"),)], answer


def test_a_rare_draw_that_one_run_met_is_confirmed_by_its_extremes(tmp_path):
    program = """
        is_rare = random.random() < 1e-6
        print(is_rare or launch == 3)
    """
    path, answer = without_torch(tmp_path, counting_launches(program))
    assert answer.brief("cause", "line") == [("random-state", line_with(path, "is_rare ="))], answer
    assert answer.report["explained"]


HARMLESS = {
    "seeded": "random.seed(0)\nprint(random.random() < 1e-6)",
    "restored": "random.setstate(random.Random(0).getstate())\nprint(random.random() < 1e-6)",
    "shuffle": "names = list(range(9))\nrandom.shuffle(names)\nprint(sum(names))",
    "jitter": "began = time.time()\ntime.sleep(random.uniform(0, 0.05))\nprint(time.time() - began)",
    "rejection": "while not 0.4 < random.random() < 0.6:\n    pass\nprint('found')",
    "two names": "one = random.randrange(10**9)\nother = random.randrange(10**9)\nprint(len({one, other}))",
}


@pytest.mark.long
@pytest.mark.parametrize("kind", HARMLESS)
def test_draws_that_never_matter_pass(tmp_path, kind):
    _, answer = without_torch(tmp_path, HARMLESS[kind])
    assert (answer.status, answer.report["runs"]) == (0, 3), answer
    assert ("forcing" in answer.err) == (kind not in ("seeded", "restored", "shuffle"))


def test_a_forced_run_that_fails_is_no_pass_and_shows_its_error(tmp_path):
    _, answer = without_torch(tmp_path, "print(0 / random.randrange(10**9))", "--runs", "2")
    assert answer.report["verdict"] == "inconclusive", answer
    assert "extremes of the unseeded draw" in answer.out and "ZeroDivisionError" in answer.out, answer


@pytest.mark.long
@pytest.mark.parametrize("rare", ["torch.rand(1).item() < 1e-6", "torch.bernoulli(torch.full([4], 2e-4)).any()"])
def test_a_rare_draw_of_torch_is_named(tmp_path, rare):
    program = f"""
        model = nn.Linear(4, 1)
        model.load_state_dict({{name: torch.ones_like(value) for name, value in model.state_dict().items()}})
        x = torch.ones(2, 4)
        if {rare}:
            x = x * 2
        print(model(x).sum().item())
    """
    path, answer = script(tmp_path, program)
    assert answer.brief("cause", "line") == [("random-state", line_with(path, rare))], answer


def test_overwritten_weights_and_a_loaders_seed_call_for_no_forced_run(tmp_path):
    program = """
        model = nn.Linear(4, 1)
        model.load_state_dict({name: torch.ones_like(value) for name, value in model.state_dict().items()})
        for x in torch.utils.data.DataLoader(torch.ones(2, 4)):
            print(model(x).sum().item())
    """
    _, answer = script(tmp_path, program)
    assert answer.status == 0 and "forcing" not in answer.err, answer


class Rarely(nn.Module):
    def __init__(self, happens, seed):
        super().__init__()
        self.happens, self.seed = happens, seed

    def forward(self, x):
        return x * (1 + int(self.happens(np.random.default_rng(self.seed))))


@pytest.mark.parametrize(
    "happens",
    [
        lambda rng: (rng.random(3) < 1e-6).any(),
        lambda rng: rng.normal() > 3.6,
        pytest.param(lambda rng: rng.choice(["keep", "skip"], p=[0.9998, 0.0002]) == "skip", marks=pytest.mark.long),
    ],
)
def test_a_rare_draw_of_numpy_in_a_model(happens):
    x = torch.ones(2)
    assert [finding.cause for finding in run(Rarely(happens, None), x, runs=2).findings] == ["random-state"]
    assert run(Rarely(happens, 0), x, runs=2).verdict == "identical"


@pytest.mark.long
def test_a_forced_run_that_draws_an_endless_delay_is_ended(tmp_path):
    program = "time.sleep(10**6 * (random.random() < 1e-6))\nprint('done')"
    _, answer = without_torch(tmp_path, program, "--runs", "2")
    assert answer.report["verdict"] == "inconclusive" and "took over" in answer.out, answer
