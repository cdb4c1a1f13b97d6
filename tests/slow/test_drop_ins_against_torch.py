"""Each drop-in against its namesake in torch.nn.functional, on the CPU and on CUDA."""

import inspect
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from drop_in_calls import CROWDED, LOSSES, MAXIMA, NAMES, Call, Ops, close, drawn
from torch.testing import assert_close

from detaudit import fixes
from detaudit.fixes.sums import scatter_rows

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 3e-5)], ids=["f64", "f32"])
def test_values_and_gradients_are_torchs(name, dtype, tolerance, device):
    for call in drawn(name, 30, device, dtype):
        (outputs, grads), (their_outputs, their_grads) = call.run(fixes), call.run(F)
        close(outputs, their_outputs, call, tolerance if name in LOSSES else 0)
        assert outputs[0].stride() == their_outputs[0].stride()
        close(grads, their_grads, call, tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_apply_gives_torchs_functions_the_same_bits(name, device):
    calls = [(call, call.run(fixes)) for call in drawn(name, 8, device, torch.float32)]
    with fixes.apply(only=[name]):
        for call, expected in calls:
            assert_close(call.run(F), expected, rtol=0, atol=0)
            assert_close(call.run(fixes), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_gradcheck_to_the_second_order(name, device):
    for call in drawn(name, 3, device, largest=5):
        function, leaves = call.function(fixes), call.leaves()
        assert torch.autograd.gradcheck(function, leaves, fast_mode=True), call
        assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True), call


def test_grid_sample_gradients_are_torchs_when_they_can_be_differentiated_again(device):
    for call in drawn("grid_sample", 10, device):
        close(call.run(fixes, create_graph=True)[1], call.run(F)[1], call, 1e-11)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.half, 5e-3), (torch.bfloat16, 4e-2)], ids=["f16", "bf16"])
def test_narrow_floats_get_the_float32_gradient_rounded(name, dtype, tolerance, device):
    checked = 0
    for call in drawn(name, 6, device, dtype):
        try:
            expected = call.function(F)(*call.tensors)
        except RuntimeError:  # Antialiasing on the CPU, for one.
            with pytest.raises(RuntimeError, match="not implemented"):
                call.run(fixes)
            continue
        outputs, grads = call.run(fixes)
        wide_outputs, wide_grads = call.to(device, torch.float32).run(F)
        assert outputs[0].dtype == expected.dtype == grads[0].dtype
        if name in LOSSES:
            close([outputs[0].float()], wide_outputs, call, tolerance)
        close([grads[0].float()], wide_grads[:1], call, tolerance)
        checked += 1
    assert checked >= 6


@pytest.mark.parametrize("name", NAMES)
def test_autocast_picks_the_same_types(name, device):
    for call in drawn(name, 4, device, torch.float32):
        if not call.options.get("antialias"):
            call.tensors[0] = call.tensors[0].bfloat16()
        with torch.autocast(device, torch.bfloat16):
            (outputs, grads), (their_outputs, their_grads) = call.run(fixes), call.run(F)
        close([*outputs, *grads], [*their_outputs, *their_grads], call, 0.1)


@pytest.mark.parametrize("name", NAMES)
def test_a_nan_gradient_spreads_no_further_than_in_torch(name, device):
    reached = 0
    for call in drawn(name, 8, device, torch.float32):
        for ours, theirs in zip(call.run(fixes, poison=True)[1], call.run(F, poison=True)[1], strict=True):
            assert not (ours.isnan() & ~theirs.isnan()).any(), call
            reached += bool(ours.isnan().any())
    assert reached


@pytest.mark.parametrize("name", NAMES)
def test_empty_batches(name, device):
    for call in drawn(name, 4, device):
        if "pool" in name or name == "pad":
            axes = len(call.options["pad"]) // 2 if name == "pad" else int(name[-2])
            call.tensors = [call.tensors[0] if call.tensors[0].dim() == axes + 2 else call.tensors[0][None]]
        call = replace(call, tensors=[tensor[:0] for tensor in call.tensors])
        try:
            expected = call.run(F)
        except RuntimeError:
            continue
        assert_close(call.run(fixes), expected, equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
def test_outputs_can_be_changed_in_place(name):
    for call in drawn(name, 3, "cpu"):
        grads = []
        for module in (fixes, F):
            leaves = call.leaves()
            output = call.function(module)(*(leaf.clone() for leaf in leaves))
            grads.append(torch.autograd.grad(output.relu_().sum(), leaves[0]))
        close(*grads, call, 1e-11)


@pytest.mark.parametrize("name", NAMES)
def test_per_sample_gradients_through_torch_func(name):
    for call in drawn(name, 2, "cpu", largest=5):
        function, (input, *rest) = call.function(fixes), call.tensors
        gradient = torch.func.grad(lambda x, function=function, rest=rest: function(x, *rest).square().sum())
        inputs = torch.stack([input, input.cos()])
        expected = [
            torch.autograd.grad(call.function(F)(x, *rest).square().sum(), x)[0] for x in inputs.requires_grad_()
        ]
        close(torch.func.vmap(gradient)(inputs.detach()), expected, call, 1e-11)


@pytest.mark.parametrize("name", ["interpolate", "pad", "adaptive_avg_pool2d", "adaptive_max_pool2d"])
def test_forward_mode_derivatives(name):
    for call in drawn(name, 3, "cpu", largest=5):
        input, direction = call.tensors[0], call.tensors[0].cos()
        expected = torch.autograd.functional.jvp(call.function(F), input, direction)
        close(torch.func.jvp(call.function(fixes), (input,), (direction,)), expected, call, 1e-11)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "adaptive_avg_pool1d" and name not in MAXIMA])
