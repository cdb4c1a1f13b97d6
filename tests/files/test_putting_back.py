"""Whatever a run does to files is undone, whoever in it writes."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from file_support import kept_files, kept_in, make_files, tree

from detaudit.disk.restore.recovery import recover
from detaudit.errors import RunError

CHANGES = """
    open("w", "w").write("new")
    open("a", "a").write("new")
    with open("r+", "r+b", buffering=0) as file:
        file.write(b"!")
    io.FileIO("fileio", "w").write(b"new")
    os.write(os.open("descriptor", os.O_WRONLY | os.O_TRUNC), b"new")
    os.truncate("truncated", 1)
    Path("removed").unlink()
    Path("link").write_text("new")
    os.remove("link")
    os.link("linked", "second name")
    Path("second name").write_text("new")
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as draft:
        os.replace(draft.name, "replaced")
        draft.write("new")
    shutil.copy2("train.py", "copied")
    shutil.rmtree("tree")
    os.symlink("../outside", "tree")
    os.rename("folder", "moved")
    os.chdir("moved")
    Path("inner").write_text("new")
    os.chdir("..")
    import bz2, logging, multiprocessing
    bz2.open("packed", "wb").close()
    logging.basicConfig(filename="log")
    logging.error("parent")
    def race(number):
        logging.error("child")
        Path("raced").write_text(str(number))
    children = [multiprocessing.Process(target=race, args=(n,)) for n in range(4)]
    [child.start() for child in children], [child.join() for child in children]
    os.chmod("mode", 0o400), os.utime("times", (0, 0))
    os.rmdir("empty"), Path("empty").write_text("new")
    os.remove("file"), os.mkdir("file"), Path("file/inner").touch()
    Path("../outside/changed").write_text("new"), Path("../outside/created").touch(), os.rename("../outside/job", "job")
    Path("odd \\n name \\udcff").touch()
    os.makedirs("new/deep")
    Path("new/deep/file").touch()
    os.chmod("new/deep", 0o500)
"""
CHANGED = "w a r+ fileio descriptor truncated removed target linked replaced copied tree/file tree/deep/file"
CHANGED += " folder/inner packed log raced mode times file ../outside/changed ../outside/job ../outside/file"


def test_every_way_of_changing_a_file_in_python_is_undone(tmp_path, work, start, why_no_filter):
    make_files(work, [*CHANGED.split(), "untouched"])
    (work / "link").symlink_to("target")
    (work / "empty").mkdir()
    (work / "tree/deep").chmod(0o750)
    program = start(CHANGES, why_no_filter=why_no_filter)
    before = tree(work), tree(tmp_path / "outside")
    for _ in range(2):
        program.run()
        assert (work / "w").read_text() == "new"
        program.workload.rewind()
        assert tree(work) == before[0] and tree(tmp_path / "outside") == before[1], program.remarks
    program.close()
    assert (tree(work), tree(tmp_path / "outside")) == before
    assert kept_files(tmp_path) == {} and len(program.remarks.splitlines()) == bool(why_no_filter)


SHELL = """
    echo new > overwritten; echo new >> appended; mv moved other; mv source target; rm -r tree; cp /bin/sh copied
    sed -i s/old/new/ edited; chmod 600 mode; touch times; ln -sf other link; truncate -s 1 cut; mkfifo pipe
    mkdir -p made/deep; tar -cf made/deep/all.tar train.py; cd ../outside; echo new > changed; echo new > created
