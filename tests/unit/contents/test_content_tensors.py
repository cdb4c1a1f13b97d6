"""The formats in which torch's tensors are saved."""

import json
import pickle
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch

from detaudit.contents.reading import parts_of

SAVES = {
    "zip": lambda path, value: torch.save(value, path),
    "legacy": lambda path, value: torch.save(value, path, _use_new_zipfile_serialization=False),
    "pickle": lambda path, value: path.write_bytes(pickle.dumps(value)),
}


@pytest.fixture(params=SAVES)
def save(request):
    return SAVES[request.param]


def linear(value):
    layer = torch.nn.Linear(2, 2)
    torch.nn.init.ones_(layer.weight)
    torch.nn.init.constant_(layer.bias, value)
    return torch.nn.Sequential(layer)


def test_storage_keys_and_unused_bytes_are_no_content(planted, save):
    def write(path, run, value):
        storage = torch.full((4 + run, 4), float(run))
        view = storage[run : run + 2, ::2].fill_(1)
        entries = [("view", view), ("empty", torch.zeros(0, 3)), ("model", linear(value).state_dict())]
        save(path, dict(entries[:: 1 - 2 * run]))

    assert planted(write) == ("model/0.bias[0]", "0.5", "0.25")


def test_a_whole_module(planted, save):
    shown = planted(lambda path, run, value: save(path, linear(value)))
    assert shown[0] == "_modules/0/_parameters/bias[0]"


def with_attribute(value):
    tensor = torch.ones(1)
    tensor.note = value
    return tensor


@pytest.mark.parametrize(
    "first, second, where",
    [
        (torch.ones(2).bfloat16(), torch.tensor([1, 2]).bfloat16(), "w (bfloat16)[1]"),
        (torch.zeros(2).bfloat16(), torch.zeros(2, dtype=torch.uint16), "w (bfloat16)"),
        (torch.ones(1).to(torch.float8_e5m2), torch.zeros(1).to(torch.float8_e5m2), "w (float8_e5m2)[0]"),
        (torch.zeros(2), torch.zeros(2).int(), "w"),
        (torch.tensor(True), torch.tensor(False), "w"),
        (torch.tensor([[1, 2], [3, 4]]).T, torch.tensor([[1, 5], [3, 4]]).T, "w[1, 0]"),
        (torch.ones(1).expand(10**12), torch.ones(1).expand(5), "w, argument 2[0]"),
        (torch.ones(1), torch.ones(1, requires_grad=True), "w, argument 4"),
        (torch.tensor([1j]), torch.tensor([1j]).conj(), "w"),
        (torch.eye(2).to_sparse(), (2 * torch.eye(2)).to_sparse(), "w, argument 1[1][0]"),
        (with_attribute(1), with_attribute(2), "w, argument 2/note"),
    ],
)
def test_what_a_reader_could_see_of_a_tensor_counts(difference, save, first, second, where):
    assert difference(save, {"w": first}, {"w": second})[0] == where


def test_a_storage_that_is_saved_itself_counts_whole(difference):
    storages = [torch.tensor([1, value], dtype=torch.uint8).untyped_storage() for value in (2, 3)]
    assert difference(SAVES["zip"], *storages)[1:] == ("2", "3")


@pytest.mark.needs("TorchScript")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["script", "trace"])
def test_torchscript(planted, way):
    compiler = torch.jit.script if way == "script" else partial(torch.jit.trace, example_inputs=torch.ones(2))
    module = compiler(linear(0))

    def write(path, run, value):
        torch.nn.init.constant_(module.state_dict()["0.bias"], value)
        module.save(path)

    assert planted(write) == ("0/bias[0]", "0.5", "0.25")


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_package(planted):
    def write(path, run, value):
        with torch.package.PackageExporter(path) as exporter:
            exporter.extern("**")
            exporter.save_pickle("model", "state.pkl", linear(value).state_dict())

    assert planted(write)[0] == "model/state.pkl/0.bias[0]"


def test_safetensors(planted):
    def write(path, run, value):
        tensors = {"a": torch.ones(2).to(torch.float8_e5m2), "b": torch.ones(()).bfloat16(), "w": torch.tensor([value])}
        data = safetensors.torch.save(tensors, {"x": "1", "y": "2"})
        # The library orders the metadata by chance, so the two orders are set here.
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:end], object_pairs_hook=lambda pairs: dict(sorted(pairs, reverse=bool(run))))
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
        assert safetensors.torch.load_file(path).keys() == tensors.keys()

    assert planted(write) == ("w[0]", "0.5", "0.25")


def test_the_metadata_of_safetensors_counts(difference):
    files = [safetensors.torch.save({"w": torch.ones(1)}, {"epoch": value}) for value in "12"]
    assert difference(Path.write_bytes, *files) == ("metadata epoch", "1", "2")


def test_a_flipped_byte_anywhere_raises_no_error(tmp_path, save):
    path = tmp_path / "a.pt"
    save(path, {"w": torch.ones(2)})
    data = path.read_bytes()
    for offset in range(0, len(data), 7):
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 0xFF]) + data[offset + 1 :])
        assert list(parts_of(path))
