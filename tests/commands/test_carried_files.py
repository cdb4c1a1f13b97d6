"""What one run leaves for the next, and putting it back."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from file_support import Program, tree


def test_what_a_run_reads_or_looks_for_is_carried_and_what_it_only_writes_is_not(tmp_path, work):
    (work / "queue").write_text("job")
    program = Program(
        tmp_path,
        """
        for folder in ("listed", "globbed", "made/deep", "wiped"):
            os.makedirs(folder, exist_ok=True)
        Path("made").mkdir(parents=True, exist_ok=True)
        os.path.isdir("made")
        shutil.rmtree("wiped")
        os.mkdir("wiped")
        os.path.exists("exists"), Path("path").exists(), os.path.isfile("isfile"), os.listdir("listed")
        glob.glob("globbed/*.pt"), list(Path("globbed").glob("*.npy")), Path("overwritten").resolve()
        os.path.exists(tempfile.gettempdir() + "/far")
        if os.path.exists("queue"):
            os.remove("queue")
        try:
            open("read").read()
        except OSError:
            pass
        open("appended", "a").write("x")
        shutil.copy("train.py", "copied")
        for name in ("exists path isfile listed/a globbed/a.pt globbed/b.npy globbed/c.txt read overwritten wiped/a "
                     "../tmp/far").split():
            Path(name).write_text("x")
        subprocess.run([sys.executable, "-c", "open('overwritten').read()"], check=True)
        """,
    )
    assert program.run() == []
    expected = "../tmp/far exists globbed/a.pt globbed/b.npy isfile listed/a path queue read"
    assert program.run() == expected.split()
    program.workload.rewind()
    assert sorted(os.listdir(work)) == ["queue", "train.py"] and not os.listdir(tmp_path / "tmp")
    assert program.run() == []


def test_native_saves_are_kept_carried_and_rewound(tmp_path, work):
    saved = ["jit.pt", "method.pt", "numpy.npy", "package.pt", "raw", "safe.st", "torch.pt"]
    for name in (*saved, "mapped"):
        (work / name).write_text(name)
    program = Program(
        tmp_path,
        """
        import safetensors.numpy, numpy as np, torch, torch.package
        if os.path.exists("again"):
            torch.load("torch.pt"), np.load("numpy.npy"), safetensors.numpy.load_file("safe.st")
            getattr(torch.jit, "load", torch.load)("jit.pt")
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
        Path("again").touch()
        """,
    )
    before = tree(work)
    program.run()
    assert program.run() == ["again", "jit.pt", "numpy.npy", "safe.st", "torch.pt"]
    kept = program.workload.footprint.ledger.kept
    assert sorted(Path(copy).read_text() for _, copy, _ in kept) == sorted([*saved, "mapped"])
    program.workload.rewind()
    assert tree(work) == before


def test_the_caches_of_libraries_are_listed_apart_and_never_rewound(tmp_path, work, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "hub.py").write_text(
        "import os\ndef fetch(path):\n    os.makedirs(os.path.dirname(path), exist_ok=True)\n"
        "    os.path.exists(path) or open(path, 'w').close()\n"
    )
    program = Program(
        tmp_path,
        """
        sys.path.append("../site-packages")
        import hub
        hub.fetch("../cache/hub/weights")
        os.path.exists("../cache/mine") or open("../cache/mine", "w").close()
        """,
    )
    program.run()
    assert program.run() == ["../cache/mine"]
    assert program.workload.carried_caches == (str(tmp_path / "cache" / "hub"),)
    program.workload.rewind()
    assert sorted(tree(tmp_path / "cache")) == ["hub", "hub/weights"]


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
    os.makedirs("new/deep")
    Path("new/deep/file").touch()
"""
CHANGED = [
    "w",
    "a",
    "r+",
    "fileio",
    "descriptor",
    "truncated",
    "removed",
    "target",
    "linked",
    "replaced",
    "copied",
    "tree/file",
    "tree/deep/file",
    "folder/inner",
    "packed",
    "log",
    "raced",
]


def test_every_way_of_changing_a_file_keeps_one_original_and_is_undone(tmp_path, work):
    for name in (*CHANGED, "untouched", "../outside/file"):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(f"old {name}")
    (work / "link").symlink_to("target")
    (work / "tree/deep").chmod(0o750)
    program = Program(tmp_path, CHANGES, restore_files=True)
    before = tree(work), tree(tmp_path / "outside")
    for _ in range(2):
        assert program.run() == []
        assert (tree(work), tree(tmp_path / "outside")) == before
    footprint = program.workload.footprint
    copies = tmp_path / footprint.settings.originals / "1" / work.relative_to("/")
    assert {name: (copies / name).read_text() for name in CHANGED} == {name: f"old {name}" for name in CHANGED}
    assert len(footprint.ledger.kept) == len(CHANGED) + 1 and os.readlink(copies / "link") == "target"
    assert len(footprint.remarks()) == 1


