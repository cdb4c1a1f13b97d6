"""Learns of the waits that are called from Python, on streams, events and devices.

Torch can report every wait itself, through `torch.cuda._gpu_trace`. That trace also calls Python whenever memory is
freed, which loses an exception that is on its way and can deadlock, and it cannot be switched off. So it is not used.
The waits that torch makes in C++ are worked out instead: in `implied_waits.py` for ops, in `engine.py` for backward
passes, and in `collectives/waits.py`.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from detaudit.record.device.backend import Backend, Stream
from detaudit.record.device.streams import StreamPosition, Streams
from detaudit.record.patching import is_own_call, wrap


class WaitCalls:
    """Wraps torch's methods that wait, and reports each wait to `Streams`.

    A wait of the host's is reported before it is made, while any delay that it will end is still running.
    """

    def __init__(self, streams: Streams, backend: Backend) -> None:
        self._streams = streams
        self._backend = backend
        # This is the work that each event marks. The key is CUDA's handle, which is reused once its event is gone.
        self._events: dict[int, StreamPosition] = {}

    def install(self, undo: ExitStack) -> None:
        for event_class in (torch.cuda.Event, torch.Event):
            wrap(undo, event_class, "record", self._record)
            wrap(undo, event_class, "wait", self._wait)
            wrap(undo, event_class, "synchronize", self._synchronize)
            wrap(undo, event_class, "query", self._query)
        for stream_class in (torch.cuda.Stream, torch.Stream):
            wrap(undo, stream_class, "synchronize", self._synchronize)
            wrap(undo, stream_class, "query", self._query)
        # The methods of these names in `torch.cuda.Stream` need no wrapper, since they call those of events.
        wrap(undo, torch.Stream, "record_event", self._record_event)
        wrap(undo, torch.Stream, "wait_event", self._wait_event)
        wrap(undo, torch.Stream, "wait_stream", self._wait_stream)
        # The private functions are wrapped, since a program may have imported the public ones by name.
        wrap(undo, torch._C, "_cuda_synchronize", self._synchronize_device)
        wrap(undo, torch._C, "_accelerator_synchronizeDevice", self._synchronize_device)

    def _record(self, original: Callable[..., None], event: Any, /, *args: Any, **kwargs: Any) -> None:
        original(event, *args, **kwargs)
        self._note_event(event, self._stream_for(event, *args, **kwargs))

    def _record_event(self, original: Callable[..., Any], stream: Any, /, *args: Any, **kwargs: Any) -> Any:
        event = original(stream, *args, **kwargs)
        self._note_event(event, self._backend.of(stream))
        return event

    def _wait(self, original: Callable[..., None], event: Any, /, *args: Any, **kwargs: Any) -> None:
        original(event, *args, **kwargs)
        self._note_wait(event, self._stream_for(event, *args, **kwargs))

    def _wait_event(self, original: Callable[..., None], stream: Any, event: Any, /) -> None:
        original(stream, event)
        self._note_wait(event, self._backend.of(stream))

    def _wait_stream(self, original: Callable[..., None], stream: Any, other: Any, /) -> None:
        original(stream, other)
        self._note_wait(other, self._backend.of(stream))

    def _synchronize(self, original: Callable[..., None], awaited: Any, /) -> None:
        if position := self._position_of(awaited):
            self._streams.waits_for(position, None, own=_is_own())
        original(awaited)

    def _query(self, original: Callable[..., bool], asked: Any, /) -> bool:
        """Count a `query()` that says the work is done as a wait of the host's."""
        position = self._position_of(asked)
        done = original(asked)
        if done and position:
            self._streams.waits_for(position, None, own=_is_own())
        return done

    def _synchronize_device(self, original: Callable[..., None], /, *device: Any) -> None:
        if self._streams.backend:
            is_index_given = len(device) > 0 and isinstance(device[0], int)
            index = device[0] if is_index_given else torch.cuda.current_device()
            for stream in self._backend.streams_of(index):
                self._streams.follows(stream, None, own=_is_own())
        original(*device)

    def _stream_for(self, event: Any, stream: Any = None) -> Stream | None:
        """Return the stream that an event's `record` or `wait` acts on."""
        if stream is not None:
            return self._backend.of(stream)
        if isinstance(event, torch.Event) and getattr(event.device, "type", None) != "cuda":
            return None
        # A forked child has no backend, and may not touch the device.
        if self._streams.backend is None:
            return None
        return self._backend.current()

    def _note_event(self, event: Any, stream: Stream | None) -> None:
        if stream:
            self._events[_handle(event)] = self._streams.position(stream)

    def _note_wait(self, awaited: Any, waiter: Stream | None) -> None:
        if waiter is None:
            return
        if position := self._position_of(awaited):
            self._streams.waits_for(position, waiter, own=_is_own())

    def _position_of(self, awaited: Any) -> StreamPosition | None:
        """Return the work that a wait for this stream or event covers."""
        if isinstance(awaited, torch.cuda.Event | torch.Event):
            return self._events.get(_handle(awaited))
        stream = self._backend.of(awaited)
        return self._streams.position(stream) if stream else None


def _handle(event: Any) -> int:
    """Return CUDA's handle of an event, which is zero until the event is recorded."""
    handle: int = event.cuda_event if hasattr(event, "cuda_event") else event.event_id
    return handle


def _is_own() -> bool:
    """Return whether the recorder, and not the program, called the wrapped method."""
    frame = sys._getframe()
    while frame.f_code.co_filename == __file__ and frame.f_back:
        frame = frame.f_back
    # The next frame is the wrapper that `wrap` made, so it is skipped too.
    return is_own_call(frame.f_back)
