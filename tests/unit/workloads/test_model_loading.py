import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from workload_support import isolated, run  # noqa: F401

from detaudit.errors import CannotReload, UsageError
from detaudit.spec.arguments import init_keys
from detaudit.spec.load import load_specs
from detaudit.workloads.child.devices import resolve_device
from detaudit.workloads.child.flags import read_settings
from detaudit.workloads.child.target import build_model

# ruff: noqa: F811

NET = """
class Block(nn.Linear): pass
def block(width): return Block(3, width)
class Net(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.block = block(width)
    def forward(self, x): return self.block(x)
def get_inputs(): return [torch.randn(4, 3)]
"""
ECHO = """
class Echo(nn.Module):
    def forward(self, *args, **kwargs): return torch.rand(3)
"""


@pytest.mark.parametrize(
    ("extra", "target", "expected"),
    [
        ("", "net.py", "Net"),
        ("class Model(nn.Tanh): pass", "net.py", "Model"),
        ("class Model(nn.Tanh): pass\nmodel = nn.ELU()", "net.py", "ELU"),
        ("model = nn.ELU()\ndef get_model(): return nn.GELU()", "net.py", "GELU"),
        ("class Wider(Net): pass", "net.py", "Wider"),
        ("from json import loads as get_model\nstep = 0.1", "net.py", "Net"),
        ("act = nn.ELU()", "net.py:act", "ELU"),
        ("whole = Net()", "net.py:whole.block", "Block"),
        ("def small(): return nn.ELU()\ndef get_init_inputs(): return [5]", "net.py:small", "ELU"),
        ("", "net:Net", "Net"),
    ],
)
def test_target_conventions(run, extra, target, expected):
    assert type(run(NET + extra, model=target).model).__name__ == expected


@pytest.mark.parametrize(
    ("source", "keys", "expected"),
    [
        (NET + "class Other(nn.Tanh): pass", {}, "net.py:Net. Candidates: Net, Other, Block"),
        ("x = 1", {}, "defines no model.*detaudit script"),
        (NET, {"model": "net.py:Nte"}, "did you mean `Net`"),
        (NET + "x = 3", {"model": "net.py:x"}, "of type int"),
        (NET + "def f(): return 3", {"model": "net.py:f"}, "returned int"),
        (NET, {"model": "net.py:block"}, "cannot build `block`.*width"),
        (NET, {"model": "no_such.package:net"}, "no module named `no_such`"),
        (NET + "model = Net()", {"init_args": [3]}, "already built"),
        ("model = nn.Linear(2, 2)", {}, r"Linear.forward\(\) needs inputs.*--input"),
        (NET, {"inputs": ["4x3", "4x3"]}, r"do not fit Net.forward\(\)"),
        (NET + "def get_inputs(): pass", {}, "returned None"),
        (NET, {"loop": "step"}, "needs a function step"),
        (NET + "def step(model, x): pass", {"loss": "mse"}, "not used by the file's own step"),
        (NET, {"loss": {"function": "gone"}}, "no function called `gone`"),
        (NET, {"device": "cuda:99"}, "no device `cuda:99`"),
    ],
)
def test_set_up_mistakes_are_usage_errors(run, source, keys, expected):
    with pytest.raises(UsageError, match=expected):
        run(source, **keys)


@pytest.mark.parametrize(
    ("source", "error"),
    [("def (", SyntaxError), ("raise SystemExit(0)", SystemExit), ("import no_such", ModuleNotFoundError)],
)
@pytest.mark.parametrize("target", ["net.py", "net:model"])
def test_the_users_errors_propagate(run, source, error, target):
    with pytest.raises(error):
        run(source, model=target)


def test_auto_takes_the_accelerator_if_there_is_one():
    assert (resolve_device("auto").type != "cpu") == torch.accelerator.is_available()


def test_constructor_arguments_and_mode(run):
    source = NET + "def get_init_inputs(): return [5]"
    assert run(source).outputs[0].shape == (4, 5)
    assert run(source, init_kwargs={"width": 7}).outputs[0].shape == (4, 7)
    source = NET + "model = Net().eval()"
    assert [run(source, mode=mode).model.training for mode in (None, "train")] == [False, True]


