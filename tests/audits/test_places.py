"""Each origin is at its own line, module and model, also behind another or behind an allowed one."""

import planted
import pytest
import torch
from support import brief, line_with, write
from support import detaudit as command
from torch import nn

import detaudit
from detaudit.report.formats import html
from detaudit.report.terminal import as_text

pytestmark = pytest.mark.usefixtures("racy_kernels")
X = torch.linspace(-2, 2, 512).view(16, 32)


def origins(report):
    return [(row.module, row.phase) for row in report.layers if row.status == "origin"]


def test_the_layers_of_two_models_are_told_apart():
    generator = nn.Sequential(nn.Linear(32, 32), planted.ForwardKernel())
    critic = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
    report = detaudit.run(lambda: critic(generator(X)), runs=2)
    (finding,) = report.findings
    rows = {row.module_type: row for row in report.layers if row.module == "1"}
    assert (rows["ForwardKernel"].status, rows["Tanh"].status) == ("origin", "inherited")
    assert finding.model == rows["ForwardKernel"].model != rows["Tanh"].model
    assert finding.model in as_text(report) and rows["Tanh"].model in html.dumps([report])
    assert {row.model for row in detaudit.run(generator, X, runs=2).layers} == {None}


def test_an_origin_behind_another_is_an_origin_in_the_table_and_the_map():
    layers = nn.Linear(32, 32), planted.BackwardKernel(), planted.ForwardKernel(), nn.Tanh(), planted.UnseededNoise()
    report = detaudit.run(nn.Sequential(*layers), X, runs=2)
    assert origins(report) == [("2", "forward"), ("4", "forward"), ("1", "backward")]
    for row in report.layers:
        assert (row.status == "origin") == any(stretch.status == "origin" for stretch in row.history)


@pytest.mark.long
def test_the_module_that_holds_a_set_is_the_origin_and_not_the_layers_that_it_orders(tmp_path):
    text = """
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleDict({name: nn.Linear(4, 4) for name in "abcdefghijkl"})
        def forward(self, x):
            for name in set(self.heads):
                x = self.heads[name](x)
            return x
    model = nn.Sequential(nn.Tanh(), Heads())
    """
    path = write(tmp_path, text)
    words = "run", "net.py", "--input", "2x4", "--fresh", "--runs", "2"
    answer = command(tmp_path, *words, preloaded="held")
    assert answer.brief("cause", "module", "line") == [("hash-order", "1", line_with(path, "set("))], answer
    assert [row["module"] for row in answer.report["layers"] if row["status"] == "origin"] == ["1"]
    write(tmp_path, text.replace("set(", "sorted("))
    assert command(tmp_path, *words, preloaded="command").status == 0


class Jitter(nn.Module):
    def forward(self, x):
        torch.seed()
        return x + torch.randn_like(x)


class Mask(nn.Module):
    def forward(self, x):
        return x * (torch.rand_like(x) > 0.5)


@pytest.mark.parametrize("allowed", ["0", "1"])
@pytest.mark.parametrize("last", [nn.Tanh, planted.ForwardKernel])
def test_an_allowed_draw_does_not_cover_for_another_from_its_generator(allowed, last):
    options = {"runs": 2, "allow": [{"module": allowed, "reason": "augmentation"}]}
    report = detaudit.run(nn.Sequential(Jitter(), Mask(), last()), X, **options)
    assert report.verdict == "diverged" and report.explained
    assert sorted(brief(report, "module", "line", "allowed")) == [
        ("0", line_with(Jitter, "randn_like"), allowed == "0"),
        ("1", line_with(Mask, "rand_like"), allowed == "1"),
        *[("2", line_with(planted.ForwardKernel, "softshrink"), False)] * (last is not nn.Tanh),
    ]


def test_a_generator_whose_draws_are_all_allowed_passes():
    allow = [{"module": module, "reason": "augmentation"} for module in "01"]
    assert detaudit.run(nn.Sequential(Jitter(), Mask()), X, runs=2, allow=allow).verdict == "tolerated"


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def pack_by_op(tensor):
    return tensor * 2


def pack_by_view(tensor):
    return tensor.view(tensor.shape) * 2


def pack_by_function(tensor):
    return Doubling.apply(tensor)


@pytest.mark.parametrize("pack", [pack_by_op, pack_by_view, pack_by_function])
def test_a_backward_op_has_the_line_of_its_forward_call_and_not_that_of_a_pack_hook(pack):
    def step(racy):
        x = X.clone().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed / 2):
            hidden = x.sin()
            activated = nn.functional.hardshrink(hidden, 0) if racy else hidden.cos()
            loss = activated.square().sum()
        loss.backward()
        return x.grad

    report = detaudit.run(lambda: step(racy=True), runs=2)
    (finding,) = report.findings
    assert (finding.phase, finding.source.split()[0]) == ("backward", "activated")
    assert not detaudit.run(lambda: step(racy=False), runs=2).findings


def test_a_private_generator_is_shown_with_the_line_that_leaves_its_seed_to_chance():
    def step(seeded):
        private = torch.Generator()
        if seeded:
            private.manual_seed(1)
        else:
            private.seed()
        return torch.rand(8, generator=private)

    (finding,) = detaudit.run(lambda: step(seeded=False), runs=2).findings
    shown = [(each.frame.source.strip(), each.label) for each in finding.related]
    assert shown == [("private.seed()", "given no seed here")]
    assert not detaudit.run(lambda: step(seeded=True), runs=2).findings
