"""What the command leaves behind, however it ends: originals, reports, processes and temporary folders."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from file_support import wait_until, write_program
from support import detaudit, environment, write

from detaudit.processes import is_running
from detaudit.report.model import Report, Verdict
from detaudit.report.outputs import write_reports
from detaudit.report.stored import SIZE_LIMIT

REPORTS = {name: f"earlier.{name}" for name in ("json", "html", "junit", "sarif", "markdown")}
HANGS = """
    Path("best").write_text("new")
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path("pids.part").write_text(f"{os.getpid()} {child.pid}")
    os.rename("pids.part", "pids")
    time.sleep(600)
"""


def kept_in(text):
    """The content of the one original that a message names."""
    return Path(re.search(r"the original is kept as\s+(\S+)", text)[1]).read_text()


@pytest.fixture
def hanging(tmp_path):
    """Starts an audit whose program has changed `best` and now hangs."""
    audits = []

    def start(*flags):
        (tmp_path / "best").write_text("old")
        write_program(tmp_path, HANGS)
        with open(tmp_path / "said", "w") as said:
            audits.append(
                subprocess.Popen(
                    [sys.executable, "-m", "detaudit", "script", *flags, "train.py"],
                    cwd=tmp_path,
                    env=environment(tmp_path),
                    stdout=said,
                    stderr=said,
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
                    start_new_session=True,
                )
            )
        wait_until((tmp_path / "pids").exists)
        return audits[-1], [int(pid) for pid in (tmp_path / "pids").read_text().split()]

    yield start
    for audit in audits:
        audit.kill()
        audit.wait()


@pytest.mark.parametrize("command", [["script"], ["record", "-o", "recording"]])
def test_a_failed_audit_says_where_the_original_is(tmp_path, command):
    (tmp_path / "best").write_text("old")
    write_program(tmp_path, "Path(sys.argv[1]).write_text('new'), 1 / 0")
    for name in ("best", "other"):
        answer = detaudit(tmp_path, *command, *["--overwrite"] * (len(command) > 1), "train.py", name)
        said = "\n".join(answer.report["remarks"]) if answer.report else answer.err
        assert answer.status == 3 and (kept_in(said) == "old" if name == "best" else "kept" not in said), answer


def test_the_originals_of_what_a_model_file_overwrites_are_kept(tmp_path):
    code = """
    from safetensors.torch import save_file
    model = nn.Linear(2, 2)
    torch.save(model.state_dict(), "best.pt"), save_file(model.state_dict(), "best.st")
    log = open("log", "wb")
    """
    for name in ("best.pt", "best.st", "log", "untouched"):
        (tmp_path / name).write_text(name)
    answer = detaudit(tmp_path, "run", "--input", "2", write(tmp_path, code))
    (remark,) = answer.report["remarks"]
    kept = Path(remark.partition("the originals of 3 files are kept in ")[2])
    assert sorted(path.read_text() for path in kept.rglob("*") if path.is_file()) == ["best.pt", "best.st", "log"]
    assert answer.status == 0 and str(kept) in answer.err, answer


@pytest.mark.parametrize(("limit", "stopped"), [("999B", True), ("1kB", False)])
def test_the_audit_stops_before_a_change_that_it_could_not_undo(tmp_path, limit, stopped):
    (tmp_path / "best").write_text("x" * 1000)
    write_program(tmp_path, "try: Path('best').unlink(missing_ok=True)\nexcept SystemExit: time.sleep(600)")
    answer = detaudit(tmp_path, "script", "--keep-limit", limit, "train.py")
    assert ("past the limit of 999 B. Raise --keep-limit" in answer.report["failure"]["message"]) == stopped, answer
    assert (tmp_path / "best").exists() == stopped


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_audit_that_is_ended_leaves_no_pass_and_no_process_and_names_the_originals(tmp_path, hanging, ending):
    paths = {name: tmp_path / file for name, file in REPORTS.items()}
    write_reports([Report(verdict=Verdict.IDENTICAL, runs=3)], paths)
    passed = {name: path.read_text() for name, path in paths.items()}
    audit, pids = hanging("--restore-files", *[word for name, file in REPORTS.items() for word in (f"--{name}", file)])
    wait_until(lambda: "keeping the originals" in (tmp_path / "said").read_text())
    assert all(map(is_running, pids))
    os.killpg(audit.pid, ending)
    audit.wait()
    wait_until(lambda: not any(map(is_running, pids)))
    assert json.loads(paths["json"].read_text())["verdict"] == "inconclusive"
    assert all(path.read_text() != passed[name] and "PASSED" not in path.read_text() for name, path in paths.items())
    said = (tmp_path / "said").read_text()
    kept = Path(re.search(r"that the runs change in (\S+)", said)[1])
    assert [path.read_text() for path in kept.rglob("best")] == ["old"]
    if ending != signal.SIGKILL:
        assert kept_in(said) == (tmp_path / "best").read_text() == "old" and not (tmp_path / "pids").exists()


def test_the_next_audit_clears_the_folder_of_a_killed_one_and_no_other(tmp_path, hanging):
    audit, _ = hanging()
    (scratch,) = (tmp_path / "tmp").iterdir()
    subprocess.run(["cp", "-r", scratch, mine := tmp_path / "tmp" / "detaudit-mine"], check=True)
    (tmp_path / "next.py").touch()
    detaudit(tmp_path, "script", "next.py")
    assert set((tmp_path / "tmp").iterdir()) == {scratch, mine}
    audit.kill(), audit.wait()
    assert scratch.exists()
    detaudit(tmp_path, "script", "next.py")
    assert list((tmp_path / "tmp").iterdir()) == [mine]


def test_a_report_may_not_replace_a_file_that_the_program_is_given(tmp_path):
    (tmp_path / "notes.md").write_text("mine")
    write_program(tmp_path, "")
    assert detaudit(tmp_path, "script", "--markdown", "notes.md", "train.py", "notes.md").status == 2
    assert (tmp_path / "notes.md").read_text() == "mine"


@pytest.mark.parametrize("words", [["report"], ["script", "--baseline"]])
def test_a_stored_file_past_the_limit_is_refused_unread(tmp_path, words):
    write_program(tmp_path, "")
    for size, message in ((10**11, "larger than 64 MB, which is the limit"), (SIZE_LIMIT, "is not JSON")):
        (tmp_path / "large").write_text("text")
        os.truncate(tmp_path / "large", size)  # a hole, which takes no room
        answer = detaudit(tmp_path, *words, "large", *["train.py"] * (len(words) > 1))
        assert answer.status == 2 and message in answer.err, answer