@pytest.mark.parametrize("provided", ["[2, 3, False]", "dict(in_features=2, out_features=3, bias=False)"])
@pytest.mark.parametrize("flag", ["4", "in_features=4"])
def test_a_flag_changes_one_of_the_files_own_arguments(tmp_path, provided, flag):
    exec(f"def get_init_inputs(): return {provided}", vars(module := ModuleType("net")))
    (spec,) = load_specs(None, {"model": "torch.nn:Linear", **init_keys([flag])})
    model = build_model(module, torch.nn.Linear, spec.model_dump(mode="json"))
    assert (model.in_features, model.out_features, model.bias) == (4, 3, None)


def test_the_file_runs_as_a_module_of_its_own(run, tmp_path):
    source = """
import dataclasses, pickle, sys
@dataclasses.dataclass
class Config:
    width: "int" = 2
assert pickle.loads(pickle.dumps(Config())) == Config()
assert sys.argv == [__file__]
if __name__ == "__main__": raise SystemExit
"""
    assert type(run(NET + source).model).__module__ == "net"
    assert not (tmp_path / "__pycache__").exists()


def test_a_file_named_like_a_loaded_module_does_not_replace_it(run, tmp_path):
    (tmp_path / "json.py").write_text("import json, torch\njson.dumps(1)\nmodel = torch.nn.ELU()")
    before = sys.modules["json"]
    for _ in range(2):
        run("", model="json.py", inputs=["2x2"])
    assert sys.modules["json"] is before


COUNTING = """
import numpy as np, random
class Net(nn.Module):
    def forward(self):
        from helpers.state import calls
        calls.append(0)
        return torch.tensor([len(calls), random.random(), np.random.rand(), torch.rand(()), AT_IMPORT])
AT_IMPORT = torch.rand(())
"""


@pytest.mark.parametrize("target", ["net.py", "net:Net"])
def test_each_run_starts_afresh(run, tmp_path, target):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/state.py").write_text("calls = []")
    first, second = (run(COUNTING, model=target).outputs[0] for _ in range(2))
    assert torch.equal(first, second)
    kept = run(COUNTING, model=target, reload=False).outputs[0]
    assert (kept != first).tolist() == [True, False, False, False, False]
    assert (run(COUNTING, model=target, seed=1).outputs[0] != first).tolist() == [False, True, True, True, True]


def test_an_instance_is_rebuilt_even_without_reload(run):
    first, second = (run(NET + "model = Net()", loop="train", reload=False) for _ in range(2))
    assert first.results["loss"] == second.results["loss"]


@pytest.fixture
def install(tmp_path):
    folder = tmp_path / "site-packages"
    folder.mkdir()

    def write(source):
        (folder / "some_library.py").write_text(f"import torch\n{source}")
        sys.path.append(str(folder))

    yield write
    sys.modules.pop("some_library", None)


def test_installed_packages_stay_loaded_and_their_flags_hold_in_every_run(run, install):
    install("torch.set_default_dtype(torch.float64)\nloads = []")
    for _ in range(2):
        assert run("import some_library\nsome_library.loads.append(0)" + NET).outputs[0].dtype == torch.float64
    assert sys.modules["some_library"].loads == [0, 0]
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("library", "source", "target"),
    [
        ("once = [0]", "import some_library\nsome_library.once.pop()", "net.py"),
        ("once = [0]", "import some_library\ndef get_model(): return Net(1 + some_library.once.pop())", "net.py"),
        ("torch.rand(1)", "import some_library\nmodel = Net()", "net.py"),
        ("model = torch.nn.Linear(3, 1)", "", "some_library:model"),
    ],
)
def test_what_cannot_start_afresh_asks_for_a_new_interpreter(run, install, library, source, target):
    install(library)
    run(NET + source, model=target, inputs=["4x3"])
    with pytest.raises(CannotReload):
        run(NET + source, model=target, inputs=["4x3"])


def test_the_specs_flags_win_and_the_others_stay_the_files(run):
    source = """
torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
class Net(nn.Module):
    def forward(self):
        cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
        attention = cuda.flash_sdp_enabled(), cuda.math_sdp_enabled()
        return cudnn.benchmark, cudnn.deterministic, cuda.matmul.allow_tf32, torch.get_num_threads(), *attention
"""
    before = read_settings()
    seen = run(source, flags={"cudnn_benchmark": False, "tf32": True, "threads": 3, "attention": "math"}).outputs[0]
    assert seen == (False, True, True, 3, False, True)
    assert read_settings() == before


@pytest.mark.needs("fp32_precision")
def test_flags_are_put_back_after_an_error_and_after_the_newer_precision_setters(run):
    before = read_settings()
    with pytest.raises(ZeroDivisionError):
        run("b = torch.backends\nb.cuda.matmul.fp32_precision = 'tf32'\nb.cudnn.conv.fp32_precision = 'ieee'\n1 / 0")
    assert read_settings() == before


