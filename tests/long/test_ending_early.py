"""Audits that end before their work is done: by a budget, by Ctrl-C, or because a run has shown enough."""

import functools
import json
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest
from long_job import ENTROPY, LATE, Job
from preload import with_preload
from support import detaudit, environment, line_with, write

from detaudit.audit import audit
from detaudit.diagnose import follower, runner
from detaudit.diagnose.progress import Silent
from detaudit.one_setup import OneSetup
from detaudit.spec.load import load_specs
from detaudit.suite import options_of
from detaudit.workloads.audit_files import FilePolicy
from detaudit.workloads.script import ScriptWorkload

NOISE = f"x = x + {ENTROPY}"
ENDLESS = 10**9
job_in = functools.partial(Job, by_hand=True)


def hang(launch, step):
    """Code that makes one launch stay in a step, once its trace has been written, and says so."""
    return f"""
        if launch == {launch} and step >= {step}:
            time.sleep(1.1)
            if step == {step} + 1: open("hanging", "w").close(); time.sleep(600)
    """


def interrupted(job, *flags):
    """The command is a new interpreter, since the signal must reach it."""
    variables = environment(job.folder, **job.variables)
    job.forget_launches()
    process = subprocess.Popen(
        [sys.executable, "-m", "detaudit", "script", "--json", "report.json", *flags, "train.py"],
        cwd=job.folder,
        env=with_preload(variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while not (job.folder / "hanging").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    out, _ = process.communicate()
    return process.returncode, out, json.loads((job.folder / "report.json").read_text())


@pytest.mark.long
def test_ctrl_c_in_a_clean_audit_says_what_was_covered_and_blames_no_warm_up(tmp_path):
    job = job_in(tmp_path, before=f"model(torch.ones(4) * {ENTROPY})", each=hang(1, 20))
    status, out, report = interrupted(job)
    assert (status, report["unfinished"], report["findings"]) == (3, "interrupted", [])
    assert "2 runs agree in the first 21 steps" in out


@pytest.mark.long
def test_ctrl_c_during_the_proof_reports_the_origin_as_unproved_and_keeps_the_baseline(tmp_path):
    job = job_in(tmp_path, before="augment = np.random.default_rng()", each=hang(2, 5), late="x = x * augment.random()")
    status, out, report = interrupted(job, "--baseline", "known.json", "--update-baseline")
    assert (status, report["explained"], report["first_step"]) == (1, False, LATE) and "unproved" in out
    assert [(each["line"], each["confirmed"]) for each in report["findings"]] == [
        (line_with(job.path, "random()"), False)
    ]
    assert not (tmp_path / "known.json").exists()


def test_a_budget_that_ends_in_the_first_run_is_no_pass(tmp_path):
    write(tmp_path, "time.sleep(600)", "train.py")
    answer = detaudit(tmp_path, "script", "--budget", 0.5, "train.py", preloaded="command")
    assert (answer.status, answer.report["unfinished"]) == (3, "budget") and "the budget ran out" in answer.out


class Impatient(Silent):
    """Keeps what is told, and ends the budget once so many runs have begun."""

    def __init__(self, runs):
        self.told, self.positions, self._runs = [], [], runs

    def show(self, position):
        self.positions.append(position)
        if len(self.starts) > self._runs:
            raise follower.OutOfTime

    @property
    def starts(self):
        pairs = zip([None, *self.positions], self.positions, strict=False)
        return [now for then, now in pairs if then is None or (then.purpose, then.number) != (now.purpose, now.number)]

    def found(self, text):
        self.told.append(text)


def audit_here(job, monkeypatch, progress, **keys):
    """Audit in this process, where a look may be as short as the program's start."""
    monkeypatch.setattr(runner, "FIRST_LOOK_S", 0.0)
    monkeypatch.setattr(follower, "START_UPS", 1)
    for name, value in environment(job.folder, **job.variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(job.folder)
    (spec,) = load_specs(None, {"script": ["train.py"], **keys})
    (scratch := job.folder / "tmp" / "scratch").mkdir()
    with closing(ScriptWorkload(spec, scratch, FilePolicy())) as workload:
        return audit(OneSetup(runner.Runner(workload, scratch, 3, progress), options_of(spec, job.folder)))


@pytest.mark.long
def test_an_endless_job_is_ended_to_tell_an_early_fault(tmp_path, monkeypatch):
    job, progress = job_in(tmp_path, each=f"if step == 0: {NOISE}", steps=ENDLESS), Impatient(runs=9)
    report = audit_here(job, monkeypatch, progress, quick=True)
    assert [finding.line for finding in report.findings] == [line_with(job.path, "urandom")]
    assert report.verdict == "diverged" and len(progress.starts) == 2 and "at step 0" in progress.told[0]


@pytest.mark.long
def test_a_look_at_an_endless_clean_job_is_no_pass_and_leaves_no_checkpoint(tmp_path, monkeypatch):
    before = "if os.path.exists('last.pt'): model.load_state_dict(torch.load('last.pt'))"
    each = f"if step == 0: torch.save(model.state_dict(), 'last.pt')\nmodel(x * {ENTROPY})"
    job, progress = job_in(tmp_path, before=before, each=each, steps=ENDLESS), Impatient(runs=2)
    report = audit_here(job, monkeypatch, progress, depth="ops")
    assert (report.verdict, report.unfinished, progress.told) == ("inconclusive", "budget", [])
    assert f"2 runs agree in the first {report.coverage.steps:,} step" in report.failure.message
    assert report.coverage.steps > 0 and not (tmp_path / "last.pt").exists()


@pytest.mark.long
def test_a_run_that_has_parted_is_ended_and_its_difference_told_before_that(tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "WORTH_ENDING_S", -1e9)
    # Only ending it early gets the second launch out of its loop.
    job = Job(tmp_path, late=f"{NOISE}; time.sleep(0.02)", steps=f"{ENDLESS} if launch == 1 else {LATE + 5}")
    progress = Impatient(runs=9)
    with monkeypatch.context() as patches:
        patches.setattr(follower.Follower, "_is_late", lambda *_: False)
        report = audit_here(job, monkeypatch, progress, quick=True)
    assert report.first_step == LATE and progress.told[0].startswith(f"run 2 differs from run 1 at step {LATE}")
    assert any(each.step and each.steps == LATE + 5 and each.seconds_left is not None for each in progress.positions)


@pytest.mark.parametrize("flags", [("--fix",), ("--repro", "out"), ("--baseline", "b.json", "--update-baseline")])
def test_quick_is_refused_beside_what_needs_a_proof(tmp_path, flags):
    answer = detaudit(tmp_path, "script", "--quick", *flags, write(tmp_path, "", "train.py"))
    assert answer.status == 2 and "quick" in answer.err


def test_quick_names_the_op_in_a_model_and_passes_its_clean_twin(tmp_path):
    text = "planted.keep_racy_kernels()\ndef get_model():\n    return nn.Sequential(nn.Linear(64, 64), {})"
    write(tmp_path, text.format("planted.ForwardKernel()"))
    answer = detaudit(tmp_path, "run", "net.py", "--input", "4x64", "--quick", preloaded=True)
    assert (answer.status, answer.report["runs"], answer.report["proof"]) == (1, 2, None)
    assert answer.brief("module", "op", "confirmed", "size") == [("1", "aten.softshrink", False, None)]
    write(tmp_path, text.format("nn.Tanh()"))
    clean = detaudit(tmp_path, "run", "net.py", "--input", "4x64", "--quick", "--depth", "steps", preloaded=True)
    assert (clean.status, clean.report["runs"], clean.report["unfinished"]) == (0, 5, None)
