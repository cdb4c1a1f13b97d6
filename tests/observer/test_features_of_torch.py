"""What torch offers beyond single ops gives the same bits, and the same exceptions, at each depth."""

import io

import pytest
import torch
import torch.nn.functional as F
from outcomes import PLANS, Raised, plainly, recorded
from torch import nn
from torch.autograd import forward_ad, functional
from torch.func import functional_call, functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from detaudit.record import plain_paths


class Sine(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * ctx.saved_tensors[0].cos()


class Marked(torch.Tensor):
    """A subclass with only the default `__torch_function__`."""


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Wrapper, lambda tensor: tensor.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, Wrapper, func(*args, **kwargs))


class Forwarding(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self.linear(x))


# Each of these meets each of the uses below.
BODIES = {
    "dense": lambda x: F.layer_norm(x.tanh(), (4,)) * x,
    "a Function": Sine.apply,
    "a product": lambda x: x * x.prod(-1, keepdim=True),
    "singular values": lambda x: x * torch.linalg.svdvals(x.detach()).sum(),
    "folded": lambda x: (x[None] @ x.mT.expand(5, 4, 3)).sum(0) @ x,
    "a maximum": lambda x: x.max() * -x.abs().sum().detach(),
    "a mistake": lambda x: x @ x,
}
OPS = {"a product": "aten.prod", "a maximum": "aten.max"}  # by which the recorder may name a body


def trained(model, x):
    output = model(x.requires_grad_())
    output.backward(torch.randn(output.shape, device=output.device))
    return output, x.grad, [parameter.grad for parameter in model.parameters()]


def scalar(model):
    return lambda x: model(x).square().sum()


def third_order(model, x):
    value = scalar(model)(x.requires_grad_())
    for _ in range(3):
        value = torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
    return value


def dual(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.randn(x.shape)))))


def per_sample(model, x):
    loss = grad(lambda weights, sample: functional_call(model, weights, sample).sum())
    return vmap(loss, (None, 0))(dict(model.named_parameters()), torch.stack([x, -x]))


def hooked(model, x):
    model.linear.register_forward_pre_hook(lambda _, args: args[0] * 2)
    model.linear.register_forward_hook(lambda _, args, output: output + args[0])
    model.linear.register_full_backward_hook(lambda _, given, __: (given[0].cumprod(0),))
    model.linear.weight.register_hook(torch.linalg.matrix_exp)
    model.linear.bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.mul_(3).is_leaf and None)
    return trained(model, x)


def within(context, use=trained):
    def run(model, x):
        with context():
            return use(model, x)

    return run


def checkpointed(reentrant):
    return lambda model, x: trained(Layer(lambda y: checkpoint(model, y, use_reentrant=reentrant)), x)


def called(model, x):
    return model(x)


def traced(model, x):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, x, check_trace=False), saved)
    saved.seek(0)
    return trained(torch.jit.load(saved), x)


USES = {
    "backward": trained,
    "third order": third_order,
    "jacobian": lambda model, x: functional.jacobian(model, x, vectorize=True),
    "jacobian, forward": lambda model, x: functional.jacobian(model, x, vectorize=True, strategy="forward-mode"),
    "hessian": lambda model, x: functional.hessian(scalar(model), x, vectorize=True),
    "dual numbers": dual,
    "func.jacrev": lambda model, x: jacrev(model)(x),
    "func.jacfwd": lambda model, x: jacfwd(model)(x),
    "func.hessian": lambda model, x: hessian(scalar(model))(x),
    "func.jvp": lambda model, x: jvp(model, (x,), (x + 1,)),
    "func.functionalize": lambda model, x: functionalize(model)(x),
    "per sample": per_sample,
    "hooks": hooked,
    "saved on the cpu": within(torch.autograd.graph.save_on_cpu),
    "checkpoint": checkpointed(reentrant=False),
    "reentrant checkpoint": checkpointed(reentrant=True),
    "anomaly mode": within(torch.autograd.detect_anomaly),
    "inference": within(torch.inference_mode, called),
    "autocast": within(lambda: torch.autocast("cpu")),
    "autocast in inference": within(torch.inference_mode, within(lambda: torch.autocast("cpu"), called)),
    "a default device": within(lambda: torch.device("cpu")),
    "a mode": within(Forwarding),
    "a subclass": lambda model, x: trained(model, x.as_subclass(Marked)),
    "a wrapper": lambda model, x: model(Wrapper(x)).inner,
    "meta": lambda model, x: trained(model.to("meta"), x.to("meta")),
    "traced": pytest.param(traced, marks=pytest.mark.needs("TorchScript")),
}


