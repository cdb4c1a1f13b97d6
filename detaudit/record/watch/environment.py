"""Describes what a run ran on, and under which flags."""

import difflib
import os
import platform
import sys
from collections.abc import Iterable, Iterator

import numpy
import torch

import detaudit

_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "PYTHONHASHSEED")
_LIBRARIES = ("torchvision", "triton", "transformers", "lightning", "pytorch_lightning", "torch_geometric")
_FLAGS = {
    "cudnn.enabled": lambda: torch.backends.cudnn.enabled,
    "cudnn.deterministic": lambda: torch.backends.cudnn.deterministic,
    "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
    "cudnn.allow_tf32": lambda: torch.backends.cudnn.allow_tf32,
    "float32_matmul_precision": torch.get_float32_matmul_precision,
    "deterministic_algorithms": lambda: (
        "warn_only"
        if torch.is_deterministic_algorithms_warn_only_enabled() and torch.are_deterministic_algorithms_enabled()
        else torch.are_deterministic_algorithms_enabled()
    ),
    "attention": lambda: ",".join(
        name
        for name in ("flash", "mem_efficient", "cudnn", "math")
        if getattr(torch.backends.cuda, f"{name}_sdp_enabled")()
    ),
    "default_dtype": torch.get_default_dtype,
}
_BACKENDS = {
    "torch.backends": torch.backends,
    "torch.backends.cudnn": torch.backends.cudnn,
    "torch.backends.cuda": torch.backends.cuda,
    "torch.backends.mkldnn": torch.backends.mkldnn,
}
_REAL_FLAGS = [f"torch.backends.cudnn.{name}" for name in ("deterministic", "benchmark", "enabled", "allow_tf32")]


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
        facts |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    for name, read in _FLAGS.items():
        try:
            facts[name] = str(read()).removeprefix("torch.").lower()
        except RuntimeError:
            # Torch refuses to sum up old and new TF32 settings that disagree.
            facts[name] = "mixed"
    facts |= {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    return facts | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


class FlagSpelling:
    """Notices assignments to flags that do not exist, which raise nothing and do nothing."""

    def __init__(self) -> None:
        self._before = {name: set(vars(owner)) for name, owner in _BACKENDS.items()}

    def remarks(self) -> Iterator[str]:
        for name, owner in _BACKENDS.items():
            for flag in sorted(set(vars(owner)) - self._before[name]):
                if isinstance(vars(owner)[flag], bool | int | str):
                    guess = difflib.get_close_matches(f"{name}.{flag}", _REAL_FLAGS, 1, 0)[0]
                    yield f"the program sets `{name}.{flag}`, which torch never reads; did you mean `{guess}`?"
        if isinstance(torch.use_deterministic_algorithms, bool):
            yield "the program assigns to `torch.use_deterministic_algorithms`, which is a function and must be called"
