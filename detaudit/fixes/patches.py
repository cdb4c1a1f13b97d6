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
        self.names = names
        self.everywhere = everywhere
        with _lock:
            if not _open_switches:
                FIXES.require()
            _open_switches.append(self)
            if len(_open_switches) == 1:
                _install_patches()

    def close(self) -> None:
        with _lock:
            if self not in _open_switches:
                return
            _open_switches.remove(self)
            if not _open_switches:
                _undo_patches.close()

    def enter(self) -> None:
        _thread.entered.append(self)

    def leave(self) -> None:
        if self in _thread.entered:
            _thread.entered.remove(self)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.entered: list[Switch] = []


# The lock is reentrant, since the garbage collector may close a switch at any moment.
_lock = threading.RLock()
_open_switches: list[Switch] = []
_undo_patches = ExitStack()
_thread = _ThreadState()


def _switched_on() -> frozenset[str]:
    """Return the names of the drop-ins that are switched on in this thread now."""
    names: frozenset[str] = frozenset()
    # The list is copied, since another thread may open or close a switch meanwhile.
    for switch in tuple(_open_switches):
        if switch.everywhere or switch in _thread.entered:
            names |= switch.names
    return names


# The cache is never cleared, since TorchScript and Dynamo remember functions by their `id`.
@functools.cache
def _stand_in(kernel: Kernel, original: Call) -> Call:
    """Return the function that takes the place of `original` in torch."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _switched_on().isdisjoint(kernel.drop_ins):
            return original(*args, **kwargs)
        input: Any = args[0] if args else kwargs.get("input")
        is_ordinary_tensor = isinstance(input, torch.Tensor) and not input.is_nested
        if not is_ordinary_tensor or "out" in kwargs:
            return original(*args, **kwargs)
        # A compiler traces with a subclass of this kind. Its caches cannot tell a graph traced with stand-ins from one
        # traced without, so traced code keeps torch's kernels.
        has_own_dispatch = type(input).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if has_own_dispatch or private.under_jit_trace():
            warnings.warn(
                f"detaudit.fixes.apply does not reach `{kernel.drop_ins[0]}` in compiled or exported code, or on "
                "tensor subclasses such as DTensor; in compiled code, call the drop-in by name",
                RuntimeWarning,
                stacklevel=1,
            )
            return original(*args, **kwargs)
        return kernel.stand_in(original, *args, **kwargs)

    # These names tell pickle where to look for the function.
    call.__module__ = kernel.owner.__name__
    call.__qualname__ = kernel.name
    private.script_as(call, original)
    return call


def _checkpoint_with_drop_ins(original: Call, position: int) -> Call:
    """Wrap a checkpoint function, so that it recomputes with the drop-ins that its forward pass had.

    That pass has ended by then. `position` says which argument is the function to recompute.
    """

    @functools.wraps(original)
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        names = _switched_on()
        if not names:
            return original(*args, **kwargs)
        function = args[position]

        def recompute(*inputs: Any, **named_inputs: Any) -> Any:
            # The recomputation needs a switch of its own, since those of the forward pass may have been closed.
            switch = Switch(names, everywhere=False)
            entered_before = _thread.entered
            _thread.entered = [switch]
            try:
                return function(*inputs, **named_inputs)
            finally:
                _thread.entered = entered_before
                switch.close()

        return original(*args[:position], recompute, *args[position + 1 :], **kwargs)

    return checkpoint


def _install_patches() -> None:
    for kernel in REPLACEABLE:
        original = getattr(kernel.owner, kernel.name)
        stand_in = _stand_in(kernel, original)
        if kernel.owner is F:
            # `F.adaptive_avg_pool1d` is itself the built-in, so earlier imports of it have to be found.
            for module, name in _imports_of(original):
                _replace(module, name, stand_in)
        else:
            _replace(kernel.owner, kernel.name, stand_in)
    for owner, name, position in private.CHECKPOINT_FUNCTIONS:
        _replace(owner, name, _checkpoint_with_drop_ins(getattr(owner, name), position))


def _replace(owner: Any, name: str, replacement: Any) -> None:
    """Replace a function of a module, or a static method of a class, until the last switch is closed."""
    if isinstance(owner, type):
        replacement = staticmethod(replacement)
    _undo_patches.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, replacement)


def _imports_of(function: Call) -> Iterator[tuple[ModuleType, str]]:
    """Yield each module and name under which `function` is a global."""
    for module in list(sys.modules.values()):
        # Anything but a plain module may import more when it is looked at.
        if type(module) is not ModuleType:
            continue
        for name, value in list(vars(module).items()):
            if value is function:
                yield module, name
