import errno
import os
from pathlib import Path

import pytest
import sample_reports as samples

from detaudit.errors import DetauditError, UsageError
from detaudit.files import write_atomically
from detaudit.report.formats import json_format
from detaudit.report.model import Verdict
from detaudit.report.outputs import check_paths, write_reports
from detaudit.report.wording import overall_verdict


def test_checking_creates_nothing_and_writing_makes_the_folder(tmp_path):
    paths = {"json": tmp_path / "new" / "folder" / "report.json"}
    check_paths(paths)
    assert not list(tmp_path.iterdir())
    write_reports([samples.DIVERGED], paths)
    assert json_format.read(paths["json"]) == (samples.DIVERGED,)
    assert os.listdir(paths["json"].parent) == ["report.json"]


@pytest.mark.parametrize(
    ("name", "message"), [(".", "is a folder"), ("file/report.html", "is not a folder"), ("x" * 300, "too long")]
)
def test_a_path_that_cannot_be_written_is_refused(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=f"--html .*{message}"):
        check_paths({"html": tmp_path / name})


def test_two_formats_cannot_share_a_file(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "report")
    with pytest.raises(UsageError, match="--json and --html both name"):
        check_paths({"json": tmp_path / "report", "html": tmp_path / "link"})


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(errno.ENOSPC, "No space left on device"), DetauditError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, error, raised):
    def fail(descriptor):
        raise error

    path = tmp_path / "report.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        write_atomically(path, "new")
    assert path.read_text() == "old"
    assert os.listdir(tmp_path) == ["report.json"]


def test_a_link_and_the_files_mode_are_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    write_atomically(link, "new")
    assert link.is_symlink()
    assert target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o600


def test_standard_output_keeps_its_order(capfd):
    check_paths({"json": Path("/dev/stdout")})
    print("before")
    write_atomically(Path("/dev/stdout"), "report\n")
    print("after")
    assert capfd.readouterr().out == "before\nreport\nafter\n"


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        check_paths({"json": pipe})
        write_atomically(pipe, "report")
        assert reader.read() == "report"


def test_the_job_summary_is_appended_to(tmp_path, monkeypatch):
    summary = tmp_path / "summary"
    summary.write_text("earlier\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    write_atomically(summary, "report\n")
    assert summary.read_text() == "earlier\nreport\n"


def test_the_overall_verdict_is_the_worst():
    worst_last = [samples.PASSED, samples.TOLERATED, samples.AT_RISK, samples.INCONCLUSIVE, samples.DIVERGED]
    for index, report in enumerate(worst_last):
        assert overall_verdict(worst_last[: index + 1]) is report.verdict
    assert overall_verdict([]) is Verdict.INCONCLUSIVE
