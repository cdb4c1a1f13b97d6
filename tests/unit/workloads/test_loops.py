import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from workload_support import Keeper, isolated, run, run_spec  # noqa: F401

from detaudit.errors import UsageError
from detaudit.spec.load import load_specs
from detaudit.workloads.child.arguments import move
from detaudit.workloads.child.job import perform_live

# ruff: noqa: F811

ROOT = Path(__file__).parents[3]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, *args, **kwargs):
        return self.function(self.scale, *args, **kwargs)


def live(model, *args, kwargs=None, targets=None, **spec):
    keeper = Keeper()
    model = model if isinstance(model, nn.Module) else Apply(model)
    perform_live(model, args, kwargs or {}, spec, keeper, targets=targets)
    return keeper


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass(frozen=True, slots=True)
class Cloud:
    points: torch.Tensor


def test_forward_builds_no_graph():
    kept = live(nn.Linear(2, 2), randn(2), loop="forward", steps=2)
    assert kept.steps == [(0, False), (1, True)]
    assert not kept.outputs[0].requires_grad
    assert kept.facts == {"loop": "forward", "seed": "0"}


def test_backward_sends_unequal_cotangents_through_every_output_to_nested_inputs():
    cloud, extra = Cloud(randn(8)), randn(8)
    kept = live(lambda s, c, more: {"a": c.points, "b": Cloud(more[0]), "n": s.long()}, cloud, kwargs={"more": [extra]})
    gradients = torch.cat([kept.inputs["input0"].points.grad, kept.inputs["more"][0].grad])
    assert len(gradients.unique()) == 16
    assert not any(tensor.requires_grad for tensor in (cloud.points, extra))


def test_gradients_do_not_pile_up_over_steps():
    one, three = (live(lambda s, x: s * x, randn(4), steps=steps) for steps in (1, 3))
    assert one.gradients == three.gradients


@pytest.mark.parametrize("loop", ["forward", "backward", "train", "attack"])
def test_the_callers_input_is_untouched_by_a_model_that_works_in_place(loop):
    x = randn(2, 3).requires_grad_()
    kept = live(lambda s, x: s * x.mul_(2), x, loop=loop)
    assert torch.equal(x, randn(2, 3)) and x.grad is None and x.requires_grad
    assert not kept.remarks


def test_a_model_that_calls_numpy_keeps_its_parameter_gradients():
    kept = live(lambda s, x: s * torch.from_numpy(np.sin(x.numpy())), randn(4), steps=2)
    assert kept.gradients["scale"] != 0
    (remark,) = kept.remarks
    assert "inputs' gradients were not audited" in remark


def test_other_errors_are_not_retried():
    calls = []
    with pytest.raises(RuntimeError, match="size"):
        live(lambda s, x: calls.append(0) or x + torch.ones(5), randn(4))
    assert calls == [0]


def test_nothing_differentiable_is_remarked_on():
    assert "only forward" in live(lambda s, x: x.argsort(), randn(4)).remarks[0]
    for loop in ("train", "attack"):
        with pytest.raises(UsageError, match="no gradient leads"):
            live(lambda s, x: x.argsort(), randn(4), loop=loop)


def test_shared_inputs_stay_shared_and_masks_take_no_gradient():
    x = randn(3)
    args, kwargs = live(lambda s, q, k, attn_mask: q + k, x, x, kwargs={"attn_mask": randn(3)}).calls[0]
    assert args[0] is args[1] and args[0].requires_grad
    assert not kwargs["attn_mask"].requires_grad


def test_the_spec_may_keep_an_input_out_of_the_graph(run):
    kept = run("model = nn.Bilinear(2, 2, 1)", inputs=["3x2", {"shape": [3, 2], "requires_grad": False}])
    assert [tensor.grad is not None for tensor in kept.inputs.values()] == [True, False]


@pytest.mark.parametrize(
    "function",
    [
        lambda s, x: (s * x).to_sparse(),
        lambda s, x: torch.fft.fft(s * x),
        lambda s, x: (s * x).half(),
        lambda s, x: (s * x).masked_fill(x > 0, -torch.inf),
        lambda s, x: torch.distributions.Normal(s * x, 1.0),
    ],
)
@pytest.mark.parametrize("loop", ["backward", "train"])
def test_unusual_outputs_give_finite_gradients(function, loop):
    gradient = live(function, randn(2, 4), loop=loop).gradients["scale"]
    assert gradient.isfinite() and gradient != 0


def test_objects_move_by_their_own_to():
    class Mesh:
        def to(self, device):
            return f"mesh on {device}"

    moved = move({"mesh": [Mesh()], "cloud": Cloud(torch.ones(1, requires_grad=True))}, torch.device("meta"))
    assert moved["mesh"] == ["mesh on meta"]
    assert moved["cloud"].points.is_meta and moved["cloud"].points.is_leaf


