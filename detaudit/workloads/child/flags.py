"""PyTorch's process-wide settings: those that a spec chooses, and those that a run must not leave behind."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]
_backends: Any = torch.backends


def _attribute(path: str, name: str) -> _Setting:
    owner = attrgetter(path)
    return lambda: getattr(owner(torch), name), lambda value: setattr(owner(torch), name, value)


# Each setting has a getter and a setter. They are written in this order, because the older precision switches overwrite
# the newer, finer ones.
_SETTINGS: dict[str, _Setting] = {
    "cudnn_enabled": _attribute("backends.cudnn", "enabled"),
    "cudnn_deterministic": _attribute("backends.cudnn", "deterministic"),
    "cudnn_benchmark": _attribute("backends.cudnn", "benchmark"),
    "mkldnn_enabled": _attribute("backends.mkldnn", "enabled"),
    "matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "cudnn_tf32": _attribute("backends.cudnn", "allow_tf32"),
    "precision": _attribute("backends", "fp32_precision"),
    "cuda_matmul_precision": _attribute("backends.cuda.matmul", "fp32_precision"),
    "mkldnn_matmul_precision": _attribute("backends.mkldnn.matmul", "fp32_precision"),
    "cudnn_conv_precision": _attribute("backends.cudnn.conv", "fp32_precision"),
    "cudnn_rnn_precision": _attribute("backends.cudnn.rnn", "fp32_precision"),
    "deterministic_algorithms": (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "attention_math": (_backends.cuda.math_sdp_enabled, _backends.cuda.enable_math_sdp),
    "attention_flash": (_backends.cuda.flash_sdp_enabled, _backends.cuda.enable_flash_sdp),
    "attention_efficient": (_backends.cuda.mem_efficient_sdp_enabled, _backends.cuda.enable_mem_efficient_sdp),
    "attention_cudnn": (_backends.cuda.cudnn_sdp_enabled, _backends.cuda.enable_cudnn_sdp),
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "default_device": (
        torch.get_default_device,
        lambda device: torch.set_default_device(None if device.type == "cpu" else device),
    ),
    "grad_enabled": (torch.is_grad_enabled, torch.set_grad_enabled),
}


def _read(name: str) -> object:
    try:
        return _SETTINGS[name][0]()
    # The older precision getters raise once the newer setters have been used, and an older torch has no newer ones.
    except (RuntimeError, AttributeError):
        return None


def read_settings() -> dict[str, object]:
    return {name: _read(name) for name in _SETTINGS}


def write_settings(settings: Mapping[str, object]) -> None:
    """Apply the settings that are given and differ from the current ones."""
    for name, (_, write) in _SETTINGS.items():
        if settings.get(name) is not None and settings[name] != _read(name):
            write(settings[name])


@contextlib.contextmanager
def settings_restored() -> Iterator[None]:
    before = read_settings()
    try:
        yield
    finally:
        write_settings(before)


def apply_flags(flags: Mapping[str, Any] | None) -> None:
    """Set the flags that the spec names, and no others."""
    settings = {name: value for name, value in (flags or {}).items() if value is not None}
    if "deterministic_algorithms" in settings:
        settings["deterministic_algorithms"] = settings["deterministic_algorithms"], settings.get("warn_only", False)
    if "attention" in settings:
        for backend in ("math", "flash", "efficient", "cudnn"):
            settings[f"attention_{backend}"] = backend == settings["attention"]
    if "tf32" in settings:
        settings["cudnn_tf32"] = settings["tf32"]
        settings["matmul_precision"] = "high" if settings["tf32"] else "highest"
    write_settings(settings)
