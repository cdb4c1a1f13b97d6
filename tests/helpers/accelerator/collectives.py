"""Collectives on the accelerator, queued as torch's source says that NCCL's are. gloo moves the data when they land.

One that is asked to be asynchronous runs on its group's own stream, behind the current one, and `wait` has the current
stream wait for it. Any other runs on the current stream and has no handle. Those of one group run in order, by waits
that are not reported.
"""

import contextlib
import functools
import warnings
from collections import defaultdict

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from accelerator import kernels, queues

BACKEND = f"cpu:gloo,{queues.NAME}:gloo"
_OPS = (
    "allreduce_", "allreduce_coalesced_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_",
    "allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_",
)  # fmt: skip
_streams = defaultdict(queues.Stream)  # by the group's name
_latest = {}
_works = []  # torch keeps only the C++ half of a handle alive


class Work(dist.Work):
    def __init__(self, outputs):
        super().__init__()
        self.outputs, self.end = outputs, queues.current_stream().record_event()
        _works.append(self)

    def wait(self, timeout=None):
        self.end.wait()
        return True

    def is_completed(self):
        return queues.poll(self.end, self.end.mark)  # in C++, so not through `Event.query`

    def get_future(self):
        return _Future(self.end, self.outputs)


class _Future(torch.futures.Future):
    """It is complete at once, and whoever uses it has a stream wait."""

    def __init__(self, end, value):
        super().__init__()
        self.end = end
        self.set_result(value)
        if torch._C._current_graph_task_id() != -1:  # as DDP's wait in C++ does, when backward ends
            torch.autograd.Variable._execution_engine.queue_callback(end.wait)

    def then(self, callback):
        with _on(queues.Stream()) as stream:
            self.end.wait()
            value = super().then(callback).wait()
            return _Future(stream.record_event(), value)

    def wait(self):
        self.end.wait()
        return super().wait()


@functools.cache
def register():
    library = torch.library.Library("c10d", "IMPL")
    for name in _OPS:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it replaces a kernel
            library.impl(name, functools.partial(_launch, getattr(torch.ops.c10d, name).default), "PrivateUse1")
    return library


def _launch(op, *args):
    named = {argument.name: argument.default_value for argument in op._schema.arguments}
    named |= zip(named, args, strict=False)
    group = dist.ProcessGroup.unbox(named["process_group"]).group_name
    with kernels.below_modes():
        on_host = tree_map(kernels.to_host, args)
    stream = queues.current_stream()
    if named["async_op"]:
        _streams[group].wait_stream(stream)
        stream = _streams[group]
    with _on(stream):
        if group in _latest and not stream.graph:
            stream.put(_latest[group])
        kernels.queue(lambda: _move(op, on_host))
        _latest[group] = stream.mark()
        outputs = args[0] if isinstance(args[0], list) else [args[0]]
        work = dist.Work.boxed(Work(outputs) if named["async_op"] else None)
    return (args[0], work) if len(op._schema.returns) == 2 else work


@contextlib.contextmanager
def _on(stream):
    """Change the stream as C++ does, past `torch.toy.set_stream`."""
    before = queues.current_stream()
    queues.set_stream(stream)
    try:
        yield stream
    finally:
        queues.set_stream(before)


def _move(op, args):
    result = op(*args)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