def test_training_matches_a_plain_loop():
    x, labels = randn(6, 3), torch.tensor([0, 1, 1, 0, 1, 0])
    model, twin = (nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    kept = live(model, x, targets=labels, loop="train", steps=3, optimizer={"name": "adam", "lr": 0.1})
    optimizer = torch.optim.Adam(twin.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        functional.cross_entropy(twin(x), labels).backward()
        optimizer.step()
        assert torch.equal(kept.results["parameter"][step]["['0.weight']"], twin[0].weight)
        assert torch.equal(kept.results["buffer"][step]["['1.running_var']"], twin[1].running_var)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_the_default_training_loss_neither_stalls_nor_blows_up(run, scale):
    source = "model = nn.Sequential(nn.LazyLinear(16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))"
    keys = {"inputs": [{"shape": [8, 4], "std": scale}], "loop": "train", "steps": 40}
    kept, squared = run(source, **keys), run(source, loss="mse", **keys)
    bounded = [bool(each.outputs[-1].abs().max() < 100 * max(scale, 1)) for each in (kept, squared)]
    assert bounded == [True, scale <= 1]
    assert all(gradient.isfinite().all() for gradient in kept.gradients.values())
    assert kept.gradients["4.bias"].all()


LABELS = torch.tensor([[0, 2, 1, -100], [1, 1, 0, 2]])


@pytest.mark.parametrize(
    ("name", "scores", "targets", "reference"),
    [
        ("cross_entropy", randn(2, 3, 4), LABELS, functional.cross_entropy),
        ("cross_entropy", randn(2, 4, 3), LABELS, lambda s, t: functional.cross_entropy(s.mT, t)),
        ("cross_entropy", randn(2, 3), randn(2, 3).softmax(1), functional.cross_entropy),
        ("nll", randn(2, 3, 4), LABELS, functional.nll_loss),
        ("bce", randn(4).sigmoid(), torch.ones(4), functional.binary_cross_entropy),
        (None, randn(4, 1), torch.ones(4), lambda s, t: functional.mse_loss(s[:, 0], t)),
    ],
)
def test_losses_agree_with_torch(name, scores, targets, reference):
    kept = live(lambda s, x: (None, {"y": x}), scores, targets=targets, loss={"name": name, "output": "1.y"})
    torch.testing.assert_close(kept.results["loss"][0], reference(scores, targets))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"targets": torch.tensor([0, 3])}, "outside 0 to 2"),
        ({"targets": torch.ones(5)}, r"f32\[2,3\], with `targets`, f32\[5\]"),
        ({"loss": {"name": "model"}}, "needs a scalar"),
        ({"loss": {"output": "logits"}}, "has no `logits`"),
        ({"loop": "attack", "attack": {"clamp": [0, 1]}}, "values outside"),
        ({"loop": "attack", "attack": {"perturb": ["image"]}}, "no input is called `image`"),
    ],
)
def test_settings_that_do_not_fit_the_model(keys, expected):
    with pytest.raises(UsageError, match=expected):
        live(nn.Tanh(), randn(2, 3), **keys)


def test_the_models_own_loss_and_the_files_loss_function(run):
    assert live(lambda s, x: {"logits": x, "loss": s * 3}, randn(2), loop="train").results["loss"][0] == 3
    assert live(lambda s, x: {"box": s * 3, "class": s}, randn(2), loss={"name": "model"}).results["loss"][0] == 4
    source = "model = nn.Identity()\ndef mine(output, targets): return (output * targets).sum()"
    kept = run(source, inputs=[{"data": [1.0, 2.0]}], targets={"data": [3.0, 4.0]}, loss={"function": "mine"})
    assert kept.inputs["input"].grad.tolist() == [3, 4]


def test_autocast_covers_forward():
    assert live(nn.Linear(2, 2), randn(3, 2), autocast="bfloat16", loop="train").outputs[-1].dtype == torch.bfloat16


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("loop", ["backward", "train", "attack"])
@pytest.mark.parametrize("loss", [None, "cross_entropy", "bce_with_logits"])
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4, 4)])
def test_the_loops_use_no_op_that_can_race(loop, loss, shape):
    with OpNames() as seen:
        live(lambda s, x: s * x, randn(*shape), loop=loop, steps=2, loss={"name": loss})
    assert "mul" in seen.names
    assert not [name for name in seen.names if any(w in name for w in ("scatter", "index", "put", "loss2d", "cumsum"))]


def attack(function, x, steps, **settings):
    kept = live(lambda s, x: function(x), torch.tensor(x), loss={"name": "model"}, attack=settings, steps=steps)
    return np.array([value.numpy() for value in kept.results["adversarial"]])


def linear(*rows):
    return lambda x: (x * torch.tensor(rows)).sum()


def test_fgsm_takes_one_clamped_step():
    path = attack(linear([2.0, -3.0, 0.0, 1.0]), [[0.5, 0.5, 0.5, 0.95]], None, method="fgsm", eps=0.1)
    np.testing.assert_allclose(path, [[[0.6, 0.4, 0.5, 1.0]]], atol=1e-6)


def test_bim_stops_at_the_edge_of_the_ball_and_leaves_unbounded_inputs_unclamped():
    path = attack(linear([1.0, -1.0]), [[2.0, 0.0]], 3, method="bim", eps=0.1, step_size=0.04)
    np.testing.assert_allclose(path[:, 0], [[2.04, -0.04], [2.08, -0.08], [2.1, -0.1]], atol=1e-6)


