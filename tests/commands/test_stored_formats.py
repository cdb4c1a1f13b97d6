"""Files that a release wrote or accepted must open in every later one. Never regenerate those in `formats`."""

import shutil

import pytest
from support import ROOT, detaudit

from detaudit.diff import diff

FORMATS = ROOT / "tests" / "formats"


# Each kind of recording has its program, its options, and the changes that the program can plant.
RECORDINGS = {
    "ops": ("saves.py", [], ["input", "tensor", "number"]),
    "steps": ("saves.py", ["--depth", "steps"], ["input", "tensor"]),
    "ranks": ("two_ranks.py", [], ["input"]),
}


@pytest.mark.parametrize("kind", RECORDINGS)
def test_a_recording_of_each_version_equals_a_new_one_and_differs_from_a_changed_one(tmp_path, kind):
    program, options, changes = RECORDINGS[kind]
    shutil.copy(FORMATS / "programs" / program, tmp_path / "train.py")
    assert detaudit(tmp_path, "record", "-o", "none", *options, "train.py", "none").status == 0
    samples = sorted(FORMATS.glob(f"trace-*/{kind}"))
    for sample in samples:
        assert diff(sample, tmp_path / "none").verdict == "identical", sample
        assert diff(samples[0], sample).verdict == "identical", sample
    for change in changes:
        assert detaudit(tmp_path, "record", "-o", change, *options, "train.py", change).status == 0
        for sample in samples:
            # The numbers in a save are compared only from version 5 on.
            is_held = change != "number" or int(sample.parent.name.removeprefix("trace-")) >= 5
            expected = "diverged" if is_held else "identical"
            assert diff(tmp_path / change, sample).verdict == expected, (sample, change)


def test_recordings_of_format_1_still_open():
    report = diff(FORMATS / "recording-1/first", FORMATS / "recording-1/second")
    assert [(finding.cause, finding.op, finding.line) for finding in report.findings] == [
        ("random-state", "aten.randn", 5)
    ]


def test_a_recording_of_format_1_compares_with_a_new_one(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, torch\n\ntorch.manual_seed(int(sys.argv[1]))\nmodel = torch.nn.Tanh()\n"
        "print(model(torch.randn(4)).tolist())\ntorch.save([0.5], 'history')\n"
    )
    assert detaudit(tmp_path, "record", "-o", "new", "train.py", "1").status == 0
    same = diff(FORMATS / "recording-1/first", tmp_path / "new")
    assert same.verdict == "identical" and "the older recording does not hold" in same.coverage.not_compared[0]
    other = diff(tmp_path / "new", FORMATS / "recording-1/second")
    assert [(finding.cause, finding.line) for finding in other.findings] == [("random-state", 5)]


# The stored program gets its device and `torch.toy` from a module of this name.
ACCELERATOR = """
import torch

def install():
    torch.toy = torch.cuda
    return torch.device("cuda")
"""


@pytest.mark.gpu
def test_a_recording_that_has_a_graphs_capture_compares_with_one_that_has_its_replays(tmp_path):
    shutil.copy(FORMATS / "recording-1/graph.py", tmp_path / "train.py")
    (tmp_path / "accelerator.py").write_text(ACCELERATOR)
    for last in "34":
        assert detaudit(tmp_path, "record", "-o", last, "train.py", last, preloaded=True, dynamo=True).status == 0
    same, other = (diff(FORMATS / "recording-1/graph", tmp_path / last) for last in "34")
    assert same.verdict == "identical" and "the older recording does not hold" in same.coverage.not_compared[0]
    assert [finding.op for finding in other.findings] == ["aten.fill_"]


def test_a_recording_at_the_depth_of_steps_compares_with_a_new_one(tmp_path):
    shutil.copy(FORMATS / "recording-1/steps.py", tmp_path / "train.py")
    for odd_step in "92":
        words = "record", "-o", odd_step, "--depth", "steps", "train.py", odd_step
        assert detaudit(tmp_path, *words, preloaded=True, dynamo=True).status == 0
    same, other = (diff(FORMATS / "recording-1/steps", tmp_path / odd_step) for odd_step in "92")
    assert (same.verdict, same.coverage.steps) == ("identical", 4)
    assert (other.verdict, other.first_step) == ("diverged", 2)


def test_a_report_of_format_1_is_shown(tmp_path):
    answer = detaudit(tmp_path, "report", FORMATS / "gate-1/report.json")
    assert answer.status == 0 and "net.py:8" in answer.out


@pytest.mark.long
def test_a_spec_and_a_baseline_of_format_1_still_gate(tmp_path):
    shutil.copytree(FORMATS / "gate-1", tmp_path, dirs_exist_ok=True)
    answer = detaudit(tmp_path, "run", "--config", "spec.yaml", preloaded=True)
    assert (answer.status, answer.brief("module", "allowed")) == (0, [("1", True)])
    (tmp_path / "baseline.json").write_text('{"schema_version": 1, "accepted": []}')
    assert detaudit(tmp_path, "run", "--config", "spec.yaml", preloaded=True).status == 1


@pytest.mark.long
def test_a_baseline_that_names_where_a_value_enters_torch_accepts_its_source(tmp_path):
    shutil.copytree(FORMATS / "gate-1", tmp_path, dirs_exist_ok=True)
    words = "run", "entry.py", "--input", "2x8", "--runs", "2", "--baseline", "entry.json"
    answer = detaudit(tmp_path, *words, preloaded=True)
    assert (answer.status, answer.brief("line", "allowed")) == (0, [(9, True)])
    model = tmp_path / "entry.py"
    model.write_text(model.read_text().replace("Salt())", "Salt(), Salt())"))
    assert detaudit(tmp_path, *words, preloaded=True).status == 1
