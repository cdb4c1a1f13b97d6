"""Starts the ranks of an audited program, and plants faults in their backend."""

import contextlib
import datetime
import functools
import os
import sys
import tempfile

import accelerator
import planted
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from accelerator import collectives

# For each reduction, the position of the argument that it sends.
REDUCTIONS = {"allreduce_": 0, "allreduce_coalesced_": 0, "_reduce_scatter_base_": 1}
_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "toy": collectives.BACKEND}
_KEY = torch._C.DispatchKey.BackendSelect  # below the recorder, and above every device
_uneven = []
for owner, name, older in (
    (dist, "all_gather_single", "all_gather_into_tensor"),
    (dist, "reduce_scatter_single", "reduce_scatter_tensor"),
    (functional, "all_gather_single", "all_gather_tensor"),
):
    vars(owner).setdefault(name, vars(owner).get(older))


def count(device):
    """NCCL needs a GPU for each rank."""
    return min(2, torch.cuda.device_count()) if device == "cuda" else 2


def launch(main, device="cpu", late=True):
    """Run `main(rank)` on each rank of a group for "cpu", "cuda" or "toy", whose work may land `late`."""
    size, how = count(device), "spawn" if device == "cuda" else "fork"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_join, [main, device, late, size, folder], nprocs=size, start_method=how)


def _join(rank, main, device, late, size, folder):
    if device == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        torch.cuda.set_device(rank)
    elif device == "toy":
        accelerator.install(late=late)
        for name, module in list(sys.modules.items()):  # from torch 2.16, FSDP would ask for a real stream's number
            if name.startswith("torch.distributed.fsdp") and hasattr(module, "record_grad_output_stream"):
                module.record_grad_output_stream = lambda buffer, stream: None
        collectives.register()
    torch.set_num_threads(1)
    dist.init_process_group(_BACKENDS[device], f"file://{folder}/store", datetime.timedelta(seconds=60), size, rank)
    torch.manual_seed(rank)
    main(rank)
    getattr(torch, device).synchronize()  # first, since the accelerator's calls and the barrier share gloo's order
    dist.barrier()
    dist.destroy_process_group()


@contextlib.contextmanager
def uneven(active=True):
    """Have each reduction that starts meanwhile round anew, as if it added in another order.

    The backend's own work and handle are kept, so it stays as asynchronous as it was.
    """
    _library()
    _uneven.append(active)
    try:
        yield
    finally:
        _uneven.pop()


@functools.cache
def _library():
    library = torch.library.Library("c10d", "IMPL")
    for name, position in REDUCTIONS.items():
        kernel = functools.partial(_reduce, getattr(torch.ops.c10d, name).default, position)
        library.impl(name, kernel, _KEY.name, with_keyset=True)
    return library


def _reduce(op, position, keys, *args):
    sent = args[position]
    if _uneven and _uneven[-1]:
        for tensor in sent if isinstance(sent, list) else [sent]:
            if tensor.is_floating_point():
                _jitter(tensor.detach())
    # Calling the kernel itself would keep the GIL, for which gloo's threads wait while they hold its lock.
    return op.redispatch(keys.remove(_KEY), *args)


def _jitter(tensor):
    if tensor.device.type == "toy":  # a copy from the host would wait, or break a capture
        accelerator.launch(_jitter, tensor)
    else:
        tensor.copy_(planted.jittered(tensor))
