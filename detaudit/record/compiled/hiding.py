"""Hides the recorder's own code from Dynamo, through torch's private API."""

import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from detaudit.record import patching

_C: Any = torch._C


def hide_from_dynamo() -> None:
    """Keep torch.compile from compiling the recorder when it runs between compiled pieces."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    default = frames._FrameAction.DEFAULT
    for name, module in list(sys.modules.items()):
        if name.startswith(("detaudit.record", "detaudit.trace", "detaudit.tensors")):
            _hide_module(module, len(vars(module)))
    # Dynamo skips a transparent wrapper, but still compiles the code that it calls.
    for code in patching.TRANSPARENT:
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, default))
    patching.is_traced = torch.compiler.is_dynamo_compiling


@functools.cache
def _hide_module(module: ModuleType, member_count: int) -> None:
    """Make Dynamo skip a module's code, and all that it calls.

    `member_count` keys the cache, as a half-imported module may still grow.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for code in _code_in(module):
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def _code_in(module: ModuleType) -> Iterator[CodeType]:
    """Yield the code of the functions and methods that the module defines."""
    for member in list(vars(module).values()):
        if getattr(member, "__module__", None) != module.__name__:
            continue
        candidates = list(vars(member).values()) if isinstance(member, type) else [member]
        for candidate in candidates:
            if isinstance(candidate, FunctionType):
                yield candidate.__code__