def test_weights_from_checkpoints(run, tmp_path):
    state = {"block.weight": torch.full((2, 3), 7.0), "block.bias": torch.zeros(2)}
    save_file(state, tmp_path / "w.safetensors")
    torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, tmp_path / "w.ckpt")
    torch.save({"ema": state}, tmp_path / "w.pt")
    for weights in ("w.safetensors", "w.ckpt", {"file": "w.pt", "key": "ema"}):
        assert run(NET, weights=weights).model.block.weight.eq(7).all()


def test_a_tied_weight_may_be_saved_once(run, tmp_path):
    save_file({"0.weight": torch.eye(3)}, tmp_path / "w.safetensors")
    source = NET + "layer = nn.Linear(3, 3, bias=False)\nmodel = nn.Sequential(layer, layer)"
    assert torch.equal(run(source, weights="w.safetensors").model[1].weight, torch.eye(3))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"block.weight": torch.zeros(9, 9)}, "size mismatch for block.weight"),
        ({"block.bias": torch.zeros(2)}, "missing block.weight"),
        ({"other": torch.zeros(2)}, "none of the weights"),
        (torch.zeros(2), "not a state dict"),
        ({"path": Path("x")}, "objects other than tensors"),
    ],
)
def test_weights_that_do_not_fit(run, tmp_path, content, expected):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(UsageError, match=expected):
        run(NET, weights="w.pt")


def test_partial_weights_are_remarked_on(run, tmp_path):
    torch.save({"block.bias": torch.zeros(2)}, tmp_path / "w.pt")
    assert run(NET, weights={"file": "w.pt", "strict": False}).remarks == [
        "w.pt was loaded in part: missing block.weight"
    ]


def test_every_kind_of_input_reaches_the_model(run, tmp_path):
    np.save(tmp_path / "a.npy", np.array([1, 2], dtype=">i4"))
    save_file({"p": torch.ones(1), "q": torch.zeros(1)}, tmp_path / "b.safetensors")
    torch.save(torch.tensor([3.0]), tmp_path / "c.pt")
    files = [{"file": "a.npy"}, {"file": "b.safetensors", "key": "q"}, {"file": "c.pt", "dtype": "half"}]
    keywords = {
        "ids": {"shape": 500, "dtype": "int32", "low": 5, "high": 8},
        "more": {"mapping": {"pair": {"tuple": [{"data": [[1, 2]]}, {"shape": [2, 2], "init": "arange"}]}}},
        "normal": {"shape": 4000, "mean": 5, "std": 2},
        "uniform": {"shape": 4000, "low": -3, "high": -1},
        "full": {"shape": [], "fill": 2.5},
    }
    args, kwargs = run(ECHO, inputs=[files, "text", None, {"value": [1, 2]}], keyword_inputs=keywords).calls[0]
    assert [(t.tolist(), t.dtype) for t in args[0]] == [([1, 2], torch.int32), ([0], torch.float32), ([3], torch.half)]
    assert args[1:] == ("text", None, [1, 2])
    assert kwargs["ids"].unique().tolist() == [5, 6, 7]
    assert tuple(t.tolist() for t in kwargs["more"]["pair"]) == ([[1, 2]], [[0, 1], [0, 1]])
    assert [value.item() for value in torch.std_mean(kwargs["normal"])] == pytest.approx([2, 5], abs=0.15)
    assert [value.item() for value in kwargs["uniform"].detach().aminmax()] == pytest.approx([-3, -1], abs=0.01)
    assert kwargs["full"].tolist() == 2.5


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.pt", "x.safetensors"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs"])
def test_damaged_tensor_files(run, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=name):
        run(ECHO, inputs=[{"file": name}])


def test_generated_inputs_do_not_disturb_each_other_or_the_model(run):
    one, two = run(ECHO, inputs=["2x3"]), run(ECHO, inputs=["2x3", "2x3"])
    assert torch.equal(one.calls[0][0][0], two.calls[0][0][0])
    assert not torch.equal(*two.calls[0][0])
    assert torch.equal(one.outputs[0], two.outputs[0])


def test_token_ids_without_a_range_span_the_embedding(run):
    kept = run("model = nn.Embedding(50, 2)", inputs=["10x100:int64"])
    assert kept.calls[0][0][0].unique().tolist() == list(range(50))
    assert "0 to 49" in kept.remarks[0]
