"""Ports, precision, flags and compiling."""

import copy

import pytest
import torch
import torch.nn.functional as F
from planted import Call
from support import line_with
from torch import nn
from vary_support import beyond_rounding, vary

import detaudit


class Block(nn.Module):
    def __init__(self, inner=F.gelu):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(16), nn.Linear(16, 64), Call(inner), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def net(*inner, block=Block):
    return nn.Sequential(
        nn.Linear(8, 16), block(*inner[:1]), block(*inner[1:]), nn.ReLU(inplace=True), nn.Linear(16, 4)
    )


X = torch.randn(12, 8, generator=torch.Generator().manual_seed(0))


def erf_gelu(x):
    return x * 0.5 * (1 + torch.erf(x / 2**0.5))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_a_port_is_given_the_weights_and_left_as_it_was():
    model, port = net(), net(erf_gelu, erf_gelu)
    before = copy.deepcopy(port.state_dict())
    report = vary(model, X, port)
    assert report.verdict == "tolerated" and report.explained and report.vary.judged_by == "float64"
    assert all(
        torch.equal(value, before[name]) and value.dtype == torch.float32 for name, value in port.state_dict().items()
    )
    assert torch.get_default_dtype() == torch.float32 and vary(model, X, net()).verdict == "identical"


def test_every_layer_of_a_port_that_differs_is_named_and_none_behind_it():
    def tanh_gelu(x):
        return F.gelu(x, approximate="tanh")

    port = net(erf_gelu, tanh_gelu)
    port[1].norm.eps = 1e-6
    report = vary(net(), X, port)
    assert beyond_rounding(report) == [("computation", "1.norm"), ("computation", "2.act")] and report.explained
    assert "eps=1e-06" in report.findings[0].notes[0] and report.findings[1].line == line_with(tanh_gelu, "return")
    allowed = vary(net(), X, port, allow=["rounding", {"module": "1.norm", "reason": "meant"}])
    assert allowed.verdict == "diverged" and "1 layer computes something else: 2.act" in str(allowed)


def test_half_precision_does_not_hide_a_small_change():
    model, port = net().bfloat16(), net(erf_gelu).bfloat16()
    assert vary(model, X.bfloat16(), port).verdict == "tolerated"
    port[2].norm.eps = 1.2e-5
    assert beyond_rounding(vary(model, X.bfloat16(), port)) == [("computation", "2.norm")]


def test_a_slight_change_that_stays_large_in_float64_is_no_rounding():
    def scaled(factor):
        return nn.Sequential(Call(lambda x: x * factor), Call(lambda x: (x * 1e6).sin()))

    assert beyond_rounding(vary(scaled(1), X, scaled(1 + 1e-7), loop="forward")) == [("computation", "0")]


def test_a_constant_with_fewer_digits_is_rounding_and_a_wrong_one_is_not():
    def gelu(root):
        return lambda x: x * 0.5 * (1 + torch.erf(x * root))

    assert vary(net(), X, net(gelu(0.70710678))).verdict == "tolerated"
    assert beyond_rounding(vary(net(), X, net(gelu(0.70710678), gelu(0.7071)))) == [("computation", "2.act")]


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.gelu(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.sigmoid(1.702 * ctx.saved_tensors[0])


def with_wrong_slope(x):
    x = x * 1.0
    return WrongSlope.apply(x)


def test_a_port_that_differs_only_in_backward():
    report = vary(net(), X, net(F.gelu, with_wrong_slope))
    assert beyond_rounding(report) == [("computation", "2.act")]
    assert (report.findings[0].phase, report.findings[0].line) == ("backward", line_with(with_wrong_slope, "apply"))
    assert vary(net(), X, net(F.gelu, with_wrong_slope), loop="forward").verdict == "identical"


@pytest.mark.parametrize("order", [1, -1])
def test_a_detach_on_either_side_is_blamed_on_its_module_and_not_on_the_residual_around_it(order):
    def detaching(x):
        return F.gelu(x).detach()

    first, second = (net(), net(detaching))[::order]
    report = vary(first, X, second)
    assert beyond_rounding(report) == [("computation", "1.act")] and report.findings[0].phase == "backward"
    assert order < 0 or report.findings[0].line == line_with(detaching, "return")


def test_a_scale_that_moved_to_another_layer_is_no_finding_even_beside_a_real_one():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x / 3)

    def port(*inner):
        model = net(lambda x: 3 * F.gelu(x), *inner)
        model[1].down = Scaled(64, 16)
        return model

    assert vary(net(), X, port()).verdict == "tolerated"
    faulty = port()
    faulty[2].norm.eps = 1e-3
    assert beyond_rounding(vary(net(), X, faulty)) == [("computation", "2.norm")]


