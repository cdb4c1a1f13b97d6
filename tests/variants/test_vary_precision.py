"""What mixed precision, fused optimizers and TF32 ask of the runs in float64, and of the judgement without them."""

import copy

import device_programs
import pytest
import torch
from planted import Call
from support import detaudit, line_with, write
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from vary_support import beyond_rounding, vary

from detaudit.record.sides import float64
from detaudit.record.sides.convolution import Convolutions
from detaudit.trace.sides import ProcessRecord, SideRun
from detaudit.workloads.child.flags import settings_restored

X = torch.linspace(-2, 2, 64).view(8, 8)
TRAINING = """
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused="fused" in sys.argv)
    scaler = torch.amp.GradScaler(device.type, init_scale=1000.0)
    batches = torch.randn(3, 4, 8).to(device)
    for batch, weight in zip(batches, (torch.inf, 1, 1)):  # the scaler skips the first step
        optimizer.zero_grad()
        loss = weight * model(batch).square().mean()
        scaler.scale(loss * (1.00005 if "slip" in sys.argv else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
"""


def with_last(function, device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Call(function)).to(device)


def float64_mode():
    return float64.Float64(lambda: False, pytest.fail, Convolutions(SideRun(), ProcessRecord()))


class FusedCalls(TorchDispatchMode):
    """Keeps the arguments of each fused update, by name."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith("_fused_"):
            names = (argument.name for argument in func._schema.arguments)
            self.calls.append(dict(zip(names, args, strict=False)) | kwargs)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "SGD"])
def test_a_fused_update_in_float64_is_steered_in_float32_and_equals_the_plain_one(name):
    """CUDA's kernels read the step as a float32 whatever it is, and so take a float64 1 for 0."""

    def train(fused):
        weight = nn.Parameter(torch.linspace(1, 2, 8).float())
        optimizer = getattr(torch.optim, name)([weight], lr=0.125, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight, scaler.get_scale()

    with float64_mode(), FusedCalls() as seen:
        (fused, scale), (plain, _) = train(fused=True), train(fused=False)
    assert fused.dtype is torch.float64 and torch.allclose(fused, plain, rtol=1e-6, atol=0) and scale == 32
    steering = [[call["grad_scale"], call["found_inf"], *call.get("state_steps", ())] for call in seen.calls]
    assert len(steering) == 3 and {tensor.dtype for each in steering for tensor in each} == {torch.float32}


def test_a_loss_scaler_in_float64_still_skips_a_step_that_overflows():
    with float64_mode():
        weight = nn.Parameter(torch.ones(2).float())
        optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("cpu", init_scale=4.0)
        scaler.scale((weight * torch.inf).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == [1, 1] and scaler.get_scale() == 2


@pytest.mark.long
@pytest.mark.gpu
@pytest.mark.parametrize("change", ["fused", "fused slip"])
def test_a_fused_optimizer_under_a_loss_scaler_only_rounds_and_hides_no_small_fault(tmp_path, change):
    path = device_programs.program(tmp_path, TRAINING)
    flags = ("--allow", "rounding", "--vary", f"args={change}")
    answer = detaudit(tmp_path, "script", *flags, path, preloaded=True, dynamo=True)
    lines = [each["line"] for each in answer.findings if not each["allowed"]]
    expected = (1, [line_with(path, "slip")]) if "slip" in change else (0, [])
    assert (answer.status, lines) == expected and answer.report["vary"]["judged_by"] == "float64", answer


@pytest.mark.long
def test_an_update_that_only_one_side_skips_is_not_taken_for_rounding(tmp_path):
    training = """
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", 2.0**20, backoff_factor=2.0**-12, enabled="scaled" in sys.argv)
        for batch in torch.randn(4, 2, 4):
            optimizer.zero_grad()
            scaler.scale(model(batch).half().float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    flags = ("--steps", 2, "--allow", "rounding", "--vary", "args=scaled")
    answer = detaudit(tmp_path, "script", *flags, write(tmp_path, training), preloaded=True, dynamo=True)
    assert answer.status == 3 and "at step 0 the loss scaler of the variant skips an update" in answer.out, answer


@pytest.mark.parametrize(("factor", "expected"), [(1, []), (1.00005, [("computation", "1")])])
@pytest.mark.long
def test_a_step_that_both_sides_skip_may_overflow_in_other_places(tmp_path, factor, expected):
    """The two functions are the same, but at infinity one has the gradient NaN and the other infinity."""
    model = """
        class Model(nn.Sequential):
            def __init__(self, factor=None):
                plain, spread = (lambda x: x * 2), (lambda x: (x * 3 - x) * factor)
                super().__init__(nn.Linear(1, 1), planted.Call(spread if factor else plain))

        def get_inputs():
            return [torch.tensor([[0.7]])]

        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, backoff_factor=2.0**-12)

        def step(model, x):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            optimizer.zero_grad()
            scaler.scale(model(x).half().float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    flags = ("--steps", 3, "--allow", "rounding", "--vary", f"init_kwargs.factor={factor}")
    answer = detaudit(tmp_path, "run", write(tmp_path, model), *flags, preloaded=True, dynamo=True)
    found = [(each["cause"], each["module"]) for each in answer.findings if not each["allowed"]]
    assert (answer.status, found) == (len(expected), expected), answer


def test_nan_that_only_float64_gives_is_no_agreement():
    def spoiled(function):
        return with_last(lambda x: function(x) * (torch.nan if x.dtype is torch.float64 else 1))

    others = (lambda x: 2 * torch.sigmoid(2 * x) - 1, torch.sin)
    clean, faulty = (vary(spoiled(torch.tanh), X, spoiled(other), loop="forward") for other in others)
    assert clean.verdict == "inconclusive" and beyond_rounding(faulty) == [("computation", "1")]
    assert clean.failure.message.endswith("failed: it gave NaN")


class Recurrent(nn.RNN):
    def forward(self, x):
        self.flatten_parameters()
        with torch.backends.cudnn.flags(enabled=False):
            return super().forward(x)[0]


@pytest.mark.gpu
def test_an_rnn_that_flattens_its_weights_is_judged_in_float64(monkeypatch):
    # The addresses are compared all the same. The simulated runtime lacks the call of cuDNN's that follows.
    monkeypatch.setattr(torch, "_use_cudnn_rnn_flatten_weight", lambda: False)
    model = nn.Sequential(Recurrent(8, 8), Call(torch.tanh)).cuda()
    reports = []
    for other in (lambda x: 2 * torch.sigmoid(2 * x) - 1, lambda x: 1.00005 * x.tanh()):
        port = nn.Sequential(copy.deepcopy(model[0]), Call(other))
        reports.append(vary(model, X.cuda(), port, loop="forward"))
    assert [beyond_rounding(report) for report in reports] == [[], [("computation", "1")]]
    assert [report.vary.judged_by for report in reports] == ["float64", "float64"]


def test_a_model_that_takes_an_address_itself_is_not_run_in_float64():
    model = with_last(lambda x: x.tanh() if x.data_ptr() else x)
    report = vary(model, X, with_last(lambda x: 2 * torch.sigmoid(2 * x) - 1), loop="forward")
    assert report.verdict == "inconclusive" and "works on the bits of a tensor" in report.failure.message


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("place", "tf32", "error", "is_rounding"),
    [
        ("cuda", "for matrix products", 1e-3, True),
        ("cuda", "for matrix products", 1e-1, False),
        ("cuda", "during the runs", 1e-3, True),
        ("cuda", "off", 1e-3, False),
        ("cpu", "during the runs", 1e-3, False),
    ],
)
def test_without_float64_an_error_of_tf32s_size_is_rounding_where_tf32_is_on(place, tf32, error, is_rounding):
    def scaled(factor):
        def only_float32(x):
            assert x.dtype is torch.float32
            return x * factor

        return with_last(only_float32, place)

    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    flags = {"tf32": True} if tf32 == "during the runs" else {}
    with settings_restored():
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = tf32 == "for matrix products"
        report = vary(scaled(1), X.to(place), scaled(1 + error), loop="forward", flags=flags)
    assert report.vary.judged_by == "precision"
    assert beyond_rounding(report) == ([] if is_rounding else [("computation", "1")])
