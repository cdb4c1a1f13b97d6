"""Whole training programs through `detaudit script`: seeded, and with one planted fault."""

from pathlib import Path

import pytest
from judging import expect_only, expect_pass
from support import detaudit, line_with

PROGRAMS = Path(__file__).parent / "programs"


def script(folder, program, *words):
    answer = detaudit(folder, "script", "--runs", "2", PROGRAMS / program, *words)
    assert answer.report and answer.status == {"identical": 0, "diverged": 1}.get(answer.report["verdict"]), answer
    return answer.report, repr(answer)


@pytest.mark.parametrize(("program", "steps"), [("trainer.py", 4), ("fit.py", 6), ("ranks.py", 4)])
def test_a_seeded_program_passes(tmp_path, program, steps):
    report, text = script(tmp_path, program)
    expect_pass(report, text)
    assert report["coverage"]["steps"] == steps and not report["coverage"]["phases_not_reached"], text


@pytest.mark.parametrize(
    ("program", "source", "place"),
    [
        ("trainer.py", "masking.random", {"cause": "random-state", "phase": "data"}),
        ("fit.py", "hardshrink", {"cause": "kernel", "phase": "backward", "op": "aten.hardshrink_backward"}),
    ],
    ids=["trainer.py", "fit.py"],
)
def test_a_planted_fault_is_caught_at_its_line(tmp_path, program, source, place):
    report, text = script(tmp_path, program, "faulty")
    expect_only(report, text, line=line_with(PROGRAMS / program, source), **place)
    assert Path(report["findings"][0]["file"]).name == program, text
