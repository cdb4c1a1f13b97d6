"""Recording leaves the bits as they are. Where it may not, it names the op, and no verdict rests on it alone."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from preload import with_preloaded_program
from support import brief, environment, line_with, script, write
from support import detaudit as command
from torch.utils.checkpoint import checkpoint

import detaudit
from detaudit.features import PLAIN_PATHS

pytestmark = pytest.mark.needs("plain paths")
# One op of each of the tables in `plain_paths.py`, and one that needs each of the mendings in `keys.py`.
KNOWN = ["linalg.svdvals", "max", "nn.functional.bilinear", "nn.functional.layer_norm", "einsum", "cumprod"]
PARTS = 4


def assert_unchanged(folder, *words):
    command_line = [sys.executable, Path(__file__).with_name("op_samples.py"), *map(str, words)]
    done = subprocess.run(command_line, env=environment(folder), capture_output=True, text=True)
    assert done.returncode == 0 and ", 0 changed" in done.stdout, done.stdout + done.stderr


@pytest.mark.long
def test_a_seeded_slice_of_torchs_op_samples_is_unchanged(tmp_path):
    assert_unchanged(tmp_path, "--ops", 8, "--samples", 2, "--seed", 0, "--only", *KNOWN)


@pytest.mark.long
@pytest.mark.parametrize("part", range(PARTS))
def test_every_op_of_torchs_is_unchanged(tmp_path, part):
    assert_unchanged(tmp_path, "--samples", 3, "--part", part, PARTS)


def gradient_of_product(x, checkpointed):
    x = x.clone().requires_grad_()
    product = checkpoint(torch.prod, x, use_reentrant=False) if checkpointed else x.prod()
    return torch.autograd.grad(product, x)[0]


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("faulty", [False, True])
def test_a_fault_that_only_the_plain_bits_lead_to_is_found(checkpointed, faulty):
    x = torch.rand(50, generator=torch.Generator().manual_seed(0)) + 0.5
    plain = gradient_of_product(x, checkpointed)

    def audited():
        gradient = gradient_of_product(x, checkpointed)
        is_plain = torch.equal(gradient, plain)
        return torch.nn.Tanh()(torch.rand(3, generator=unseeded()) if faulty and is_plain else gradient)

    report = detaudit.run(audited, runs=2)
    assert report.verdict.exit_status == faulty
    if not faulty:
        assert any("the last bits of `prod`" in remark for remark in report.remarks) == checkpointed


def unseeded():
    generator = torch.Generator()
    generator.seed()
    return generator


def test_without_the_detour_the_op_is_named(monkeypatch):
    monkeypatch.setitem(PLAIN_PATHS.names, "torch.library", "absent")
    report = detaudit.run(lambda: torch.linalg.svdvals(torch.eye(3)), runs=2)
    assert report.verdict.exit_status == 0
    assert any("the last bits of `_linalg_svd`" in remark for remark in report.remarks)


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_a_fault_in_an_op_on_a_detour_has_its_line_and_phase():
    library = torch.library.Library("aten", "IMPL")
    divide = torch.library.get_kernel("aten::div.Tensor", "CPU").call_boxed

    def audited():
        x = torch.full((5,), 2.0, requires_grad=True)
        product = x.prod()
        product.backward()
        return x.grad

    def racy(keys, *args):
        return divide(keys, *args).add_(torch.rand(1, generator=unseeded()))

    try:
        library.impl("div.Tensor", racy, "CPU", with_keyset=True)
        report = detaudit.run(audited, runs=2)
    finally:
        library._destroy()
    assert brief(report, "cause", "op", "phase", "line") == [
        ("kernel", "aten.div", "backward", line_with(audited, "x.prod()"))
    ]


PRODUCT = """
    torch.manual_seed(0)
    x = (torch.rand(50) + 0.5).requires_grad_()
    if "hooked" in sys.argv:
        torch.autograd.graph.save_on_cpu().__enter__()
    product = x.prod()
    product.backward()
    is_plain = torch.equal(x.grad, product / x)
    print(nn.Tanh()(torch.tensor(np.random.rand(2) if is_plain and "faulty" in sys.argv else 0.0)).tolist())
    with open("values.txt", "w") as file:
        print(is_plain, torch.linalg.svdvals(torch.randn(30, 30)).tolist(), file=file)
"""


def test_record_leaves_the_bits_or_names_the_op(tmp_path):
    path, values = write(tmp_path, PRODUCT, "train.py"), tmp_path / "values.txt"
    subprocess.run([sys.executable, path], cwd=tmp_path, env=with_preloaded_program(environment(tmp_path)), check=True)
    plain = values.read_text()
    values.unlink()
    answer = command(tmp_path, "record", "-o", "kept", path)
    assert values.read_text() == plain and plain.startswith("True") and "last bits" not in answer.err, answer

    answer = command(tmp_path, "record", "-o", "changed", path, "hooked")
    assert values.read_text() != plain and "the last bits of `prod`" in answer.err, answer
    assert "the last bits of `prod`" in " ".join(command(tmp_path, "diff", "changed", "changed").report["remarks"])


@pytest.mark.long
@pytest.mark.parametrize("faulty", [False, True])
def test_a_script_whose_plain_runs_differ_does_not_pass(tmp_path, faulty):
    _, answer = script(tmp_path, PRODUCT, "hooked", *["faulty"] * faulty)
    assert answer.status == faulty, answer
