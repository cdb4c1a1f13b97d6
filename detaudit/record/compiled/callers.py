"""Finds the modules that compiled code stands for. One graph can serve many modules, so this is done at each call."""

import re
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from detaudit.record import internals
from detaudit.record.patching import wrap
from detaudit.record.watch.functions import is_compiled_node
from detaudit.terms import Phase

# This matches one step of Dynamo's expression for a module, such as `getattr(L['self']._modules['blocks'], '0').up`.
_STEP = re.compile(r"\['([^']*)'\]|'([^']*)'|(\w+)")


class Caller(NamedTuple):
    """The locals and globals of a call of a compiled function. Dynamo's expressions call them `L` and `G`."""

    L: Mapping[str, Any]
    G: Mapping[str, Any]

    def module(self, expression: str, class_name: str) -> Module | None:
        """Return the module that Dynamo's expression leads to, if there is one and its class has this name."""
        found: Any = self
        for groups in _STEP.findall(expression.replace("getattr(", "")):
            # All groups but the one that matched are empty.
            found = _member(found, "".join(groups))
        if isinstance(found, Module) and type(found).__name__ == class_name:
            return found
        return None


class Callers:
    """Keeps the caller of each compiled forward pass, since that has returned by the backward pass."""

    def __init__(self) -> None:
        self._by_node: weakref.WeakKeyDictionary[Any, Caller | None] = weakref.WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        wrap(undo, torch.autograd.function.FunctionCtx, "save_for_backward", self._save_for_backward)

    def of(self, phase: Phase) -> Caller | None:
        """Return the caller of the graph that is being called."""
        if phase is not Phase.BACKWARD:
            return _nearest_caller(sys._getframe())
        node = internals.current_node()
        return self._by_node.get(node) if is_compiled_node(node) else None

    def _save_for_backward(self, original: Callable[..., None], node: object, /, *tensors: object) -> None:
        if is_compiled_node(node):
            self._by_node[node] = _nearest_caller(sys._getframe())
        original(node, *tensors)


def _nearest_caller(frame: FrameType | None) -> Caller | None:
    """Return the variables of the nearest function on the stack that Dynamo has compiled."""
    compiled_code = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())
    while frame is not None and frame.f_code not in compiled_code:
        frame = frame.f_back
    if frame is None:
        return None
    # Tensors are left out, since the caller is kept until the backward pass and must not keep activations alive.
    variables = {name: value for name, value in frame.f_locals.items() if not isinstance(value, torch.Tensor)}
    return Caller(variables, frame.f_globals)


def _member(owner: Any, step: str) -> Any:
    """Return the item or attribute that one step of an expression names, or None if there is none."""
    if isinstance(owner, Mapping):
        # The key may be a string or a number, and the step does not say which.
        by_number = owner.get(int(step)) if step.isdigit() else None
        return owner.get(step, by_number)
    if isinstance(owner, list | tuple) and step.isdigit():
        index = int(step)
        return owner[index] if index < len(owner) else None
    return getattr(owner, step, None)
