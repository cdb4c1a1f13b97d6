"""The forecast follows torch's choices for the GPU that it is made for, and knows cuDNN's benchmarking."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from planted import Call
from support import brief, line_with
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import detaudit
from detaudit.errors import UsageError
from detaudit.findings.forecast import assumptions
from detaudit.record.forecast import target
from detaudit.record.forecast.conditions import backends
from detaudit.record.forecast.judge import may_race

CUDA = torch.device("cuda", 0)
KEYS = 264
MASK = torch.arange(KEYS).expand(KEYS, -1) < KEYS - 4
FLASH, CUDNN, EFFICIENT, MATH = "flash", "cudnn", "efficient", None


@pytest.fixture
def no_gpu(monkeypatch, one_thread):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TORCH_CUDNN_SDPA_DEPRIORITIZED", raising=False)


def attend(x, queries=KEYS, learned=False, **options):
    if learned:
        options["attn_mask"] = x[..., :1].expand(-1, -1, -1, KEYS)
    return F.scaled_dot_product_attention(x[:, :, :queries], x, x, **options)


def audit(forecast, function, dtype=torch.bfloat16, width=8):
    x = torch.linspace(-2, 2, KEYS * width).sin().view(1, 1, KEYS, width).to(dtype)
    return detaudit.run(nn.Sequential(nn.Tanh(), Call(function)), x, forecast=forecast, runs=2, seed=0)


def backend_in(report):
    text = " ".join([*(finding.op for finding in report.findings), *report.remarks])
    (found,) = [name for name in (FLASH, CUDNN, EFFICIENT) if f"_{name}_attention_backward" in text] or [MATH]
    return found


@pytest.mark.parametrize(
    ("forecast", "verdict", "remark"),
    [
        ("cuda", "at_risk", "assumes an NVIDIA H100"),
        ("cuda:H200", "at_risk", "for an NVIDIA H200"),
        ("cuda:a100", "identical", "for an NVIDIA A100"),
    ],
)
def test_masked_half_attention_is_at_risk_where_cudnn_takes_it(no_gpu, forecast, verdict, remark):
    report = audit(forecast, lambda x: attend(x, attn_mask=MASK))
    assert (report.verdict, report.forecast) == (verdict, forecast.lower())
    assert sum(remark in each for each in report.remarks) == 1
    expected = "1", "backward", "aten._scaled_dot_product_cudnn_attention_backward", line_with(attend, "return")
    assert brief(report, "module", "phase", "op", "line") == [expected] * (verdict == "at_risk")


CALLS = {
    "plain": ({}, {}, CUDNN, FLASH),
    "float32": ({"dtype": torch.float32}, {}, EFFICIENT, EFFICIENT),
    "wide": ({"width": 136}, {}, CUDNN if "2.11" <= torch.__version__ < "2.13" else FLASH, FLASH),
    "unaligned": ({"width": 12}, {}, FLASH, FLASH),
    "unaligned and masked": ({"width": 12}, {"attn_mask": MASK}, MATH, MATH),
    "learned mask": ({}, {"learned": True}, EFFICIENT, EFFICIENT),
    "causal, few queries": ({}, {"is_causal": True, "queries": 8}, CUDNN, EFFICIENT),
    "causal, dropout": (
        {},
        {"is_causal": True, "dropout_p": 0.1},
        FLASH if torch.__version__ >= "2.12" else CUDNN,
        FLASH,
    ),
    "masked, dropout in sixteenths": ({}, {"attn_mask": MASK, "dropout_p": 0.125}, CUDNN, EFFICIENT),
}


@pytest.mark.parametrize("name", CALLS)
def test_attention_gets_the_backend_of_the_gpu(no_gpu, name):
    inputs, options, *expected = CALLS[name]
    reports = [audit(gpu, lambda x: attend(x, **options), **inputs) for gpu in ("cuda:h100", "cuda:a100")]
    assert list(map(backend_in, reports)) == expected


@pytest.mark.parametrize(
    ("gpu", "inputs", "expected"),
    [("t4", {}, MATH), ("t4", {"dtype": torch.float16}, EFFICIENT), ("rtx4090", {"width": 200}, EFFICIENT)],
)
def test_smaller_gpus_lack_some_backends(no_gpu, gpu, inputs, expected):
    assert backend_in(audit(f"cuda:{gpu}", attend, **inputs)) == expected


def test_a_mask_that_the_program_makes_triangular_is_still_a_mask(no_gpu):
    assert backend_in(audit("cuda:a100", lambda x: attend(x, attn_mask=MASK.tril(), dropout_p=0.1))) == EFFICIENT


def test_the_programs_own_order_and_switches_come_first(no_gpu, monkeypatch):
    def among(*allowed, **options):
        return sdpa_kernel([*allowed, SDPBackend.MATH], **options)(attend)

    assert backend_in(audit("cuda:h100", among(SDPBackend.FLASH_ATTENTION))) == FLASH
    assert backend_in(audit("cuda:a100", among(SDPBackend.CUDNN_ATTENTION))) == MATH
    assert backend_in(audit("cuda:a100", among(SDPBackend.CUDNN_ATTENTION, set_priority=True))) == CUDNN
    monkeypatch.setenv("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")
    assert backend_in(audit("cuda:h100", attend)) == FLASH


def test_the_size_at_which_an_embedding_varies_follows_the_gpu(no_gpu):
    table, ids = nn.Embedding(300, 2), torch.arange(12_000) % 300
    model = nn.Sequential(table, Call(lambda x: x * torch.linspace(1, 2, len(x))[:, None]))
    verdicts = [detaudit.run(model, ids, forecast=gpu, runs=2).verdict for gpu in ("cuda:h100", "cuda:t4")]
    assert verdicts == ["at_risk", "identical"]


def test_the_gpu_that_runs_a_call_is_meant_unless_another_is_named(monkeypatch):
    found = SimpleNamespace(name="NVIDIA A30", major=8, minor=0, multi_processor_count=56)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    assert target.target("cuda", CUDA) == ("NVIDIA A30", (8, 0), 56)
    assert "NVIDIA A30" in next(assumptions("cuda", {"gpu": found.name}))
    assert target.target("cuda:h100", CUDA).name == target.target("cuda", torch.device("cpu")).name == "H100"


def test_an_unknown_gpu_is_refused_with_the_known_ones():
    with pytest.raises(UsageError, match=r"cuda:a100.*got .*cuda:h1000.*did you mean .*cuda:h100"):
        detaudit.run(nn.Tanh(), torch.ones(2), forecast="cuda:h1000")


def convolved(*layers, **flags):
    return detaudit.run(nn.Sequential(*layers), torch.randn(1, 2, 6, 6), forecast="cuda", runs=2, flags=flags)


@pytest.mark.parametrize("flags", [{}, {"cudnn_deterministic": True}, {"deterministic_algorithms": True}])
def test_benchmarking_is_one_finding_whatever_else_is_set(no_gpu, flags):
    layers = nn.ConvTranspose2d(2, 2, 3), nn.Tanh(), nn.Conv2d(2, 2, 3)
    report = convolved(*layers, cudnn_benchmark=True, **flags)
    assert report.verdict == "at_risk"
    assert brief(report, "evidence", "cause", "modules") == [("predicted", "autotuning", ("0", "2"))]
    assert convolved(*layers, cudnn_benchmark=False, **flags).verdict == "identical"


def test_benchmarking_needs_a_convolution_and_cudnn(no_gpu):
    assert convolved(nn.Linear(6, 6), cudnn_benchmark=True).verdict == "identical"
    with torch.backends.cudnn.flags(enabled=False, benchmark=True):
        assert convolved(nn.Conv2d(2, 2, 3)).verdict == "identical"


def test_benchmarking_that_is_on_in_backward_alone_is_found(no_gpu):
    def unbenchmarked(x):
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):
            return F.conv2d(x, torch.ones(2, 2, 3, 3))

    report = convolved(Call(unbenchmarked), cudnn_benchmark=True)
    assert brief(report, "cause", "phase") == [("autotuning", "backward")]


@pytest.mark.gpu
def test_a_benchmarked_convolution_is_repeated_only_for_its_own_race():
    x, op = torch.ones(2, 2, 3, 3, device="cuda"), torch.ops.aten.convolution.default
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        rows = [may_race("aten.convolution", op, (x, x, None, [1], [0], [1], t, [0], 1), {}) for t in (False, True)]
    assert [row and row.id for row in rows] == [None, "cuda-conv-transpose"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_backend_is_the_one_that_torch_chooses_on_this_gpu(dtype):
    gpu, wrong = target.present(CUDA), []
    for width in (12, 64, 128, 200):
        x = torch.ones(1, 2, KEYS, width, dtype=dtype, device="cuda", requires_grad=True)
        for dropout in (0.0, 0.1, 0.125):
            for kind in ("none", "fixed", "learned", "causal"):
                masked, causal, learned = kind in ("fixed", "learned"), kind == "causal", kind == "learned"
                mask = x.new_zeros(KEYS, KEYS).requires_grad_(learned) if masked else None
                real = torch._fused_sdp_choice(x, x, x, mask, dropout, causal)
                sizes = {"heads": 2, "queries": KEYS, "keys": KEYS, "width": width, "dtype": dtype}
                shape = backends.Shape(**sizes, masked=masked, learned_mask=learned, causal=causal, dropout=dropout)
                if backends.choose(shape, backends.Preferences(backends.Preferences.now().enabled, None), gpu) != real:
                    wrong.append((shape, SDPBackend(real)))
    assert wrong == []
