"""Sends a program's hard-coded CUDA calls to the CPU, so that it can be forecast on a machine with no GPU.

Torch starts CUDA while it parses a call's arguments, before any dispatch mode sees them, and a function mode turns
off fused paths and holds for one thread only. So the functions that take a device are wrapped where they live.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.patching import pass_on, patch, wrap

_CPU = torch.device("cpu")
_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye from_file
    full full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like
    randint randint_like randn randn_like randperm range scalar_tensor sparse_bsc_tensor sparse_bsr_tensor
    sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor tril_indices triu_indices
    zeros zeros_like
"""
_FACTORY_METHODS = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_LEGACY_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
# These functions of `torch.cuda` return nothing, and have nothing to do on the CPU.
_COMMANDS = """
    init ipc_collect reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached
    reset_peak_memory_stats set_device set_per_process_memory_fraction set_stream synchronize
"""


class Redirect:
    """Maps CUDA devices to the CPU, and counts the calls that were redirected."""

    def __init__(self) -> None:
        self.count = 0
        self._lock = threading.Lock()

    def note(self) -> None:
        if not torch.compiler.is_compiling():
            with self._lock:
                self.count += 1

    def device(self, value: Any) -> Any:
        """Return the CPU in place of a CUDA device, however that is spelled. Return anything else as it is."""
        if isinstance(value, torch.device):
            is_cuda = value.type == "cuda"
        elif isinstance(value, str):
            is_cuda = value.partition(":")[0] == "cuda"
        else:
            is_cuda = type(value) is int
        if not is_cuda:
            return value
        self.note()
        return _CPU

    def tensor_type(self, value: Any) -> Any:
        """Return the CPU's type in place of one like `torch.cuda.FloatTensor`, which may be given by its name."""
        if isinstance(value, _Alias):
            self.note()
            return value.target
        if isinstance(value, str) and value.startswith("torch.cuda."):
            self.note()
            return value.replace(".cuda.", ".")
        return value


class _CpuEvent:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_CpuEvent") -> float:
        return (end._time - self._time) * 1000

    def query(self) -> bool:
        return True

    def synchronize(self, *args: Any) -> None:
        """Do nothing, since work on the CPU is done when its call returns."""

    wait = synchronize


class _CpuStream(contextlib.nullcontext[None]):
    device = _CPU

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: _CpuEvent | None = None) -> _CpuEvent:
        event = event or _CpuEvent()
        event.record()
        return event

    query = _CpuEvent.query
    synchronize = wait_event = wait_stream = _CpuEvent.synchronize


class _Alias(type):
    """The metaclass of a class that passes for `target`, but whose instances are built by `make`."""

    target: Any
    make: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.make(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.target)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.target, name)


def wrap_in_torch(undo: ExitStack, owner: object, name: str, around: Callable[..., Any]) -> None:
    """Wrap one of torch's functions in a way that torch.compile, TorchScript and lazy modules all accept."""
    original = getattr(owner, name)
    wrap(undo, owner, name, around, traced=True)
    wrapper = getattr(owner, name)
    # TorchScript and lazy modules both know torch's functions by identity.
    internals.script_as_builtin(undo, wrapper, original)
    allowed: list[Any] = torch.nn.parameter.UninitializedTensorMixin._allowed_methods  # type: ignore[attr-defined]
    if original in allowed:
        allowed.append(wrapper)
        undo.callback(allowed.remove, wrapper)


@contextlib.contextmanager
def cuda_on_cpu() -> Iterator[Redirect]:
    """Run what asks for CUDA on the CPU, in every thread. `torch.cuda.is_available()` stays false."""
    import torch.utils._device

    redirect = Redirect()
    # Torch caches this set on its first use, and it must hold the real functions.
    torch.utils._device._device_constructors()
    with ExitStack() as undo:
        _redirect_tensors(undo, redirect)
        _redirect_legacy_types(undo, redirect)
        _redirect_settings(undo, redirect)
        _redirect_runtime(undo, redirect)
        yield redirect


