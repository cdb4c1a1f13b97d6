"""Where the kernel does not tell of changes, Python's hooks and a copy of the working folder stand in."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from file_support import kept_files, make_files, someone_else, tree, write_program
from support import detaudit, environment

from detaudit.errors import RunError

REASON = "this is a test"


def test_what_a_shell_changes_in_the_working_folder_is_put_back_from_the_copy(tmp_path, work, start):
    make_files(work, ["overwritten", "moved", "tree/removed"])
    program = start("os.system('echo new > overwritten; mv moved other; rm -r tree')", why_no_filter=REASON)
    before = tree(work)
    program.run(), program.run(), program.close()
    assert tree(work) == before and kept_files(tmp_path) == {}


def test_the_smallest_files_are_copied_and_the_others_are_named_before_the_first_run(work, start):
    (work / "small").write_text("old")
    (work / "large").write_bytes(bytes(5000))
    program = start("pause(), os.system('echo new > small; echo new > large')", why_no_filter=REASON, limit=2000)
    told = []
    program.run(during_pause=lambda: told.extend(program.notices))
    program.close()
    assert REASON in told[0] and "outside that folder, or in large." in told[0]
    assert (work / "small").read_text() == "old" and "large was not put back" in program.remarks


def test_a_new_file_that_no_run_was_seen_to_make_stays(work, start):
    program = start("Path('mine').touch(), pause()", why_no_filter=REASON)
    program.run(during_pause=lambda: someone_else("echo user >> theirs"))
    program.close()
    assert sorted(os.listdir(work)) == ["theirs", "train.py"] and "theirs appeared during a run" in program.remarks


def test_an_edit_during_one_run_stays_and_what_every_run_does_is_undone(work, start):
    make_files(work, ["notes", "result"])
    program = start("os.system('echo new > result'), pause()", why_no_filter=REASON)
    program.run(during_pause=lambda: someone_else("printf user > notes"))
    program.run(during_pause=lambda: None)
    program.close()
    assert (work / "notes").read_text() == "user" and (work / "result").read_text() == "old result"


def test_a_run_that_reads_what_could_not_be_removed_ends_the_audit(start):
    program = start("os.system('test -e cache || echo $$ > cache'), print(open('cache').read())", why_no_filter=REASON)
    program.run()
    with pytest.raises(RunError, match="a run read cache, which appeared during an earlier run"):
        program.run()


def test_a_kernel_that_refuses_is_named_and_files_are_still_put_back(work):
    """A process can have only one listener, so this one's own filter is a real refusal."""
    make_files(work, ["best"])
    write_program(work, "os.system('echo new > best')")
    before = tree(work)
    under_a_filter = """
import subprocess, sys, types
from detaudit.disk.watch.kernel import KernelWatcher
watcher = KernelWatcher(types.SimpleNamespace(allows=lambda _: True, missed=print), watches_setuid=False)
watcher.under_filter(lambda: subprocess.run([sys.executable, "-m", "detaudit", "script", "train.py"]))
"""
    variables = environment(work.parent)
    done = subprocess.run([sys.executable, "-c", under_a_filter], env=variables, capture_output=True, text=True)
    assert "the kernel refuses a seccomp listener" in " ".join(done.stderr.split()) and tree(work) == before, done


@pytest.mark.parametrize(("error", "is_tried_again"), [("EINTR", True), ("EACCES", False)])
def test_a_program_that_fails_on_an_interrupted_call_is_audited_without_the_filter(work, error, is_tried_again):
    write_program(work, f"import errno; open('early', 'x'); raise OSError(os.strerror(errno.{error}))")
    answer = detaudit(work, "script", "train.py")
    assert any("a signal interrupted" in remark for remark in answer.report["remarks"]) == is_tried_again, answer
    assert "FileExistsError" not in answer.out and not (work / "early").exists()


NOBODY = 65534
# Python may be installed where only root can read it.
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


@pytest.fixture
def folder_of_nobody():
    """The filter takes no privileges from root, and only root can make a setuid program for another user."""
    if os.geteuid() or not shutil.which("setpriv") or subprocess.run([*AS_NOBODY, "true"]).returncode:
        pytest.skip("needs root, and setpriv")
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, NOBODY, NOBODY)
        yield Path(folder)


@pytest.mark.parametrize("is_setuid", [True, False])
def test_a_setuid_helper_gets_its_privileges(folder_of_nobody, is_setuid):
    folder = folder_of_nobody
    variables = environment(folder, DETAUDIT_ORIGINALS=str(folder / "tmp/originals"))
    os.chown(folder / "tmp", NOBODY, NOBODY)

    def as_nobody(*words):
        return subprocess.run([*AS_NOBODY, *words], cwd=folder, env=variables, capture_output=True, text=True)

    os.chmod(shutil.copy(shutil.which("id"), folder / "helper"), 0o4755 if is_setuid else 0o755)
    user = as_nobody("./helper", "-u").stdout
    if is_setuid and user != "0\n":
        pytest.skip("needs a disk that allows setuid")
    write_program(folder, "open('early', 'x'), sys.exit('ran as ' + os.popen('./helper -u').read())")
    done = as_nobody(sys.executable, "-m", "detaudit", "script", "train.py")
    said = " ".join(f"{done.stdout} {done.stderr}".split())
    assert f"ran as {user.strip()}" in said and not (folder / "early").exists(), said
    assert ("helper, which needs its privileges" in said) == is_setuid, said
