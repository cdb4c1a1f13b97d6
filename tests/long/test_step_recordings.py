"""Recordings that keep only each step's results."""

import json
import re
import shlex

import pytest
from long_job import ENTROPY, LATE, STEPS, Job
from support import detaudit, line_with

FAULT = f"if step == {LATE} and 'FAULT' in os.environ: model[2].bias.data += 1e-3"


def record(job, name, *flags, **variables):
    answer = job.run("record", "-o", name, *(flags or ("--depth", "steps")), **variables)
    assert answer.status == 0, answer
    return answer


@pytest.mark.long
def test_diff_names_the_step_its_tensors_and_a_command_that_finds_the_line(tmp_path):
    job = Job(tmp_path, each=FAULT)
    assert record(job, "a").out.startswith("[[[")
    record(job, "b")
    record(job, "c", FAULT="1")
    same, other = (detaudit(tmp_path, "diff", "a", name) for name in "bc")
    assert (same.status, same.report["coverage"]["steps"], same.report["coverage"]["ops"]) == (0, STEPS, 0)
    first = {(each["role"], each["name"]) for each in other.report["results"] if each["step"] == LATE}
    assert (other.status, other.report["first_step"], other.findings) == (1, LATE, []), other
    assert {("output", ""), ("gradient", "2.bias"), ("parameter", "2.bias")} <= first

    (flags,) = re.findall(r"`detaudit record (.*?)`", " ".join(other.report["remarks"]))
    record(job, "d", *shlex.split(flags))
    record(job, "e", *shlex.split(flags), FAULT="1")
    closer = detaudit(tmp_path, "diff", "d", "e")
    assert closer.brief("line", "step") == [(line_with(job.path, "1e-3"), LATE)], closer
    assert f"stopped after step {shlex.split(flags)[1]};" in " ".join(closer.report["remarks"]), flags

    record(job, "ops", "--depth", "ops")
    assert [detaudit(tmp_path, "diff", "ops", name).status for name in "ac"] == [0, 1]


def cut_off(folder, name, step):
    """Leave a recording as a killed run does: no end, and half a line."""
    manifest, trace = folder / name / "recording.json", folder / name / "main.jsonl"
    manifest.write_text(json.dumps({k: v for k, v in json.loads(manifest.read_text()).items() if k != "sizes"}))
    header, *lines = trace.read_text().split("\n")[:-1]
    batches = [json.loads(line) for line in lines]
    for batch in batches:
        batch["events"] = [event for event in batch["events"] if event[1] < step]
        batch["notes"] = [note for note in batch["notes"] if note["note"] != "end"]
    trace.write_text("\n".join([header, *map(json.dumps, batches), '{"frames":[']))


def test_a_recording_that_was_cut_off_is_compared_as_far_as_it_goes(tmp_path):
    job = Job(tmp_path, each=FAULT)
    record(job, "whole")
    record(job, "cut", FAULT="1")
    cut_off(tmp_path, "cut", LATE + 5)
    assert detaudit(tmp_path, "diff", "whole", "cut").report["first_step"] == LATE
    cut_off(tmp_path, "cut", LATE - 5)
    answer = detaudit(tmp_path, "diff", "whole", "cut")
    assert (answer.status, answer.report["coverage"]["steps"]) == (3, LATE - 5) and "as far as" in answer.out


def test_generators_are_named_and_an_output_alone_gives_no_answer(tmp_path):
    each = f"""
        if step == 9: model(x * {ENTROPY})
        if step == {LATE} and 'RESEED' in os.environ: torch.manual_seed(time.time_ns())
        if step == {LATE}: x = x * np.random.default_rng(None if 'DRAW' in os.environ else 0).random()
    """
    job = Job(tmp_path, each=each)
    for name, variables in {"a": {}, "b": {}, "torch": {"RESEED": "1"}, "numpy": {"DRAW": "1"}}.items():
        record(job, name, **variables)
    doubt, reseeded, drawn = (detaudit(tmp_path, "diff", "a", name) for name in ("b", "torch", "numpy"))
    assert (
        doubt.status == 3
        and "at step 9" in doubt.out
        and "detaudit script --steps 11 train.py" in " ".join(doubt.report["remarks"])
    )
    assert reseeded.status == 1 and f"train.py:{line_with(job.path, 'RESEED')}" in " ".join(reseeded.report["remarks"])
    assert drawn.brief("cause", "line") == [("random-state", line_with(job.path, "DRAW"))], drawn


def test_a_step_with_as_many_parameters_as_a_resnet_18_takes_under_2_kb(tmp_path):
    before = """
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(31)))
        optimizer = torch.optim.SGD(model.parameters())
    """
    record(Job(tmp_path, before=before, steps=100), "a")
    assert 62 * 2 * 8 < (tmp_path / "a/main.jsonl").stat().st_size / 100 < 2000
