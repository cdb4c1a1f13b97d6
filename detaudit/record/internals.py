"""Wraps torch's private API for dispatch modes, ops and the state of a thread in plain functions.

`tensor_parts.py` and `autograd_engine.py` do the same for their subjects. `detaudit.features` lists the private names,
and says what each is for.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from detaudit.features import COMPILED, LOADERS, RECORDING, TORCHSCRIPT
from detaudit.record import patching

_C: Any = torch._C
_of_core = partial(RECORDING.find, "torch._C")
_TLS = RECORDING.find("torch._guards", "_TLS")
_PYTHON_KERNELS = RECORDING.find("torch.library", "_impls")
_COMPOSITE = _of_core("DispatchKey.CompositeImplicitAutograd")
_FAKE = _of_core("_TorchDispatchModeKey.FAKE")
_builtin_table = None
if not TORCHSCRIPT.missing():
    _builtin_table = TORCHSCRIPT.find("torch.jit._builtins", "_get_builtin_table")
# A forked child keeps these objects of its parent alive.
_inherited: list[object] = []

IS_CUDA_BUILD = torch.backends.cuda.is_built()
# Tensors of these exact types have no subclass behaviour.
PLAIN = (torch.Tensor, torch.nn.Parameter)
storage_id: Callable[[torch.Tensor], int] = _of_core("_storage_id")
# These bypass the recorder's own wrappers, and the methods of subclasses.
data_ptr: Callable[[torch.Tensor], int] = _of_core("TensorBase.data_ptr")
to_list: Callable[[torch.Tensor], Any] = _of_core("TensorBase.tolist")
is_contiguous: Callable[[torch.Tensor], bool] = _of_core("TensorBase.is_contiguous")
device_index: Callable[[torch.Tensor], int] = _of_core("TensorBase.get_device")
is_conj: Callable[[torch.Tensor], bool] = _of_core("TensorBase.is_conj")
# These return a module's own parameters by name, and its tables of hooks around `forward`.
parameters_of = attrgetter("_parameters")
hooks_of = attrgetter("_forward_hooks", "_forward_pre_hooks")

sequence_number: Callable[[], int] = _of_core("_autograd._get_sequence_nr")
current_node: Callable[[], Any] = _of_core("_current_autograd_node")
no_overrides: Callable[[], AbstractContextManager[None]] = _of_core("DisableTorchFunction")
no_modes = RECORDING.find("torch.utils._python_dispatch", "_disable_current_modes")
modes_on_stack: Callable[[], int] = _of_core("_len_torch_dispatch_stack")
push_mode: Callable[[object], None] = _of_core("_push_on_torch_dispatch_stack")

# Each of these is an attribute to wrap, given as its owner and its name.
MODULE_CALL = (torch.nn.Module, "_call_impl")
ENGINE = (torch.autograd, "_engine_run_backward")
_of_data = partial(LOADERS.find, "torch.utils.data")
LOADER_NEXT = (_of_data("dataloader._BaseDataLoaderIter"), "__next__")
LOADER_START = (_of_data("dataloader._MultiProcessingDataLoaderIter"), "__init__")
LOADER_WORKER = (_of_data("_utils.worker"), "_worker_loop")
LOADER_FETCHES = [(_of_data(f"_utils.fetch._{kind}DatasetFetcher"), "fetch") for kind in ("Map", "Iterable")]
# These ops take a tensor that a collective is still writing.
ON_UNFINISHED = (".wait_tensor", "._wrap_tensor_autograd")


_Mode = RECORDING.find("torch.utils._python_dispatch", "TorchDispatchMode")


class Mode(_Mode):  # type: ignore[misc, valid-type]
    """A dispatch mode that leaves compiled code compiled, and does not import Dynamo."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # `hide_from_dynamo` does this job instead.
        return False


def add_mode(mode: object) -> None:
    """Put `mode` at the bottom of the stack, since the program pops its own modes off the top."""
    with modes_off():
        push_mode(mode)


def remove_mode(mode: object) -> None:
    """Take `mode` off this thread's stack, even if the program left other modes above it."""
    modes = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    for other in reversed(modes):
        if other is not mode:
            push_mode(other)


def compiling() -> bool:
    """Return whether torch.compile or torch.export is running the model on stand-ins for tensors."""
    return _TLS.__dict__.get("tracing_context") is not None


def faking() -> bool:
    """Return whether ops run only for the shapes of their results, as when DTensor plans them."""
    return _C._get_dispatch_mode(_FAKE) is not None


def transforming() -> bool:
    """Return whether vmap, grad or another of torch.func's transforms is active."""
    return bool(_C._are_functorch_transforms_active())


