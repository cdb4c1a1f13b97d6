"""An asynchronous accelerator written in Python, to test device code without a GPU.

    import accelerator

    device = accelerator.install(late=True)  # toy:0
    with torch.toy.stream(torch.toy.Stream()):
        y = model.to(device)(x.to(device))  # queued; it lands once something waits for it
    accelerator.counts.syncs  # how often the host has waited so far

`torch.toy` has the names of `torch.cuda` for streams, events and graphs, so one program runs on both.

Use it in a subprocess only: a backend cannot be removed, and a process that has started autograd's device threads
cannot fork safely. Install it before the first backward pass, when autograd counts the devices.

Its tensors are plain `torch.Tensor`s whose storage is host memory under another device's name. Ops run the CPU
kernels below every dispatch mode, backward runs on a real device thread, and the device has its own generator.

Unlike on CUDA, backward runs on the stream that called it, freed memory is never reused while work on it is queued,
and only `Tensor.pin_memory` and non-blocking copies pin memory. It lacks `torch.Generator(device)`, autocast and RNNs.
"""

import functools
import os
import sys
import types

import torch

from accelerator import graphs, kernels, queues
from accelerator.kernels import launch
from accelerator.queues import NAME, counts

__all__ = ["counts", "install", "launch"]


def install(*, late=False, hash_kernel=True):
    """Register the backend, if that is still to do, and return its device.

    Work lands as soon as it can, or if `late` only when something waits for it. With `hash_kernel`, the recorder's
    hash is one launch that no dispatcher sees, as on CUDA.
    """
    queues.land_late(late)
    if not hasattr(torch, NAME):
        torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, _module())
        kernels.register()
        os.register_at_fork(after_in_child=queues.forked)
        if hash_kernel and (plain := sys.modules.get("detaudit.record.values.hashing.plain")):
            plain.add_hash = functools.partial(_add_hash, plain.add_hash)
    return torch.device(NAME, 0)


def _add_hash(original, tensor, total):
    return original(tensor, total) if tensor.is_cpu else launch(original, tensor, total)


def _module():
    """What torch and the tests expect to find at `torch.toy`."""
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: not queues.in_bad_fork(),
        _is_in_bad_fork=queues.in_bad_fork,
        _lazy_call=lambda function: function(),
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=kernels.generator.manual_seed,
        manual_seed_all=kernels.generator.manual_seed,
        get_rng_state=kernels.get_rng_state,
        set_rng_state=lambda state, device=None: kernels.generator.set_state(state),
        Stream=queues.Stream,
        ExternalStream=queues.external_stream,
        Event=queues.Event,
        current_stream=queues.current_stream,
        default_stream=queues.default_stream,
        set_stream=queues.set_stream,
        stream=queues.on_stream,
        synchronize=queues.synchronize,
        _sleep=queues.sleep,
        _gpu_trace=queues.trace,
        is_current_stream_capturing=lambda: queues.current_stream().graph is not None,
        CUDAGraph=graphs.Graph,
        graph=graphs.capture,
    )
    return module
