"""`vary="batch"`: each sample alone, and without its padding."""

import re

import pytest
import torch
import torch.nn.functional as F
from planted import Call
from support import line_with
from torch import nn
from vary_support import beyond_rounding, differs_alone, vary


def net(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 96), middle, nn.Linear(96, 8))


def rows():
    return torch.randn(6, 24, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(96), nn.Dropout(0.3)], ids=["batch norm", "dropout"])
def test_a_layer_left_in_training_mode(layer):
    model = net(layer)
    report = vary(model, rows(), "batch")
    assert report.verdict == "diverged" and report.explained and beyond_rounding(report) == [("computation", "1")]
    assert "model.eval()" in report.findings[0].fix.summary
    assert str(report).startswith(f"FAILED: 1 layer computes something else: 1 ({type(layer).__name__})")
    assert model.training and not getattr(layer, "num_batches_tracked", 0)
    assert vary(model.eval(), rows(), "batch").verdict.exit_status == 0


def test_the_line_is_that_of_the_reduction_and_not_those_around_it():
    def forward(x, axis=0):
        shifted = x.tanh() + 1
        scale = shifted.norm(dim=axis, keepdim=True)
        return shifted / scale

    model = net(Call(forward))
    assert differs_alone(model, rows())
    finding = vary(model, rows(), "batch").findings[0]
    assert (finding.module, finding.line, finding.op) == ("1", line_with(forward, ".norm("), "aten.linalg_vector_norm")
    assert vary(net(Call(lambda x: forward(x, 1))), rows(), "batch").verdict.exit_status == 0


def test_a_fault_of_a_millionth_is_no_rounding():
    report = vary(net(Call(lambda x: x + 3e-6 * x.mean(0))), rows(), "batch")
    assert beyond_rounding(report) == [("computation", "1")] and report.vary.error < 1e-5


def by_batch_size(x):
    """The same sum in another order for one sample, as kernels do."""
    return x * 0.3 + x * 0.7 if len(x) > 1 else (x * 0.1 + x * 0.2) + x * 0.7


def test_rounding_fails_unless_it_is_allowed():
    model = net(Call(by_batch_size))
    assert not torch.equal(model(rows())[:1], model(rows()[:1])) and not differs_alone(model, rows())
    strict, allowed = vary(model, rows(), "batch", allow=()), vary(model, rows(), "batch")
    assert (strict.verdict, allowed.verdict) == ("diverged", "tolerated") and allowed.explained
    assert "1" in {module for finding in strict.findings for module in finding.modules}
    assert str(strict).startswith("FAILED: Only rounding differs, at most ") and 0 < strict.vary.error < 1e-5
    assert vary(model, rows(), "batch", allow=(), atol=1e-4).verdict == "tolerated"
    assert vary(model, rows(), "batch", allow=(), atol=1e-12).verdict == "diverged"


def test_rounding_that_a_model_blows_up_is_still_rounding():
    model = net(Call(lambda x: (by_batch_size(x) * 3e5).sin()))
    report = vary(model, rows(), "batch")
    assert differs_alone(model, rows()) and report.verdict == "tolerated" and report.vary.error > 1e-3


class Rotary(nn.Module):
    def forward(self, positions):
        return (positions[:, None] * torch.logspace(0, -2, 8)).to(torch.float32)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 48)

    def forward(self, x, angles, keep, store=None):
        q, k, v = self.project(x).chunk(3, -1)
        q, k = (torch.view_as_real(torch.complex(*t.chunk(2, -1)) * (1j * angles).exp()).flatten(2) for t in (q, k))
        if store is not None:
            store.append(k)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=keep[:, None])


