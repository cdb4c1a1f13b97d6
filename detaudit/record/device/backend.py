"""The recorder's one way to streams and graphs: `torch.cuda`, or the module of another backend with its names."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from detaudit.features import CUDA
from detaudit.record import internals
from detaudit.record.patching import wrap

CYCLES_PER_S = 2e9
_C: Any = torch._C
# Torch hands out streams in turn from one pool for each priority. Few programs take any from these.
_FOR_MEMORY = -1
_FOR_OWN_WORK = -2


@dataclass(eq=False, slots=True)
class Stream:
    number: int  # CUDA's handle would not do, since the default streams of all devices share one
    device: torch.device
    real: Any
    # This stream may stand for one that Python cannot reach. Calling this on it then puts it behind that one's work.
    catch_up: Callable[[], object] | None = None

    @property
    def is_default(self) -> bool:
        return not self.real.cuda_stream


class Backend:
    def __init__(self, name: str, module: Any) -> None:
        self.name, self.module = name, module
        self._raw = getattr(_C, f"_{name}_getCurrentRawStream", None)
        self._streams: dict[tuple[int, int], Stream] = {}  # by device and handle
        self._numbers = itertools.count()
        self._has_happened = module.Event.query  # before it is wrapped

    def current(self, device: torch.device | None = None) -> Stream:
        index = self.module.current_device() if device is None or device.index is None else device.index
        handle = self._raw(index) if self._raw else self.module.current_stream(index).cuda_stream
        return self._streams.get((index, handle)) or self._known_as(index, self.module.current_stream(index))

    def default(self, device: torch.device) -> Stream:
        key = device.index, 0
        return self._streams.get(key) or self._known_as(device.index, self.module.default_stream(device))

    def of(self, given: Any) -> Stream | None:
        """The stream behind one of the program's, which may be a `torch.Stream`. None if it is another backend's."""
        if not isinstance(given, self.module.Stream):
            if not isinstance(given, torch.Stream) or given.device.type != self.name:
                return None
            given = self.module.Stream(
                stream_id=given.stream_id, device_index=given.device_index, device_type=given.device_type
            )
        return self._known_as(given.device.index, given)

    def _known_as(self, index: int, real: Any) -> Stream:
        key = index, real.cuda_stream
        if key not in self._streams:
            self._streams.setdefault(key, Stream(next(self._numbers), torch.device(self.name, index), real))
        return self._streams[key]

    def streams_of(self, index: int) -> list[Stream]:
        """All that have been met on a device."""
        return [stream for stream in list(self._streams.values()) if stream.device.index == index]

    def new_stream(self, device: torch.device) -> Stream:
        """A stream for the recorder's own use."""
        return self._known_as(device.index, self.module.Stream(device, priority=_FOR_OWN_WORK))

    def on(self, stream: Stream) -> AbstractContextManager[object]:
        manager: AbstractContextManager[object] = self.module.stream(stream.real)
        return manager

    def wait(self, stream: Stream, waiter: Stream | None) -> None:
        """Have another stream, or else the host, wait for all that is queued on `stream`."""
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
        aside = self.module.Stream(priority=_FOR_MEMORY)
        aside.wait_stream(current)
        with self.module.stream(aside):
            tensors = list(map(torch.empty_like, like))
        current.wait_stream(aside)
        return tensors


def when_started(undo: ExitStack, action: Callable[[Backend], None]) -> None:
    """Call `action` once the program starts to use an accelerator, which it may have done already."""
    waiting = [action]  # torch keeps a call until then, even if the run is over
    undo.callback(waiting.clear)

    def follow(name: str) -> None:
        module = getattr(torch, name, None)
        if hasattr(module, "CUDAGraph"):
            internals.add_accelerator(module)
            module._lazy_call(lambda: waiting and waiting.pop()(Backend(name, module)))  # type: ignore[union-attr]

    def register(original: Callable[..., None], name: str, module: object, /) -> None:
        original(name, module)
        follow(name)

    wrap(undo, torch, "_register_device_module", register)
    follow(_C._get_privateuse1_backend_name())
    if torch.backends.cuda.is_built() and not CUDA.missing():
        follow("cuda")