def test_unmatched_weights_are_listed():
    class Renamed(Block):
        def __init__(self):
            super().__init__()
            self.out = self._modules.pop("down")

        def forward(self, x):
            return x + self.out(self.act(self.up(self.norm(x))))

    report = vary(net(), X, net(block=Renamed))
    assert beyond_rounding(report) == [("computation", "1"), ("computation", "2")]
    assert "no namesake" in report.findings[0].headline
    assert any("1.down.weight" in remark and "2.out.bias" in remark for remark in report.remarks)
    unrelated = vary(net(), X, nn.ModuleDict({"other": nn.Linear(8, 4)}))
    assert unrelated.verdict == "inconclusive" and "no weight has the name" in unrelated.failure.message


def test_a_port_with_another_shape_of_output_is_no_pass():
    port = nn.Sequential(*net(), Call(lambda x: x[:, :2]))
    report = vary(net(), X, port, loop="forward")
    assert report.verdict == "inconclusive" and "shapes cannot be matched" in report.failure.message


def test_a_buffer_that_is_in_no_state_dict():
    class Table(nn.Module):
        def __init__(self, table):
            super().__init__()
            self.register_buffer("table", table, persistent=False)

        def forward(self, x):
            return x * self.table

    steps = torch.arange(8) / 8
    assert vary(Table(1e4**-steps), X, Table((-steps * 9.210340372).exp())).verdict == "tolerated"
    report = vary(Table(1e4**-steps), X, Table(1e5**-steps))
    assert beyond_rounding(report) == [("computation", "")] and "`table`" in report.findings[0].headline


def test_autocast_ranks_the_layer_that_loses_precision_first():
    def variance(x):
        x = x + 20
        return x / ((x * x).mean(-1, keepdim=True) - x.mean(-1, keepdim=True) ** 2 + 8).sqrt()

    report = vary(net(F.gelu, variance), X, "autocast=bfloat16", loop="forward")
    assert report.verdict == "tolerated" and report.findings[0].module == "2.act"
    added = {row.module: row.added for row in report.vary.layers}
    assert added["2.act"] > 3 * added["0"] > 0 and added[""] == added["3"] == 0


def test_an_overflow_is_never_allowed_as_rounding():
    def squared(x):
        return (x * 1e3).square().sqrt() / 1e3

    assert beyond_rounding(vary(net(squared), X, "autocast=float16", loop="forward")) == [("computation", "1.act")]
    assert vary(net(squared), X, "autocast=bfloat16", loop="forward").verdict == "tolerated"


def test_a_branch_on_the_dtype_is_not_hidden_by_float64():
    def branching(x):
        if x.dtype is torch.bfloat16:
            return x.clamp(-0.2, 0.2)
        return x

    report = vary(net(branching), X, "autocast=bfloat16")
    assert beyond_rounding(report) == [("computation", "1.act")]
    assert report.findings[0].line == line_with(branching, "clamp")


def test_where_float64_cannot_run_a_large_fault_is_found_and_only_a_tolerance_passes():
    def only_float32(then):
        def forward(x):
            assert x.dtype is torch.float32
            return then(x)

        return forward

    clean, faulty = (vary(net(only_float32(F.gelu)), X, net(only_float32(f))) for f in (erf_gelu, F.silu))
    assert clean.verdict == "inconclusive" and beyond_rounding(faulty) == [("computation", "1.act")]
    assert clean.vary.judged_by == "precision" and "the run in float64" in clean.failure.message
    assert "assert x.dtype is torch.float32" in clean.failure.details
    assert vary(net(only_float32(F.gelu)), X, net(only_float32(erf_gelu)), atol=1e-3).verdict == "tolerated"


