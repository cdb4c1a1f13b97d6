"""Reads what a run saved into plain values, since equal contents need not be equal bytes."""

import pickle
import threading
import types
import warnings
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from soak.parts import HAS_TORCHSCRIPT, STAMP
from soak.program import FILE

_loading = threading.Lock()  # catch_warnings is not thread-safe


class Unpickler(pickle.Unpickler):
    """Gives the program's own classes empty stand-ins, so that the program need not be imported."""

    def find_class(self, module: str, name: str) -> object:
        return type(name, (), {}) if module in ("__main__", "__mp_main__") else super().find_class(module, name)


PICKLE = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler)


def contents(folder: Path) -> dict[str, object]:
    with _loading, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {path.name: plain(load(path)) for path in sorted(folder.iterdir()) if path.name != FILE}


def load(path: Path) -> object:
    match path.suffix:
        case ".pt":
            return torch.load(path, pickle_module=PICKLE, weights_only=False)
        case ".jit":
            return (torch.jit.load(path) if HAS_TORCHSCRIPT else torch.load(path, weights_only=False)).state_dict()
        case ".safetensors":
            return dict(sorted(safetensors.torch.load(path.read_bytes()).items()))
        case ".npy":
            return np.load(path)
        case ".pkl":
            with path.open("rb") as file:
                return Unpickler(file).load()
    return path.read_bytes()


def plain(value: object) -> object:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items() if key != STAMP]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "__dict__"):
        return type(value).__name__, plain(vars(value))
    return value
