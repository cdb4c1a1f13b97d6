"""What the command leaves behind, however it ends: originals, reports, processes and temporary folders."""

import json
import os
import signal
import subprocess
import sys

import pytest
from file_support import kept_files, kept_in, make_files, tree, wait_until, write_program
from support import detaudit, environment

from detaudit.disk.restore.locks import lock_folder
from detaudit.processes import is_running
from detaudit.report.model import Report, Verdict
from detaudit.report.outputs import write_reports
from detaudit.report.stored import SIZE_LIMIT

REPORTS = {name: f"earlier.{name}" for name in ("json", "html", "junit", "sarif", "markdown")}
HANGS = """
    Path("best").write_text("new"), os.system("mv data moved; echo new > ../outside; echo new > created")
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    os.symlink(f"{os.getpid()} {child.pid}", "pids")
    with open("open", "w", buffering=1) as file:
        print("new", file=file)
        os.symlink("now", "hangs")
        time.sleep(600)
"""


def command_in(folder, *words):
    """Start the command, which says all in the file `said` beside the folder."""
    with open(folder.parent / "said", "a") as said:
        return subprocess.Popen(
            [sys.executable, "-m", "detaudit", "script", *words],
            cwd=folder,
            env=environment(folder.parent),
            stdout=said,
            stderr=said,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
            start_new_session=True,
        )


def said_in(folder):
    return " ".join((folder.parent / "said").read_text().split())


@pytest.fixture
def state(work):
    """Tells all about the files that HANGS changes."""
    make_files(work, ["best", "data/train", "open", "../outside"])
    write_program(work, HANGS)
    (work / "next.py").touch()
    return lambda: (tree(work), (work.parent / "outside").read_text())


@pytest.fixture
def hanging(work, state):
    """Starts an audit whose program has changed files and now hangs."""
    audits = []

    def start(*flags):
        audits.append(command_in(work, *flags, "train.py"))
        wait_until((work / "hangs").is_symlink)
        return audits[-1], [int(pid) for pid in os.readlink(work / "pids").split()]

    yield start
    for audit in audits:
        audit.kill()
        audit.wait()


@pytest.mark.long
@pytest.mark.parametrize(("ending", "flags"), [("1 / 0", []), ("time.sleep(600)", ["--timeout", "2"])])
def test_files_are_put_back_after_a_failure_or_a_time_out(tmp_path, work, state, ending, flags):
    write_program(work, HANGS.replace("time.sleep(600)", ending))
    before = state()
    assert command_in(work, *flags, "train.py").wait() == 3
    assert state() == before and kept_files(tmp_path) == {}, said_in(work)


def test_a_failed_audit_that_puts_nothing_back_says_where_the_original_is(tmp_path):
    (tmp_path / "best").write_text("old")
    write_program(tmp_path, "Path(sys.argv[1]).write_text('new'), 1 / 0")
    for name in ("best", "other"):
        answer = detaudit(tmp_path, "script", "--no-restore-files", "train.py", name)
        said = "\n".join(answer.report["remarks"])
        assert answer.status == 3 and (kept_in(said) == "old" if name == "best" else "kept" not in said), answer
        assert (tmp_path / name).read_text() == "new"


@pytest.mark.parametrize("flags", [[], ["--steps", "2"]])
def test_the_files_of_a_recording_stay_and_one_that_is_cut_short_keeps_the_originals(tmp_path, flags):
    (tmp_path / "best").write_text("old")
    write_program(tmp_path, "Path('best').write_text('new')")
    answer = detaudit(tmp_path, "record", "-o", "recording", *flags, "train.py")
    assert (tmp_path / "best").read_text() == "new"
    assert kept_in(answer.err) == "old" if flags else "kept" not in answer.err, answer


@pytest.mark.parametrize(("limit", "stopped"), [("999B", True), ("1kB", False)])
def test_the_audit_stops_before_a_change_that_it_could_not_undo(tmp_path, limit, stopped):
    (tmp_path / "best").write_text("x" * 1000)
    write_program(tmp_path, "Path('best').write_text('new')")
    answer = detaudit(tmp_path, "script", "--keep-limit", limit, "train.py")
    assert ("past the limit of 999 B. Raise --keep-limit" in str(answer.report["failure"])) == stopped, answer
    assert (tmp_path / "best").read_text() == "x" * 1000


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_audit_that_is_ended_leaves_no_pass_no_process_and_no_change(tmp_path, work, state, hanging, ending):
    paths = {name: tmp_path / file for name, file in REPORTS.items()}
    write_reports([Report(verdict=Verdict.IDENTICAL, runs=3)], paths)
    passed = {name: path.read_text() for name, path in paths.items()}
    before = state()
    audit, pids = hanging(*[word for name, path in paths.items() for word in (f"--{name}", path)])
    wait_until(lambda: "keeping the originals" in said_in(work))
    assert all(map(is_running, pids))
    os.killpg(audit.pid, ending)
    audit.wait()
    wait_until(lambda: not any(map(is_running, pids)))
    assert json.loads(paths["json"].read_text())["verdict"] == "inconclusive"
    assert all(path.read_text() != passed[name] and "PASSED" not in path.read_text() for name, path in paths.items())
    if ending == signal.SIGKILL:
        assert kept_files(tmp_path)["best"] == b"old best" and state() != before
        command_in(work, "next.py").wait()
        assert "which an audit that was killed had left changed" in said_in(work)
    assert state() == before and kept_files(tmp_path) == {}, said_in(work)


@pytest.mark.parametrize("name", ["best", "open", "created"])
def test_a_file_that_has_changed_since_an_audit_was_killed_stays(work, state, hanging, name):
    before, _ = state()
    audit, _ = hanging()
    audit.kill(), audit.wait()
    os.close(lock_folder(str(work), lambda: None))  # the killed audit's guard holds the lock until the run is dead
    (journal,) = (work.parent / "originals").glob("*/journal.jsonl")
    while (work / name).stat().st_ctime_ns <= journal.stat().st_mtime_ns:  # the clock of files is coarse
        (work / name).write_text("edited")
    command_in(work, "next.py").wait()
    assert (work / name).read_text() == "edited" and f"{name} was not put back" in said_in(work)
    assert {**tree(work), name: None} == {**before, name: None}
    assert name == "created" or kept_in(said_in(work)) == f"old {name}"


def test_a_second_audit_in_the_folder_waits_and_then_finds_the_files_as_they_were(work, state, hanging):
    (work / "next.py").write_text("raise SystemExit('found ' + open('best').read())")
    before = state()
    first, _ = hanging()
    second = command_in(work, "next.py")
    wait_until(lambda: "another audit is working in" in said_in(work))
    assert (work / "best").read_text() == "new"
    first.terminate()
    second.wait()
    assert "found old best" in said_in(work) and state() == before


@pytest.mark.long
def test_the_next_audit_clears_the_folder_of_a_killed_one_and_no_other(tmp_path, hanging):
    audit, _ = hanging()
    (scratch,) = (tmp_path / "tmp").iterdir()
    subprocess.run(["cp", "-r", scratch, mine := tmp_path / "tmp" / "detaudit-mine"], check=True)
    (tmp_path / "next.py").touch()
    detaudit(tmp_path, "script", "next.py")
    assert set((tmp_path / "tmp").iterdir()) == {scratch, mine} and (tmp_path / "work/best").read_text() == "new"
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