"""


def test_what_a_shell_does_is_undone_inside_the_working_folder_and_outside(tmp_path, work, start):
    names = "overwritten appended moved source target tree/deep/file copied edited mode times link cut"
    make_files(work, [*names.split(), "../outside/changed"])
    program = start(f"subprocess.run(['sh', '-ec', {SHELL!r}], env={{'PATH': os.defpath}}, check=True)")
    before = tree(work), tree(tmp_path / "outside")
    program.run(), program.run()
    assert (tmp_path / "outside/changed").read_text() == "new\n"
    program.close()
    assert (tree(work), tree(tmp_path / "outside")) == before
    assert kept_files(tmp_path) == {} and not program.remarks


@pytest.mark.long
def test_what_native_code_saves_is_undone(tmp_path, work, start):
    make_files(work, ["jit.pt", "method.pt", "numpy.npy", "package.pt", "raw", "safe.st", "torch.pt", "mapped", "by_c"])
    program = start(
        """
        import safetensors.numpy, numpy as np, torch, torch.package
        torch.save(torch.ones(1), "torch.pt")
        np.save("numpy.npy", np.ones(1))
        np.ones(1).tofile("raw")
        safetensors.numpy.save_file({"a": np.ones(1)}, "safe.st")
        if hasattr(torch.jit, "script"):
            scripted = torch.jit.trace(torch.nn.ReLU(), torch.ones(1))
            torch.jit.save(scripted, "jit.pt")
            scripted.save("method.pt")
        else:
            torch.save(1, "jit.pt"), torch.save(1, "method.pt")
        with torch.package.PackageExporter("package.pt") as package:
            package.save_text("a", "b", "c")
        mapped = np.memmap("mapped", mode="w+", shape=10)
        mapped[:] = 1
        import ctypes
        ctypes.CDLL(None).fopen(b"by_c", b"w")
        """
    )
    before = tree(work)
    program.run()
    assert [name for name, was in before.items() if tree(work)[name] == was] == ["train.py"]
    program.close()
    assert tree(work) == before and kept_files(tmp_path) == {}


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_queue_in_a_database_is_full_again_for_each_run(work, start, why_no_filter, mode):
    with closing(sqlite3.connect("jobs.db")) as database:
        database.executescript(f"pragma journal_mode={mode}; create table jobs (n); insert into jobs values (1), (2)")
    program = start(
        """
        import sqlite3
        database = sqlite3.connect("jobs.db")
        print(database.execute("delete from jobs").rowcount, flush=True)
        database.commit()
        os._exit(0)
        """,
        why_no_filter=why_no_filter,
    )
    before = tree(work)
    for _ in range(2):
        program.run()
        assert program.output == "2\n"
    program.close()
    assert tree(work) == before


def test_a_database_past_the_limit_may_be_read_but_not_written(work, start):
    with closing(sqlite3.connect("jobs.db")) as database:
        database.executescript("create table jobs (n); insert into jobs values (1)")
    content = (work / "jobs.db").read_bytes()
    connect = "import sqlite3; database = sqlite3.connect('jobs.db', isolation_level=None)\n"
    reading = start(f"{connect}print(database.execute('select n from jobs').fetchall())", limit=len(content) - 1)
    reading.run()
    assert reading.output == "[(1,)]\n"
    reading.close()
    writing = start(f"{connect}database.execute('delete from jobs')", limit=len(content) - 1)
    with pytest.raises(RunError, match="past the limit"):
        writing.run()
    assert (work / "jobs.db").read_bytes() == content


def test_a_journal_of_the_first_format_is_recovered(tmp_path, work):
    """An audit may be killed under one version of detaudit, and cleaned up after by the next."""
    best = work / "best"
    best.write_text("new")
    status = best.stat()
    audit_folder = tmp_path / "originals/killed"
    make_files(audit_folder, ["1/best"])
    header = {"format": 1, "host": os.uname().nodename, "folder": str(work)}
    entry = {
        "before": ["file", status.st_ino, 10, 0, ""],
        "attributes": [0o644, status.st_uid, status.st_gid, 0, 0],
        "states": [["file", status.st_ino, status.st_size, status.st_mtime_ns, ""]],
        "copy": str(audit_folder / "1/best"),
        "link": "",
        "writers": 0,
        "is_shared": False,
        "is_unsure": False,
        "has_new_attributes": False,
        "is_private": False,
    }
    (audit_folder / "journal.jsonl").write_text(f"{json.dumps(header)}\n{json.dumps([str(best), entry])}")
    (recovered,) = recover(str(work))
    assert recovered.restored == [str(best)]
    assert best.read_text() == "old 1/best"
    assert not audit_folder.exists()


def test_a_file_that_is_replaced_or_removed_costs_no_copy(tmp_path, work, start):
    for name in ("replaced", "removed"):
        (work / name).touch()
        os.truncate(work / name, 10**10)  # a hole, which takes no room
    program = start("Path('new').write_text('x'), os.replace('new', 'replaced'), os.remove('removed')", limit=1)
    before = [os.stat(name).st_ino for name in ("replaced", "removed")]
    program.run(), program.run(), program.close()
    assert [os.stat(name).st_ino for name in ("replaced", "removed")] == before
    assert os.stat("replaced").st_size == 10**10 and kept_files(tmp_path) == {}


@pytest.mark.parametrize("change", ["Path('best').write_text('new')", "os.system('echo new > best')"])
def test_a_run_is_stopped_before_it_changes_a_file_past_the_limit(work, start, change):
    (work / "best").write_text("x" * 1000)
    text = f"Path('early').touch()\ntry: {change}\nexcept BaseException: time.sleep(600)"
    stopped = start(text, limit=999)
    with pytest.raises(RunError, match=r"past the limit of 999 B\. Raise --keep-limit"):
        stopped.run()
    assert (work / "best").read_text() == "x" * 1000
    stopped.close()
    assert not (work / "early").exists()
    start(text, limit=1000).run()
    assert (work / "best").read_text().startswith("new")


def test_the_holes_of_a_file_cost_nothing_and_come_back(work, start):
    with open("data", "wb") as file:
        file.write(b"first"), file.seek(10**9), file.write(b"last"), file.truncate(10**10)
    program = start("file = open('data', 'r+b'); file.seek(10**6); file.write(b'new'); file.flush()", limit=10**6)
    program.run(), program.close()
    with open("data", "rb") as file:
        found = [os.pread(file.fileno(), 4, place) for place in (0, 10**6, 10**9)]
    assert found == [b"firs", bytes(4), b"last"]
    assert os.stat("data").st_size == 10**10 and os.stat("data").st_blocks < 1000


def test_temporary_folders_and_bytecode_go_without_a_remark(tmp_path, work, start, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    (work / "helper.py").touch()
    program = start("import helper; multiprocessing.Manager().dict(), tempfile.mkdtemp(), os._exit(0)")
    program.run()
    assert list((tmp_path / "tmp").glob("pymp-*")) and (work / "__pycache__").exists()
    assert program.workload.files.created == ()
    program.close()
    assert not os.listdir(tmp_path / "tmp") and sorted(os.listdir(work)) == ["helper.py", "train.py"]
    assert not program.remarks


def test_files_that_are_not_put_back_keep_their_original(work, start, why_no_filter):
    (work / "log").write_text("old")
    program = start("open('log', 'a').write(' new')", restores=False, why_no_filter=why_no_filter)
    program.run(), program.run(), program.close()
    assert (work / "log").read_text() == "old new new" and kept_in(program.remarks) == "old"


def test_a_signal_handler_may_write_while_the_program_does(work, start, why_no_filter):
    program = start(
        """
        import signal
        def beat(*_):
            Path("beat").write_text("on")
            signal.setitimer(signal.ITIMER_REAL, 0.0005)
        signal.signal(signal.SIGALRM, beat), beat()
        for number in range(100):
            os.mkdir(f"{number}"), Path(f"{number}/draft").write_text("x"), os.rename(f"{number}/draft", f"{number}/a")
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        """,
        why_no_filter=why_no_filter,
    )
    program.run(), program.close()
    assert os.listdir(work) == ["train.py"]


def test_a_followed_call_fails_as_it_does_under_python(start, why_no_filter):
    program = start(
        """
        os.chdir(os.path.dirname(__file__))
        mistakes = "os.rename('a')", "open()", "os.mkdir('a/b')", "os.remove('a')", "os.stat(None)", "os.mkdir('.')"
        for mistake in (*mistakes, "open('a\\\\0', 'w')", "open('a' * 5000, 'w')", "os.rename('.', 'a')"):
            try:
                eval(mistake)
            except Exception as error:
                print(repr(error))
        """,
        why_no_filter=why_no_filter,
    )
    plain = subprocess.run([sys.executable, "train.py"], check=True, capture_output=True, text=True).stdout
    program.run()
    assert plain.count("\n") == 9 and program.output == plain
