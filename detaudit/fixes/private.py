"""The private torch API that the drop-ins use. All of it is there in torch 2.11 to 2.14."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.utils.checkpoint
from torch.jit import _builtins
from torch.nn import _reduction
from torch.utils._python_dispatch import _disable_current_modes

# The functions of torch.nn.functional look their kernels up here on every call.
KERNELS: Any = torch._C._nn
# They take a reduction as its place in this list.
REDUCTIONS = ("none", "mean", "sum")

_NON_REENTRANT = "_checkpoint_without_reentrant_generator"
if hasattr(torch.utils.checkpoint, f"{_NON_REENTRANT}_impl"):  # From 2.14.
    _NON_REENTRANT += "_impl"

# Where `checkpoint` hands over the function that it will run again, and at which argument.
RECOMPUTATIONS: tuple[tuple[Any, str, int], ...] = (
    (torch.utils.checkpoint, _NON_REENTRANT, 0),
    (torch.utils.checkpoint.CheckpointFunction, "forward", 1),
)


def under_func_transform() -> bool:
    """Whether `torch.func.vmap`, `grad` or the like is running."""
    return bool(torch._C._are_functorch_transforms_active())


def under_jit_trace() -> bool:
    return bool(torch._C._is_tracing())  # type: ignore[attr-defined, unused-ignore]


def unobserved() -> AbstractContextManager[Any]:
    """Hide ops from dispatch modes."""
    hidden: AbstractContextManager[Any] = _disable_current_modes()
    return hidden


def script_as(replacement: Any, original: Any) -> None:
    """Let TorchScript read `replacement` as the built-in op that it stands for."""
    if (name := _builtins._find_builtin(original)) is not None:
        _builtins._register_builtin(replacement, name)


def reduction(size_average: bool | None, reduce: bool | None, named: str) -> str:
    """A loss's reduction, with torch's reading of the deprecated ways to give it, and its warnings."""
    if size_average is not None or reduce is not None:
        return _reduction.legacy_get_string(size_average, reduce)
    return REDUCTIONS[_reduction.get_enum(named)]