class Reader(nn.Module):
    def __init__(self, absolute=False, pool=lambda x, keep: (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(50, 16), nn.Embedding(8, 16) if absolute else None
        self.rotary, self.attention, self.pool = Rotary(), Attention(), Pool(pool)

    def forward(self, ids, attention_mask):
        positions, keep = torch.arange(ids.shape[1]), attention_mask.bool()
        x = self.words(ids) + (self.places(positions) if self.places else 0)
        x = self.attention(x, self.rotary(positions), keep, store := [])
        return {"states": x, "pooled": self.pool(x, keep), "loss": x.mean(), "keys": store}


class Pool(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, keep):
        return self.function(x, keep)


def text(side):
    mask = (torch.arange(8) < torch.tensor([8, 5, 3])[:, None]).long()
    return [torch.arange(24).view(3, 8), mask.flip(1) if side == "left" else mask]


@pytest.mark.parametrize("side", ["left", "right"])
def test_positions_that_cancel_are_no_finding_even_beside_pooling_that_counts_the_padding(side):
    clean = vary(Reader(), text(side), "batch")
    assert clean.verdict.exit_status == 0, clean
    assert {each.reason for each in clean.coverage.account.not_compared} == {
        "with no batch axis",
        "in a cache, whose content depends on the padding",
    }

    def pool(x, keep):
        return x.mean(1)

    report = vary(Reader(pool=pool), text(side), "batch")
    assert beyond_rounding(report) == [("computation", "pool")] and report.explained
    assert report.findings[0].line == line_with(pool, "mean") and "padding" in report.findings[0].headline


def test_an_output_is_no_cache_for_being_called_one():
    class Named(Reader):
        def forward(self, ids, attention_mask):
            found = super().forward(ids, attention_mask)
            return {"pooled": found["pooled"], "cache": found["states"].mean(1)}

    assert beyond_rounding(vary(Named(), text("right"), "batch")) == [("computation", "")]


def test_absolute_positions_count_padding_on_the_left_only():
    assert vary(Reader(absolute=True), text("right"), "batch").verdict.exit_status == 0
    report = vary(Reader(absolute=True), text("left"), "batch")
    assert beyond_rounding(report) == [("computation", "")] and "`places` (Embedding)" in report.findings[0].headline


@pytest.mark.parametrize("absolute", [False, True])
def test_one_module_has_each_of_its_lines_named_but_not_one_that_cancels(absolute):
    class Whole(Reader):
        def forward(self, ids, attention_mask):
            keep, length = attention_mask.bool(), ids.shape[1]
            angles = self.rotary(torch.arange(length))
            x = self.words(ids) + (self.places(torch.arange(length)) if absolute else 0)
            x = self.attention(x, angles, keep)
            return x.mean(1)

    report = vary(Whole(absolute), text("left"), "batch")
    lines = [finding.line for finding in report.findings if finding.cause == "computation"]
    assert lines == [line_with(Whole, text) for text in ["self.places"] * absolute + ["x.mean"]], report


def test_the_last_position_is_padding_on_the_right_only():
    def last(x, keep):
        return x[:, -1]

    assert vary(Reader(pool=last), text("left"), "batch").verdict.exit_status == 0
    assert vary(Reader(pool=last), text("right"), "batch").findings[0].line == line_with(last, "return")


def test_a_batch_that_is_folded_into_time_is_followed():
    class Folded(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.first, self.inner, self.last = nn.Linear(4, 64), inner, nn.Linear(64, 2)

        def forward(self, x):
            steps = x.transpose(0, 1).flatten(0, 1)
            return self.last(self.inner(self.first(steps))).view(x.shape[1], -1, 2).mean(0)

    x = torch.randn(3, 5, 4)
    assert vary(Folded(nn.LayerNorm(64)), x, "batch").verdict.exit_status == 0
    assert beyond_rounding(vary(Folded(nn.BatchNorm1d(64)), x, "batch")) == [("computation", "inner")]


def test_time_first_is_named_unless_the_batch_axis_is_given():
    model, x = nn.GRU(4, 8), torch.randn(5, 3, 4)
    assert "batch_first=True" in vary(model, x, "batch").findings[0].fix.summary
    assert vary(model, x, "batch=1").verdict.exit_status == 0


@pytest.mark.parametrize("masked", [True, False])
def test_a_fused_transformer_layer_without_its_mask(masked):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.layer = nn.Embedding(50, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

        def forward(self, ids, attention_mask):
            return self.layer(self.words(ids), src_key_padding_mask=attention_mask == 0 if masked else None)[:, 0]

    report = vary(Encoder().eval(), text("right"), "batch")
    assert beyond_rounding(report) == ([] if masked else [("computation", "layer")])
    assert report.verdict.exit_status == (not masked)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_mask_that_is_added_does_not_dwarf_a_difference(axis):
    mask = (torch.arange(96) % 2) * -1e9
    model = net(nn.Sequential(Call(lambda x: x - x.mean(axis, keepdim=True) + mask), nn.Softmax(1)))
    report = vary(model, rows(), "batch")
    assert beyond_rounding(report) == ([] if axis else [("computation", "1.0")])
    assert axis or float(re.search(r"relative error (.*)\)", report.findings[0].why)[1]) > 0.1


@pytest.mark.parametrize("mixes", [False, True])
def test_a_packed_sequence_is_no_finding_and_hides_none(mixes):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.rnn = nn.Embedding(50, 8), nn.GRU(8, 64, batch_first=True)
            self.head = nn.Sequential(nn.Linear(64, 4), nn.Softmax(0 if mixes else 1))

        def forward(self, ids, attention_mask):
            packed = nn.utils.rnn.pack_padded_sequence(self.words(ids), attention_mask.sum(1), batch_first=True)
            states = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]
            return self.head(states.sum(1))

    report = vary(Packed(), text("right"), "batch")
    assert beyond_rounding(report) == [("computation", "head.1")] * mixes and report.verdict.exit_status == mixes


def test_a_list_of_images_is_a_batch():
    def detect(images, mix):
        return [{"score": image.mean() + mix * images[0].mean()} for image in images]

    images = [[torch.rand(3, 4, 5), torch.rand(3, 6, 4)]]
    assert vary(Call(lambda images: detect(images, 0)), images, "batch").verdict == "identical"
    assert beyond_rounding(vary(Call(lambda images: detect(images, 1)), images, "batch")) == [("computation", "")]


@pytest.mark.parametrize(
    ("forward", "x", "message"),
    [
        (torch.tanh, torch.ones(1, 4), "no batch of two or more samples"),
        (torch.sum, torch.ones(3, 4), "with no batch axis"),
        (lambda x: x[2], torch.ones(3, 4), "does not take one sample alone"),
        (lambda x: x.squeeze(), torch.ones(3, 4), "shapes cannot be matched"),
        (lambda x: x * torch.nan, torch.ones(3, 4), "NaN"),
    ],
)
def test_sides_that_cannot_be_matched_never_pass(forward, x, message):
    report = vary(Call(forward), x, "batch")
    assert report.verdict == "inconclusive" and message in report.failure.message


def test_a_side_that_does_not_repeat_is_the_finding(racy_kernels):
    def racy_alone(x):
        return F.softshrink(x, 0) if len(x) == 1 else x

    for forward, side in ((lambda x: F.softshrink(x, 0), "first"), (racy_alone, "variant")):
        report = vary(net(Call(forward)), rows(), "batch")
        assert report.vary.unsteady == side and beyond_rounding(report) == [("kernel", "1")]
        assert "does not repeat" in str(report).partition("\n")[0]
