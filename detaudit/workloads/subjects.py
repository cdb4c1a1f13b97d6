"""Finds what --vary's change applies to when the Python API is given a function instead of a model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from detaudit.errors import UsageError
from detaudit.record import internals
from detaudit.record.patching import transparent, wrap
from detaudit.tensors import contents, rebuild
from detaudit.trace.sides import Variant
from detaudit.workloads.child.flags import settings_restored
from detaudit.workloads.child.job import build_port, seed_everything
from detaudit.workloads.snapshot import Snapshot

# These changes apply to a function as it is. All others need a model.
_FOR_ANY_CODE = ("flags", "autocast")


class Subject(NamedTuple):
    """A model or function to audit, with its arguments."""

    target: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    loop: str | None = None


class Function(nn.Module):
    """Wraps a function as a model, whose submodules are the models that the function refers to."""

    def __init__(self, function: Callable[..., Any], modules: Sequence[nn.Module]) -> None:
        super().__init__()
        inner: set[int] = set()
        for module in modules:
            inner.update(map(id, module.children()))
        self.uses = nn.ModuleList(module for module in modules if id(module) not in inner)
        self.forward = function


def subjects_of(
    target: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], variant: Variant | None
) -> list[Subject]:
    """Return what to audit: the target itself, unless it is a function and the variant needs a model.

    A function of tensors then stands for a model. If it takes no tensors, as a test does not, each model that it calls
    is audited instead.
    """
    if variant is None or variant.key in _FOR_ANY_CODE or isinstance(target, nn.Module):
        return [Subject(target, args, kwargs)]
    snapshot = Snapshot(target, tuple(args), tuple(kwargs.values()))
    if contents((args, kwargs)).tensors:
        return [Subject(Function(target, snapshot.modules), args, kwargs, "forward")]
    try:
        calls = _first_calls(lambda: target(*args, **kwargs))
    finally:
        snapshot.restore()
    if not calls:
        raise UsageError(f"`vary={variant.text!r}` needs a model, and the function has no tensor inputs and calls none")
    return [call for call in calls if _has_parameters(call.target)] or calls


def _has_parameters(model: Any) -> bool:
    return next(model.parameters(), None) is not None


def _first_calls(function: Callable[[], object]) -> list[Subject]:
    """Call the function, and return each outermost module that it called, with the inputs of the first call."""
    calls: dict[int, Subject] = {}
    running: list[nn.Module] = []

    @transparent
    def around(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not running and id(module) not in calls:
            own_args, own_kwargs = rebuild((args, kwargs), lambda tensor: tensor.detach().clone())
            loop = None if torch.is_grad_enabled() else "forward"
            calls[id(module)] = Subject(module, own_args, own_kwargs, loop)
        running.append(module)
        try:
            return original(module, *args, **kwargs)
        finally:
            running.pop()

    with ExitStack() as undo:
        wrap(undo, *internals.MODULE_CALL, around)
        seed_everything(0)
        function()
    return list(calls.values())


def port_of(variant: Variant | None, spec: Mapping[str, Any]) -> nn.Module | None:
    """Build the model that `model=TARGET` names. Return None for any other variant."""
    if variant and variant.key == "init_kwargs":
        raise UsageError("`init_kwargs` does not apply to a live object; build the other model, and pass it as `vary`")
    if variant is None or variant.key != "model":
        return None
    generators = Snapshot()
    try:
        with settings_restored():
            return build_port({**spec, "model": variant.value})
    finally:
        generators.restore()
