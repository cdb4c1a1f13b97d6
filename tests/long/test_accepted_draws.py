"""An accepted generator must not hide another line that draws from it, in steps that were not looked at closely."""

import pytest
from long_job import LATE, Job
from support import line_with

GENERATORS = {
    "numpy": ("", "np.random.rand()"),
    "torch": ("generator = torch.Generator(); generator.manual_seed(launch)", "torch.rand(1, generator=generator)"),
}


def job_with(folder, generator, since, *, new):
    before, draw = GENERATORS[generator]
    before += f"\ndef augment(x):\n    return x + {draw}"
    each = f"if step >= {since}: x = augment(x)\nif step == {LATE + 4}: x = augment(x * 2)"
    return Job(folder, before=before, each=each + f"\nif step == {LATE + 8}: x = x * {draw}  # new" * new)


@pytest.mark.parametrize(("generator", "since"), [("numpy", LATE), ("torch", 0)])
@pytest.mark.long
def test_a_new_line_that_draws_late_from_an_accepted_generator_fails(tmp_path, generator, since):
    flags = "--runs", 2, "--baseline", "known.json"
    job = job_with(tmp_path, generator, since, new=False)
    accepted = line_with(job.path, "return x +")
    written = job.audit(*flags, "--update-baseline")
    assert written.status == 0 and written.brief("line", "allowed") == [(accepted, True)], written

    job = job_with(tmp_path, generator, since, new=True)
    answer = job.audit(*flags)
    assert answer.status == 1, answer
    assert answer.brief("line", "allowed") == [(accepted, True), (line_with(job.path, "# new"), False)]
