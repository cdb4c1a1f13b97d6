"""The accelerator's ops and memory. An op returns its outputs at once, and fills them when its work lands."""

import contextlib
import functools
import threading

import torch
from torch.utils._pytree import tree_leaves, tree_map

from accelerator import queues
from accelerator.queues import NAME

aten = torch.ops.aten
generator = torch.Generator()

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# Their CPU kernels touch only metadata, so they serve any device.
_METADATA_OPS = {
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
    "set_.source_Storage_storage_offset", "set_.source_Storage", "set_.source_Tensor",
}  # fmt: skip
# These have one kernel for all devices, which would look for parts that this one lacks.
_GENERIC_OPS = {"convolution", "convolution_backward", "copy_", "_to_copy", "record_stream"}
_SYNCING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ALLOCATING_OPS = {aten.empty, aten.empty_strided, aten.resize_, aten.set_}
_generator_lock = threading.RLock()
_libraries = []  # registrations last as long as these objects


def register():
    fallback, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([fallback, kernels])
    fallback.fallback(_run, "PrivateUse1")
    # The fallback alone would do, but torch cannot find it while a dispatch mode is switched off by its key.
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in _GENERIC_OPS | {name.removeprefix("aten::") for name in on_cpu if name.startswith("aten::")}:
        kernels.impl(name, functools.partial(_kernel, name), "PrivateUse1")
    _allocate_storages()
    torch.Tensor.pin_memory = lambda self, device=None: self if _is_pinned(self) else _pinned(self.clone())
    torch.Tensor.is_pinned = lambda self, device=None: _is_pinned(self)
    torch.Tensor.record_stream = lambda self, stream: None


def get_rng_state(device=None):
    if queues.current_stream().graph:
        queues.refuse_in_capture()
    return generator.get_state()


def launch(function, *tensors):
    """Queue a kernel that no dispatcher sees, as an extension does. It gets the tensors' memory as CPU tensors."""
    with below_modes():
        on_host = [to_host(tensor) for tensor in tensors]
    queue(lambda: function(*on_host))


def _kernel(name, /, *args, **kwargs):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(aten, packet), overload or "default")
    if name in _METADATA_OPS:
        return op.redispatch(_CPU_KEYS, *args, **kwargs)
    with below_modes():
        return {"copy_": _copy, "_to_copy": _to_copy}.get(name, functools.partial(_run, op))(*args, **kwargs)


def _allocate_storages():
    """A Python backend has no allocator, so `deepcopy` and `torch.load` would crash on asking it for a storage."""
    clone, to, resize = torch.UntypedStorage.clone, torch.UntypedStorage.to, torch.UntypedStorage.resize_

    def renew(storage, size):
        """Give it other memory, without its contents. That serves FSDP, which only frees and allocates."""
        with below_modes():
            other = _on_the_device(torch.zeros(size, dtype=torch.uint8)).untyped_storage()
        storage._swap_data_ptr_(other)
        storage.host = other.host
        return storage

    def copy(storage):
        return torch.empty(storage.nbytes(), dtype=torch.uint8, device=NAME).untyped_storage().copy_(storage)

    torch.UntypedStorage.clone = lambda self: copy(self) if self.device.type == NAME else clone(self)
    torch.UntypedStorage.resize_ = lambda self, size: (renew if self.device.type == NAME else resize)(self, size)
    torch.UntypedStorage.to = lambda self, *, device, non_blocking=False: (
        copy(self) if torch.device(device).type == NAME else to(self, device=device, non_blocking=non_blocking)
    )


def _on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def to_host(value):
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


def _pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _is_pinned(tensor):
    return tensor.layout is torch.strided and hasattr(tensor.untyped_storage(), "pinned")


@contextlib.contextmanager
def below_modes():
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def queue(work, random=False):
    """Queue work on the current stream, or capture it. Its random numbers are settled each time that it is queued."""

    def launched():
        with below_modes():
            seed = _next_seed() if random else None

        def land():
            with below_modes(), _seeded(seed):
                work()

        return land

    stream = queues.current_stream()
    queues.counts.threads.add(threading.get_ident())
    stream.graph.launches.append(launched) if stream.graph else stream.put(launched())


