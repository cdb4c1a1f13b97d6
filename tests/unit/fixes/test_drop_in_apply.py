import copy
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import adaptive_avg_pool1d as pool_imported_early
from torch.nn.functional import interpolate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from detaudit import fixes

RESIZE, PAD = "upsample_bilinear2d_backward", "reflection_pad2d_backward"
RACY = {RESIZE, PAD, "_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward"}


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")
        self.pool = nn.AdaptiveMaxPool2d(5)
        self.reentrant = reentrant

    def body(self, x):
        x = self.pool(interpolate(self.conv(x), scale_factor=2, mode="bilinear"))
        return pool_imported_early(x.flatten(2), 7).sin()

    def forward(self, x):
        return self.body(x) if self.reentrant is None else checkpoint(self.body, x, use_reentrant=self.reentrant)


def image(device="cpu"):
    return torch.arange(72.0, device=device).view(1, 2, 6, 6).sin().requires_grad_()


def resize(x):
    return interpolate(x, scale_factor=2, mode="bilinear")


def racy_ops(function, device="cpu"):
    """Those of torch's racy kernels that a forward and a backward pass reach."""
    seen = set()

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    with Ops():
        function(image(device)).sum().backward()
    return seen & RACY


@pytest.fixture(autouse=True)
def torch_is_left_as_it_was():
    def kernels():
        return torch._C._nn.pad, torch.grid_sampler, F.adaptive_avg_pool1d, pool_imported_early

    before = kernels()
    yield
    if kernels() != before:
        gc.collect()
    assert kernels() == before


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant checkpoint"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_gets_the_drop_ins_until_they_are_removed(reentrant, device):
    model, x = Net(reentrant).to(device), image(device)
    keys, expected = list(model.state_dict()), model(x)
    expected.sum().backward()
    handle = fixes.apply(model)
    assert racy_ops(model, device) == set()
    assert list(model.state_dict()) == keys
    output = model(again := image(device))
    output.sum().backward()
    assert torch.equal(output, expected)
    torch.testing.assert_close(again.grad, x.grad, rtol=0, atol=1e-3)
    handle.remove()
    handle.remove()
    assert racy_ops(model, device) == RACY


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model_keeps_inside_and_outside_apart(reentrant):
    model = Net()

    def both(x):
        return checkpoint(lambda x: model(F.pad(x, (1, 1, 1, 1), "reflect")), x, use_reentrant=reentrant)

    with fixes.apply(model):
        assert racy_ops(both) == {PAD}
        assert racy_ops(resize) == {RESIZE}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whole_process", [False, True])
def test_backward_may_come_after_the_block_has_ended(reentrant, whole_process):
    model = Net(reentrant)

    def forward(x):
        with fixes.apply(None if whole_process else model):
            return model(x)

    assert racy_ops(forward) == set()


def test_other_models_and_threads_are_untouched():
    model, elsewhere = Net(), []

    def meanwhile(*_):
        thread = threading.Thread(target=lambda: elsewhere.append(racy_ops(resize)))
        thread.start()
        thread.join()

    model.conv.register_forward_hook(meanwhile)
    with fixes.apply(model):
        assert racy_ops(model) == set()
        assert racy_ops(Net()) == RACY
    assert elsewhere == [{RESIZE}]


def test_a_forward_that_raises_switches_the_drop_ins_off():
    model = Net()
    with fixes.apply(model):
        with pytest.raises(RuntimeError, match="channels"):
            model(torch.ones(1, 5, 6, 6))
        assert racy_ops(resize) == {RESIZE}


def test_without_a_model_every_thread_gets_them():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(racy_ops, Net()).result() == RACY
        with fixes.apply():
            assert pool.submit(racy_ops, Net()).result() == set()
        assert pool.submit(racy_ops, Net()).result() == RACY


def test_handles_can_be_removed_in_any_order():
    first, second = fixes.apply(only=["pad"]), fixes.apply(only=iter(["Upsample"]))
    assert racy_ops(Net()) == {"adaptive_max_pool2d_backward"}
    first.remove()
    assert racy_ops(Net()) == {"adaptive_max_pool2d_backward", PAD}
    second.remove()


def test_only_leaves_the_rest_alone():
    model = Net()
    with fixes.apply(model, only="pad"):
        assert racy_ops(model) == RACY - {PAD}
    with fixes.apply(only=[]):
        assert racy_ops(model) == RACY


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"'interpolat'.*did you mean `interpolate`"):
        fixes.apply(only=["interpolat"])
    with pytest.raises(ValueError, match="choose from Upsample, adaptive_avg_pool1d"):
        fixes.apply(only=["resolve_ties"])
    with pytest.raises(TypeError, match="not a list; name drop-ins with `only=`"):
        fixes.apply(["pad"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_drop_ins(duplicate):
    model = Net()
    with fixes.apply(model):
        twin = duplicate(model)
    assert racy_ops(twin) == set()
    assert racy_ops(model) == RACY
    assert racy_ops(resize) == {RESIZE}


def test_fused_attention_keeps_its_bits():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.Sequential(layer).eval(), torch.arange(160.0).view(2, 5, 16).sin()
    with torch.no_grad():
        expected = model(x)
        with fixes.apply(model), fixes.apply():
            assert torch.equal(model(x), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.needs("TorchScript")
def test_torchscript_still_compiles_but_is_refused_as_a_model():
    layers = nn.Sequential(nn.ReflectionPad2d(1), nn.Flatten(2), nn.AdaptiveAvgPool1d(7))
    with fixes.apply():
        scripted = torch.jit.script(layers)
        assert torch.equal(scripted(image()), layers(image()))
    with pytest.raises(TypeError, match="TorchScript"):
        fixes.apply(scripted)


@pytest.fixture
def no_workers():
    """An older torch starts Inductor's workers for any backend."""
    from torch._inductor import config

    with config.patch(compile_threads=1):
        yield


def test_compiled_code_runs_and_warns_that_it_is_out_of_reach(no_workers):
    model = Net()
    expected = model(image())
    with fixes.apply(), fixes.apply(model), pytest.warns(RuntimeWarning, match="does not reach .* in compiled"):
        torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(image()), expected)


def test_a_drop_in_called_by_name_stays_out_of_a_compiled_graph(no_workers):
    compiled = torch.compile(lambda x: fixes.interpolate(x, scale_factor=2, mode="bilinear"), backend="aot_eager")
    assert compiled(image()).grad_fn.name() == "_LinearBackward"


def test_tensor_subclasses_keep_their_type():
    class Tagged(torch.Tensor):
        pass

    def through(function):
        return lambda x: outputs.append(function(x.as_subclass(Tagged), size=9, mode="bilinear")) or outputs[-1]

    outputs = []
    assert racy_ops(through(fixes.interpolate)) == set()
    with fixes.apply():
        assert racy_ops(through(F.interpolate)) == set()
    assert [type(output) for output in outputs] == [Tagged, Tagged]
