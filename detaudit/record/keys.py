"""Switches dispatch keys back on for the ops that need them.

While a dispatch mode handles an op, torch excludes the keys above the mode, such as those of autocast and autograd.
Most ops are done with them by then. A composite or custom op calls further ops, which would behave differently.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from detaudit.features import RECORDING
from detaudit.record.internals import transforming
from detaudit.record.patching import pass_on, transparent

_C: Any = torch._C
_of_core = partial(RECORDING.find, "torch._C")
_SNAPSHOT = _of_core("DispatchKey.PythonTLSSnapshot")
_CONJUGATE = _of_core("DispatchKey.Conjugate")
_NEGATIVE = _of_core("DispatchKey.Negative")
_ZERO = _of_core("DispatchKey.ZeroTensor")
_AUTOCAST = [_of_core(f"DispatchKey.Autocast{device}") for device in ("CPU", "CUDA")]
_TRANSFORMS = [
    _of_core(f"DispatchKey.FuncTorch{name}")
    for name in ("DynamicLayerFrontMode", "DynamicLayerBackMode", "Batched", "VmapMode", "GradWrapper")
]
_AUTOGRAD = [_of_core(f"DispatchKey.{name}") for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")]
_has_kernel = _of_core("_dispatch_has_kernel_for_dispatch_key")
_is_excluded = _of_core("_dispatch_tls_is_dispatch_key_excluded")
_set_excluded = _of_core("_dispatch_tls_set_dispatch_key_excluded")
excluded_keys: Callable[[], object] = _of_core("_dispatch_tls_local_exclude_set")


def heed_lazy_bits() -> None:
    """Let the op that is about to run see which tensors are conjugated, negated or zero by a flag alone.

    Kernels that use such tensors go wrong without this. Torch restores the keys after the op.
    """
    _set_excluded(_CONJUGATE, False)
    _set_excluded(_NEGATIVE, False)
    _set_excluded(_ZERO, False)


def as_called(func: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function`, the body of op `func`, to run with autocast, autograd and torch.func as at the op's call."""
    # An op with a rule for autocast has switched that off itself.
    autocast_keys = [key for key in _AUTOCAST if not _has_kernel(func.name(), key)]
    is_custom = func.namespace != "aten"
    # An op with a rule for autograd has switched that off too.
    may_differentiate = is_custom and not _has_kernel(func.name(), "Autograd")

    @transparent
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_custom and not _is_within_autocast():
            return pass_on(function, args, kwargs)
        wanted = autocast_keys
        if is_custom and not transforming():
            wanted = wanted + _TRANSFORMS
        if may_differentiate and not any(map(_needs_gradient, (*args, *kwargs.values()))):
            # With an argument that needs a gradient, the call would get a second autograd node.
            wanted = wanted + _AUTOGRAD
        restored = [key for key in _enabled_at_the_call(wanted) if _is_excluded(key)]
        for key in restored:
            _set_excluded(key, False)
        try:
            return pass_on(function, args, kwargs)
        finally:
            for key in restored:
                _set_excluded(key, True)

    return call


def _is_within_autocast() -> bool:
    """Return whether an autocast block is open. Its nesting count is cheap to get, and the only sign under a mode."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def _needs_gradient(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_needs_gradient, value))
    return isinstance(value, torch.Tensor) and value.requires_grad


def _enabled_at_the_call(keys: list[Any]) -> list[Any]:
    """Return those of `keys` that were not excluded when the program called the op."""
    try:
        with _C._RestorePythonTLSSnapshot():
            return [key for key in keys if not _is_excluded(key)]
    except RuntimeError:
        # No mode was given this op, so torch has saved no snapshot.
        return []


def is_inside_op() -> bool:
    """Return whether a mode is handling an op, so that autograd, autocast and torch.func's transforms are off."""
    return bool(_is_excluded(_SNAPSHOT))


def excluding_only(keys: object) -> AbstractContextManager[None]:
    """Return a context in which exactly these dispatch keys are excluded."""
    guard: AbstractContextManager[None] = _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), keys)
    return guard
