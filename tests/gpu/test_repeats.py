"""Some kernels race so rarely that only a repeat finds it. Among them are ops that torch tags as random."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from simulation import SIMULATED
from support import brief
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import detaudit
from detaudit.record.intervene.provoke import Repeater

pytestmark = pytest.mark.gpu


class Attention(nn.Module):
    def __init__(self, backend=SDPBackend.EFFICIENT_ATTENTION, compiled=False):
        super().__init__()
        self.backend = backend
        self.attend = torch.compile(attend, dynamic=False) if compiled else attend

    def forward(self, query, key, value):
        with sdpa_kernel(self.backend):
            return self.attend(query, key, value)


def attend(query, key, value):
    return F.scaled_dot_product_attention(query, key, value)


def inputs(keys, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(1, 1, length, 8, device="cuda", dtype=dtype) for length in (16, keys, keys)]


@pytest.fixture
def repeat():
    with mock.patch.object(Repeater, "prefer_other", autospec=True, side_effect=Repeater.prefer_other) as spy:
        yield spy


@pytest.mark.parametrize(
    ("backend", "dtype"), [(SDPBackend.EFFICIENT_ATTENTION, torch.float32), (SDPBackend.CUDNN_ATTENTION, torch.half)]
)
def test_a_backward_that_may_race_is_repeated(backend, dtype, repeat):
    report = detaudit.run(Attention(backend), inputs(512, dtype), runs=2, depth="ops")
    assert repeat.called, report


def test_one_with_too_few_keys_to_race_is_not(repeat):
    report = detaudit.run(Attention(), inputs(32), runs=2, depth="ops")
    assert report.verdict == "identical" and not repeat.called, report


def test_a_compiled_backward_is_repeated_and_its_unwritten_inputs_raise_no_alarm(repeat):
    report = detaudit.run(Attention(compiled=True), inputs(32), runs=2, depth="ops")
    assert report.verdict == "identical" and repeat.called, report


def test_a_compiled_backward_is_not_repeated_without_room_for_copies(monkeypatch, repeat):
    monkeypatch.setattr("detaudit.record.compiled.repeats._free_bytes", lambda device: 0)
    report = detaudit.run(Attention(compiled=True), inputs(32), runs=2, depth="ops")
    assert report.verdict == "identical" and not repeat.called, report
    assert any("would not fit" in remark for remark in report.remarks)


@pytest.mark.skipif(not SIMULATED, reason="a GPU's kernel may repeat")
@pytest.mark.parametrize("compiled", [False, True])
def test_the_race_is_blamed_on_the_backward_pass_alone(compiled):
    report = detaudit.run(Attention(compiled=compiled), inputs(512), runs=2)
    backward = "aten._scaled_dot_product_efficient_attention_backward"
    assert brief(report, "cause", "op", "phase") == [("kernel", backward, "backward")] and report.explained, report


def test_a_draw_that_may_race_is_repeated_with_the_same_numbers(repeat):
    weights = torch.ones(1 << 17, device="cuda")  # their sums are exact in any order

    def draws():
        return torch.multinomial(weights, 8, replacement=True), torch.rand(4, device="cuda")

    report = detaudit.run(draws, runs=2, depth="ops")
    assert report.verdict == "identical" and repeat.called, report