def test_one_op_without_float64_does_not_hide_a_small_fault_beside_it():
    library = torch.library.Library("vary_tests", "DEF")
    library.define("narrow(Tensor x) -> Tensor")

    def kernel(x):
        if x.dtype is not torch.float32:
            raise RuntimeError("not implemented for 'Double'")
        return x.tanh()

    library.impl("narrow", kernel, "CPU")
    port = net(torch.ops.vary_tests.narrow, erf_gelu)
    clean = vary(net(torch.tanh), X, port, loop="forward")
    port[2].norm.eps = 1.1e-5
    faulty = vary(net(torch.tanh), X, port, loop="forward")
    library._destroy()
    assert clean.verdict == "tolerated" and "`narrow` has no float64" in str(clean)
    assert beyond_rounding(faulty) == [("computation", "2.norm")]


def test_a_flag_holds_for_the_variant_alone():
    before = torch.get_num_threads()
    model = net(lambda x: x * torch.get_num_threads())
    report = vary(model, X, f"flags.threads={before + 1}")
    assert beyond_rounding(report) == [("computation", "1.act")] and torch.get_num_threads() == before
    assert [change.name for change in report.changes] == ["threads"]
    same = vary(model, X, f"flags.threads={before}")
    assert same.verdict == "identical" and "changes nothing" in str(same)


def test_training_with_another_setting_of_the_optimizer():
    options = {"optimizer": {"name": "adamw", "foreach": False}, "steps": 3}
    assert vary(net(), X, "optimizer.fused=true", **options).verdict.exit_status == 0
    report = vary(net(), X, "optimizer.weight_decay=0.1", **options)
    assert beyond_rounding(report) == [("computation", None)] and "`weight_decay`" in report.findings[0].headline


def test_a_function_of_tensors_stands_for_a_model():
    model = net(lambda x: x - x.mean(0))
    report = vary(lambda x: model(x).softmax(1), X, "batch")
    assert beyond_rounding(report) == [("computation", "uses.0.1.act")]


def test_a_function_without_inputs_has_its_models_varied():
    def check(inner):
        nn.MSELoss()(net(inner)(X), torch.zeros(12, 4))

    assert vary(lambda: check(F.gelu), (), "batch").verdict.exit_status == 0
    assert beyond_rounding(vary(lambda: check(lambda x: x.softmax(0)), (), "batch")) == [("computation", "1.act")]
    with pytest.raises(detaudit.UsageError, match="needs a model"):
        vary(lambda: X.sum().item(), (), "batch")


def test_the_worst_of_several_variants_is_returned():
    report = vary(net(lambda x: x.softmax(0)), X, ["autocast=bfloat16", "batch"])
    assert report.vary.change == "batch" and report.verdict == "diverged"


@pytest.mark.detaudit(vary="batch", allow="rounding")
def test_the_marker_takes_it_too():
    assert net()(X).shape == (12, 4)


@pytest.mark.long
def test_the_smallest_module_that_compiles_to_something_else(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, backend="eager", **options))  # no C++

    def shortcut(x):
        return F.silu(x) if torch.compiler.is_compiling() else F.gelu(x)

    def reordered(x):
        x = x.float()
        return erf_gelu(x) if torch.compiler.is_compiling() else F.gelu(x)

    model = nn.Sequential(nn.Linear(8, 16), Block(reordered), Block(shortcut))
    report = vary(model, X, "compile", loop="forward")
    assert beyond_rounding(report) == [("computation", "2.act")] and report.explained
    assert report.vary.judged_by == "float64"
    assert vary(model[:2], X, "compile", loop="forward").verdict == "tolerated" and "forward" not in vars(model[2])