def test_l2_steps_are_normalised_and_projected_for_each_sample():
    # The unit gradients are (0.6, 0.8) and (0, -1); the second step would reach 0.6, and is cut to 0.5.
    loss = linear([3.0, 4.0], [0.0, -1e-30])
    path = attack(loss, [[0.0, 0.0]] * 2, 2, norm="l2", eps=0.5, step_size=0.3, random_start=False, clamp="none")
    np.testing.assert_allclose(path, [[[0.18, 0.24], [0, -0.3]], [[0.3, 0.4], [0, -0.5]]], atol=1e-6)


def test_momentum_carries_mim_past_the_peak_where_bim_turns():
    # The gradients are (0.16, 0.5), (-0.04, 0.5), (-0.24, 0.5). Over their L1 norms, the first entries
    # are 0.242, -0.074, -0.324, and sum to 0.242, 0.168, -0.156.
    def loss(x):
        return 0.5 * x[0, 1] - (x[0, 0] - 0.58) ** 2

    mim, bim = (attack(loss, [[0.5, 0.0]], 3, method=m, eps=1, step_size=0.1)[:, 0, 0] for m in ("mim", "bim"))
    np.testing.assert_allclose(mim, [0.6, 0.7, 0.6], atol=1e-6)
    np.testing.assert_allclose(bim, [0.6, 0.5, 0.6], atol=1e-6)


@pytest.mark.parametrize(("norm", "order"), [("linf", math.inf), ("l2", 2)])
def test_a_random_start_is_seeded_and_inside_the_ball(norm, order):
    settings = {"norm": norm, "eps": 0.1, "clamp": "none"}
    first, again, other = (
        live(nn.Tanh(), torch.zeros(200, 3), attack=settings, steps=1, seed=seed).calls[0][0][0] for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    distances = torch.linalg.vector_norm(first, order, dim=1)
    assert 0.095 < distances.max() <= 0.1 + 1e-7
    assert distances.median().item() == pytest.approx(0.1 * 0.5 ** (1 / 3), abs=0.005)


def test_the_default_attack_moves_a_classifier_whose_softmax_is_saturated():
    kept = live(lambda s, x: x * 1e4, torch.tensor([[0.9, 0.1]]), attack={"method": "fgsm", "eps": 0.05})
    torch.testing.assert_close(kept.results["adversarial"][0], torch.tensor([[0.85, 0.15]]))


def test_a_targeted_attack_moves_towards_its_label():
    settings = {"method": "fgsm", "eps": 0.05, "targeted": True}
    kept = live(nn.Identity(), torch.tensor([[0.9, 0.1]]), targets=torch.tensor([0]), attack=settings)
    torch.testing.assert_close(kept.results["adversarial"][0], torch.tensor([[0.95, 0.05]]))


def test_the_default_attack_moves_every_input_of_a_dense_model_at_once():
    x = randn(1, 2, 3, 3)
    kept = live(lambda s, a, b: a * b, x, x + 1, attack={"method": "bim"})
    assert len(kept.steps) == 10 and kept.facts["attack"] == "bim"
    first, second = kept.results["adversarial"][0].values()
    assert (first != x).all() and (second != x + 1).all()


def test_the_factorization_example_descends_in_its_own_step(isolated):
    kept = run_spec(load_specs(ROOT / "configs/factorization.yaml", {"device": "cpu"})[0])
    divergences = torch.stack(kept.results["returned"])
    assert kept.facts["loop"] == "step" and len(kept.results["parameter"]) == 20
    assert (divergences.diff() < 0).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "name",
    [
        "graph_net",
        "grid_sampler",
        pytest.param("rasterizer", marks=pytest.mark.not_simulated("Triton's compiled kernels")),
        "upsample_attack",
    ],
)
def test_the_examples_run_under_their_specs(isolated, name, device):
    for spec in load_specs(ROOT / f"configs/{name}.yaml", {"device": device, "steps": 1}):
        (output,) = run_spec(spec).outputs
        assert output.device.type == device and output.isfinite().all() and output.std() > 0


def test_the_rasterizer_example_has_a_tie_at_every_pixel(isolated):
    (spec,) = load_specs(ROOT / "configs/rasterizer.yaml", {"device": "cpu", "init_kwargs": {"faces_per_pixel": 3}})
    kept = run_spec(spec)
    faces, depths = kept.model.rasterizer(*kept.calls[0][0])
    assert torch.equal(depths[..., 0], depths[..., 1])
    assert (faces[..., 0] != faces[..., 1]).all() and (faces[..., 1] >= 0).all() and (faces[..., 2] == -1).all()


def test_the_grid_sampler_example_has_a_correct_backward(isolated):
    sampler = run_spec(load_specs(ROOT / "configs/grid_sampler.yaml", {"device": "cpu"})[0]).model.sampler
    assert torch.autograd.gradcheck(sampler, [t.double().requires_grad_() for t in (randn(5), randn(9).sigmoid())])
