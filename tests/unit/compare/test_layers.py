"""The layer pass: statuses, figures, tolerances, and what is never a pass."""

import itertools
from dataclasses import dataclass

import planted
import pytest
import torch
from planted import Call
from support import brief
from torch import nn

import detaudit
from detaudit.record.values.sizes import measure
from detaudit.terms import Tolerance

pytestmark = pytest.mark.usefixtures("racy_kernels")
X = torch.linspace(-2, 2, 512).view(16, 32)


def audit(model, inputs=X, **options):
    return detaudit.run(model, inputs, **{"runs": 3, "depth": "layers", **options})


def table(report, phase):
    return {row.module: row.status for row in report.layers if row.phase == phase}


def test_a_forward_fault_is_an_origin_and_what_follows_inherits():
    report = audit(
        nn.Sequential(nn.Linear(32, 32), nn.Sequential(planted.ForwardKernel(), nn.Tanh()), nn.Linear(32, 8))
    )
    assert list(table(report, "forward").items()) == [
        ("", "inherited"), ("0", "identical"), ("1", "inherited"),
        ("1.0", "origin"), ("1.1", "inherited"), ("2", "inherited"),
    ]  # fmt: skip
    assert "origin" not in table(report, "backward").values()
    (row,) = [row for row in report.layers if row.status == "origin"]
    assert (row.runs_differing, row.size.elements, row.size.kind) == (2, 512, "rounding")
    assert 150 < row.size.differing < 360 and 8 <= row.size.max_ulp <= 17 and row.size.max_rel < 2e-6


def test_a_backward_fault_is_placed_through_residuals_tied_weights_and_in_place_layers():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(32, 32), nn.Linear(32, 32)
            self.last.weight = self.first.weight
            self.act, self.fault, self.side = nn.ReLU(inplace=True), planted.BackwardKernel(), nn.Tanh()

        def forward(self, x):
            h = self.act(self.first(x))
            return self.last(self.side(input=h) + self.fault(h) + h)

    report = audit(Model())
    assert set(table(report, "forward").values()) == {"identical"}
    assert table(report, "backward") == {
        "": "inherited", "last": "identical", "side": "identical",
        "fault": "origin", "act": "inherited", "first": "inherited",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("op", "phase"), [(nn.functional.softshrink, "forward"), (nn.functional.hardshrink, "backward")]
)
def test_the_parent_is_blamed_for_its_own_code_between_children(op, phase):
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.b(op(self.a(x), 0))

    assert brief(audit(nn.Sequential(nn.Tanh(), Parent())), "module", "phase") == [("1", phase)]


def test_a_layer_that_only_gets_the_difference_by_a_side_channel_is_cleared_by_the_deep_pass():
    channel = {}
    sender = Call(lambda x: channel.update(value=nn.functional.softshrink(x, 0)) or x)
    model = nn.Sequential(
        planted.ForwardKernel(), Call(lambda x: channel.update(value=x) or X), Call(lambda x: x + channel["value"])
    )
    report = audit(model, loop="forward", depth="auto")
    assert [row.module for row in report.layers if row.status == "origin"] == ["0"]
    report = audit(nn.Sequential(sender, Call(lambda x: x + channel["value"])), loop="forward", depth="auto")
    assert brief(report, "module") == [("0",)]
    assert table(report, "forward")["1"] == "inherited"


@dataclass
class Boxed:
    value: torch.Tensor


class Plain:
    def __init__(self, value):
        self.value, self.handle = value, itertools.count()


@pytest.mark.parametrize(
    "wrap",
    [lambda t: (1, [t]), lambda t: {"a": {"b": t}}, Boxed, Plain, lambda t: t.to_sparse(), lambda t: t.tolist()[:2]],
)
def test_any_kind_of_output_is_compared(wrap):
    assert audit(nn.Sequential(nn.Tanh(), Call(wrap)), loop="forward").verdict == "identical"
    assert brief(audit(nn.Sequential(planted.ForwardKernel(), Call(wrap)), loop="forward"), "module") == [("0",)]


def test_what_could_not_be_compared_is_listed():
    assert audit(Call(Plain), loop="forward").coverage.not_compared[:-1] == ("output.handle, of type count",)


@pytest.mark.parametrize("change", [lambda x: x.flip(0), lambda x: torch.where(x == 0, -x, x)])
def test_swapped_elements_and_signed_zeros_are_differences(change):
    turns = itertools.count()
    report = audit(Call(lambda x: change(x) if next(turns) % 2 else x), X.relu(), loop="forward")
    assert report.verdict == "diverged" and report.agreement == ((1, 3), (2,))


def test_the_table_is_of_the_first_step_that_differs():
    class Late(nn.Module):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return nn.functional.softshrink(x, 0) if self.steps > 2 else x * 1

    report = audit(nn.Sequential(nn.Linear(32, 32), Late(), nn.Linear(32, 4)), loop="train", steps=6)
    assert report.first_step == 2 and brief(report, "module", "step") == [("1", 2)]
    assert table(report, "forward")["0"] == "identical"
    (last,) = [row for row in report.layers if (row.module, row.phase) == ("2", "forward")]
    assert [(stretch.first, stretch.last, stretch.status) for stretch in last.history] == [(2, 5, "inherited")]


