"""Work in a process that lacks the recorder, or that is killed, is compared or else blocks the pass."""

import sys

import pytest
from long_job import ENTROPY
from support import detaudit, line_with, script, write


def recorded(folder, *, preloaded="command"):
    assert detaudit(folder, "record", "--timeout", "200", "-o", "run", "train.py", preloaded=preloaded).status == 0
    return detaudit(folder, "diff", "run", "run")


@pytest.mark.long
@pytest.mark.parametrize(
    ("launch", "reached"),
    [
        ("subprocess.run([sys.executable, '-I', 'stage.py'])", False),
        ("os.system(f'PYTHONPATH=. {sys.executable} stage.py')", False),
        ("os.system(f'exec env -i {sys.executable} stage.py')", False),
        ("os.system(f'PYTHONPATH=.:$PYTHONPATH {sys.executable} stage.py')", True),
    ],
)
def test_torch_that_the_recorder_cannot_reach_is_named_and_blocks_the_pass(tmp_path, launch, reached):
    (tmp_path / "stage.py").write_text("import torch\n")
    (tmp_path / "train.py").write_text(f"import os, subprocess, sys\n{launch}\nprint('done')\n")
    answer = recorded(tmp_path)
    named = [text for text in answer.report["coverage"]["not_compared"] if "stage.py" in text]
    assert (answer.status, len(named)) == ((0, 0) if reached else (3, 1)), answer


@pytest.mark.parametrize(("value", "status"), [(ENTROPY, 1), ("0.5", 0)], ids=["varies", "steady"])
def test_python_without_torch_is_judged_by_what_it_prints_however_soon_it_ends(tmp_path, value, status):
    (tmp_path / "stage.py").write_text(f"import os\nprint({value})\n")
    (tmp_path / "train.py").write_text("import os, sys\nos.system(f'{sys.executable} -I -S stage.py')\n")
    answer = detaudit(tmp_path, "script", "--runs", "2", "--quick", "train.py", preloaded="command")
    assert answer.status == status, answer


KILLS_ITS_WORKER = f"""
    import signal
    done, says_done = os.pipe()
    if (worker := os.fork()) == 0:
        torch.manual_seed(0)
        x = torch.full((2, 8), {ENTROPY} if "faulty" in sys.argv else 0.5)
        nn.Linear(8, 8)(x).sum().backward()
        os.write(says_done, b"x")
        signal.pause()
    os.read(done, 1)
    os.kill(worker, signal.SIGKILL)
    os.waitpid(worker, 0)
    print(nn.Tanh()(torch.ones(2)).tolist())
"""


@pytest.mark.long
def test_a_worker_that_is_killed_when_its_work_is_done_is_compared(tmp_path):
    path, answer = script(tmp_path, KILLS_ITS_WORKER, "faulty")
    assert (answer.status, answer.brief("line")) == (1, [(line_with(path, "torch.full"),)]), answer
    clean = script(tmp_path, KILLS_ITS_WORKER)[1]
    assert (clean.status, clean.report["coverage"]["processes"]) == (0, 2), clean


def test_a_worker_that_is_killed_sooner_in_one_run_is_no_pass(tmp_path):
    text = KILLS_ITS_WORKER.replace("nn.Linear(8, 8)(x)", "for _ in sys.argv: nn.Linear(8, 8)(x)")
    path = write(tmp_path, text, "train.py")
    for name, words in (("short", []), ("long", ["more"])):
        assert detaudit(tmp_path, "record", "-o", name, path, *words).status == 0
    answer = detaudit(tmp_path, "diff", "short", "long")
    assert answer.status == 3 and "was killed" in answer.report["failure"]["message"], answer


# This stands for Ray, which starts a node's workers from one process that has the node's socket among its arguments.
RAY = f"""
import subprocess

def init(address=None):
    if address is None:
        waits = [{sys.executable!r}, "-I", "-S", "-c", "print(flush=True); input()", "--socket=/nowhere/raylet"]
        init.node = subprocess.Popen(waits, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        init.node.stdout.readline()

def nodes():
    return [dict(Alive=True, RayletSocketName="/nowhere/raylet")]
"""


@pytest.mark.parametrize(("address", "status"), [("auto", 3), (None, 0)], ids=["running already", "its own"])
def test_a_cluster_that_the_program_did_not_start_blocks_the_pass(tmp_path, address, status):
    (tmp_path / "ray.py").write_text(RAY)
    (tmp_path / "train.py").write_text(f"import ray\nray.init({address!r})\nprint('done')\n")
    answer = recorded(tmp_path)
    assert answer.status == status and ("Ray cluster" in answer.out) == bool(status), answer


def test_the_logs_of_rays_servers_are_no_results_unlike_other_files_beside_them(tmp_path):
    for folder, status in (("session_2026-01-02_03-04-05_678_90", 0), ("results", 1)):
        (tmp_path / "train.py").write_text(
            f"import os\nos.makedirs('tmp/ray/{folder}', exist_ok=True)\n"
            f"print({ENTROPY}, file=open('tmp/ray/{folder}/out.txt', 'w'))\nprint('done')\n"
        )
        answer = detaudit(tmp_path, "script", "--runs", "2", "--quick", "train.py", preloaded="command")
        assert answer.status == status, answer
