"""The recorder's one way to streams and graphs: `torch.cuda`, or the module of another backend with its names."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from detaudit.features import CUDA
from detaudit.record import internals
from detaudit.record.device.order import Order
from detaudit.record.patching import is_own_call, wrap

CYCLES_PER_S = 2e9
_C: Any = torch._C
# What `torch.cuda._gpu_trace` reports, and what takes its arguments.
_REPORTS: dict[str, Callable[..., None]] = {
    "EventRecord": Order.record,
    "EventDeletion": Order.forget,
    "EventWait": Order.wait_for_event,
    "EventSynchronization": Order.wait_for_event,
    "StreamSynchronization": Order.wait_for_stream,
    "DeviceSynchronization": Order.wait_for_all,
}


class Stream(NamedTuple):
    handle: int  # the default streams of all devices have the same
    device: torch.device
    real: Any


class Backend:
    def __init__(self, name: str, module: Any) -> None:
        self.name, self.module = name, module
        self._raw = getattr(_C, f"_{name}_getCurrentRawStream", None)
        self._streams: dict[tuple[int, int], Stream] = {}
        self._has_happened = module.Event.query  # before it is wrapped

    def current(self, device: torch.device | None = None) -> Stream:
        index = self.module.current_device() if device is None or device.index is None else device.index
        handle = self._raw(index) if self._raw else self.module.current_stream(index).cuda_stream
        stream = self._streams.get((index, handle))
        if stream is None:
            real = self.module.current_stream(index)
            stream = self._streams.setdefault((index, handle), Stream(handle, torch.device(self.name, index), real))
        return stream

    def with_handle(self, handle: int, device: torch.device) -> Stream:
        """A stream that was made in C++."""
        if (key := (device.index, handle)) not in self._streams:
            self._streams.setdefault(key, Stream(handle, device, self.module.ExternalStream(handle, device)))
        return self._streams[key]

    def on(self, stream: Stream) -> AbstractContextManager[object]:
        manager: AbstractContextManager[object] = self.module.stream(stream.real)
        return manager

    def wait(self, stream: Stream, waiter: Stream | None) -> None:
        """Have another stream, or else the host, wait for all that is queued on `stream`."""
        if waiter is None:
            stream.real.synchronize()
        elif waiter is not stream:
            waiter.real.wait_stream(stream.real)

    def is_capturing(self, stream: Stream) -> bool:
        with self.on(stream):
            return internals.capturing()

    def delay(self, stream: Stream, seconds: float) -> Callable[[], bool]:
        """Keep the stream busy. Returns a test of whether that is over."""
        with self.on(stream):
            self.module._sleep(int(seconds * CYCLES_PER_S))
            if internals.capturing():
                return lambda: False
        return partial(self._has_happened, stream.real.record_event())

    def lasting(self, like: list[torch.Tensor]) -> list[torch.Tensor]:
        """During a capture, allocate tensors that a replay does not write over.

        A graph reuses the memory of its temporaries, but only within one stream.
        """
        current = self.current().real
        aside = self.module.Stream(priority=-1)  # from a pool of which few programs take any
        aside.wait_stream(current)
        with self.module.stream(aside):
            tensors = list(map(torch.empty_like, like))
        current.wait_stream(aside)
        return tensors

    def listen(self, undo: ExitStack, name: str, callback: Callable[..., None]) -> None:
        trace = importlib.import_module("torch.cuda._gpu_trace") if self.name == "cuda" else self.module._gpu_trace
        callbacks = getattr(trace, f"{name}Callbacks").callback_list
        callbacks.append(callback)
        undo.callback(callbacks.remove, callback)

    def report_waits(self, undo: ExitStack, meant: Order, actual: Order) -> None:
        """Tell `actual` of every wait, and `meant` of those that are the program's."""
        if self.name == "cuda":
            _C._activate_gpu_trace()
        for name, tell in _REPORTS.items():
            self.listen(undo, name, partial(_report, tell, meant, actual))
        wrap(undo, self.module.Event, "query", partial(_poll, Order.wait_for_event, (meant, actual), "cuda_event"))
        wrap(undo, self.module.Stream, "query", partial(_poll, Order.wait_for_stream, (meant, actual), "cuda_stream"))


def _report(tell: Callable[..., None], meant: Order, actual: Order, *handles: int) -> None:
    if not is_own_call(sys._getframe().f_back):
        tell(meant, *handles)
    tell(actual, *handles)


def _poll(
    tell: Callable[..., None], orders: tuple[Order, ...], handle: str, original: Callable[..., bool], asked: Any, /
) -> bool:
    """Take the answer that work is done for a wait, which torch does not."""
    if done := original(asked):
        for order in orders:
            tell(order, getattr(asked, handle))
    return done


def when_started(undo: ExitStack, action: Callable[[Backend], None]) -> None:
    """Call `action` once the program starts to use an accelerator, which it may have done already."""
    waiting = [action]  # torch keeps a call until then, even if the run is over
    undo.callback(waiting.clear)

    def follow(name: str) -> None:
        module = getattr(torch, name, None)
        if name == "cuda" or hasattr(module, "_gpu_trace"):
            internals.add_accelerator(module)
            module._lazy_call(lambda: waiting and waiting.pop()(Backend(name, module)))  # type: ignore[union-attr]

    def register(original: Callable[..., None], name: str, module: object, /) -> None:
        original(name, module)
        follow(name)

    wrap(undo, torch, "_register_device_module", register)
    follow(_C._get_privateuse1_backend_name())
    if torch.backends.cuda.is_built() and not CUDA.missing():
        follow("cuda")
