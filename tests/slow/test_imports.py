"""What a package imports, and what it may be imported beside. Only a new interpreter can tell."""

import io
import subprocess
import sys

import pytest
import torch
from support import ROOT
from torch import nn

from detaudit import fixes


def test_loading_a_spec_imports_no_torch_and_warns_of_nothing():
    code = (
        "import sys; from pathlib import Path; import detaudit.spec.starter; from detaudit.spec.load import load_specs;"
        "load_specs(Path('configs/upsample_attack.yaml'), {}); print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-W", "error", "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert {"pydantic", "torch", "numpy"} & set(done.stdout.split()) == {"pydantic"}, done.stderr


def test_the_table_does_not_import_torch():
    modules = "detaudit.ops.explain, detaudit.ops.scratch, detaudit.ops.cuda_errors"
    program = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_a_saved_model_keeps_them_in_a_new_process_that_never_imports_dynamo():
    model, saved = nn.Upsample(scale_factor=2, mode="bilinear"), io.BytesIO()
    with fixes.apply(model):
        torch.save(model, saved)
    program = """
import io, sys, torch
model = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)
output = model(torch.ones(1, 1, 3, 3, requires_grad=True))
output.sum().backward()
print(output.grad_fn.name(), "torch._dynamo" in sys.modules)
print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("detaudit.")}))
"""
    done = subprocess.run([sys.executable, "-c", program], input=saved.getvalue(), capture_output=True, cwd=ROOT)
    assert done.stdout.decode().splitlines() == ["_LinearBackward False", "errors features fixes"], done.stderr.decode()


@pytest.mark.long
def test_torch_compile_can_be_imported_and_used_under_the_redirect():
    program = """
import torch
from detaudit.record.forecast.redirect import cuda_on_cpu
with cuda_on_cpu():
    step = torch.compile(lambda x: x.cuda().to(0) + torch.ones(2, device="cuda"), backend="eager", fullgraph=True)
    print(step(torch.ones(2)).tolist())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.stdout == "[2.0, 2.0]\n", done.stderr


def test_only_reading_imports_pydantic(tmp_path):
    program = """
import pathlib, sys
from detaudit.report.formats import json_format
from detaudit.report import model, outputs, terminal
path = pathlib.Path(sys.argv[1])
outputs.write_reports([model.Report(verdict=model.Verdict.IDENTICAL, runs=2)], {"json": path})
print(*{"pydantic", "torch", "jinja2"} & set(sys.modules), end="|")
json_format.read(path)
print(*{"pydantic", "torch", "jinja2"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "r.json"], text=True) == "|pydantic\n"
