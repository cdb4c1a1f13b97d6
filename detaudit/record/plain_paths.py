"""Keeps torch on the code paths that it takes without a dispatch mode, so that watching ops changes no bits.

Some composite ops and derivatives ask whether any mode is on, and then compute the same thing in another way: `svdvals`
also works out the singular vectors. Each such op gets an *interceptor*, a kernel above autograd that takes the
recorder's mode off the stack. The ops inside it then reach the mode by a *detour*: a fallback on a spare dispatch key
that torch leaves unused. For a derivative, hooks on the autograd node do what the interceptor does.

tests/observer/op_samples.py checks that the tables below are complete.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch

from detaudit.features import PLAIN_PATHS
from detaudit.record import autograd_engine, internals
from detaudit.record.patching import guarded, is_traced, pass_on, transparent, wrap
from detaudit.record.signatures import tensors_in

# These ops take another path in the forward pass.
FORWARD = (
    "matmul", "matmul.out", "linalg_svdvals", "linalg_eigvals", "linalg_eigvalsh", "quantile", "nanquantile",
    "cumprod_backward",
)  # fmt: skip
# The kernels of these call ops that autocast has a rule for, and under a mode it is off there.
CASTING = ("_trilinear", "linalg_pinv.atol_rtol_tensor")
# These take another path in their derivatives.
BACKWARD = (
    "prod", "prod.dim_int", "max", "min", "median", "nanmedian", "masked_fill.Tensor", "masked_fill_.Tensor", "ormqr",
    "linalg_householder_product", "linalg_matrix_exp", "linalg_eig", "_linalg_eigh", "_linalg_svd", "_linalg_det",
)  # fmt: skip
# These differ only in forward-mode derivatives. They are common, so they are intercepted only once a program uses
# that mode.
DUAL = (
    "native_layer_norm", "native_group_norm", "native_batch_norm", "_native_batch_norm_legit",
    "_batch_norm_with_update", "_native_batch_norm_legit.no_stats", "cudnn_batch_norm",
    "binary_cross_entropy",
)  # fmt: skip
# Where there is no detour, these ops in a trace show that torch may have taken another path.
_MAY_HAVE_CHANGED = {f"aten.{name.partition('.')[0]}" for name in (*BACKWARD, "cumprod")}

_C: Any = torch._C
# This key is above autograd, and a call has it only under a mode or with a tensor subclass.
_INTERCEPTOR_KEY = "PythonTLSSnapshot"
# This key is below autograd.
_SPARE_KEY = "Fake"
_FILES_OF_DETOUR = (__file__, torch._ops.__file__)
_decomposition = cache(internals.decomposition)


class _Detour(threading.local):
    # This is the mode that the thread has taken off its stack.
    mode: Any = None


class PlainPaths:
    """The interceptors and the detour of one run. If torch lacks what they need, ops go to the mode as usual."""

    def __init__(self) -> None:
        self._is_on = False
        self._intercepted: set[str] = set()
        # The derivatives of these ops had to go without the detour.
        self._ops_without_detour: set[str] = set()
        self._detour = _Detour()

    def install(self, undo: ExitStack) -> None:
        if PLAIN_PATHS.missing() or not claim_spare_key():
            return
        self._spare = _C._dispatch_key_parse(_SPARE_KEY)
        self._spare_keys = _C.DispatchKeySet(self._spare)
        python = _C.DispatchKeySet(_C.DispatchKey.Python)
        self._mode_keys = python | _C.DispatchKeySet(_C.DispatchKey.PythonTLSSnapshot)
        above_modes = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_C.DispatchKey.Python) - python
        autocast = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU) | _C.DispatchKeySet(_C.DispatchKey.AutocastCUDA)
        # A mode would see an op with these keys excluded, so `on_op` excludes them too.
        self._excluded_in_mode = (above_modes - autocast) | self._spare_keys

        self._aten = torch.library.Library("aten", "IMPL")
        undo.callback(self._aten._destroy)
        _installed.append(self)
        undo.callback(_installed.remove, self)
        self._intercept([*FORWARD, *CASTING, *BACKWARD])
        wrap(undo, torch.autograd.forward_ad.dual_level, "__enter__", self._enter_dual_level)
        self._is_on = True

    def changed(self, recorded: Iterable[str]) -> set[str]:
        """Return the ops whose bits may have been changed after all. `recorded` names the ops in the trace."""
        if self._is_on:
            return self._ops_without_detour
        return _MAY_HAVE_CHANGED.intersection(recorded)

    @transparent
    def run(self, mode: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `function` with its ops going to `mode`, which is not on the stack."""
        if not self._is_on:
            internals.push_mode(mode)
            try:
                return pass_on(function, args, kwargs)
            finally:
                internals.remove_mode(mode)
        outer = self._detour.mode
        self._detour.mode = mode
        try:
            with _C._IncludeDispatchKeyGuard(self._spare), _C._SetExcludeDispatchKeyGuard(self._spare, False):
                return pass_on(function, args, kwargs)
        finally:
            self._detour.mode = outer

    def before_backward(self, undo: ExitStack, roots: Sequence[Any]) -> None:
        """Send the built-in nodes of a torch.func graph on the detour. No interceptor saw them being made."""
        if not self._is_on:
            return
        starts = [root.grad_fn for root in roots if _is_transformed(root)]
        for node in autograd_engine.nodes_behind([start for start in starts if start is not None]):
            if not isinstance(node, torch.autograd.function.BackwardCFunction):
                undo.callback(node.register_prehook(self._before_node).remove)
                undo.callback(node.register_hook(self._after_node).remove)

    def _enter_dual_level(self, original: Callable[..., Any], level: object, /) -> Any:
        self._intercept(DUAL)
        return original(level)

    def _intercept(self, names: Iterable[str]) -> None:
        for name in names:
            op = _aten_op(name)
            if op is None or name in self._intercepted:
                continue
            self._intercepted.add(name)
            usual = torch.library.get_kernel(op, _INTERCEPTOR_KEY).call_boxed
            interceptor = partial(self._interceptor, op, usual, name in BACKWARD)
            self._aten.impl(op, interceptor, _INTERCEPTOR_KEY, with_keyset=True)

    @transparent
    def _interceptor(
        self, op: Any, usual: Callable[..., Any], in_derivative: bool, keys: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run an op with the recorder's mode off the stack.

        `usual` is the kernel that this one replaced. With `in_derivative`, the op's derivative takes the detour too.
        """
        mode = _sole_recording_mode((*args, *kwargs.values()))
        if mode is None:
            result = pass_on(usual, (keys, *args), kwargs)
        else:
            _take_off(mode)
            try:
                detour_keys = (keys - self._mode_keys) | self._spare_keys
                result = self.run(mode, op.redispatch, (detour_keys, *args), kwargs)
            finally:
                internals.push_mode(mode)
        if in_derivative:
            took_detour = mode is not None or self._is_on_detour()
            if took_detour and torch.is_grad_enabled():
                guarded(self._hook_node)(op, tensors_in([result])[0])
        return result

    def _hook_node(self, op: Any, result: torch.Tensor) -> None:
        with internals.no_overrides():
            # The formula of a write into a view runs in the node of the view's base.
            base = result if result._base is None else result._base
            node = base.grad_fn
        if node is None:
            return
        if _C._autograd._top_saved_tensors_default_hooks(True):
            # The node would run the program's code as it unpacks, which for a checkpoint is a whole forward pass.
            self._ops_without_detour.add(str(op.overloadpacket))
            return
        node.register_prehook(self._before_node)
        node.register_hook(self._after_node)

    def _before_node(self, gradients: tuple[Any, ...]) -> None:
        """Begin the detour for one node. If the node raises, autograd's engine restores the thread's modes and keys."""
        if is_traced():
            return
        mode = _sole_recording_mode(gradients)
        # The graph may be left from an earlier run, whose hooks must do nothing.
        if mode and mode.paths is self:
            _take_off(mode)
            self._detour.mode = mode
            _C._dispatch_tls_set_dispatch_key_included(self._spare, True)

    def _after_node(self, *_: object) -> None:
        if not is_traced() and self._is_on_detour():
            _C._dispatch_tls_set_dispatch_key_included(self._spare, False)
            internals.push_mode(self._detour.mode)
            self._detour.mode = None

    def _is_on_detour(self) -> bool:
        return bool(self._detour.mode and _C._dispatch_tls_is_dispatch_key_included(self._spare))

    @transparent
    def on_op(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Hand an op to the mode, as torch would."""
        mode = self._detour.mode
        if op.namespace == "aten":
            split = _decomposition(op)
            if split and not any(tensor.is_nested for tensor in tensors_in(args)):
                return pass_on(split, args, kwargs)
        with _C._ExcludeDispatchKeyGuard(self._excluded_in_mode), internals.no_overrides():
            if mode is None:
                return pass_on(op, args, kwargs)
            return mode.dispatch_from(_frames_of_detour(), op, args, kwargs)


# This has the instance of each run in progress. The fallback on the spare key calls the latest.
_installed: list[PlainPaths] = []


@cache
def claim_spare_key() -> torch.library.Library | None:
    """Register the fallback on the spare key, or return None if a library has taken that key.

    This is done once for all runs in a process, since torch goes through every op to do it.
    """
    if _C._dispatch_has_backend_fallback(_C._dispatch_key_parse(_SPARE_KEY)):
        return None
    every_op = torch.library.Library("_", "IMPL")
    every_op.fallback(_on_spare_key, _SPARE_KEY)
    return every_op


@transparent
def _on_spare_key(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _installed[-1].on_op(op, *args, **kwargs)


def _aten_op(name: str) -> Any:
    """Return the overload of this name, such as `matmul.out`, or None if this torch lacks it."""
    packet_name, _, overload = name.partition(".")
    packet = getattr(torch.ops.aten, packet_name, None)
    return getattr(packet, overload or "default", None)


def _take_off(mode: object) -> None:
    internals.remove_mode(mode)
    # The interceptors stay on, since the ops of a derivative have derivatives too.
    _C._dispatch_tls_set_dispatch_key_included(_C.DispatchKey.PythonTLSSnapshot, True)


def _is_transformed(root: object) -> bool:
    return isinstance(root, torch.Tensor) and _C._functorch.is_functorch_wrapped_tensor(root)


def _sole_recording_mode(values: Iterable[Any]) -> Any:
    """Return the recorder's mode if it alone makes torch take another path. Any other mode or subclass does too."""
    if internals.modes_on_stack() != 1 or internals.compiling():
        return None
    mode = _C._get_dispatch_stack_at(0)
    has_subclass = any(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python) for tensor in tensors_in(values))
    if has_subclass or not hasattr(mode, "dispatch_from"):
        return None
    return mode


def _frames_of_detour() -> int:
    """Count the frames, from the caller's outward, that a detour has added to the stack."""
    count = 0
    frame = sys._getframe().f_back
    while frame is not None and (frame.f_code.co_filename in _FILES_OF_DETOUR or frame.f_code is pass_on.__code__):
        count += 1
        frame = frame.f_back
    return count
