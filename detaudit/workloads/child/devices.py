"""Finds the device that a spec names."""

import torch

from detaudit.errors import UsageError


def resolve_device(name: str) -> torch.device:
    """Return the device that a spec names, with its index if it is an accelerator."""
    if name.partition(":")[0] == "cpu":
        return torch.device("cpu")
    accelerator = _accelerator_type()
    if name == "auto":
        if accelerator:
            return torch.device(accelerator, 0)
        return torch.device("cpu")
    present = ["cpu"]
    if accelerator:
        present += [f"{accelerator}:{index}" for index in range(torch.accelerator.device_count())]
    indexed = name if ":" in name else f"{name}:0"
    if indexed in present:
        return torch.device(indexed)
    message = f"there is no device `{name}` here; torch {torch.__version__} has {', '.join(present)}"
    if name == "cuda":
        message += "; `--forecast cuda` predicts CUDA's faults from a CPU"
    raise UsageError(message)


def _accelerator_type() -> str | None:
    if not torch.accelerator.is_available():
        return None
    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator else None
