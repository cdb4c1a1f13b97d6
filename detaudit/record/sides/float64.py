"""Runs a program in float64, from the middle of its run on.

Rounding errors shrink by many orders of magnitude in float64, and a different computation does not, which tells the two
apart. To widen a tensor is to cast it to float64, and a narrow float is any shorter one.
"""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from detaudit.errors import RunError
from detaudit.record.patching import pass_on
from detaudit.record.sides.convolution import Convolutions
from detaudit.tensors import rebuild

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_WIDER = dict.fromkeys(_NARROW, torch.float64) | {torch.complex64: torch.complex128}
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_DRAWS = (torch.rand, torch.randn, torch.rand_like, torch.randn_like)
_FILLS = (Tensor.uniform_, Tensor.normal_)
_AS_THEY_ARE = (Tensor.backward, torch.autograd.backward, torch.autograd.grad, Tensor.register_hook)
_NO_FLOAT64 = re.compile("double|float64|float32", re.IGNORECASE)
_WRITING = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
# These kernels work on float64, but read their step counts and scales as float32, and some do not check that. Each
# entry has the positions and names of those control arguments.
_CONTROL_ARGUMENTS = {
    "_amp_foreach_non_finite_check_and_unscale_": {1: "found_inf", 2: "inv_scale"},
    "_amp_update_scale_": {0: "input", 2: "found_inf"},
    "_fused_adagrad_": {3: "state_steps"},
    "_fused_adam_": {5: "state_steps"},
    "_fused_adamw_": {5: "state_steps"},
    "_fused_sgd_": {},
}
_CONTROL_KEYWORDS = ("lr", "grad_scale", "found_inf")


class Float64(TorchFunctionMode):
    """A function mode that uses float64 wherever the program asks for a narrower float, or mixes the two.

    An op that has no float64 kernel runs in float32, and `on_float32` is called with its name.
    """

    def __init__(
        self, in_module: Callable[[], bool], on_float32: Callable[[str], None], convolutions: Convolutions
    ) -> None:
        super().__init__()
        self._in_module = in_module
        self._on_float32 = on_float32
        self._convolutions = convolutions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _AS_THEY_ARE or _lays_out_memory(func, args, kwargs):
            return pass_on(func, args, kwargs)
        if func in _CASTS:
            return args[0].double()
        # Random numbers are drawn in float32 and then cast, so that the program gets its usual data.
        if func in _DRAWS and _draws_real_numbers(args, kwargs):
            drawn = func(*args, **{**kwargs, "dtype": torch.float32, "requires_grad": False}).double()
            return drawn.requires_grad_() if kwargs.get("requires_grad") else drawn
        if func in _FILLS and args[0].dtype is torch.float64:
            drawn = func(torch.empty_like(args[0], dtype=torch.float32), *args[1:], **kwargs)
            return args[0].copy_(drawn)
        name = getattr(func, "__name__", "an op")
        if name in _CONTROL_ARGUMENTS:
            return _call_with_float32_controls(func, args, kwargs, _CONTROL_ARGUMENTS[name])
        given = [*args, *kwargs.values()]
        hands_out_memory = func is Tensor.data_ptr and not _is_asked_by_a_layer_of_torch()
        reads_bits = hands_out_memory or (func is Tensor.view and isinstance(given[-1], torch.dtype))
        if reads_bits and args[0].dtype is torch.float64 and self._in_module():
            raise RunError("the model works on the bits of a tensor")
        dtypes = _dtypes_in(given)
        target = None
        if torch.float64 in dtypes and not dtypes.isdisjoint(_NARROW):
            target = _dtype_for(func, args, kwargs)
        try:
            if target is None and self._convolutions.takes(func, args):
                return self._convolutions.call(func, args, kwargs)
            return _call(func, args, kwargs, target)
        except RuntimeError as error:
            lacks_kernel = torch.float64 in dtypes and _NO_FLOAT64.search(str(error))
            if not lacks_kernel or _dtype_for(func, args, kwargs) is None or _writes(func):
                raise
        self._on_float32(name)
        return rebuild(_call(func, args, kwargs, torch.float32), widened)


