"""Whole training programs on CUDA through `detaudit script`: sound, and with one planted fault."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from judging import expect_only, expect_pass
from support import detaudit, environment, line_with

PROGRAMS = Path(__file__).parent / "programs"
PLANTING = PROGRAMS / "planting.py"
LOADER = PROGRAMS / "loader.py"


@dataclass(frozen=True)
class Program:
    words: tuple[str, ...]
    steps: int
    fault: dict  # the fields of its one finding
    devices: int = 1

    def command(self, *more):
        return [str(PROGRAMS / self.words[0]), *self.words[1:], *more]

    def variables(self):
        """Keeps the program to its number of devices, since a Trainer would spread over all that it sees."""
        if torch.cuda.device_count() < self.devices:
            pytest.skip(f"needs {self.devices} CUDA devices")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[: self.devices]
        return {"CUDA_VISIBLE_DEVICES": ",".join(visible), "CUDASIM_DEVICES": str(self.devices)}


def at(path, source, **fields):
    return {"file": str(path), "line": line_with(path, source), **fields}


RACE = at(PLANTING, "index_add_", cause="kernel", op="aten.index_add_")
RACE_ON_SECOND_RANK = RACE | {"phase": "backward", "rank": 1}
CASES = {
    "trainer": Program(("trainer.py",), 4, RACE),
    "lightning": Program(("fit.py",), 6, at(PLANTING, "torch.randn", cause="random-state")),
    "ddp": Program(("ranks.py", "ddp"), 4, RACE_ON_SECOND_RANK, devices=2),
    "fsdp2": Program(("ranks.py", "fsdp2"), 4, RACE_ON_SECOND_RANK, devices=2),
    "loader": Program(("loader.py",), 8, at(LOADER, "centred = ", cause="stream-race")),
}


def plain_weights(folder, program, *words, **variables):
    folder.mkdir()
    done = subprocess.run(
        [sys.executable, *program.command(*words)],
        cwd=folder,
        env=environment(folder, **program.variables(), **variables),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    (weights,) = re.findall(r"weights [0-9a-f]{40}", done.stdout)
    return weights


def plain_runs_agree(folder, program, *words):
    """Compares a run whose queued work is done in good time with one in which it is late."""
    prompt = plain_weights(folder / "prompt", program, *words, CUDASIM_LATE="0")
    return prompt == plain_weights(folder / "late", program, *words, "slow", CUDASIM_LATE="1")


def audit(folder, program, *words):
    folder.mkdir()
    answer = detaudit(folder, "script", "--runs", "2", *program.command(*words), **program.variables())
    assert answer.report and answer.status == {"identical": 0, "diverged": 1}.get(answer.report["verdict"]), answer
    return answer.report, repr(answer)


@pytest.mark.parametrize("name", CASES)
def test_a_sound_program_passes(tmp_path, name):
    program = CASES[name]
    assert plain_runs_agree(tmp_path, program), "the program itself does not repeat"
    report, text = audit(tmp_path / "audit", program)
    expect_pass(report, text)
    assert report["coverage"]["steps"] == program.steps and not report["coverage"]["phases_not_reached"], text


@pytest.mark.parametrize("name", CASES)
def test_a_planted_fault_is_caught_at_its_line(tmp_path, name):
    program = CASES[name]
    assert not plain_runs_agree(tmp_path, program, "faulty"), "the fault does not reach the weights"
    expect_only(*audit(tmp_path / "audit", program, "faulty"), **program.fault)