def test_what_someone_else_writes_meanwhile_stays(tmp_path, work):
    for name in ("closed", "rewritten", "log", "notes", "mine"):
        (work / name).write_text("old\n")
    program = Program(
        tmp_path,
        """
        def someone_else(command):
            subprocess.run(command, shell=True, check=True)
        os.mkdir("out")
        for name in ("closed", "rewritten", "created", "out/result", "mine"):
            Path(name).write_text("program\\n")
        with open("log", "a") as log:
            log.write("program\\n")
            someone_else("for name in closed rewritten created log notes out/theirs; do echo user >> $name; done")
        Path("rewritten").write_text("program again\\n")
        """,
        restore_files=True,
    )
    program.run()
    assert {str(path.relative_to(work)): path.read_text() for path in work.rglob("*[!y]") if path.is_file()} == {
        "closed": "program\nuser\n",
        "rewritten": "program\nuser\n",
        "created": "program\nuser\n",
        "log": "old\nuser\nprogram\n",
        "notes": "old\nuser\n",
        "out/theirs": "user\n",
        "mine": "old\n",
    }
    assert any(remark.startswith("closed was not put back") for remark in program.workload.footprint.remarks())


def test_an_edit_to_a_file_that_the_program_has_open_is_not_lost(tmp_path, work):
    program = Program(
        tmp_path,
        """
        with open("swapped", "w") as swapped, open("grown", "w") as grown, open("mine", "w") as mine:
            print("program", file=mine)
            subprocess.run("echo user > draft; mv draft swapped; echo user >> grown", shell=True, check=True)
        """,
        restore_files=True,
    )
    program.run()
    assert sorted(os.listdir(work)) == ["swapped", "train.py"] and (work / "swapped").read_text() == "user\n"
    ((_, copy, _),) = program.workload.footprint.ledger.kept
    assert Path(copy).read_text() == "user\n" and "someone else may also have written to grown" in program.remarks


def test_only_the_working_folder_is_restored_with_what_it_links_to_and_what_was_moved_into_it(tmp_path, work):
    (tmp_path / "disk").mkdir()
    (tmp_path / "inbox").write_text("job")
    (work / "checkpoints").symlink_to("../disk")
    text = 'Path("../elsewhere").touch(), Path("checkpoints/last").touch(), os.rename("../inbox", "taken")'
    Program(tmp_path, text, restore_files=True).run()
    assert (tmp_path / "elsewhere").exists() and not os.listdir(tmp_path / "disk")
    assert (tmp_path / "inbox").read_text() == "job" and not (work / "taken").exists()


def test_a_database_that_the_audit_made_is_carried_and_rewound(tmp_path, work):
    text = """
        import sqlite3
        with sqlite3.connect("cache.db") as database:
            database.execute("create table if not exists splits (number)")
            database.execute("insert into splits values (1)")
    """
    program = Program(tmp_path, text)
    assert (program.run(), program.run()) == ([], ["cache.db"])
    program.workload.rewind()
    assert os.listdir(work) == ["train.py"] and program.run() == []


def test_a_database_is_kept_once_and_left_as_the_runs_made_it(tmp_path, work):
    for name in ("runs.db", "data.db"):
        with closing(sqlite3.connect(name)) as database:
            database.execute("create table runs (number)")
    before = (work / "runs.db").read_bytes()
    text = """
        import sqlite3
        sqlite3.connect("file:data.db?mode=ro", uri=True), sqlite3.connect(":memory:")
        with sqlite3.connect("runs.db") as database:
            database.execute("insert into runs values (1)")
    """
    program = Program(tmp_path, text, restore_files=True)
    program.run(), program.run()
    assert [Path(copy).read_bytes() for _, copy, _ in program.workload.footprint.ledger.kept] == [before]
    with closing(sqlite3.connect("runs.db")) as database:
        assert database.execute("select count(*) from runs").fetchone() == (2,)


def test_the_arguments_of_a_followed_call_are_judged_as_python_judges_them(tmp_path, work):
    program = Program(
        tmp_path,
        """
        for mistake in (lambda: os.rename("a"), lambda: open(), lambda: subprocess.Popen(["true"], bogus=1)):
            try:
                mistake()
            except TypeError as error:
                with open("errors", "a") as errors:
                    print(error, file=errors)
        os._exit(status=0)
        """,
    )
    subprocess.run([sys.executable, "train.py"], check=True)
    plain = (work / "errors").read_text()
    program.run()
    assert plain.count("\n") == 3 and (work / "errors").read_text() == plain * 2


def test_what_a_tool_names_after_a_temporary_file_is_not_taken_for_the_users(work):
    (work / "notes.txt.o").write_text("old")
    program = Program(
        work.parent,
        """
        with tempfile.NamedTemporaryFile(suffix=".ptx") as source:
            os.system(f"echo made > {source.name}.o")
            os.remove(f"{source.name}.o")
        Path("notes.txt").write_text("new")
        os.remove("notes.txt.o")
        """,
    )
    program.run()
    assert "notes.txt.o" in program.remarks and ".ptx" not in program.remarks
