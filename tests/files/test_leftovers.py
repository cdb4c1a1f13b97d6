"""What one run leaves for the next: which of it the next finds, and what it takes for work in progress."""

import os

import pytest
from file_support import make_files, tree


def test_what_a_run_reads_or_looks_for_is_found_and_what_it_only_writes_is_not(tmp_path, work, start, why_no_filter):
    program = start(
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
        why_no_filter=why_no_filter,
    )
    assert program.run() == []
    expected = "../tmp/far exists globbed/a.pt globbed/b.npy isfile listed/a path read"
    assert program.run(warm=True) == expected.split()
    assert program.run() == []
    program.close()
    assert os.listdir(work) == ["train.py"] and not os.listdir(tmp_path / "tmp")


def test_what_a_program_that_is_not_python_reads_is_found(start):
    program = start("os.system('cat read; echo 1 > read; echo 1 > unread')")
    program.run()
    assert program.run(warm=True) == ["read"]


def test_a_warm_run_is_left_only_what_was_created(work, start):
    make_files(work, ["changed", "removed", "moved"])
    program = start(
        """
        print(sorted(os.listdir()), Path("changed").read_text())
        Path("changed").write_text("new"), Path("created").touch(), os.remove("removed"), os.rename("moved", "done")
        """
    )
    program.run(), program.run(warm=True)
    assert program.output == "['changed', 'created', 'moved', 'removed', 'train.py'] old changed\n"


CACHE = "os.path.exists('cache') or Path('cache').write_text('data')\n"
CLAIMS = """
for name in ("job0", "job1"):
    try:
        {}
        break
    except FileExistsError:
        pass
"""


@pytest.mark.parametrize(
    ("text", "advanced"),
    [
        ("", []),
        ("Path('last').write_text(Path('last').read_text() if os.path.exists('last') else 'same')", []),
        ("Path('last').write_text(Path('last').read_text() + '1' if os.path.exists('last') else '1')", ["last"]),
        ("Path(f'epoch{len(glob.glob(\"epoch*\"))}').touch()", ["epoch0"]),
        ("Path(next(name for name in ('job0', 'job1') if not os.path.exists(name))).touch()", ["job0"]),
        (CLAIMS.format("os.mkdir(name)"), ["job0"]),
        (CLAIMS.format("os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY)"), ["job0"]),
        (CLAIMS.format("os.makedirs(name, exist_ok=True)"), []),
    ],
    ids=["cache", "saved alike", "checkpoint", "series", "marks", "claim by folder", "claim by file", "no claim"],
)
def test_work_in_progress_is_told_from_a_cache_beside_it(start, text, advanced):
    program = start(CACHE + text)
    program.run(), program.run(warm=True)
    files = program.workload.files
    assert program.names(files.advanced) == advanced and "cache" in program.names(files.steady)


def test_the_caches_of_libraries_stay_and_are_listed_apart(tmp_path, start, why_no_filter):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "hub.py").write_text(
        "import os, pathlib\n"
        "def fetch(path):\n"
        "    os.makedirs(os.path.dirname(path), exist_ok=True)\n"
        "    open(path).read() if os.path.exists(path) else pathlib.Path(path).write_text('weights')\n"
    )
    program = start(
        """
        sys.path.append("../site-packages")
        import hub
        hub.fetch("../cache/hub/weights")
        os.path.exists("../cache/mine") or open("../cache/mine", "w").close()
        """,
        why_no_filter=why_no_filter,
    )
    program.run()
    assert program.run(warm=True) == ["../cache/mine"]
    assert program.workload.files.caches == (str(tmp_path / "cache" / "hub"),)
    program.close()
    assert sorted(tree(tmp_path / "cache")) == ["hub", "hub/weights"]


def test_a_cache_that_the_program_clears_is_put_back(tmp_path, start):
    make_files(tmp_path, ["cache/torch/hub/old"])
    program = start("os.remove('../cache/torch/hub/old'), Path('../cache/torch/hub/download').write_text('new')")
    program.run(), program.close()
    assert sorted(os.listdir(tmp_path / "cache/torch/hub")) == ["download", "old"]