def _to_copy(source, *, non_blocking=False, device=None, pin_memory=None, **options):
    options["memory_format"] = options.get("memory_format") or torch.preserve_format
    like = torch.empty_like(to_host(source), **options).zero_()
    if (device or source.device).type == NAME:
        return _copy(_on_the_device(like), source, non_blocking)
    return _copy(_pinned(like) if non_blocking else like, source, non_blocking)


def _copy(target, source, non_blocking=False):
    """Only pinned memory is read or written late. Any other is read at once, or waited for."""
    into, values = to_host(target), to_host(source)
    if source.is_cpu and not _is_pinned(source):
        values = values.clone()
    queue(lambda: into.copy_(values))
    if (target.is_cpu or source.is_cpu) and not non_blocking:
        queues.current_stream().synchronize()
    elif target.is_cpu and not _is_pinned(target):
        queues.host_waits(queues.current_stream().mark())  # CUDA does not report this wait either
    return target


def _on_the_device(host):
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _run(op, /, *args, **kwargs):
    queues.refuse_in_bad_fork()
    with below_modes():
        host_args, host_kwargs = tree_map(to_host, (args, kwargs))
        pairs = zip(tree_leaves((host_args, host_kwargs)), tree_leaves((args, kwargs)), strict=True)
        given = {id(host): (host, value) for host, value in pairs if isinstance(value, torch.Tensor)}
        host_args = _rewrap_numbers(op, host_args)
        random, stream = torch.Tag.nondeterministic_seeded in op.tags, queues.current_stream()
        if waits := _waits(op, args):
            stream.synchronize()
        if waits or op.overloadpacket in _ALLOCATING_OPS or stream.is_idle():
            queues.counts.threads.add(threading.get_ident())
            with _seeded(_next_seed() if random else None):
                result = op(*host_args, **host_kwargs)
            if op.overloadpacket in (aten.empty, aten.empty_strided) and not result.is_floating_point():
                result.zero_()  # a trial may take it for indices before the work that fills it has landed
        else:
            result = _run_later(op, host_args, host_kwargs, random)
        for host, value in given.values():
            if _on_device(value) and (host.shape, host.stride()) != (value.shape, value.stride()):
                _point_at(value, host)  # it was resized

        def to_device(host):
            if not isinstance(host, torch.Tensor):
                return host
            return given[id(host)][1] if id(host) in given else _on_the_device(host)

        return tree_map(to_device, result)


def _run_later(op, args, kwargs, random):
    """Queue an op, and return its outputs with zeros in them. A trial on copies tells their shapes."""
    originals = {}

    def copied(value):
        if not isinstance(value, torch.Tensor):
            return value
        originals[id(copy := value.clone())] = value
        return copy

    def output(value):
        if not isinstance(value, torch.Tensor):
            return value
        if (original := originals.get(id(value))) is None:
            return value.zero_()
        return original if original.shape == value.shape else original.resize_(value.shape)

    def work():
        for waiting, value in zip(tree_leaves(outputs), tree_leaves(op(*args, **kwargs)), strict=True):
            if isinstance(value, torch.Tensor) and value is not waiting:
                waiting.copy_(value)

    trial_args, trial_kwargs = tree_map(copied, (args, kwargs))
    with _seeded(0 if random else None):
        outputs = tree_map(output, op(*trial_args, **trial_kwargs))
    queue(work, random)
    return outputs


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
    if op.overloadpacket is aten.index:  # only a mask makes the shape depend on the data
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _SYNCING_TAGS.isdisjoint(op.tags)


def _next_seed():
    return int(torch.randint(2**31, (), generator=generator, device="cpu"))


@contextlib.contextmanager
def _seeded(seed):
    """Ops such as `native_dropout` take no generator, so the CPU's is borrowed."""
    if seed is None:
        yield
        return
    with _generator_lock:
        saved = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.default_generator.set_state(saved)
