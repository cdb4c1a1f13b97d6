"""Finds the device that a spec names."""

import torch

from detaudit.errors import UsageError


def resolve_device(name: str) -> torch.device:
    """Return the device that a spec names, with its index if it is an accelerator."""
    if name.partition(":")[0] == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name == "auto":
        return torch.device(accelerator.type, 0) if accelerator else torch.device("cpu")
    present = (
        [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())] if accelerator else []
    )
    indexed = name if ":" in name else f"{name}:0"
    if indexed not in present:
        found = f"torch {torch.__version__} has {', '.join(['cpu', *present])}"
        hint = "; `--forecast cuda` predicts CUDA's faults from a CPU" if name == "cuda" else ""
        raise UsageError(f"there is no device `{name}` here; {found}{hint}")
    return torch.device(indexed)
