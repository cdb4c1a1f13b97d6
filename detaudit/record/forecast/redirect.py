"""Sends a program's hard-coded CUDA calls to the CPU, so that it can be forecast on a machine with no GPU.

Torch starts CUDA while it parses a call's arguments, before any dispatch mode sees them, and a function mode turns
off fused paths and holds for one thread only. So the functions that take a device are wrapped where they live.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.patching import pass_on, passing_on

_ABSENT = object()
_CPU = torch.device("cpu")
_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye from_file
    full full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like
    randint randint_like randn randn_like randperm range scalar_tensor sparse_bsc_tensor sparse_bsr_tensor
    sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor tril_indices triu_indices
    zeros zeros_like
"""
_METHODS = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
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
            cuda = value.type == "cuda"
        else:
            cuda = value.partition(":")[0] == "cuda" if isinstance(value, str) else type(value) is int
        if not cuda:
            return value
        self.note()
        return _CPU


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


class Patches(contextlib.ExitStack):
    """Replaces attributes of torch, and puts them back on exit."""

    def __init__(self, redirect: Redirect) -> None:
        super().__init__()
        self.redirect = redirect
        self.active = True
        self.callback(setattr, self, "active", False)

    def put(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.callback(lambda: delattr(owner, name) if before is _ABSENT else setattr(owner, name, before))

    def wrap(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Install `replacement(original, *args, **kwargs)`."""
        original = getattr(owner, name)
        handed = passing_on(original)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # After `from torch import zeros`, the program keeps a wrapper beyond the exit.
            return replacement(handed, *args, **kwargs) if self.active else handed(*args, **kwargs)

        # TorchScript and lazy modules both know torch's functions by identity.
        internals.script_as_builtin(self, wrapper, original)
        allowed: list[Any] = torch.nn.parameter.UninitializedTensorMixin._allowed_methods  # type: ignore[attr-defined]
        if original in allowed:
            allowed.append(wrapper)
            self.callback(allowed.remove, wrapper)
        self.put(owner, name, wrapper)

    def alias(self, owner: Any, name: str, target: Any, make: Callable[..., Any]) -> None:
        """Install a class whose instances are built by `make`, and that otherwise passes for `target`."""
        self.put(owner, name, _Alias(name, (), {"__module__": owner.__name__, "target": target, "make": make}))

    def answer(self, owner: Any, name: str, result: Callable[..., Any]) -> None:
        """Replace a function with `result`, and count each call as redirected."""

        def counted(original: Any, *args: Any, **kwargs: Any) -> Any:
            self.redirect.note()
            return result(*args, **kwargs)

        self.wrap(owner, name, counted)


@contextlib.contextmanager
def cuda_on_cpu() -> Iterator[Redirect]:
    """Run what asks for CUDA on the CPU, in every thread. `torch.cuda.is_available()` stays false."""
    import torch.utils._device

    redirect = Redirect()
    # Torch caches this set on its first use, and it must hold the real functions.
    torch.utils._device._device_constructors()
    with Patches(redirect) as patches:
        _tensors(patches)
        _settings(patches)
        _runtime(patches)
        yield redirect


def _tensors(patches: Patches) -> None:
    redirect = patches.redirect

    def by_keyword(original: Any, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = redirect.device(kwargs["device"])
        if kwargs.get("pin_memory"):
            redirect.note()
            kwargs["pin_memory"] = False
        return original(*args, **kwargs)

    def to(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        return by_keyword(original, self, *map(redirect.device, args[:1]), *args[1:], **kwargs)

    def cuda(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        return self.to(_CPU, **kwargs)

    def type_(original: Any, self: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(self, _tensor_type(redirect, dtype), *args, **kwargs)

    def build(kind: Any, *args: Any, device: Any = None) -> Any:
        redirect.note()
        return pass_on(kind, args, {})

    for name in _FACTORIES.split():
        patches.wrap(torch, name, by_keyword)
    for name in ("fftfreq", "rfftfreq"):
        patches.wrap(torch.fft, name, by_keyword)
    for name in _METHODS.split():
        patches.wrap(torch.Tensor, name, by_keyword)
    patches.wrap(torch.Tensor, "to", to)
    patches.wrap(torch.nn.Module, "to", to)
    patches.wrap(torch.Tensor, "type", type_)
    patches.answer(torch.Tensor, "cuda", cuda)
    patches.answer(torch.Tensor, "pin_memory", lambda self, device=None: self)
    patches.answer(torch.Tensor, "record_stream", lambda self, stream: None)
    patches.answer(torch.nn.Module, "cuda", lambda self, device=None: self)
    for storage in (torch.UntypedStorage, torch.TypedStorage):
        patches.answer(storage, "cuda", lambda self, device=None, non_blocking=False: self)
    for name in _TYPES.split():
        kind = getattr(torch, f"{name}Tensor")
        patches.alias(torch.cuda, f"{name}Tensor", kind, functools.partial(build, kind))


def _tensor_type(redirect: Redirect, kind: Any) -> Any:
    if isinstance(kind, _Alias):
        redirect.note()
        return kind.target
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        redirect.note()
        return kind.replace(".cuda.", ".")
    return kind


def _settings(patches: Patches) -> None:
    redirect, generator = patches.redirect, torch.Generator

    def autocast(
        original: Any, self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
    ) -> None:
        if device_type == "cuda":
            if enabled:
                redirect.note()
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        original(self, device_type, dtype, enabled, cache_enabled)

    patches.wrap(torch.autocast, "__init__", autocast)
    # This covers `with torch.device("cuda")`.
    patches.wrap(
        torch.utils._device.DeviceContext,
        "__init__",
        lambda original, self, device: original(self, redirect.device(device)),
    )
    patches.wrap(torch, "set_default_device", lambda original, device: original(redirect.device(device)))
    patches.wrap(torch, "set_default_tensor_type", lambda original, t: original(_tensor_type(redirect, t)))
    patches.wrap(
        torch.serialization,
        "default_restore_location",
        lambda original, storage, location: original(storage, str(redirect.device(location))),
    )

    patches.alias(torch, "Generator", generator, lambda device="cpu": generator(redirect.device(device)))


def _runtime(patches: Patches) -> None:
    for name in _COMMANDS.split():
        patches.answer(torch.cuda, name, lambda *args, **kwargs: None)
    patches.answer(torch.cuda, "current_device", lambda: 0)
    patches.answer(torch.cuda, "get_device_name", lambda device=None: "CPU")
    patches.answer(torch.cuda, "get_rng_state", lambda device="cuda": torch.get_rng_state())
    patches.answer(torch.cuda, "set_rng_state", lambda new_state, device="cuda": torch.set_rng_state(new_state))
    patches.answer(torch.cuda.device, "__enter__", lambda self: None)
    patches.put(torch.cuda.device, "__exit__", lambda self, *error: False)
    for name in ("current_stream", "default_stream", "stream"):
        patches.answer(torch.cuda, name, _CpuStream)
    patches.put(torch.cuda, "Stream", _CpuStream)
    patches.put(torch.cuda, "Event", _CpuEvent)
