"""Unwritten memory is filled also where it is easily overlooked: late in a long job, and before torch is imported."""

import pytest
from long_job import Job
from support import detaudit, line_with

# The allocation is so large that it gets new pages, which hold zeros. So plain runs agree.
PENALTY = "x = x + torch.{}(1 << 24)[-4:] * model[0].bias"


@pytest.mark.long
def test_a_term_that_begins_late_is_provoked_though_it_calls_no_model(tmp_path):
    job = Job(tmp_path, late=PENALTY.format("empty"), steps=33)
    answer = job.audit("--runs", 2, "--quick")
    assert answer.status == 1, answer
    assert answer.brief("cause", "line") == [("uninitialized-memory", line_with(job.path, "torch.empty"))], answer
    job = Job(tmp_path, late=PENALTY.format("zeros"), steps=33)
    assert (job.audit().status, job.launches) == (0, 3)


@pytest.mark.long
def test_an_unwritten_array_is_named_in_a_program_that_uses_numpy_alone(tmp_path):
    path = tmp_path / "score.py"
    path.write_text("import numpy as np\ncounts = np.empty(1 << 23)\ncounts[0] = 1\nprint(counts[:4].sum())\n")
    answer = detaudit(tmp_path, "script", "--runs", "2", path, preloaded="command")
    assert answer.brief("cause", "line") == [("uninitialized-memory", line_with(path, "np.empty"))], answer
    path.write_text(path.read_text().replace("counts[0]", "counts[:4]"))
    assert detaudit(tmp_path, "script", "--runs", "2", path, preloaded="command").status == 0
