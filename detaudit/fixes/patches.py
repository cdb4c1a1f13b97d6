"""Patches the stand-ins into torch while any `apply` needs them, and tracks where they are switched on.

The patches are global. So on every call a stand-in checks whether it is switched on in this thread, and calls the
original kernel if not.
"""

import functools
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from detaudit.features import FIXES
from detaudit.fixes import private
from detaudit.fixes.kernels import REPLACEABLE, Call, Kernel


class Switch:
    """One use of `apply`. The stand-ins stay in torch while any switch is open.

    A switch holds in all threads if it is `everywhere`, and otherwise in a thread between its `enter` and `leave`.
    """

    def __init__(self, names: frozenset[str], *, everywhere: bool) -> None:
        self.names, self.everywhere = names, everywhere
        with _lock:
            if not _open:
                FIXES.require()
            _open.append(self)
            if len(_open) == 1:
                _install()

    def close(self) -> None:
        with _lock:
            if self in _open:
                _open.remove(self)
                if not _open:
                    _undo.close()

    def enter(self) -> None:
        _thread.entered.append(self)

    def leave(self) -> None:
        if self in _thread.entered:
            _thread.entered.remove(self)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entered: list[Switch] = []


# The lock is reentrant, since the garbage collector may close a switch at any moment.
_lock = threading.RLock()
_open: list[Switch] = []
_undo = ExitStack()
_thread = _Thread()


def _switched_on() -> frozenset[str]:
    """Return the names of the drop-ins that are switched on in this thread now."""
    active = [switch.names for switch in tuple(_open) if switch.everywhere or switch in _thread.entered]
    return frozenset().union(*active)


# The cache is never cleared, since TorchScript and Dynamo remember functions by their `id`.
@functools.cache
def _stand_in(kernel: Kernel, original: Call) -> Call:
    """Return the function that takes the place of `original` in torch."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _switched_on().isdisjoint(kernel.drop_ins):
            return original(*args, **kwargs)
        input = args[0] if args else kwargs.get("input")
        if not isinstance(input, torch.Tensor) or input.is_nested or "out" in kwargs:
            return original(*args, **kwargs)
        if type(input).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or private.under_jit_trace():
            # The compiler's caches cannot tell a graph traced with stand-ins from one traced without.
            warnings.warn(
                f"detaudit.fixes.apply does not reach `{kernel.drop_ins[0]}` in compiled or exported code, or on "
                "tensor subclasses such as DTensor; in compiled code, call the drop-in by name",
                RuntimeWarning,
                stacklevel=1,
            )
            return original(*args, **kwargs)
        return kernel.stand_in(original, *args, **kwargs)

    # These names tell pickle where to look for the function.
    call.__module__, call.__qualname__ = kernel.owner.__name__, kernel.name
    private.script_as(call, original)
    return call


def _carrying_switches(original: Call, place: int) -> Call:
    """Wrap a checkpoint function, so that it recomputes with the drop-ins that its forward pass had.

    That pass has ended by then. `place` is the position of the argument that is the function to recompute.
    """

    @functools.wraps(original)
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not (names := _switched_on()):
            return original(*args, **kwargs)
        function = args[place]

        def recompute(*inputs: Any, **named: Any) -> Any:
            # The recomputation needs a switch of its own, since those of the forward pass may have been closed.
            switch = Switch(names, everywhere=False)
            before, _thread.entered = _thread.entered, [switch]
            try:
                return function(*inputs, **named)
            finally:
                _thread.entered = before
                switch.close()

        return original(*args[:place], recompute, *args[place + 1 :], **kwargs)

    return checkpoint


def _replace(owner: Any, name: str, replacement: Any) -> None:
    _undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, staticmethod(replacement) if isinstance(owner, type) else replacement)


def _imports_of(function: Call) -> Iterator[tuple[ModuleType, str]]:
    """Yield each module and name under which `function` is a global."""
    for module in list(sys.modules.values()):
        # Anything but a plain module may import more when it is looked at.
        if type(module) is ModuleType:
            yield from [(module, name) for name, value in list(vars(module).items()) if value is function]


def _install() -> None:
    for kernel in REPLACEABLE:
        original = getattr(kernel.owner, kernel.name)
        # `F.adaptive_avg_pool1d` is itself the built-in, so earlier imports of it have to be found.
        for owner, name in _imports_of(original) if kernel.owner is F else [(kernel.owner, kernel.name)]:
            _replace(owner, name, _stand_in(kernel, original))
    for owner, name, place in private.RECOMPUTATIONS:
        _replace(owner, name, _carrying_switches(getattr(owner, name), place))