def in_function() -> bool:
    """Return whether an autograd.Function's forward is running. Gradients are off there, though training goes on."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def allow_single_values(undo: ExitStack) -> None:
    """Let batch norm train on one value for each channel, which it otherwise refuses."""
    patching.patch(undo, torch.nn.functional, "_verify_batch_size", lambda size: None)


def keep_fused_paths(undo: ExitStack) -> None:
    """Keep attention and transformer layers on their fused kernels, which they would leave under a function mode."""

    def has_subclass(values: Any) -> bool:
        return any(isinstance(value, torch.Tensor) and type(value) not in PLAIN for value in values)

    patching.patch(undo, torch.overrides, "has_torch_function", has_subclass)


def compile_without_limit(undo: ExitStack) -> None:
    """Keep torch.compile from running a module eagerly once it has compiled its code for many others."""
    import torch._dynamo

    COMPILED.require()
    undo.enter_context(torch._dynamo.config.patch(recompile_limit=10**4, accumulated_recompile_limit=10**5))


def is_distributed(types: tuple[type, ...]) -> bool:
    return any(kind.__module__.startswith("torch.distributed.") for kind in types)


def capturing() -> bool:
    """Return whether work that is queued now goes into a CUDA graph."""
    return IS_CUDA_BUILD and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_pinned(tensor: torch.Tensor) -> bool:
    with _C.DisableTorchFunction(), modes_off():
        try:
            return tensor.is_cpu and tensor.layout is torch.strided and tensor.is_pinned()
        except RuntimeError:
            # CUDA answers nothing in the fork of a process that has used it, so no copy there uses pinned memory.
            return False


def keep_for_good(thing: object) -> None:
    """Keep an object alive for ever in a forked child, where freeing a CUDA event or stream aborts the process."""
    _inherited.append(thing)


class _SyncCheck:
    """Switches off `torch.cuda.set_sync_debug_mode`, which holds for all threads, while any of them is inside."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._mode = 0

    def is_in_use(self) -> bool:
        return bool(self._inside or (torch.cuda.is_initialized() and _C._cuda_get_sync_debug_mode()))

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._mode = _C._cuda_get_sync_debug_mode()
            self._inside += 1
            _C._cuda_set_sync_debug_mode(0)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                _C._cuda_set_sync_debug_mode(self._mode)


_sync_check = _SyncCheck()


def syncs_allowed() -> AbstractContextManager[None]:
    """Let the recorder wait for the device, though the program has told torch to object to any such wait."""
    if _sync_check.is_in_use():
        return _sync_check
    return nullcontext()


@contextmanager
def plain_torch() -> Iterator[None]:
    """Turn off the function overrides, transforms, autocast, gradients and sync check that the program has on."""
    with _C.DisableTorchFunction(), _C._DisableFuncTorch(), _C._DisableAutocast(), torch.no_grad(), syncs_allowed():
        yield


@contextmanager
def modes_off() -> Iterator[None]:
    """Take all dispatch modes off this thread's stack for the length of the block."""
    modes = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            push_mode(mode)


def is_of_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def is_fake(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def generator_id(generator: torch.Generator) -> int:
    return int(generator._cdata)  # type: ignore[attr-defined]


def parameter(module: torch.nn.Module, name: str) -> object:
    """Like `getattr(module, name, None)`, which takes ten times as long for a parameter."""
    parameters = module._parameters
    if type(parameters) is dict and name in parameters:
        return parameters[name]
    return getattr(module, name, None)


def schema(func: Any) -> Any:
    """Return the schema of an op, or None for a higher-order operator."""
    return getattr(func, "_schema", None)


def has_python_kernel(func: Any) -> bool:
    """Return whether Python code has put a kernel of its own in place of torch's for this ATen op."""
    name = func.name().replace("::", "/")
    return any(f"{name}/{key}" in _PYTHON_KERNELS for key in ("CPU", "CUDA"))


def kernel(func: Any) -> Callable[..., Any]:
    """Return the op without its Python wrapper."""
    plain: Callable[..., Any] = func._op if type(func) is torch._ops.OpOverload else func
    return plain


def decomposition(func: Any) -> Callable[..., Any] | None:
    """Return the C++ code that splits a composite op, if it is one. `linear` arrives whole in inference mode."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    name = func.name()
    if not _C._dispatch_has_kernel(name) or not has_kernel(name, _COMPOSITE):
        return None
    if has_kernel(name, "CPU") or has_kernel(name, "CUDA"):
        return None
    return partial(func._op_dk, _COMPOSITE)


def strided_copies(values: list[Any]) -> list[Any]:
    """Copy the inputs of a graph with their strides, which compiled code asserts."""
    from torch._prims_common import clone_preserve_strides

    copied = list(values)
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            copied[index] = clone_preserve_strides(value.detach())
    return copied


def unoptimised_scripts() -> AbstractContextManager[None]:
    if TORCHSCRIPT.missing():
        return nullcontext()
    return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]


def script_as_builtin(undo: ExitStack, wrapper: object, original: object) -> None:
    """Make TorchScript treat `wrapper` as the builtin `original`, if that is a builtin."""
    table = _builtin_table() if _builtin_table else {}
    if id(original) in table:
        table[id(wrapper)] = table[id(original)]
        undo.callback(table.pop, id(wrapper), None)
