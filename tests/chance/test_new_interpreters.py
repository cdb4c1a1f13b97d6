"""What a process settles once shows in the audit of a model, and what it carries from run to run does not."""

import json
import subprocess
import sys
import textwrap

import pytest
import torch
from support import detaudit, environment, line_with, write

from detaudit import UsageError, run

SHARED = """
    rng = np.random.default_rng(0)
    TABLE = np.random.default_rng().normal(size=4)
    NAMES = {"audio", "video"}
"""
MODEL = """
    from shared import NAMES, TABLE, rng
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.tensor({weights}).float()
        def forward(self, x):
            return {more}(x * self.weights)
"""
IN_ORDER_OF_SET = "[float(name == 'audio') for name in NAMES] * 2"


def project(folder, weights, more=""):
    """A model whose helper lies outside its own folder, and so is imported once in each process."""
    (folder / "models").mkdir()
    shared = write(folder, SHARED, "shared.py")
    text = MODEL.format(weights=weights, more=more)
    return shared, write(folder / "models", text), f"{folder}:{environment(folder)['PYTHONPATH']}"


def audit(folder, path, search_path, *flags):
    return detaudit(folder, "run", path, "--input", "4", "--loop", "forward", *flags, PYTHONPATH=search_path)


@pytest.mark.long
def test_a_set_in_a_model_is_named(tmp_path):
    _, path, search_path = project(tmp_path, IN_ORDER_OF_SET)
    answer = audit(tmp_path, path, search_path, "--runs", "2")
    assert answer.brief("cause", "line") == [("hash-order", line_with(path, "in NAMES"))], answer


@pytest.mark.long
def test_an_unseeded_table_of_another_module_is_named(tmp_path):
    shared, path, search_path = project(tmp_path, "TABLE")
    answer = audit(tmp_path, path, search_path, "--runs", "2")
    assert answer.brief("cause", "line") == [("random-state", line_with(shared, "TABLE"))], answer


@pytest.mark.long
@pytest.mark.parametrize(("more", "causes"), [("", []), ("planted.UnseededNoise()", [("random-state",)])])
def test_a_seeded_generator_of_another_module_is_no_finding(tmp_path, more, causes):
    _, path, search_path = project(tmp_path, "rng.normal(size=4)", more)
    answer = audit(tmp_path, path, search_path, "--runs", "3")
    assert (answer.status, answer.brief("cause")) == (len(causes), causes), answer


FUNCTIONS = f"""
    import shared
    def of_set():
        return torch.tensor({IN_ORDER_OF_SET.replace("NAMES", "shared.NAMES")})
    def of_table():
        return torch.tensor(shared.TABLE)
    def of_generator():
        return torch.tensor(shared.rng.normal(size=4))
    noise = np.random.default_rng()
    def seeded_by_caller():
        return torch.tensor(noise.normal(size=4))
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "causes", "compared"),
    [
        ("of_set", ["hash-order"], True),
        ("of_table", ["random-state"], True),
        ("of_generator", [], True),
        ("seeded_by_caller", [], False),
    ],
)
def test_the_api_takes_a_function_to_new_interpreters(tmp_path, name, causes, compared):
    write(tmp_path, SHARED, "shared.py")
    write(tmp_path, FUNCTIONS, "functions.py")
    program = f"""
        import json, detaudit, functions, numpy
        functions.noise = numpy.random.default_rng(0)
        report = detaudit.run(functions.{name}, runs=2, fresh=True)
        print(json.dumps([report.verdict, [each.cause for each in report.findings], not report.coverage.not_compared]))
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment(tmp_path))
    assert json.loads(printed) == ["diverged" if causes else "identical", causes, compared]


def test_a_target_that_cannot_be_imported_has_hash_order_listed(monkeypatch):
    monkeypatch.delenv("DETAUDIT_FRESH")
    report = run(lambda: torch.ones(2), runs=2)
    (listed,) = report.coverage.not_compared
    assert report.verdict == "identical" and listed.startswith("hash order and autotuning, since the target cannot")
    with pytest.raises(UsageError, match="new interpreter"):
        run(lambda: torch.ones(2), runs=2, fresh=True)


@pytest.mark.long
def test_a_marked_test_is_run_in_new_interpreters_too(tmp_path):
    tests = """
        import pytest
        @pytest.mark.detaudit(runs=2)
        @pytest.mark.parametrize("order", [list, sorted])
        def test_order(order, monkeypatch, tmp_path):
            nn.Tanh()(torch.tensor([float(name == "a") for name in order({"a", "b"})]))
    """
    path = write(tmp_path, tests, "test_marked.py")
    variables = environment(tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", DETAUDIT_FRESH="")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "detaudit.pytest_plugin", path]
    printed = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True).stdout
    assert "test_order[list]  FAILED" in printed and "error[hash-order]" in printed, printed
    assert "test_order[sorted]  PASSED" in printed and "not compared" not in printed, printed