def sparse(layout):
    def run():
        matrix = torch.randn(4, 4).relu().to_sparse(layout=layout).requires_grad_()
        output = Layer(lambda x: torch.sparse.mm(matrix, x))(torch.randn(4, 4))
        output.sum().backward()
        return output, matrix.grad, nn.Identity()(matrix * 2)

    return run


def sparse_gradients():
    table = nn.Embedding(9, 4, sparse=True)
    table(torch.tensor([1, 1, 5])).square().sum().backward()
    return table.weight.grad, repr(table.weight.grad)


def nested(layout):
    def run():
        batch = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=layout, requires_grad=True)
        output = Layer(F.gelu)(batch)
        torch.nested.to_padded_tensor(output, 0.0).square().sum().backward()
        return output, batch.grad

    return run


def fused_encoder():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    with torch.inference_mode():
        return encoder(torch.randn(2, 3, 8), src_key_padding_mask=torch.tensor([[0, 0, 0], [0, 0, 1]]).bool())


def scripted():
    def spectral(x):
        return torch.linalg.svdvals(x.detach()).sum() * x.prod(0)

    return trained(Layer(torch.jit.script(spectral)), torch.randn(30, 4))


def quantized():
    tensor = torch.quantize_per_tensor(torch.randn(4, 4), 0.1, 0, torch.quint8)
    return nn.ReLU()(tensor), tensor.int_repr()


def custom(body):
    def run():
        library = torch.library.Library("observed", "FRAGMENT")
        try:
            library.define("op(Tensor x) -> Tensor")
            library.impl("op", body, "CPU")
            with torch.autocast("cpu"):
                return torch.ops.observed.op(torch.randn(4, 4))
        finally:
            library._destroy()

    return run


def gradient_inside(x):
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(leaf.sin().sum(), leaf)[0]


OTHERS = {
    "coo": sparse(torch.sparse_coo),
    "csr": sparse(torch.sparse_csr),
    "sparse gradients": sparse_gradients,
    "nested": nested(torch.strided),
    "jagged": nested(torch.jagged),
    "fused encoder": fused_encoder,
    "scripted": pytest.param(scripted, marks=pytest.mark.needs("TorchScript")),
    "quantized": quantized,
    "mkldnn": lambda: nn.ReLU()(torch.randn(4, 4).to_mkldnn()).to_dense(),
    "conjugates": lambda: torch.linalg.pinv(torch.randn(4, 3, dtype=torch.complex64).conj()),
    "autocast in a custom op": custom(lambda x: x @ x),
    "vmap in a custom op": custom(lambda x: vmap(torch.dot)(x, x)),
    "autograd in a custom op": custom(gradient_inside),
}


def params(table):
    return [
        pytest.param(*getattr(value, "values", [value]), id=name, marks=getattr(value, "marks", ()))
        for name, value in table.items()
    ]


def changed(calls):
    """The calls whose outcome the recorder changes without a word, each with its depth."""
    expected = plainly(calls.values())
    found = []
    for depth, plan in PLANS.items():
        outcomes, named = recorded(calls.values(), plan)
        for name, outcome, plain in zip(calls, outcomes, expected, strict=True):
            if outcome != plain and OPS.get(name) not in named:
                found.append((name, depth, outcome if isinstance(outcome, Raised) else "other bits"))
    return found, expected


@pytest.mark.needs("plain paths")
@pytest.mark.parametrize("use", params(USES))
def test_a_use_of_a_model_is_left_as_it_is(use):
    calls = {name: lambda body=body: use(Layer(body), torch.randn(3, 4)) for name, body in BODIES.items()}
    found, expected = changed(calls)
    assert found == []
    assert not isinstance(expected[0], Raised), "the use does not work even plainly"


@pytest.mark.needs("plain paths")
@pytest.mark.parametrize("call", params(OTHERS))
def test_another_kind_of_tensor_or_op_is_left_as_it_is(call):
    found, (expected,) = changed({"": call})
    assert found == []
    assert not isinstance(expected, Raised), "the call does not work even plainly"


@pytest.mark.needs("plain paths")
def test_an_op_that_is_missing_from_the_table_would_be_noticed(monkeypatch):
    monkeypatch.setattr(plain_paths, "FORWARD", [])
    found, _ = changed({"svdvals": lambda: torch.linalg.svdvals(torch.randn(30, 30))})
    assert found == [("svdvals", "provoked", "other bits"), ("svdvals", "ops", "other bits")]
