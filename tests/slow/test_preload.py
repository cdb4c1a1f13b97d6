"""The preloaded runs of other tests must be like those in new interpreters, and must hide no difference."""

from pathlib import Path

import preload
import pytest
from file_support import wait_until
from support import TRAIN, detaudit, line_with, write

from detaudit.diff import diff
from detaudit.processes import is_running

PROGRAM = """
    torch.manual_seed(0)
    train(nn.Linear(8, 8), torch.utils.data.DataLoader(torch.randn(4, 8), 2, num_workers=1))
    print(sys.argv, __name__, __file__, sys.path[0], os.getcwd(), file=open("views", "a"))
"""


@pytest.mark.long
def test_a_preloaded_run_is_recorded_as_any_other_is(tmp_path):
    path = write(tmp_path, TRAIN + PROGRAM)
    marks = preload.lasting_file()
    path.write_text(f"import sys; print('torch' in sys.modules, file=open('{marks}', 'a'))\n" + path.read_text())
    for name, preloaded in (("first", False), ("second", True)):
        assert detaudit(tmp_path, "record", "-o", name, "net.py", "word", preloaded=preloaded).status == 0
    assert Path(marks).read_text().split() == ["False", str(preload.enabled)]
    new_view, preloaded_view = (tmp_path / "views").read_text().splitlines()
    assert new_view == preloaded_view
    report = diff(tmp_path / "first", tmp_path / "second")
    assert (report.verdict, report.coverage.processes, report.changes) == ("identical", 2, ())


@pytest.mark.long
@pytest.mark.parametrize("draw", ["torch.rand(4)", "torch.tensor(np.random.rand(4))", "torch.tensor(random.random())"])
def test_preloaded_runs_do_not_share_a_seed(tmp_path, draw):
    path = write(tmp_path, f"print({draw}.tolist())")
    for name in "12":
        assert detaudit(tmp_path, "record", "-o", name, path, preloaded=True).status == 0
    (finding,) = diff(tmp_path / "1", tmp_path / "2").findings
    assert (finding.cause, finding.line) == ("random-state", line_with(path, draw))


def test_each_preloaded_run_has_another_hash_seed_than_the_run_before_it(tmp_path):
    path = write(tmp_path, "print(torch.tensor(hash('word')).item())")
    for name in "12":
        assert detaudit(tmp_path, "record", "-o", name, path).status == 0
    assert diff(tmp_path / "1", tmp_path / "2").verdict == "diverged"


def test_a_program_that_does_not_name_torch_does_not_find_it_imported(tmp_path):
    (tmp_path / "train.py").write_text("import sys; print(*sys.modules, file=open('modules', 'w'))")
    detaudit(tmp_path, "record", "-o", "run", "train.py")
    assert "torch" not in (tmp_path / "modules").read_text().split()


def test_a_preloaded_run_ends_with_its_audit(tmp_path):
    pid = preload.lasting_file()
    program = f"""
    print(os.getpid(), file=open("{pid}", "w"), flush=True)
    open("large", "w")
    """
    (tmp_path / "large").write_text("x" * 1000)
    path = write(tmp_path, "    import atexit; atexit.register(time.sleep, 600)" + program)
    assert detaudit(tmp_path, "script", "--keep-limit", "999B", path, preloaded=True).status == 3
    wait_until(lambda: not is_running(int(pid.read_text())))
