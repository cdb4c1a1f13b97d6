"""The private torch API that the drop-ins use. `detaudit.features` lists the names."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.utils.checkpoint

from detaudit.features import FIXES, TORCHSCRIPT

_disable_current_modes = FIXES.find("torch.utils._python_dispatch", "_disable_current_modes")
_transforms_active = FIXES.find("torch._C", "_are_functorch_transforms_active")
_reduction_index = FIXES.find("torch.nn._reduction", "get_enum")
_legacy_reduction = FIXES.find("torch.nn._reduction", "legacy_get_string")

# The functions of torch.nn.functional look their kernels up here on every call.
KERNELS = FIXES.find("torch._C", "_nn")
# The kernels take a reduction as its index in this tuple.
REDUCTIONS = ("none", "mean", "sum")

# This function runs a checkpoint with `use_reentrant=False`.
_NON_REENTRANT = "_checkpoint_without_reentrant_generator"
# Torch has the longer name from 2.14 on.
if hasattr(torch.utils.checkpoint, f"{_NON_REENTRANT}_impl"):
    _NON_REENTRANT += "_impl"

# `checkpoint` passes the function that it will recompute to one of these. Each entry has an owner, the name of one of
# its functions, and the position of that argument.
CHECKPOINT_FUNCTIONS: tuple[tuple[Any, str, int], ...] = (
    (torch.utils.checkpoint, _NON_REENTRANT, 0),
    (torch.utils.checkpoint.CheckpointFunction, "forward", 1),
)


def under_func_transform() -> bool:
    """Return whether `torch.func.vmap`, `grad` or the like is running."""
    return bool(_transforms_active())


def under_jit_trace() -> bool:
    """Return whether `torch.jit.trace` is running."""
    return bool(torch._C._is_tracing())  # type: ignore[attr-defined, unused-ignore]


def unobserved() -> AbstractContextManager[Any]:
    """Hide ops from dispatch modes."""
    hidden: AbstractContextManager[Any] = _disable_current_modes()
    return hidden


def script_as(replacement: Any, original: Any) -> None:
    """Let TorchScript read `replacement` as the built-in op that it stands for."""
    if TORCHSCRIPT.missing():
        return
    name = torch.jit._builtins._find_builtin(original)
    if name is not None:
        torch.jit._builtins._register_builtin(replacement, name)


def chosen_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """Return a loss's reduction, reading the deprecated arguments as torch does, with the same warnings."""
    if size_average is not None or reduce is not None:
        return str(_legacy_reduction(size_average, reduce))
    return REDUCTIONS[int(_reduction_index(reduction))]