def test_an_attack_says_when_its_runs_part_and_how_far_apart_they_end():
    class Flips(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(
            lambda ctx, gradient: gradient * (torch.from_numpy(planted.noise(gradient.shape) > 1).float() - 0.5)
        )

    attack = {"method": "bim", "eps": 0.25, "step_size": 0.125, "clamp": [-9, 9]}
    report = audit(nn.Sequential(Call(Flips.apply), nn.Linear(32, 4)), attack=attack, steps=5)
    assert (report.attack.gradient_step, report.attack.input_step) == (0, 0)
    assert report.attack.final.max_abs == pytest.approx(0.5)
    assert audit(nn.Linear(32, 4), attack=attack, steps=5).attack.gradient_step is None


@pytest.mark.parametrize(
    ("limits", "verdict"),
    [
        ({"atol": 1e-5}, "tolerated"),
        ({"rtol": 1e-5}, "tolerated"),
        ({"atol": 1e-9}, "diverged"),
        ({"atol": 0, "max_fraction": 0.8}, "tolerated"),
        ({"max_fraction": 0.1}, "diverged"),
    ],
)
def test_tolerances(limits, verdict):
    report = audit(planted.ForwardKernel(), loop="forward", **limits)
    assert (report.verdict, [result.tolerated for result in report.results]) == (verdict, [verdict == "tolerated"])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * torch.nan, "NaN"),
        (lambda x: x * 0, "every gradient is zero"),
        (lambda x: None, "nothing was recorded"),
        (lambda x: x.detach().to("meta"), "nothing was recorded"),
        (lambda x: x.detach()[:0], "nothing was recorded"),
    ],
)
def test_runs_that_agree_on_nothing_are_no_pass(function, reason):
    report = audit(Call(function))
    assert report.verdict == "inconclusive" and reason in report.failure.message


def test_a_difference_outranks_nan():
    model = nn.Sequential(planted.ForwardKernel(), Call(lambda x: (x, x * torch.nan)))
    assert audit(model, loop="forward").verdict == "diverged"
    assert audit(model, loop="forward", atol=1).verdict == "inconclusive"


@pytest.mark.parametrize("depth", ["layers", "ops"])
def test_recording_changes_no_bits_and_keeps_the_fused_path(depth):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    seen = []
    with torch.no_grad():
        audit(lambda x: seen.append(layer(x)), X.view(2, 8, 32), depth=depth)
        assert all(torch.equal(output, layer(X.view(2, 8, 32))) for output in seen) and len(seen) == 3


def test_sizes_match_values_worked_out_by_hand():
    first = torch.tensor([1.0, 2.0, 0.0, torch.nan, 5.0, -1e-45])
    second = torch.tensor([1.0 + 3 * 2**-23, 2.5, -0.0, torch.nan, torch.inf, 1e-45])
    size, within = measure(first, second, Tolerance(atol=0.1, max_fraction=0.34))
    assert (size.differing, size.non_finite, size.max_abs, size.max_ulp, size.kind) == (5, 1, 0.5, 2**21, "gross")
    assert within and not measure(first, second, Tolerance(atol=0.1, max_fraction=0.33))[1]
    assert measure(first[5:], second[5:])[0].max_ulp == 2
    assert measure(torch.tensor([2**60]), torch.tensor([2**60 + 1]), Tolerance())[1] is False
    assert measure(torch.tensor(1 + 1j), torch.tensor(1 + 2j))[0].max_abs == 1
    assert measure(torch.tensor([True, False]), torch.tensor([False, True]))[0].kind == "reordered"
    assert measure(first, second[:2])[0].kind == "shape"


def test_nan_in_a_gradient_that_only_the_loop_asked_for_is_a_remark():
    class Model(nn.Linear):
        def forward(self, x, boxes):
            return super().forward(x) * boxes.sqrt()[boxes > 0].sum()

    report = audit(Model(32, 4), [X, torch.tensor([-1.0, 1.0])])
    assert report.verdict == "identical" and "NaN in gradient input['boxes']" in report.remarks[0]


def test_a_pass_says_so_when_most_gradients_are_zero():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 4))
    assert audit(model).remarks == ()
    nn.init.zeros_(model[1].weight)
    assert audit(model).remarks[0].startswith("3 of 5 gradients are all zero")


def test_backward_rows_are_in_the_order_of_execution_even_when_a_difference_runs_ahead():
    inner = nn.Sequential(nn.Linear(32, 32), planted.ForwardKernel())
    report = audit(nn.Sequential(nn.Linear(32, 32), inner, nn.Linear(32, 8)), loop="train", steps=2)
    assert list(table(report, "backward")) == ["", "2", "1", "1.1", "1.0", "0"]
