"""An accelerator written in Python, to test device code without a GPU.

    import accelerator

    device = accelerator.install()  # toy:0
    model.to(device)(x.to(device)).sum().backward()
    accelerator.counts.syncs  # device-to-host copies, `.item()` and the like so far

Use it in a subprocess only: a backend cannot be removed, and a process that has started autograd's device threads
cannot fork safely. Install it before the first backward pass, when autograd counts the devices.

Its tensors are plain `torch.Tensor`s whose storage is host memory under another device's name. Ops run the CPU
kernels below every dispatch mode, backward runs on a real device thread, and the device has its own generator.
It lacks streams, pinned memory (so non-blocking copies to the host), `torch.Generator(device)`, autocast and RNNs.
"""

import functools
import threading
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "toy"
aten = torch.ops.aten


@dataclass
class Counts:
    syncs: int = 0  # ops that made the host wait for the device
    ops: int = 0
    threads: set[int] = field(default_factory=set)  # the threads that ran ops


counts = Counts()

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# Their CPU kernels touch only metadata, so they serve any device.
_METADATA_OPS = {
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
    "set_.source_Storage_storage_offset", "set_.source_Storage", "set_.source_Tensor",
}  # fmt: skip
# These have one kernel for all devices, which would look for parts that this one lacks.
_GENERIC_OPS = {"convolution", "convolution_backward", "copy_"}
_SYNCING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_generator = torch.Generator()
_generator_lock = threading.RLock()
_libraries = []  # registrations last as long as these objects


class _Module:
    """What torch expects to find at `torch.toy`."""

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def synchronize(self, device=None):
        counts.syncs += 1

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    manual_seed = manual_seed_all

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)


def install():
    """Register the backend, if that is still to do, and return its device."""
    if not _libraries:
        _setup_privateuseone_for_python_backend(NAME, _Module())
        fallback, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        _libraries.extend([fallback, kernels])
        fallback.fallback(_run_on_host, "PrivateUse1")
        # The fallback alone would do, but torch cannot find it while a dispatch mode is switched off by its key.
        on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
        for name in _GENERIC_OPS | {name.removeprefix("aten::") for name in on_cpu if name.startswith("aten::")}:
            kernels.impl(name, functools.partial(_kernel, name), "PrivateUse1")
        _allocate_storages()
    return torch.device(NAME, 0)


def _kernel(name, /, *args, **kwargs):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(aten, packet), overload or "default")
    if name in _METADATA_OPS:
        return op.redispatch(_CPU_KEYS, *args, **kwargs)
    return _run_on_host(op, *args, **kwargs)


def _allocate_storages():
    """A Python backend has no allocator, so `deepcopy` and `torch.load` would crash on asking it for a storage."""
    clone, to = torch.UntypedStorage.clone, torch.UntypedStorage.to

    def copy(storage):
        return torch.empty(storage.nbytes(), dtype=torch.uint8, device=NAME).untyped_storage().copy_(storage)

    torch.UntypedStorage.clone = lambda self: copy(self) if self.device.type == NAME else clone(self)
    torch.UntypedStorage.to = lambda self, *, device, non_blocking=False: (
        copy(self) if torch.device(device).type == NAME else to(self, device=device, non_blocking=non_blocking)
    )


def _on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _to_host(value):
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    if not _on_device(value):
        return value
    host = torch.empty(0, dtype=value.dtype, device="cpu")
    host.set_(value.untyped_storage().host, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(host, value.is_conj())
    torch._C._set_neg(host, value.is_neg())
    return host


def _point_at(tensor, host):
    """Make a device tensor show a CPU tensor's memory."""
    memory = host.untyped_storage()
    storage = tensor.untyped_storage()
    known = getattr(storage, "host", None) is memory
    if not known or (storage.data_ptr(), storage.nbytes()) != (memory.data_ptr(), memory.nbytes()):
        storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
        storage.host = memory  # torch keeps a storage's Python object for as long as the storage lives
    layout = (host.storage_offset(), host.shape, host.stride())
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, storage, *layout)
    return tensor


def _run_on_host(op, /, *args, **kwargs):
    counts.ops += 1
    counts.threads.add(threading.get_ident())
    if _waits(op, args):
        counts.syncs += 1
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        host_args, host_kwargs = tree_map(_to_host, (args, kwargs))
        pairs = zip(tree_leaves((host_args, host_kwargs)), tree_leaves((args, kwargs)), strict=True)
        given = {id(host): (host, value) for host, value in pairs if isinstance(value, torch.Tensor)}
        host_args = _rewrap_numbers(op, host_args)
        if torch.Tag.nondeterministic_seeded in op.tags:
            result = _with_own_generator(op, host_args, host_kwargs)
        else:
            result = op(*host_args, **host_kwargs)
        for host, value in given.values():
            if _on_device(value) and (host.shape, host.stride()) != (value.shape, value.stride()):
                _point_at(value, host)  # it was resized

        def to_device(host):
            if not isinstance(host, torch.Tensor):
                return host
            if id(host) in given:
                return given[id(host)][1]
            return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)

        return tree_map(to_device, result)


def _rewrap_numbers(op, args):
    """Torch hands Python a wrapped number as a plain one, and few ops take that back in a tensor's place."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return args
    like = next((value for value in args if isinstance(value, torch.Tensor)), 0)
    return [
        torch.tensor(value, dtype=torch.result_type(like, value))
        if isinstance(value, int | float | complex) and isinstance(declared.type, torch.TensorType)
        else value
        for value, declared in zip(args, op._schema.arguments, strict=False)
    ]


def _waits(op, args):
    if op is aten.copy_.default:
        return not _on_device(args[0])
    if op.overloadpacket is aten.index:  # only a mask makes the shape depend on the data
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _SYNCING_TAGS.isdisjoint(op.tags)


def _with_own_generator(op, args, kwargs):
    # Ops such as `native_dropout` take no generator, so the CPU's is lent the device's state.
    with _generator_lock:
        saved = torch.default_generator.get_state()
        torch.default_generator.set_state(_generator.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            _generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(saved)
