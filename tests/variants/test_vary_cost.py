"""How many runs an answer takes, and that the runs which serve two purposes still serve both."""

import os

import pytest
import torch
from support import detaudit, write
from torch import nn
from vary_support import beyond_rounding, vary

from detaudit.record.sides import convolution
from detaudit.vary.output.times import ReplayedOutput
from detaudit.vary.sides import Sides
from detaudit.written.record import LeftFile, Written

ACCUMULATING = """
    import json, time

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = Norm() if "shared" in sys.argv else nn.Tanh(), nn.Linear(8, 8)

        def forward(self, x):
            return x + self.linear(self.norm(x))

    class Norm(nn.Module):
        def forward(self, x):
            return x * x.square().mean(-1, keepdim=True).rsqrt()

    with open(os.environ["LAUNCHES"], "w") as pipe:
        pipe.write(".")
    began, pieces = time.time(), 1 + ("pieces" in sys.argv)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Block(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        optimizer.zero_grad()
        total = 0.0
        for x in torch.randn(12, 8).chunk(pieces):
            loss = model(x).square().mean() / pieces
            loss.backward()
            total += loss.item()
        optimizer.step()
        luck = int.from_bytes(os.urandom(4), "big") if "lucky" in sys.argv else 0
        print("loss", total, "luck", luck, f"after {time.time() - began:.6f} s")
    if "looks" in sys.argv:
        os.path.exists("done") or open("done", "w").close()
    os.mkdir(folder := f"run-{time.time_ns()}")
    with open(f"{folder}/metrics.json", "w") as file:
        json.dump({"loss": total, "seconds": time.time() - began}, file)
"""


def accumulate(folder, *words):
    """The answer, and how many launches it took. They are counted through a pipe, since files are put back."""
    write(folder, ACCUMULATING, "train.py")
    os.mkfifo(pipe := folder / "launches")
    with open(os.open(pipe, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as launches:
        flags = "--allow", "rounding", "--max-rounds", 1, "--vary", "args=pieces"
        answer = detaudit(folder, "script", *flags, "train.py", *words, dynamo=True, LAUNCHES=str(pipe))
        return answer, len(launches.read())


@pytest.mark.long
@pytest.mark.parametrize(("word", "launches"), [("plain", 7), ("shared", 8), ("looks", 8)])
def test_times_take_no_launch_of_their_own(tmp_path, word, launches):
    """Gradients take one if watching them reorders a sum, or if the variant looks at the first side's files."""
    answer, counted = accumulate(tmp_path, word)
    assert answer.report["verdict"] == "tolerated" and answer.report["explained"], answer
    assert "backward" in {each["phase"] for each in answer.findings}
    assert counted == launches


@pytest.mark.long
def test_a_random_number_beside_a_time_and_a_loss_still_shows_that_a_side_does_not_repeat(tmp_path):
    answer, _ = accumulate(tmp_path, "lucky")
    assert answer.status == 1 and answer.report["vary"]["unsteady"] == "first", answer


@pytest.mark.parametrize(
    ("repeat", "replayed", "only_times"),
    [
        ({"a": "loss 0.5 in 3 s"}, {"a": "loss 0.51 in 2 s"}, True),
        ({"a": "loss 0.6 in 3 s"}, {"a": "loss 0.51 in 2 s"}, False),
        ({"a": "loss 0.5 in 3 s"}, {"a": "loss 0.5 in 4 s"}, False),
        ({"a": "loss 0.5 in 3 s"}, {}, False),
        ({"a": "loss 0.5 in 2 s\nmore"}, {"a": "loss 0.51 in 2 s"}, False),
        ({"a": "loss 0.5 in 2 s", "b": ""}, {"a": "loss 0.5 in 2 s"}, False),
        ({"b": "loss 0.5 in 2 s"}, {"a": "loss 0.51 in 2 s"}, True),
        ({"b": "loss 0.5 in 2 s"}, {"c": "loss 0.5 in 2 s"}, False),
    ],
)
def test_a_replay_in_float64_must_take_back_each_difference_of_the_repeat(tmp_path, repeat, replayed, only_times):
    def written(texts):
        files = {}
        for name, text in texts.items():
            content = tmp_path / f"kept {text}"
            content.write_text(text + "\n")
            files[name] = LeftFile(content=content)
        return Written(files=files)

    output = ReplayedOutput(written({"a": "loss 0.5 in 2 s"}), written(repeat), written(replayed))
    assert output.shows_only_times() is only_times


@pytest.fixture
def tasks(monkeypatch):
    """The task of each run that is made."""
    made = []
    task_of = Sides._task_of

    def noting(sides, side, task):
        made.append(task)
        return task_of(sides, side, task)

    monkeypatch.setattr(Sides, "_task_of", noting)
    return made


class Rounds(nn.Module):
    """Rounds differently for a sample alone, on any processor. `fault` scales such a sample."""

    def __init__(self, fault=0.0):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return x if len(x) > 1 else x / 3 * 3 * (1 + self.fault)


def convolving(fault):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 3), Rounds(fault), nn.Conv2d(4, 2, 3)), [torch.randn(3, 2, 8, 8)]


def test_rounding_is_shown_without_a_convolution_in_float64(tasks):
    report = vary(*convolving(0.0), "batch")
    assert report.verdict == "tolerated" and report.explained
    assert [task.narrows_convolutions for task in tasks if task.in_float64] == [True, True]
    assert len(tasks) == 7


@pytest.mark.parametrize(("fault", "found"), [(1e-6, [("computation", "1")]), (1e-7, [])])
def test_a_small_fault_is_judged_with_convolutions_in_float64(tasks, monkeypatch, fault, found):
    monkeypatch.setattr(convolution, "UNFOLDED_BYTES", 1)
    assert beyond_rounding(vary(*convolving(fault), "batch")) == found
    narrowing = [task.narrows_convolutions for task in tasks if task.in_float64]
    assert narrowing[:4] == [True, True, False, False] and not any(narrowing[4:])


def test_a_gross_fault_needs_no_convolution_in_float64_unless_a_small_one_is_beside_it(tasks):
    model, inputs = convolving(0.5)
    assert beyond_rounding(vary(model, inputs, "batch")) == [("computation", "1")]
    assert all(task.narrows_convolutions for task in tasks if task.in_float64)
    report = vary(nn.Sequential(model, nn.BatchNorm2d(2), Rounds(1e-6)), inputs, "batch")
    assert sorted(module for _, module in beyond_rounding(report)) == ["0.1", "1", "2"]
    assert not tasks[-1].narrows_convolutions


def test_the_run_that_keeps_a_models_gradients_is_also_its_repeat(tasks, monkeypatch):
    monkeypatch.setattr(convolution, "UNFOLDED_BYTES", 1)
    model, inputs = convolving(0.0)
    report = vary(model, inputs, "autocast=bfloat16")
    assert report.verdict == "tolerated" and "backward" in {finding.phase for finding in report.findings}
    assert len(tasks) == 7
