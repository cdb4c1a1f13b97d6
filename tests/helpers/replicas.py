"""`DataParallel` without a GPU. Torch's own code splits the work, copies the model and runs the threads.

Only what needs a GPU is replaced: the three Functions that copy between devices, and the choice of device and stream.
"""

import sys
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import nn

CPU = torch.device("cpu")


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx, devices, *tensors):
        ctx.count = len(tensors)
        return tuple(tensor.clone() for _ in devices for tensor in tensors)

    @staticmethod
    def backward(ctx, *gradients):
        return None, *(sum(gradients[first :: ctx.count]) for first in range(ctx.count))


class _Torch:
    """What `parallel_apply` sees of torch."""

    accelerator = SimpleNamespace(
        is_available=lambda: True,
        current_accelerator=lambda: CPU,
        current_stream=lambda device: nullcontext(),
        device_index=lambda device: nullcontext(),
    )

    # What an older torch uses instead.
    cuda = SimpleNamespace(**dict.fromkeys(("current_stream", "device", "stream"), nullcontext), Stream=object)

    def __getattr__(self, name):
        return getattr(torch, name)


def on_cpu():
    """Make the replacements, and return a context that takes them back."""
    undo = ExitStack()
    for module, name, value in (
        ("parallel_apply", "torch", _Torch()),
        ("_functions", "Broadcast", _Broadcast),
        (
            "comm",
            "broadcast_coalesced",
            lambda tensors, devices: [[t.detach().clone() for t in tensors] for _ in devices],
        ),
        ("scatter_gather", "Scatter", SimpleNamespace(apply=lambda devices, _, dim, x: x.chunk(len(devices), dim))),
        ("scatter_gather", "Gather", SimpleNamespace(apply=lambda device, dim, *parts: torch.cat(parts, dim))),
    ):
        undo.enter_context(patch.object(sys.modules[f"torch.nn.parallel.{module}"], name, value))
    return undo


def parallel(model, device):
    """`model` as two replicas on one device."""
    if str(device) == "cuda":
        return nn.DataParallel(model.cuda(), device_ids=[0, 0])
    with patch.object(sys.modules[nn.DataParallel.__module__], "_get_available_device_type", lambda: None):
        wrapped = nn.DataParallel(model)
    wrapped.device_ids, wrapped.output_device, wrapped.dim = [0, 0], 0, 0
    wrapped.src_device_obj = torch.device(device)
    return wrapped
