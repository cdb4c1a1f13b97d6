"""Whole jobs from installed libraries, with their loggers on. Each gets the verdict of its plain runs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from judging import FalseAlarm, Miss, expect_pass
from support import Answer, line_with
from whole_jobs import JOBS, LORA, differing_in_plain_runs, environment

each_job = pytest.mark.parametrize("job", JOBS, ids=[job.name for job in JOBS])


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def audit(job, scratch, *, seeded=True):
    work = job.lay_out(scratch, seeded=seeded)
    before = files_in(work)
    saved = scratch / "report.json"
    command = [sys.executable, "-m", "detaudit", "script", "--runs", "2", "--json", saved, "--", *job.command]
    done = subprocess.run(command, cwd=work, env=environment(scratch), capture_output=True, text=True, timeout=1800)
    (scratch / "report.txt").write_text(done.stdout + done.stderr)
    answer = Answer(
        done.returncode, done.stdout, done.stderr, json.loads(saved.read_text()) if saved.exists() else None
    )
    assert answer.report and answer.status == {"identical": 0, "diverged": 1}.get(answer.report["verdict"]), answer
    assert files_in(work) == before
    return answer.report, repr(answer)


@each_job
def test_a_seeded_job_passes(tmp_path, job):
    assert differing_in_plain_runs(job, tmp_path) == []
    report, text = audit(job, tmp_path)
    expect_pass(report, text)
    assert report["coverage"]["steps"], text


@each_job
def test_a_job_fails_at_the_line_that_lost_its_seed(tmp_path, job):
    assert differing_in_plain_runs(job, tmp_path, seeded=False)
    report, text = audit(job, tmp_path, seeded=False)
    right = {(job.seed.file, line_with(tmp_path / "work" / job.seed.file, line)) for line in job.seed.lines}
    named = {(Path(found["file"] or "").name, found["line"]) for found in report["findings"]}
    if not named & right or not report["explained"]:
        raise Miss(f"expected a proof at {right}\n{text}")
    if named - right:
        raise FalseAlarm(f"expected only {right}\n{text}")
    assert {found["cause"] for found in report["findings"]} == {"random-state"}, text


def test_names_that_are_saved_in_the_order_of_a_set_reach_one_file(tmp_path):
    listing = "adapter/adapter_config.json"
    assert differing_in_plain_runs(LORA, tmp_path) == [listing]
    report, text = audit(LORA, tmp_path)
    if not report["findings"]:
        raise Miss(text)
    (finding,) = report["findings"]
    assert finding["cause"] == "hash-order" and report["explained"], text
    assert finding["line"] == line_with(tmp_path / "work" / "train.py", "save_pretrained"), text
    assert [result["name"] for result in report["results"]] == [listing], text
