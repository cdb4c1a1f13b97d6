"""Whole jobs from installed libraries, with their loggers on. Each gets the verdict of its plain runs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from judging import FalseAlarm, Miss, expect_only, expect_pass
from support import Answer, line_with
from whole_jobs import JOBS, differing_in_plain_runs, environment


def each_job(condition):
    return pytest.mark.parametrize("job", [job for job in JOBS if condition(job)], ids=lambda job: job.name)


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


@each_job(lambda job: not job.listing)
def test_a_seeded_job_passes(tmp_path, job):
    assert differing_in_plain_runs(job, tmp_path) == []
    report, text = audit(job, tmp_path)
    expect_pass(report, text)
    assert report["coverage"]["steps"], text


@each_job(lambda job: job.listing)
def test_names_that_are_saved_in_the_order_of_a_set_reach_one_file(tmp_path, job):
    assert differing_in_plain_runs(job, tmp_path) == [job.listing]
    report, text = audit(job, tmp_path)
    expect_only(report, text, cause="hash-order")
    assert [result["name"] for result in report["results"]] == [job.listing], text


@each_job(lambda job: job.seed)
def test_a_job_fails_at_the_line_that_lost_its_seed(tmp_path, job):
    assert set(differing_in_plain_runs(job, tmp_path, seeded=False)) - {job.listing}
    report, text = audit(job, tmp_path, seeded=False)
    right = {(job.seed.file, line_with(tmp_path / "work" / job.seed.file, line)) for line in job.seed.lines}
    findings = [found for found in report["findings"] if not (job.listing and found["cause"] == "hash-order")]
    named = {(Path(found["file"] or "").name, found["line"]) for found in findings}
    if not named & right or not report["explained"]:
        raise Miss(f"expected a proof at {right}\n{text}")
    if named - right:
        raise FalseAlarm(f"expected only {right}\n{text}")
    assert {found["cause"] for found in findings} == {"random-state"}, text
