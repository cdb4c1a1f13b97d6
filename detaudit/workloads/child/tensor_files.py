"""Reads weights and input tensors from files, without running code from them."""

import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from detaudit.errors import UsageError

# A checkpoint often has its state dict under one of these keys.
_STATE_KEYS = ("state_dict", "model_state_dict", "model")
# DataParallel and torch.compile put these before the names in a state dict.
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
_MOST_LISTED = 5


def _read_entry(file: str, key: str | None) -> Any:
    """Return what the file holds, or its entry `key`."""
    try:
        content = _read(file)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{file} is damaged, or holds objects other than tensors, which are not loaded because that can run code; "
            "save tensors or a state_dict() instead"
        ) from None
    except Exception as error:
        # Each reader has its own errors for a damaged file.
        reason = str(error).strip().partition("\n")[0] or "it ends early"
        raise UsageError(f"cannot read {file}: {reason}") from None
    if key is None:
        return content
    if not isinstance(content, Mapping):
        raise UsageError(f"{file} has no entry `{key}`; it holds no named entries")
    if key not in content:
        raise UsageError(f"{file} has no entry `{key}`; it holds {_listed(list(content))}")
    return content[key]


def read_input(file: str, key: str | None) -> Any:
    content = _read_entry(file, key)
    # These formats cannot hold a tensor without a name.
    if key is None and Path(file).suffix.lower() in (".safetensors", ".npz"):
        if len(content) != 1:
            raise UsageError(f"{file} holds {_listed(list(content)) or 'nothing'}; choose one with `key`")
        (content,) = content.values()
    return content


def load_weights(model: nn.Module, weights: Mapping[str, Any], remark: Callable[[str], None]) -> None:
    """Load the file that the spec's section `weights` names into the model."""
    file = weights["file"]
    state = _read_state_dict(file, weights.get("key"))
    own = model.state_dict(keep_vars=True)
    state = _without_wrapper_prefixes(state, own)
    try:
        outcome = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise UsageError(f"the weights in {file} do not fit the model: {_first_mismatch(error)}") from None
    # A tied weight is saved under one of its names.
    loaded = {id(own[name]) for name in state if name in own}
    missing = [name for name in outcome.missing_keys if id(own.get(name)) not in loaded]
    problems = _describe_keys(missing, outcome.unexpected_keys)
    if not problems:
        return
    if len(outcome.unexpected_keys) == len(state):
        raise UsageError(f"none of the weights in {file} belongs to the model: {problems}. Is `key` needed?")
    if weights.get("strict", True):
        raise UsageError(f"the weights in {file} do not fit the model: {problems}. `strict: false` loads the rest")
    remark(f"{Path(file).name} was loaded in part: {problems}")


def _read_state_dict(file: str, key: str | None) -> Mapping[str, Any]:
    state = _inner_state_dict(_read_entry(file, key))
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise UsageError(f"{file} holds {type(state).__name__}, not a state dict")
    return state


def _inner_state_dict(content: object) -> object:
    """Return the state dict that a checkpoint has under a usual key, or else the content itself."""
    if isinstance(content, Mapping):
        for key in _STATE_KEYS:
            if isinstance(content.get(key), Mapping):
                return content[key]
    return content


def _without_wrapper_prefixes(state: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """Drop a prefix that all names have, unless some name already fits the model's `own` state dict."""
    for prefix in _WRAPPER_PREFIXES:
        if own.keys().isdisjoint(state) and all(name.startswith(prefix) for name in state):
            state = {name.removeprefix(prefix): value for name, value in state.items()}
    return state


def _first_mismatch(error: RuntimeError) -> str:
    """Shorten an error of `load_state_dict`, which has a heading and then a line for each mismatch."""
    mismatches = [line.strip() for line in str(error).splitlines()[1:]]
    if not mismatches:
        return str(error)
    if len(mismatches) == 1:
        return mismatches[0]
    return f"{mismatches[0]} (and {len(mismatches) - 1} more)"


def _describe_keys(missing: list[str], unexpected: list[str]) -> str:
    parts = []
    if missing:
        parts.append(f"missing {_listed(missing)}")
    if unexpected:
        parts.append(f"unexpected {_listed(unexpected)}")
    return "; ".join(parts)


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
    # Torch takes only arrays in this machine's byte order.
    native = array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(native, copy=False))


def _listed(names: list[Any]) -> str:
    text = ", ".join(map(str, names[:_MOST_LISTED]))
    if len(names) > _MOST_LISTED:
        text += f" and {len(names) - _MOST_LISTED} more"
    return text
