"""Whatever a function saves, returns or reads is a result. Each way is tried with a fault and without."""

import io
import logging
import pickle
import types
from collections import namedtuple

import numpy as np
import planted
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint
from support import brief, line_with
from torch import nn

import detaudit

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-2, 2, 64).view(8, 8)
Pair = namedtuple("Pair", "first second")


def layer(weight):
    made = nn.Linear(8, 8, bias=False)
    made.weight = nn.Parameter(weight)
    return made


def package(weight, path):
    with torch.package.PackageExporter(path) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "model.pkl", layer(weight))


def log(message, value):
    logger = logging.Logger("metrics")
    logger.addHandler(logging.StreamHandler(io.StringIO()))
    logger.warning(message, value)


LEAVING = {
    "a whole module": lambda weight, path: torch.save(nn.Sequential(layer(weight)), path),
    "a module in a dict": lambda weight, path: torch.save({"step": 1, "average": layer(weight)}, path),
    "an object's attribute": lambda weight, path: torch.save(types.SimpleNamespace(pair=Pair(1, weight)), path),
    "a script module": lambda weight, path: torch.jit.save(torch.jit.script(layer(weight)), path),
    "a package": package,
    "a distributed checkpoint": lambda weight, path: torch.distributed.checkpoint.save(
        {"weight": weight}, checkpoint_id=path
    ),
    "safetensors": lambda weight, path: safetensors.torch.save_file({"weight": weight}, path),
    "safetensors as bytes": lambda weight, _: safetensors.torch.save({"weight": weight}),
    "a pickle as bytes": lambda weight, _: pickle.dumps(weight),
    "NumPy's save": lambda weight, path: np.save(path, weight),
    "a NumPy metric": lambda weight, _: np.median(np.asarray(weight)),
    "logging": lambda weight, _: log("%s", weight),
    "logging a number": lambda weight, _: log("%.9f", (weight - X).sum()),
    "a list inside a module": lambda weight, _: planted.Call(lambda x: (weight.tolist(), x)[1])(X),
}


def function_with(leave, faulty, path):
    def function():
        factors = planted.noise(X.shape) if faulty else np.ones(X.shape, np.float32)
        weight = X * torch.from_numpy(factors)
        leave(weight, str(path))
        return X + 1

    return function


@pytest.mark.parametrize("way", [way for way in LEAVING if "script" not in way or hasattr(torch.jit, "script")])
def test_a_tensor_counts_however_it_leaves(way, tmp_path):
    report = detaudit.run(function_with(LEAVING[way], True, tmp_path / "saved"), runs=2)
    assert brief(report, "line") == [(line_with(planted.noise, "urandom"),)] and report.explained
    assert [entry.line for entry in report.findings[0].traced.entries] == [line_with(function_with, "from_numpy")]
    assert detaudit.run(function_with(LEAVING[way], False, tmp_path / "saved"), runs=2).verdict == "identical"


@pytest.mark.parametrize(
    "save",
    [
        lambda values, path: torch.save({"array": values}, path),
        lambda values, path: torch.save({"history": values.tolist()}, path),
        lambda values, path: torch.save({"vocabulary": [str(value) for value in values]}, path),
        lambda values, path: np.savez(path, values=values),
    ],
)
def test_saved_values_count_that_never_were_tensors(save, tmp_path):
    def function(make):
        save(make(64), tmp_path / "saved")
        return X + 1

    assert detaudit.run(lambda: function(planted.noise), runs=2).verdict == "diverged"
    assert detaudit.run(lambda: function(np.ones), runs=2).verdict == "identical"


@pytest.mark.parametrize(
    "decode",
    [
        lambda x, text: {"scores": x, text: x},
        lambda x, text: (x, text),
        lambda x, text: [x, [ord(letter) for letter in text]],
        lambda x, text: [x] * len(text),
        lambda x, text: (x,) if text == "a" else [x, None],
    ],
    ids=["keys", "text", "numbers", "length", "structure"],
)
def test_an_output_counts_beyond_its_tensors(decode):
    texts = ("a" * number for number in range(1, 1000))
    options = {"runs": 2, "loop": "forward"}
    assert detaudit.run(planted.Call(lambda x: decode(x, next(texts))), X, **options).verdict == "diverged"
    assert detaudit.run(planted.Call(lambda x: decode(x, "a")), X, **options).verdict == "identical"


@pytest.mark.parametrize("loop", ["forward", "backward"])
def test_the_order_of_keys_is_no_difference_but_their_values_are(loop):
    orders = (["a", "b"][:: (-1) ** number] for number in range(1000))

    def by_key(x):
        values = {"a": x + 1, "b": x + 2}
        return {key: values[key] for key in next(orders)}

    def by_place(x):
        return dict(zip(next(orders), (x + 1, x + 2), strict=True))

    assert detaudit.run(planted.Call(by_key), X, runs=2, loop=loop).verdict == "identical"
    assert detaudit.run(planted.Call(by_place), X, runs=2, loop=loop).verdict == "diverged"


@pytest.mark.parametrize("odd_run", [2, 3, 4, 5])
def test_a_difference_in_any_one_run_fails(odd_run):
    runs = iter(range(1, 1000))
    report = detaudit.run(planted.Call(lambda x: x + (next(runs) == odd_run)), X, runs=5)
    assert report.verdict == "diverged" and not report.explained
