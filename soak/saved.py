"""Reads what a run printed and saved into plain values, since equal contents need not be equal bytes.

Each format is read by its own library, and never by detaudit.
"""

import contextlib
import csv
import json
import pickle
import re
import sqlite3
import tarfile
import threading
import types
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from soak.parts import HAS_TORCHSCRIPT
from soak.program import FILE, Labels

_loading = threading.Lock()  # catch_warnings is not thread-safe


class Unpickler(pickle.Unpickler):
    """Gives the program's own classes empty stand-ins, so that the program need not be imported."""

    def find_class(self, module: str, name: str) -> object:
        return type(name, (), {}) if module in ("__main__", "__mp_main__") else super().find_class(module, name)


PICKLE = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler)


def without_labels(text: str, labels: Labels) -> str:
    for pattern in labels.patterns:
        text = re.sub(pattern, "<label>", text)
    return text


def on_screen(text: str, labels: Labels) -> list[str]:
    """The lines as a terminal is left showing them. How often a progress bar was drawn is a matter of timing."""
    return [without_labels(line.rpartition("\r")[2].rstrip(), labels) for line in text.split("\n")]


def contents(folder: Path, labels: Labels) -> dict[str, list[object]]:
    """The different values under each name. A second run in a folder adds a dated file beside that of the first."""
    values = defaultdict(list)
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and path != folder / FILE]
    with _loading, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for path in paths:
            name = without_labels(str(path.relative_to(folder)), labels)
            value = plain(load(path), labels)
            if value not in values[name]:
                values[name].append(value)
    return dict(values)


def load(path: Path) -> object:
    if path.name.startswith("events.out.tfevents."):
        return load_events(path)
    match path.suffix:
        case ".pt":
            return torch.load(path, pickle_module=PICKLE, weights_only=False)
        case ".jit":
            return (torch.jit.load(path) if HAS_TORCHSCRIPT else torch.load(path, weights_only=False)).state_dict()
        case ".safetensors":
            return dict(sorted(safetensors.torch.load(path.read_bytes()).items()))
        case ".npy":
            return np.load(path)
        case ".npz":
            with np.load(path) as arrays:
                return dict(arrays)
        case ".pkl":
            with path.open("rb") as file:
                return Unpickler(file).load()
        case ".json":
            return json.loads(path.read_text())
        case ".jsonl":
            return [json.loads(line) for line in path.read_text().splitlines()]
        case ".csv":
            table = csv.DictReader(path.read_text().splitlines())
            return table.fieldnames, list(table)
        case ".db":
            with contextlib.closing(sqlite3.connect(path)) as database:
                database.row_factory = sqlite3.Row
                return [dict(row) for row in database.execute("select * from scores")]
        case ".tgz":
            with tarfile.open(path) as archive:
                return {member.name: archive.extractfile(member).read() for member in archive}
        case ".parquet":
            import pyarrow.parquet

            return pyarrow.parquet.read_table(path).to_pydict()
        case ".h5":
            import h5py

            with h5py.File(path) as file:
                return {name: np.asarray(array) for name, array in file.items()}
    return path.read_bytes().decode("latin-1")


def load_events(path: Path) -> object:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(path)).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def plain(value: object, labels: Labels) -> object:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, str):
        return without_labels(value, labels)
    if isinstance(value, dict):
        return [(key, plain(item, labels)) for key, item in value.items() if key not in labels.keys]
    if isinstance(value, list | tuple):
        return [plain(item, labels) for item in value]
    if hasattr(value, "__dict__"):
        return type(value).__name__, plain(vars(value), labels)
    return value