def test_arguments_are_torchs(name):
    def parameters(module):
        return [(p.name, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]

    assert parameters(fixes) == parameters(F)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1, 200_001), {"scale_factor": 1.37, "mode": "linear"}),
        ((1, 1, 200_001), {"size": 77_777, "mode": "linear", "align_corners": True}),
        ((1, 1, 900, 700), {"size": (31, 1001), "mode": "bicubic", "antialias": True}),
        ((1, 1, 900, 700), {"size": (31, 17), "mode": "bilinear", "antialias": True, "align_corners": True}),
        ((1, 1, 300, 70), {"scale_factor": (0.13, 2.2), "mode": "lanczos", "antialias": True}),
    ],
)
def test_interpolate_along_long_axes(shape, options, device):
    if options["mode"] == "lanczos" and (device != "cpu" or "lanczos" not in F.interpolate.__doc__):
        pytest.skip("torch has no such kernel here")
    call = Call("interpolate", [torch.zeros(shape, dtype=torch.float64, device=device)], options)
    close(call.run(fixes)[1], call.run(F)[1], call, 1e-9)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("scales", [(1.05, 1.05), (1.05, 2.0), (0.6, 1.05)])
def test_the_gradient_is_true_where_a_scale_leaves_a_size_as_it_is(mode, antialias, scales, device):
    input = torch.arange(30.0, dtype=torch.float64, device=device).view(1, 1, 5, 6).sin().requires_grad_()
    call = Call("interpolate", [input], {"scale_factor": scales, "mode": mode, "antialias": antialias})
    assert torch.autograd.gradcheck(call.function(fixes), [input], fast_mode=True)


@pytest.mark.parametrize("crowded", [False, True])
def test_rows_are_summed_alike_whole_and_in_pieces(crowded, device):
    generator = torch.Generator().manual_seed(0)
    table, weights = (torch.randn(shape, generator=generator).double().to(device) for shape in [(700, 3), (2, 700)])
    targets = torch.randint(-3, 6, (2, 700), generator=generator).clamp(max=3).mul(2).int().to(device)
    expected = torch.stack([(weights * (targets == row)).sum(0) @ table for row in range(8)])
    assert_close(scatter_rows(table, targets, weights, 8, crowded=crowded), expected)


def test_upsample_is_torchs_layer_with_the_steady_backward():
    options = {"scale_factor": 1.7, "mode": "bicubic", "align_corners": True, "recompute_scale_factor": True}
    input = torch.arange(30.0).view(1, 1, 5, 6).sin().requires_grad_()
    with Ops() as ops:
        output = fixes.Upsample(**options)(input)
        output.sum().backward()
    assert torch.equal(output, torch.nn.Upsample(**options)(input))
    assert not ops.racy


