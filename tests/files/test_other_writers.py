"""What the user or another program writes during an audit stays."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest
from file_support import Program, kept_files, kept_in, make_files, someone_else, tree

from detaudit.errors import RunError
from detaudit.workloads.audit_files import FilePolicy


@contextmanager
def another_program(code):
    """It has run `code` when the block begins, and lives until the block ends."""
    command = [sys.executable, "-c", f"{code}\nprint(flush=True)\ninput()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        try:
            yield
        finally:
            process.kill()


def texts(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "train.py")
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_what_someone_else_writes_stays_beside_what_is_put_back(tmp_path, work, start):
    make_files(work, ["closed", "rewritten", "open", "notes", "mine"])
    program = start(
        """
        os.mkdir("out")
        for name in ("closed", "rewritten", "created", "out/result", "mine"):
            Path(name).write_text("program ")
        with open("open", "a", buffering=1) as file:
            pause()
        Path("rewritten").write_text("program again")
        """
    )
    names = "closed rewritten created open notes theirs out/theirs"
    program.run(during_pause=lambda: someone_else(f"for name in {names}; do printf user >> $name; done"))
    program.close()
    assert texts(work) == {
        "closed": "program user",
        "rewritten": "program user",
        "created": "program user",
        "open": "old openuser",
        "notes": "old notesuser",
        "theirs": "user",
        "out/theirs": "user",
        "mine": "old mine",
    }
    assert kept_files(tmp_path) == {name: f"old {name}".encode() for name in ("closed", "rewritten", "open")}
    (remark,) = [remark for remark in program.remarks.splitlines() if remark.startswith("closed was not put back")]
    assert kept_in(remark) == "old closed" and "mine" not in program.remarks


@pytest.mark.parametrize(("action", "left"), [("read()", "old best"), ("write('U')", "Uew")])
def test_someone_who_opens_a_file_for_writing_has_changed_it_only_if_they_write(work, start, action, left):
    make_files(work, ["best"])
    program = start("Path('best').write_text('new'), os.utime('best', (0, 0)), open('best', 'a').close(), pause()")

    def visit():
        subprocess.run([sys.executable, "-c", f"open('best', 'r+').{action}"], check=True)

    program.run(during_pause=visit), program.close()
    assert texts(work) == {"best": left}


def test_a_file_that_an_editor_saves_by_renaming_stays(work, start):
    make_files(work, ["swapped", "mine"])
    program = start("with open('swapped', 'w'), open('mine', 'w'): pause()")
    program.run(during_pause=lambda: someone_else("printf user > draft; mv draft swapped"))
    program.close()
    assert texts(work) == {"swapped": "user", "mine": "old mine"}


def test_an_edit_between_two_runs_is_what_the_folder_is_left_with(work, start):
    make_files(work, ["settings"])
    program = start("Path('settings').write_text('program')")
    program.run(), program.workload.rewind()
    someone_else("printf user > settings")
    program.run(), program.close()
    assert texts(work) == {"settings": "user"}


def test_a_file_that_a_run_only_tried_to_make_is_not_removed(work, start):
    program = start("try: os.link('/proc/version', 'wanted')\nexcept OSError: pause()")
    program.run(during_pause=lambda: someone_else("printf user > wanted"))
    program.close()
    assert texts(work) == {"wanted": "user"}


def test_a_log_that_another_program_has_open_is_added_to_but_never_overwritten(work, start):
    make_files(work, ["log"])
    with another_program("log = open('log', 'a')"):
        overwriting = start("Path('log').write_text('new')")
        with pytest.raises(RunError, match=r"stopped before the program wrote to .*log, since .* has it open"):
            overwriting.run()
        overwriting.close()
        adding = start("open('log', 'a').write(' new')")
        adding.run(), adding.close()
    assert texts(work) == {"log": "old log new"} and kept_in(adding.remarks) == "old log"


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_database_that_another_program_has_open_may_be_read_but_not_written(work, start, mode):
    with closing(sqlite3.connect("jobs.db")) as database:
        database.executescript(f"pragma journal_mode={mode}; create table jobs (n); insert into jobs values (1)")
    connect = "import sqlite3; database = sqlite3.connect('jobs.db', isolation_level=None)\n"
    read = f"{connect}assert database.execute('select n from jobs').fetchall() == [(1,)]"
    with another_program(read):
        reading = start(read)
        reading.run(), reading.close()
        writing = start(f"{connect}database.execute('delete from jobs')")
        with pytest.raises(RunError, match=r"stopped before the program wrote to .*jobs\.db, since .* has it open"):
            writing.run()
        writing.close()
        subprocess.run([sys.executable, "-c", read], check=True)
    assert not reading.remarks and not writing.remarks


def test_an_audit_in_another_folder_is_stopped_before_it_changes_the_same_file(tmp_path, work, start, monkeypatch):
    make_files(tmp_path, ["shared/best", "other/work/notes"])
    before = tree(tmp_path / "shared")
    text = f"Path({str(tmp_path / 'shared/best')!r}).write_text('new')"
    first = start(text)
    first.run()
    monkeypatch.chdir(tmp_path / "other/work")
    second = Program(tmp_path / "other", text, FilePolicy())
    with closing(second), pytest.raises(RunError, match="another audit is changing it too"):
        second.run()
    first.close()
    assert tree(tmp_path / "shared") == before and os.listdir(work) == ["train.py"]
