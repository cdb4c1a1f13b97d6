"""Reads and writes torch's process-wide settings, to apply a spec's flags and to undo what a run leaves behind."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from detaudit.workloads.child.specs import stated

_cuda: Any = torch.backends.cuda


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _attribute(path: str, name: str) -> _Setting:
    """Return the setting `torch.<path>.<name>`. It is looked up at each use, since an older torch may lack the path."""
    owner = attrgetter(path)
    return _Setting(
        read=lambda: getattr(owner(torch), name),
        write=lambda value: setattr(owner(torch), name, value),
    )


def _read_deterministic() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _write_deterministic(value: tuple[bool, bool]) -> None:
    is_on, warn_only = value
    torch.use_deterministic_algorithms(is_on, warn_only=warn_only)


def _write_default_device(device: torch.device) -> None:
    if device.type == "cpu":
        # Naming the CPU would leave a function mode on, which torch does not have at its start.
        torch.set_default_device(None)
    else:
        torch.set_default_device(device)


# The settings are written in this order, because the older precision switches overwrite the newer, finer ones.
_SETTINGS: dict[str, _Setting] = {
    "cudnn_enabled": _attribute("backends.cudnn", "enabled"),
    "cudnn_deterministic": _attribute("backends.cudnn", "deterministic"),
    "cudnn_benchmark": _attribute("backends.cudnn", "benchmark"),
    "mkldnn_enabled": _attribute("backends.mkldnn", "enabled"),
    "matmul_precision": _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "cudnn_tf32": _attribute("backends.cudnn", "allow_tf32"),
    "precision": _attribute("backends", "fp32_precision"),
    "cuda_matmul_precision": _attribute("backends.cuda.matmul", "fp32_precision"),
    "mkldnn_matmul_precision": _attribute("backends.mkldnn.matmul", "fp32_precision"),
    "cudnn_conv_precision": _attribute("backends.cudnn.conv", "fp32_precision"),
    "cudnn_rnn_precision": _attribute("backends.cudnn.rnn", "fp32_precision"),
    "deterministic_algorithms": _Setting(_read_deterministic, _write_deterministic),
    "threads": _Setting(torch.get_num_threads, torch.set_num_threads),
    "attention_math": _Setting(_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    "attention_flash": _Setting(_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    "attention_efficient": _Setting(_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    "attention_cudnn": _Setting(_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    "default_dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default_device": _Setting(torch.get_default_device, _write_default_device),
    "grad_enabled": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
}


def _read(name: str) -> object:
    try:
        return _SETTINGS[name].read()
    except (RuntimeError, AttributeError):
        # The older precision getters raise once the newer setters have been used, and an older torch has no newer ones.
        return None


def read_settings() -> dict[str, object]:
    return {name: _read(name) for name in _SETTINGS}


def write_settings(settings: Mapping[str, object]) -> None:
    """Apply the settings that are given and differ from the current ones."""
    for name, setting in _SETTINGS.items():
        value = settings.get(name)
        if value is not None and value != _read(name):
            setting.write(value)


@contextlib.contextmanager
def settings_restored() -> Iterator[None]:
    before = read_settings()
    try:
        yield
    finally:
        write_settings(before)


def apply_flags(flags: Mapping[str, Any] | None) -> None:
    """Set the flags that the spec names, and no others."""
    settings = stated(flags)
    if "deterministic_algorithms" in settings:
        warn_only = settings.get("warn_only", False)
        settings["deterministic_algorithms"] = (settings["deterministic_algorithms"], warn_only)
    if "attention" in settings:
        for backend in ("math", "flash", "efficient", "cudnn"):
            settings[f"attention_{backend}"] = backend == settings["attention"]
    if "tf32" in settings:
        settings["cudnn_tf32"] = settings["tf32"]
        settings["matmul_precision"] = "high" if settings["tf32"] else "highest"
    write_settings(settings)
