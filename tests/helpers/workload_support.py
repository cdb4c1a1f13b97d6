"""A watcher that keeps values, for the tests of the loops."""

import json
import sys
import textwrap
from collections import defaultdict

import pytest
import torch

from detaudit.spec.load import load_specs
from detaudit.tensors import contents
from detaudit.workloads.child import execution
from detaudit.workloads.child.job import perform


class Keeper:
    def __init__(self):
        self.results = defaultdict(list)
        self.remarks, self.steps, self.outputs, self.calls = [], [], [], []

    def loaded(self, device):
        self.device = device

    def watch(self, model, inputs, facts):
        self.model, self.inputs, self.facts = model, inputs, facts
        model.register_forward_hook(self._note, with_kwargs=True)

    def _note(self, model, args, kwargs, output):
        self.calls.append((args, kwargs))
        self.outputs.append(output)

    def begin_step(self, step, last):
        self.steps.append((step, last))

    def set_phase(self, phase):
        pass

    def result(self, role, value):
        copies = {path: tensor.detach().clone() for path, tensor in contents(value).tensors}
        self.results[role].append(copies.get("", copies))

    def changed(self, role, tensors):
        if named := {name: now for name, now, then in tensors if not torch.equal(now, then)}:
            self.result(role, named)

    def remark(self, text):
        self.remarks.append(text)

    @property
    def gradients(self):
        return {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}


def run_spec(spec, **options):
    keeper = Keeper()
    perform(json.loads(json.dumps(spec.model_dump(mode="json"))), keeper, **options)
    return keeper


@pytest.fixture
def isolated(monkeypatch):
    """`perform` expects a process of its own."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    with torch.random.fork_rng(devices=[]):
        yield
    if execution._current:
        execution._current.close()
        execution._current = None


@pytest.fixture
def run(tmp_path, isolated):
    """One run of `source`, saved as net.py, under the spec keys given."""

    def once(source, *, reload=True, **keys):
        (tmp_path / "net.py").write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(source))
        (tmp_path / "audit.yaml").write_text(json.dumps({"model": "net.py", "device": "cpu", **keys}))
        return run_spec(load_specs(tmp_path / "audit.yaml", {})[0], reload=reload)

    return once
