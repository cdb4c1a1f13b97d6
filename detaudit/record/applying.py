"""Intercepts `autograd.Function.apply`, through torch's private API."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from detaudit.features import FUNCTIONS
from detaudit.record import patching
from detaudit.record.headroom import headroom
from detaudit.record.internals import transforming

_FUNCTION_BASE = FUNCTIONS.find("torch.autograd.function", "_SingleLevelFunction")
# At most this many frames lie between the program's call and the Function's forward.
_FRAMES = 5
# Each run that watches Functions has its `around` here. `apply` calls the latest.
_handlers: list[Callable[..., Any]] = []


def function_class(node: Any) -> Any:
    """Return the autograd.Function that made this backward node."""
    return node._forward_cls


@patching.transparent
def apply_function(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply the Function with torch's own code, bypassing the wrappers of this module."""
    headroom.used += _FRAMES
    try:
        if headroom.used > headroom.granted:
            headroom.grow()
        return patching.pass_on(super(_FUNCTION_BASE, cls).apply, args, kwargs)
    finally:
        headroom.used -= _FRAMES


@patching.transparent
def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `Function.apply`. It outlives a run, since a library may keep it, as in `op = MyFunction.apply`."""
    # Under vmap or grad, torch applies the Function again for each level, and those calls are the ones recorded.
    if not _handlers or transforming():
        return apply_function(cls, args, kwargs)
    return _handlers[-1](cls, *args, **kwargs)


def watch_functions(undo: ExitStack, around: Callable[..., Any] | None) -> None:
    """Route each autograd.Function call to `around(cls, ...)`. With None, only prepare for a later run that does."""
    if around:
        # The patch goes on the base class, which `Function.apply` calls, so that an alias made earlier is seen too.
        patching.patch(undo, _FUNCTION_BASE, "apply", classmethod(around))
    # From torch 2.14, `Function.apply` is written in C++ and has to be replaced itself.
    if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        patching.patch(undo, torch.autograd.Function, "apply", classmethod(apply))
        if around:
            _handlers.append(around)
            undo.callback(_handlers.remove, around)
