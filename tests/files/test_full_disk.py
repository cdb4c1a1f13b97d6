"""A full disk is named, wherever it strikes. Each test mounts a small one that only its own processes see."""

import shlex
import shutil
import subprocess
import sys

import pytest
from file_support import write_program
from support import environment

FILLS = """
    def fill(name="small/filler"):
        subprocess.run(f"cat /dev/zero > {name}", shell=True, stderr=subprocess.DEVNULL)
"""


@pytest.fixture
def on_small_disk(tmp_path):
    (tmp_path / "small").mkdir()

    def shell(command, **variables):
        words = ["unshare", "-rm", "sh", "-c", f"mount -t tmpfs -o size=512k none small && {command}"]
        env = environment(tmp_path, **variables)
        return subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200)

    if not shutil.which("unshare") or shell("true").returncode:
        pytest.skip("needs a mount namespace")

    def detaudit(words, text="", before="true", after="true", **variables):
        write_program(tmp_path, f"{FILLS}    {text}")
        command = f"{before}; {shlex.quote(sys.executable)} -m detaudit {words}; status=$?; {after}; exit $status"
        done = shell(command, **variables)
        assert done.returncode == 3 and "Traceback" not in done.stderr, done
        return " ".join(f"{done.stdout} {done.stderr}".split())

    return detaudit


FULL = "cat /dev/zero > small/filler 2> /dev/null"


@pytest.mark.parametrize(
    "text",
    [
        "fill()",  # the trace is written as the program ends, where Python only prints an error
        "fill(), print('x' * 100_000)",
        "fill(); [Path(f'file{n}').touch() for n in range(100)]",
    ],
)
def test_a_full_temporary_folder(tmp_path, on_small_disk, text):
    said = on_small_disk("script train.py", text, TMPDIR=str(tmp_path / "small"))
    assert "the disk that holds the temporary folder" in said and "set TMPDIR" in said, said


def test_a_temporary_folder_with_no_room_to_start(tmp_path, on_small_disk):
    said = on_small_disk("script train.py", before=f"{FULL}; truncate -s -4096 small/filler", TMPDIR="small")
    assert "the disk that holds the temporary folder" in said, said


def test_a_failure_with_room_to_spare_blames_no_disk(tmp_path, on_small_disk):
    said = on_small_disk("script train.py", "1 / 0", TMPDIR=str(tmp_path / "small"))
    assert "ZeroDivisionError" in said and "is full" not in said, said


@pytest.mark.parametrize(
    ("words", "text"),
    [("record -o small/run train.py", "fill()"), ("script train.py", "Path('small/last').write_bytes(bytes(10**6))")],
)
def test_a_full_disk_under_a_recording_or_the_program(on_small_disk, words, text):
    said = on_small_disk(words, text)
    assert "the disk that holds" in said and "/small" in "".join(said.split()) and "temporary" not in said, said


def test_a_full_disk_under_a_report_keeps_no_earlier_one(on_small_disk):
    before = f"echo EARLIER > small/report.json; {FULL}"
    said = on_small_disk("script --html small/report.json train.py", before=before, after="cat small/report.json")
    assert "cannot write small/report.json: the disk that holds" in said and "EARLIER" not in said, said


def test_a_full_disk_under_the_originals_stops_the_change(tmp_path, on_small_disk):
    (tmp_path / "best").write_bytes(bytes(10**6))
    said = on_small_disk("script train.py", "os.remove('best')", DETAUDIT_ORIGINALS=str(tmp_path / "small"))
    assert "that disk is full" in said and (tmp_path / "best").exists(), said
