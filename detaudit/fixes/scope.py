"""`apply`, which switches the drop-ins on for one model's forward pass, or for the whole process."""

import difflib
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from detaudit.fixes.kernels import DROP_INS
from detaudit.fixes.patches import Switch


class Handle:
    """Ends an `apply`, through `remove` or at the end of a `with` block. Dropping it ends nothing."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo

    def remove(self) -> None:
        self._undo.close()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class ModelHooks:
    """Switches drop-ins on while a model runs. Pickles name this class, its argument and its two hooks."""

    def __init__(self, names: Iterable[str]) -> None:
        self.switch = Switch(frozenset(names), everywhere=False)
        weakref.finalize(self, self.switch.close)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model gets a switch of its own, also in a process that never called `apply`.
        return ModelHooks, (sorted(self.switch.names),)

    def enter(self, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.switch.enter()

    def leave(self, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.switch.leave()


def apply(model: nn.Module | None = None, *, only: Iterable[str] | None = None) -> Handle:
    """Make torch's own functions and layers behave as the drop-ins do, from now on.

    With a model, this holds while the model is being called, and when its checkpoints are recomputed. With
    none, it holds in every thread of the process. `only` names the drop-ins to use; the default is all of them.
    """
    names = _chosen_drop_ins(only)
    undo = ExitStack()
    if model is None:
        undo.callback(Switch(names, everywhere=True).close)
        return Handle(undo)
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"apply: expected a torch.nn.Module or nothing, not a {type(model).__name__}; name drop-ins with `only=`"
        )
    # Torch is dropping TorchScript. Nothing is an instance of an empty tuple.
    if isinstance(model, getattr(torch.jit, "ScriptModule", ())):
        raise TypeError("apply: the drop-ins cannot reach into TorchScript; use the model as it was before scripting")
    hooks = ModelHooks(names)
    undo.callback(hooks.switch.close)
    # Only the model itself gets hooks, since hooks on its layers would turn off their fused paths.
    undo.callback(model.register_forward_pre_hook(hooks.enter, prepend=True).remove)
    undo.callback(model.register_forward_hook(hooks.leave, always_call=True).remove)
    return Handle(undo)


def _chosen_drop_ins(only: Iterable[str] | None) -> frozenset[str]:
    if only is None:
        return DROP_INS
    if isinstance(only, str):
        only = [only]
    names = frozenset(only)
    if unknown := names - DROP_INS:
        name = min(unknown, key=str)
        hint = _hint_for(str(name))
        raise ValueError(f"apply: `only` names {name!r}, which is no drop-in that it can put in place; {hint}")
    return names


def _hint_for(unknown_name: str) -> str:
    if close := difflib.get_close_matches(unknown_name, DROP_INS, n=1):
        return f"did you mean `{close[0]}`?"
    return f"choose from {', '.join(sorted(DROP_INS))}"