def _replace(undo: ExitStack, redirect: Redirect, owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a function that has a meaning only with a GPU, so that each call counts as redirected."""

    def counted(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        redirect.note()
        return pass_on(replacement, args, kwargs)

    wrap_in_torch(undo, owner, name, counted)


def _replace_class(undo: ExitStack, module: ModuleType, name: str, target: type, make: Callable[..., Any]) -> None:
    """Put in a class whose instances are built by `make`, and that otherwise passes for `target`."""
    alias = _Alias(name, (), {"__module__": module.__name__, "target": target, "make": make})
    patch(undo, module, name, alias)


def _redirect_tensors(undo: ExitStack, redirect: Redirect) -> None:
    def redirect_keywords(original: Any, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = redirect.device(kwargs["device"])
        if kwargs.get("pin_memory"):
            redirect.note()
            kwargs["pin_memory"] = False
        return original(*args, **kwargs)

    def to(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (redirect.device(args[0]), *args[1:])
        return redirect_keywords(original, self, *args, **kwargs)

    def cuda(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        return pass_on(self.to, (_CPU,), kwargs)

    for name in _FACTORIES.split():
        wrap_in_torch(undo, torch, name, redirect_keywords)
    for name in ("fftfreq", "rfftfreq"):
        wrap_in_torch(undo, torch.fft, name, redirect_keywords)
    for name in _FACTORY_METHODS.split():
        wrap_in_torch(undo, torch.Tensor, name, redirect_keywords)
    wrap_in_torch(undo, torch.Tensor, "to", to)
    wrap_in_torch(undo, torch.nn.Module, "to", to)
    replace = partial(_replace, undo, redirect)
    replace(torch.Tensor, "cuda", cuda)
    replace(torch.Tensor, "pin_memory", lambda self, device=None: self)
    replace(torch.Tensor, "record_stream", lambda self, stream: None)
    replace(torch.nn.Module, "cuda", lambda self, device=None: self)
    for storage in (torch.UntypedStorage, torch.TypedStorage):
        replace(storage, "cuda", lambda self, device=None, non_blocking=False: self)


def _redirect_legacy_types(undo: ExitStack, redirect: Redirect) -> None:
    """Cover `torch.cuda.FloatTensor` and its like, as constructors and as arguments."""

    def build(cpu_type: Any, *args: Any, device: Any = None) -> Any:
        redirect.note()
        return pass_on(cpu_type, args, {})

    def cast(original: Any, self: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(self, redirect.tensor_type(dtype), *args, **kwargs)

    for name in _LEGACY_TYPES.split():
        cpu_type = getattr(torch, f"{name}Tensor")
        _replace_class(undo, torch.cuda, f"{name}Tensor", cpu_type, partial(build, cpu_type))
    wrap_in_torch(undo, torch.Tensor, "type", cast)
    wrap_in_torch(undo, torch, "set_default_tensor_type", lambda original, t: original(redirect.tensor_type(t)))


def _redirect_settings(undo: ExitStack, redirect: Redirect) -> None:
    generator = torch.Generator

    def init_autocast(
        original: Any, self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
    ) -> None:
        if device_type == "cuda":
            if enabled:
                redirect.note()
            device_type = "cpu"
            dtype = dtype or torch.get_autocast_dtype("cuda")
        original(self, device_type, dtype, enabled, cache_enabled)

    def init_device_context(original: Any, self: Any, device: Any) -> None:
        original(self, redirect.device(device))

    def restore_location(original: Any, storage: Any, location: Any) -> Any:
        return original(storage, str(redirect.device(location)))

    wrap_in_torch(undo, torch.autocast, "__init__", init_autocast)
    # This covers `with torch.device("cuda")`.
    wrap_in_torch(undo, torch.utils._device.DeviceContext, "__init__", init_device_context)
    wrap_in_torch(undo, torch, "set_default_device", lambda original, device: original(redirect.device(device)))
    wrap_in_torch(undo, torch.serialization, "default_restore_location", restore_location)
    _replace_class(undo, torch, "Generator", generator, lambda device="cpu": generator(redirect.device(device)))


def _redirect_runtime(undo: ExitStack, redirect: Redirect) -> None:
    replace = partial(_replace, undo, redirect)
    for name in _COMMANDS.split():
        replace(torch.cuda, name, lambda *args, **kwargs: None)
    replace(torch.cuda, "current_device", lambda: 0)
    replace(torch.cuda, "get_device_name", lambda device=None: "CPU")
    replace(torch.cuda, "get_rng_state", lambda device="cuda": pass_on(torch.get_rng_state, (), {}))
    replace(torch.cuda, "set_rng_state", lambda new_state, device=None: pass_on(torch.set_rng_state, (new_state,), {}))
    replace(torch.cuda.device, "__enter__", lambda self: None)
    patch(undo, torch.cuda.device, "__exit__", lambda self, *error: False)
    for name in ("current_stream", "default_stream", "stream"):
        replace(torch.cuda, name, _CpuStream)
    patch(undo, torch.cuda, "Stream", _CpuStream)
    patch(undo, torch.cuda, "Event", _CpuEvent)
