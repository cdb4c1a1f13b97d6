"""A verified fix must work when it is pasted as the report gives it."""

import re
import runpy

import pytest
import torch
from support import write

import detaudit

X = torch.ones(2, 8)


def audit(folder, body, name, **options):
    path = write(folder, "def function(x):\n" + "".join(f"    {line}\n" for line in body.split("\n")), name)
    return detaudit.run(runpy.run_path(str(path))["function"], X, runs=3, **options)


@pytest.mark.parametrize(
    "body",
    [
        "a, b = np.random.default_rng(), np.random.RandomState()\nreturn x * a.random() * b.rand()",
        "a = np.random.Generator(np.random.PCG64())\nreturn x * a.random()",
        "a = np.random.default_rng(np.random.SeedSequence())\nreturn x * a.random()",
        "a = np.random.RandomState(3)\na.seed(time.time_ns() % 2**32)\nreturn x * a.rand()",
        "a = np.random.Generator(np.random.PCG64(np.random.SeedSequence(None)))\nreturn x * a.random()",
        "a = random.Random()\nreturn x * a.random()",
        "a = random.Random(1)\na.seed()\nreturn x * a.random()",
        "torch.seed()\nreturn x * torch.rand(8)",
        "noise = torch.Generator()\nnoise.seed()\nreturn x * torch.rand(8, generator=noise)",
        "w = torch.empty(8, 8, requires_grad=True)\nreturn x @ w + 1",
        "return x + x.new_empty(8)",
    ],
)
def test_the_pasted_edits_make_the_audit_pass(tmp_path, body):
    report = audit(tmp_path, body, "faulty.py", fix=True)
    assert report.fix_trial.verified, report
    for edit in (edit for remedy in report.fix_trial.remedies for edit in remedy.edits):
        old = re.fullmatch(r"in place of `(.*)` at .*faulty\.py:\d+", edit.where)[1]
        assert old in body
        body = body.replace(old, edit.code)
    assert audit(tmp_path, body, "fixed.py").verdict == "identical"


@pytest.mark.parametrize("times", [1, 2])
def test_a_seeding_that_runs_again_gets_a_warning(tmp_path, times):
    body = f"return [x * np.random.default_rng().random() for _ in range({times})]"
    (finding,) = audit(tmp_path, body, "faulty.py").findings
    assert any("the same numbers each time" in note for note in finding.notes) == (times > 1)