@pytest.mark.parametrize("label", ["bilinear", "grid 2d", "grid wide", "average 2d", "max 2d", "reflect 2d"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
def test_a_channels_last_input_gets_a_channels_last_gradient(label, dtype, device):
    call = CROWDED[label].to(device, dtype)
    call.tensors[0] = call.tensors[0].contiguous(memory_format=torch.channels_last)
    grad = call.run(fixes)[1][0]
    assert grad.is_contiguous(memory_format=torch.channels_last)
    close([grad.float()], call.to(device, torch.float32).run(F)[1][:1], call, 1e-4 if dtype == torch.float32 else 4e-2)


def test_grid_sample_in_one_dimension(device):
    signal = torch.tensor([[[0.0, 10.0, 30.0]]], device=device, requires_grad=True)
    grid = torch.tensor([[[-0.5], [0.25], [1.5]]], device=device, requires_grad=True)
    output = fixes.grid_sample(signal, grid, align_corners=True)
    output.sum().backward()
    assert output.tolist() == [[[5, 15, 15]]]
    assert signal.grad.tolist() == [[[0.5, 1.25, 0.75]]]
    assert grid.grad.tolist() == [[[10], [20], [-30]]]
    with pytest.raises(ValueError, match=r"needs a grid \[N, P, 1\], but got \[1, 3\]"):
        fixes.grid_sample(signal, grid[..., 0], align_corners=True)


def test_grid_sample_in_one_dimension_is_a_row_of_an_image(device):
    for call in drawn("grid_sample", 5, device):
        signal, grid = call.tensors[0].flatten(2)[..., :7], call.tensors[1].flatten(1)[:, :9, None]
        line = replace(call, tensors=[signal, grid])
        image = replace(call, tensors=[signal[:, :, None].repeat(1, 1, 5, 1), F.pad(grid, (0, 1))[:, None]])
        (outputs, grads), (image_outputs, image_grads) = line.run(fixes), image.run(F)
        expected = image_outputs[0][:, :, 0], image_grads[0].sum(2), image_grads[1][:, 0, :, :1]
        close([*outputs, *grads], expected, call, 1e-11)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [False, True])
def test_grid_sample_exactly_on_pixels_borders_and_ties(mode, padding, aligned, device):
    steps = torch.arange(-40, 41, device=device) / 16
    grid = torch.cartesian_prod(steps, steps[::4]).view(1, 81, -1, 2)
    image = torch.arange(20.0, device=device).view(1, 1, 4, 5).sin()
    call = Call("grid_sample", [image, grid], {"mode": mode, "padding_mode": padding, "align_corners": aligned})
    expected = call.run(F)[1]
    close(call.run(fixes)[1], expected, call, 1e-4)
    close(call.run(fixes, create_graph=True)[1], expected, call, 1e-4)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1e30])
def test_a_wild_grid_point_touches_no_pixel(mode, bad, device):
    image = torch.ones(1, 1, 4, 5, device=device, requires_grad=True)
    grid = torch.tensor([[[[0.1, 0.2], [bad, 0.3], [0.3, bad]]]], device=device)
    ours = torch.autograd.grad(fixes.grid_sample(image, grid, mode, align_corners=False).sum(), image)
    tame = torch.autograd.grad(F.grid_sample(image, grid[:, :, :1], mode, align_corners=False).sum(), image)
    assert_close(ours, tame)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_pad_with_every_width_that_torch_accepts(mode, device):
    accepted = 0
    for before in range(-5, 6):
        for after in range(-5, 6):
            call = Call("pad", [torch.arange(4.0, device=device).view(1, 1, 4)], {"pad": (before, after), "mode": mode})
            if 4 + before + after > 0 and (mode == "replicate" or max(before, after) < 4):
                close(call.run(fixes)[1], call.run(F)[1], call, 1e-5)
                accepted += 1
    assert accepted > 30


@pytest.mark.parametrize("name", LOSSES)
def test_losses_with_every_pixel_ignored(name, device):
    call = Call(name, [torch.ones(2, 3, 4, 4), torch.full((2, 4, 4), -100)]).to(device, torch.float32)
    assert_close(call.run(fixes), call.run(F), equal_nan=True)


@pytest.mark.parametrize("name", LOSSES)
def test_losses_read_the_deprecated_reductions(name):
    scores, target = torch.arange(24.0).view(2, 3, 4).sin(), torch.arange(8).view(2, 4) % 3
    with pytest.warns(UserWarning, match="size_average"):
        loss = getattr(fixes, name)(scores, target, size_average=False)
    assert_close(loss, getattr(F, name)(scores, target, reduction="sum"))


@pytest.mark.parametrize(
    "call",
    [
        Call("interpolate", [torch.ones(1, 1, 4)], {"size": 3, "mode": "bilinear"}),
        Call("interpolate", [torch.ones(1, 1, 4)], {"size": 3, "scale_factor": 2, "mode": "linear"}),
        Call("interpolate", [torch.ones(4)], {"size": 3, "mode": "area"}),
        Call("grid_sample", [torch.ones(1, 1, 4, 4), torch.ones(1, 2, 2, 2)], {"mode": "cubic"}),
        Call("pad", [torch.ones(1, 1, 4)], {"pad": (4, 0), "mode": "reflect"}),
        Call("adaptive_max_pool2d", [torch.ones(1, 1, 4, 4)], {"output_size": (3, 3, 3)}),
        Call("cross_entropy", [torch.ones(1, 2, 4), torch.full((1, 4), 2)]),
        Call("nll_loss", [torch.ones(1, 2, 4), torch.full((1, 4), 0)], {"reduction": "median"}),
    ],
    ids=lambda call: call.name,
)
def test_bad_arguments_get_torchs_errors(call):
    with pytest.raises((ValueError, RuntimeError, IndexError)) as theirs:
        call.run(F)
    with pytest.raises(theirs.type) as ours:
        call.run(fixes)
    assert str(ours.value) == str(theirs.value)