def _dtypes_in(arguments: list[Any]) -> set[torch.dtype]:
    dtypes = set()
    for argument in arguments:
        items = argument if type(argument) in (list, tuple) else (argument,)
        for item in items:
            if isinstance(item, Tensor):
                dtypes.add(item.dtype)
    return dtypes


def _lays_out_memory(func: Any, args: Any, kwargs: Any) -> bool:
    """Return whether the call's dtype says how bytes are read. A wider one would give other numbers, or too few.

    That is how a tensor arrives from a loader's worker or a file: torch makes an empty one, and gives it the storage.
    """
    if func in (torch.frombuffer, torch.from_file):
        return True
    if func is Tensor.view:
        return isinstance([*args, *kwargs.values()][-1], torch.dtype) and args[0].dtype is not torch.float64
    if not args or "dtype" not in kwargs or type(args[0]) not in (int, list, tuple):
        return False
    if func is torch.tensor:
        return not isinstance(args[0], int) and len(args[0]) == 0
    return func is torch.empty and args[0] in (0, (0,), [0])


def _call(func: Any, args: Any, kwargs: Any, dtype: torch.dtype | None) -> Any:
    """Call `func` with narrow dtype arguments widened, and with float tensors cast to `dtype` unless that is None."""
    args = tuple(_cast(value, dtype) for value in args)
    kwargs = {name: _cast(value, dtype) for name, value in kwargs.items()}
    return pass_on(func, args, kwargs)


def _call_with_float32_controls(func: Any, args: Any, kwargs: Any, controls: Mapping[int, str]) -> Any:
    """Give the kernel float32 copies of its control arguments, and take over what it writes to them."""
    copies: list[tuple[Tensor, Tensor]] = []

    def narrowed(value: Any) -> Any:
        if type(value) in (list, tuple):
            return [narrowed(item) for item in value]
        if not (isinstance(value, Tensor) and value.dtype is torch.float64):
            return value
        copy = value.float()
        copies.append((value, copy))
        return copy

    keywords = (*controls.values(), *_CONTROL_KEYWORDS)
    args = tuple(narrowed(value) if position in controls else value for position, value in enumerate(args))
    kwargs = {name: narrowed(value) if name in keywords else value for name, value in kwargs.items()}
    result = pass_on(func, args, kwargs)
    for original, copy in copies:
        # A value that the kernel did not change keeps all its digits.
        original.data.copy_(torch.where(copy == original.float(), original, copy))
    return result


def _is_asked_by_a_layer_of_torch() -> bool:
    """Return whether `torch.nn` is the caller of `data_ptr`.

    Torch's layers only compare addresses, as an RNN does to see whether its weights share memory.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("detaudit."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("torch.nn.")


def _writes(func: Any) -> bool:
    name: str = getattr(func, "__name__", "")
    return name in _WRITING or (name.endswith("_") and not name.endswith("__"))


def _dtype_for(func: Any, args: Any, kwargs: Any) -> torch.dtype | None:
    """Return the dtype for a call that mixes floats of two widths, or None to cast nothing.

    A tensor that the call writes to cannot be cast, since the write would then go to a copy.
    """
    name = getattr(func, "__name__", "")
    if name == "__set__" or name.startswith("_foreach") or "out" in kwargs:
        return None
    if not _writes(func):
        return torch.float64
    written = args[0]
    if isinstance(written, Tensor) and written.is_floating_point():
        return written.dtype
    return None


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    if dtype is not None and type(value) in (list, tuple):
        return type(value)([_cast(item, dtype) for item in value])
    if dtype is not None and isinstance(value, Tensor) and value.is_floating_point():
        return value.to(dtype)
    return value


def switch_on(undo: ExitStack, mode: Float64) -> None:
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float64)
    undo.enter_context(mode)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


def widen_in_place(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype in _WIDER:
            gradient = tensor.grad if tensor.is_leaf else None
            tensor.data = widened(tensor.data)
            if gradient is not None:
                gradient.data = widened(gradient.data)


def _draws_real_numbers(args: Any, kwargs: Any) -> bool:
    """Return whether a call such as `torch.randn_like` makes a new tensor of the default floating-point type."""
    is_like_complex = bool(args) and isinstance(args[0], Tensor) and args[0].is_complex()
    return kwargs.get("dtype") in (None, torch.float32) and "out" not in kwargs and not is_like_complex
