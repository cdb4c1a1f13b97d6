"""Wraps the CUDA calls that the recorder makes on streams: finding them, waiting for them and delaying them."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from detaudit.features import CUDA
from detaudit.record import internals

CYCLES_PER_S = 2e9
_C: Any = torch._C
_cuda: Any = torch.cuda
# These are the priorities of the recorder's streams. Torch hands out streams in turn from one pool for each priority,
# and few programs take any from these two.
_MEMORY_PRIORITY = -1
_OWN_WORK_PRIORITY = -2


@dataclass(eq=False, slots=True)
class Stream:
    """The recorder's record of one CUDA stream. `real` is the `torch.cuda.Stream`."""

    # CUDA's handle cannot identify a stream, since the default streams of all devices share one.
    number: int
    device: torch.device
    real: Any
    # A stream may stand in for one that Python cannot reach, such as NCCL's. Calling `catch_up` while the stand-in is
    # current makes it wait for the work of the real one.
    catch_up: Callable[[], object] | None = None
    is_default: bool = False


class Backend:
    """Finds the `Stream` for each of CUDA's streams, and queues the recorder's waits and delays on them."""

    def __init__(self) -> None:
        # The key is the device's index and CUDA's handle.
        self._streams: dict[tuple[int, int], Stream] = {}
        self._numbers = itertools.count()
        # The method is saved before `WaitCalls` wraps it.
        self._query_event = _cuda.Event.query

    def current(self, device: torch.device | None = None) -> Stream:
        index = device.index if device is not None else None
        if index is None:
            index = _cuda.current_device()
        handle = _C._cuda_getCurrentRawStream(index)
        return self._streams.get((index, handle)) or self._find_or_add(index, _cuda.current_stream(index))

    def default(self, device: torch.device) -> Stream:
        key = device.index, 0
        return self._streams.get(key) or self._find_or_add(device.index, _cuda.default_stream(device))

    def of(self, given: Any) -> Stream | None:
        """Return the `Stream` for a `torch.cuda.Stream` or `torch.Stream`, or None if it is not one of CUDA's."""
        if not isinstance(given, _cuda.Stream):
            if not isinstance(given, torch.Stream) or given.device.type != "cuda":
                return None
            given = _cuda.Stream(
                stream_id=given.stream_id, device_index=given.device_index, device_type=given.device_type
            )
        return self._find_or_add(given.device.index, given)

    def _find_or_add(self, index: int, real: Any) -> Stream:
        key = index, real.cuda_stream
        if key not in self._streams:
            stream = Stream(next(self._numbers), torch.device("cuda", index), real, is_default=not real.cuda_stream)
            # Another thread may have added the stream meanwhile.
            self._streams.setdefault(key, stream)
        return self._streams[key]

    def streams_of(self, index: int) -> list[Stream]:
        """Return the streams that have been seen so far on a device."""
        return [stream for stream in list(self._streams.values()) if stream.device.index == index]

    def new_stream(self, device: torch.device) -> Stream:
        """Return a stream for the recorder's own work."""
        return self._find_or_add(device.index, _cuda.Stream(device, priority=_OWN_WORK_PRIORITY))

    def on(self, stream: Stream) -> AbstractContextManager[object]:
        """Return a context manager that makes the stream the current one."""
        manager: AbstractContextManager[object] = _cuda.stream(stream.real)
        return manager

    def wait(self, stream: Stream, waiter: Stream | None) -> None:
        """Make `waiter`, or the host if that is None, wait for all that is queued on `stream`."""
        if catch_up := stream.catch_up:
            stream.catch_up = None
            with self.on(stream):
                catch_up()
        if waiter is None:
            with internals.syncs_allowed():
                stream.real.synchronize()
        elif waiter is not stream:
            waiter.real.wait_stream(stream.real)

    def is_capturing(self, stream: Stream) -> bool:
        with self.on(stream):
            return internals.capturing()

    def delay(self, stream: Stream, seconds: float) -> Callable[[], bool]:
        """Keep the stream busy for about `seconds`. Return a function that tells whether the delay is over."""
        with self.on(stream):
            _cuda._sleep(int(seconds * CYCLES_PER_S))
            if internals.capturing():
                return lambda: False
        return partial(self._query_event, stream.real.record_event())

    def persistent_tensors(self, like: list[torch.Tensor]) -> list[torch.Tensor]:
        """During a capture, allocate tensors that a replay does not write over.

        A graph reuses the memory of its temporaries, but only within one stream. So these are allocated on another.
        """
        current = self.current().real
        side_stream = _cuda.Stream(priority=_MEMORY_PRIORITY)
        side_stream.wait_stream(current)
        with _cuda.stream(side_stream):
            tensors = [torch.empty_like(tensor) for tensor in like]
        current.wait_stream(side_stream)
        return tensors


def when_started(undo: ExitStack, action: Callable[[Backend], None]) -> None:
    """Call `action` when the program first uses CUDA, or now if it already has."""
    # Torch keeps a lazy call until CUDA starts, even if the run is over by then. Emptying this list cancels it.
    waiting = [action]
    undo.callback(waiting.clear)

    def start() -> None:
        if waiting:
            waiting.pop()(Backend())

    if internals.IS_CUDA_BUILD and not CUDA.missing():
        _cuda._lazy_call(start)
