"""`make gpu-check` ends whatever hangs, and its file tells at every moment what has run. Time here is a stand-in."""

import json
import sys
from pathlib import Path

import pytest

from detaudit.processes import is_running

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import gpu_check
from lanes import Lanes

TESTS = """
import os, pathlib, subprocess, sys, time, pytest
pytestmark = pytest.mark.gpu

def hang(name):
    # As a run of an audit: in a session of its own, and with another marker.
    child = subprocess.Popen(["sleep", "600"], start_new_session=True, env=os.environ | {"DETAUDIT_CHILD": "other"})
    pathlib.Path("pids").write_text(f"{os.getpid()} {child.pid}")
    os.rename("pids", f"{name}.hangs")
    time.sleep(600)

def test_passes(): print("what it saw")
def test_fails(): assert 1 == 2
def test_skips(): pytest.skip("needs two")
def test_hangs(): hang("first")
def test_crashes(): os._exit(7)
def test_comes_after(): pass
def test_meets_the_deadline(): hang("second")
def test_comes_too_late(): pass
"""


def test_every_test_gets_an_outcome_and_nothing_is_left_running(work, monkeypatch, capsys):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (work / "tests/unit").mkdir(parents=True)
    (work / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (work / "tests/unit/test_all.py").write_text(TESTS)
    (work / "tests/test_broken.py").write_text("import what_is_not_installed")
    (work / "tests/test_unmarked.py").write_text("def test_on_the_cpu(): pass")
    path, meanwhile = work / "results.json", {}

    def outcomes():
        return {name.rpartition("test_")[2]: each["outcome"] for name, each in document()["items"].items()}

    def document():
        return json.loads(path.read_text())

    def clock():
        if (work / "second.hangs").exists():
            return 1000
        if not meanwhile and (work / "first.hangs").exists() and outcomes()["hangs"] == "running":
            meanwhile.update(outcomes(), finished=document()["finished"])
        return 100 if meanwhile else 0

    results = gpu_check.Results(path)
    lanes = Lanes(work, results.take, seconds=500, item_seconds=50, clock=clock)
    lanes.run(results.expect(gpu_check.collect(lanes, results)), 1)
    lanes.run(results.expect(gpu_check.parts("steps")), 1)
    assert results.close() == 1

    early = {"tests": "passed", "broken.py": "failed", "passes": "passed", "fails": "failed", "skips": "skipped"}
    late = {"crashes": "crashed", "comes_after": "passed", "meets_the_deadline": "cut", "comes_too_late": "not started"}
    assert meanwhile == early | dict.fromkeys(late, "not started") | {"hangs": "running", "finished": False}
    assert outcomes() == early | late | {"hangs": "cut", "steps": "not started"}
    assert "what it saw" in path.read_text() and document()["finished"]
    assert "test_meets_the_deadline  the check ran out of time" in capsys.readouterr().out
    pids = [int(pid) for file in work.glob("*.hangs") for pid in file.read_text().split()]
    assert len(pids) == 4 and not any(map(is_running, pids))


def test_a_job_that_never_gets_going_is_not_tried_for_ever(work):
    results = gpu_check.Results(work / "results.json")
    job = gpu_check.Job((sys.executable, "-S", "-c", "raise SystemExit('no driver')"), ("a", "b"))
    Lanes(work, results.take, seconds=600, item_seconds=600).run([job], 1)
    assert [(each["outcome"], "no driver" in each["text"]) for each in results.items.values()] == [
        ("crashed", True)
    ] * 2


@pytest.mark.parametrize("long", [False, True])
def test_audits_come_first_and_their_files_take_turns(long):
    files = "unit/fixes/a", "audits/b", "gpu/c", "gpu/d"
    tests = [{"test": f"tests/{file}::{n}", "long": long and n == 2} for file in files for n in range(3)]
    jobs = [job.items for job in gpu_check.jobs_of(tests)]
    assert sorted(item for job in jobs for item in job) == sorted(test["test"] for test in tests)
    assert "".join(job[0].partition("::")[0][-1] for job in jobs) == "cdbcdba" + "a" * long
    assert jobs[0] == (("tests/gpu/c::2",) if long else ("tests/gpu/c::0", "tests/gpu/c::1"))
