"""Starts the ranks of an audited program, and plants faults in their backend."""

import contextlib
import datetime
import functools
import os
import tempfile

import planted
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

# For each reduction, the position of the argument that it sends.
REDUCTIONS = {"allreduce_": 0, "allreduce_coalesced_": 0, "_reduce_scatter_base_": 1}
_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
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


def launch(main, device="cpu", start_method="fork"):
    """Run `main(rank)` on each rank of a group for "cpu" or "cuda". To fork, the program must not have started CUDA."""
    size = count(device)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_join, [main, device, size, folder], size, start_method=start_method)


def _join(rank, main, device, size, folder):
    if device == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        torch.cuda.set_device(rank)
    torch.set_num_threads(1)
    dist.init_process_group(_BACKENDS[device], f"file://{folder}/store", datetime.timedelta(seconds=60), size, rank)
    torch.manual_seed(rank)
    main(rank)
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
                values = tensor.detach()
                values.copy_(planted.jittered(values))
    # Calling the kernel itself would keep the GIL, for which gloo's threads wait while they hold its lock.
    return op.redispatch(keys.remove(_KEY), *args)
