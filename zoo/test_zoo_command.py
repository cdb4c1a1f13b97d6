"""Some of the same models through `detaudit run`."""

import os
from pathlib import Path

import faults
import plain
import pytest
import torchvision
from catalogue import CASES, Case, images
from judging import expect_only, expect_pass
from support import HELPERS, ROOT, detaudit

MODEL_FILE = """
from catalogue import CASES
from faults import Fault

case, fault = CASES[{name!r}], {fault!r}
model, inputs = case.build()
if fault:
    fault.plant(model)
if case.step:
    step = case.step

def get_inputs():
    return inputs
"""


def run(folder, *words):
    path = os.pathsep.join(filter(None, map(str, [Path(__file__).parent, HELPERS, ROOT, os.getenv("PYTHONPATH", "")])))
    answer = detaudit(folder, "run", *words, PYTHONPATH=path)
    assert answer.report and answer.status == {"identical": 0, "diverged": 1}.get(answer.report["verdict"]), answer
    return answer.report, repr(answer)


@pytest.mark.parametrize(
    ("name", "phase"),
    [
        ("faster_rcnn_training", "backward"),
        ("timm_efficientnet", "forward"),
        ("gpt2_generate", "forward"),
        ("gat", "backward"),
        ("torchattacks_pgd_l2", "backward"),
    ],
)
@pytest.mark.parametrize("planted", [False, True], ids=["clean", "faulty"])
def test_a_model_file(tmp_path, name, phase, planted):
    fault = faults.choose(name, CASES[name], phase) if planted else None
    (tmp_path / "net.py").write_text(MODEL_FILE.format(name=name, fault=fault))
    answer = run(tmp_path, "net.py", "--runs", faults.RUNS)
    if fault:
        expect_only(*answer, module=fault.layer, phase=phase, cause=fault.cause)
    else:
        expect_pass(*answer)


def test_a_factory_in_an_installed_package_trains(tmp_path):
    case = Case(lambda: (torchvision.models.mnasnet0_5(), [images(32, batch=4)]))
    assert plain.distinct_results(case, *case.build(), runs=2) == 1
    words = "--input", "4x3x32x32", "--loop", "train", "--steps", "2", "--runs", "2"
    expect_pass(*run(tmp_path, "torchvision.models:mnasnet0_5", *words))


@pytest.mark.parametrize(
    ("factory", "arguments"),
    [
        ("timm:create_model", ["resnet18", "num_classes=10"]),
        ("torchvision.models:resnet50", ["num_classes=10"]),
    ],
)
def test_a_factory_gets_its_arguments_from_the_command_line(tmp_path, factory, arguments):
    words = [word for argument in arguments for word in ("--init-arg", argument)]
    expect_pass(*run(tmp_path, factory, *words, "--input", "2x3x32x32", "--runs", "2"))
