"""Reads weights and input tensors from files, without running code from them."""

import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from detaudit.errors import UsageError

_STATE_KEYS = ("state_dict", "model_state_dict", "model")
# DataParallel and torch.compile put these before the names in a state dict.
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")


def read_tensors(file: str, key: str | None) -> Any:
    """Return what the file holds, or its entry `key`."""
    try:
        content = _read(file)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{file} is damaged, or holds objects other than tensors, which are not loaded because that can run code; "
            "save tensors or a state_dict() instead"
        ) from None
    # Each reader has its own errors for a damaged file.
    except Exception as error:
        raise UsageError(f"cannot read {file}: {str(error).strip().partition(chr(10))[0] or 'it ends early'}") from None
    if key is None:
        return content
    if not isinstance(content, Mapping) or key not in content:
        entries = _listed(list(content)) if isinstance(content, Mapping) else "no named entries"
        raise UsageError(f"{file} has no entry `{key}`; it holds {entries}")
    return content[key]


def read_input(file: str, key: str | None) -> Any:
    content = read_tensors(file, key)
    # These formats cannot hold a tensor without a name.
    if key is None and Path(file).suffix.lower() in (".safetensors", ".npz"):
        if len(content) != 1:
            raise UsageError(f"{file} holds {_listed(list(content)) or 'nothing'}; choose one with `key`")
        (content,) = content.values()
    return content


def load_weights(model: nn.Module, weights: Mapping[str, Any], remark: Callable[[str], None]) -> None:
    file = weights["file"]
    state = read_tensors(file, weights.get("key"))
    if isinstance(state, Mapping):
        state = next((state[key] for key in _STATE_KEYS if isinstance(state.get(key), Mapping)), state)
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise UsageError(f"{file} holds {type(state).__name__}, not a state dict")
    own = model.state_dict(keep_vars=True)
    for prefix in _WRAPPER_PREFIXES:
        if not own.keys() & state.keys() and all(name.startswith(prefix) for name in state):
            state = {name.removeprefix(prefix): value for name, value in state.items()}
    try:
        outcome = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        details = [line.strip() for line in str(error).splitlines()[1:]] or [str(error)]
        more = f" (and {len(details) - 1} more)" if len(details) > 1 else ""
        raise UsageError(f"the weights in {file} do not fit the model: {details[0]}{more}") from None
    # A tied weight is saved under one of its names.
    loaded = {id(own[name]) for name in state if name in own}
    missing = [name for name in outcome.missing_keys if id(own.get(name)) not in loaded]
    problems = "; ".join(
        f"{what} {_listed(names)}"
        for what, names in (("missing", missing), ("unexpected", outcome.unexpected_keys))
        if names
    )
    if problems and len(outcome.unexpected_keys) == len(state):
        raise UsageError(f"none of the weights in {file} belongs to the model: {problems}. Is `key` needed?")
    if problems and weights.get("strict", True):
        raise UsageError(f"the weights in {file} do not fit the model: {problems}. `strict: false` loads the rest")
    if problems:
        remark(f"{Path(file).name} was loaded in part: {problems}")


def _read(file: str) -> Any:
    suffix = Path(file).suffix.lower()
    if suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(file)
    if suffix not in (".npy", ".npz"):
        return torch.load(file, map_location="cpu", weights_only=True)
    content = np.load(file, allow_pickle=False)
    if isinstance(content, np.ndarray):
        return _from_numpy(content)
    with content:
        return {name: _from_numpy(array) for name, array in content.items()}


def _from_numpy(array: np.ndarray[Any, Any]) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _listed(names: list[Any]) -> str:
    return ", ".join(map(str, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
