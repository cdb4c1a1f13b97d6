"""Describes what a run ran on, and under which flags."""

import difflib
import os
import platform
import sys
from collections.abc import Callable, Iterable, Iterator

import numpy
import torch

import detaudit
from detaudit.features import FEATURES

_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "PYTHONHASHSEED")
_LIBRARIES = ("torchvision", "triton", "transformers", "lightning", "pytorch_lightning", "torch_geometric")
_BACKENDS = {
    "torch.backends": torch.backends,
    "torch.backends.cudnn": torch.backends.cudnn,
    "torch.backends.cuda": torch.backends.cuda,
    "torch.backends.mkldnn": torch.backends.mkldnn,
}
_REAL_FLAGS = [f"torch.backends.cudnn.{name}" for name in ("deterministic", "benchmark", "enabled", "allow_tf32")]


def _deterministic_algorithms() -> bool | str:
    is_enabled = torch.are_deterministic_algorithms_enabled()
    if is_enabled and torch.is_deterministic_algorithms_warn_only_enabled():
        return "warn_only"
    return is_enabled


def _attention_backends() -> str:
    enabled = []
    for name in ("flash", "mem_efficient", "cudnn", "math"):
        is_enabled = getattr(torch.backends.cuda, f"{name}_sdp_enabled")
        if is_enabled():
            enabled.append(name)
    return ",".join(enabled)


# Each flag has a function that reads it.
_FLAGS: dict[str, Callable[[], object]] = {
    "cudnn.enabled": lambda: torch.backends.cudnn.enabled,
    "cudnn.deterministic": lambda: torch.backends.cudnn.deterministic,
    "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
    "cudnn.allow_tf32": lambda: torch.backends.cudnn.allow_tf32,
    "float32_matmul_precision": torch.get_float32_matmul_precision,
    "deterministic_algorithms": _deterministic_algorithms,
    "attention": _attention_backends,
    "default_dtype": torch.get_default_dtype,
}


def describe(devices: Iterable[torch.device]) -> dict[str, str]:
    """Return the versions, devices and flags that a report shows."""
    used = sorted(set(devices), key=str) or [torch.device("cpu")]
    facts = {
        "detaudit": detaudit.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": numpy.__version__,
        "platform": f"{sys.platform} {os.uname().machine} {torch.backends.cpu.get_cpu_capability()}",
        "device": ", ".join(map(str, used)),
        "threads": str(torch.get_num_threads()),
    }
    if gpus := [device for device in used if device.type == "cuda"]:
        facts["gpu"] = ", ".join(sorted({torch.cuda.get_device_name(device) for device in gpus}))
        facts["cuda"] = str(torch.version.cuda)
        facts["cudnn"] = str(torch.backends.cudnn.version())
    for name, read in _FLAGS.items():
        try:
            facts[name] = str(read()).removeprefix("torch.").lower()
        except RuntimeError:
            # Torch refuses to sum up old and new TF32 settings that disagree.
            facts[name] = "mixed"
    for name in _LIBRARIES:
        if name in sys.modules:
            facts[name] = str(getattr(sys.modules[name], "__version__", ""))
    for name in _VARIABLES:
        if name in os.environ:
            facts[name] = os.environ[name]
    return facts


def lacking_features() -> list[str]:
    """Return a sentence for each feature that this torch lacks, of those that a report always names."""
    lacks = [feature.lack() for feature in FEATURES if feature.always_named]
    return [lack for lack in lacks if lack]


class FlagSpelling:
    """Notices assignments to flags that do not exist, which raise nothing and do nothing."""

    def __init__(self) -> None:
        self._attributes_at_start = {name: set(vars(backend)) for name, backend in _BACKENDS.items()}

    def remarks(self) -> Iterator[str]:
        for name, backend in _BACKENDS.items():
            new_attributes = set(vars(backend)) - self._attributes_at_start[name]
            for flag in sorted(new_attributes):
                if isinstance(vars(backend)[flag], bool | int | str):
                    (guess,) = difflib.get_close_matches(f"{name}.{flag}", _REAL_FLAGS, n=1, cutoff=0)
                    yield f"the program sets `{name}.{flag}`, which torch never reads; did you mean `{guess}`?"
        if isinstance(torch.use_deterministic_algorithms, bool):
            yield "the program assigns to `torch.use_deterministic_algorithms`, which is a function and must be called"
