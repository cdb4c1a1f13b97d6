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

    def module(self, path: str, kind: str) -> Module | None:
        """Return the module that Dynamo's expression `path` leads to, if there is one and its class is named `kind`."""
        found: Any = self
        for step in ("".join(groups) for groups in _STEP.findall(path.replace("getattr(", ""))):
            found = _inside(found, step)
        return found if isinstance(found, Module) and type(found).__name__ == kind else None


class Callers:
    """Keeps the caller of each compiled forward pass, since that has returned by the backward pass."""

    def __init__(self) -> None:
        self._by_node: weakref.WeakKeyDictionary[Any, Caller | None] = weakref.WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        wrap(undo, torch.autograd.function.FunctionCtx, "save_for_backward", self._keep)

    def of(self, phase: Phase) -> Caller | None:
        """Return the caller of the graph that is being called."""
        if phase is not Phase.BACKWARD:
            return caller_of(sys._getframe())
        node = internals.current_node()
        return self._by_node.get(node) if is_compiled_node(node) else None

    def _keep(self, original: Callable[..., None], node: object, /, *tensors: object) -> None:
        if is_compiled_node(node):
            self._by_node[node] = caller_of(sys._getframe())
        original(node, *tensors)


def caller_of(frame: FrameType | None) -> Caller | None:
    """Return the variables of the nearest function on the stack that Dynamo has compiled."""
    rewritten = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())
    while frame is not None and frame.f_code not in rewritten:
        frame = frame.f_back
    if frame is None:
        return None
    # Tensors are left out, since the caller is kept until the backward pass and must not keep activations alive.
    return Caller({k: v for k, v in frame.f_locals.items() if not isinstance(v, torch.Tensor)}, frame.f_globals)


def _inside(owner: Any, step: str) -> Any:
    if isinstance(owner, Mapping):
        return owner.get(step, owner.get(int(step)) if step.isdigit() else None)
    if isinstance(owner, list | tuple) and step.isdigit():
        return owner[int(step)] if int(step) < len(owner) else None
    return getattr(owner, step, None)
