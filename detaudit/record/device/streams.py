"""Follows the program's streams, so that the recorder reads a tensor only once its values are there.

The recorder adds work and waits of its own, and those must not hide a wait that the program lacks. So two orders are
kept. `program_order` has only the program's waits, and decides whether a wait is missing. `actual_order` has the
recorder's too, and decides whether the recorder must wait before it reads.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from detaudit.record import internals, tensor_parts
from detaudit.record.device.backend import Backend, Stream, when_started
from detaudit.record.device.capture import Capture
from detaudit.record.device.cross_stream import CrossStreamMemory
from detaudit.record.device.order import HOST, Order, Progress, now
from detaudit.record.device.shared_memory import SharedMemory
from detaudit.record.device.uses import Span, Uses, Work, span_of, spans_of
from detaudit.record.patching import is_own_call, pass_on, transparent, wrap


class StreamPosition(NamedTuple):
    """The work that was queued on a stream at one moment, as a CUDA event marks it, in each of the two orders."""

    program_order: Progress
    actual_order: Progress


class Streams:
    """The state of the program's streams, which the parts of the recorder share.

    While `tracks` is true, the memory that every op uses is added to `uses()`. Otherwise the recorder must assume that
    any stream may have written anything.
    """

    def __init__(self, tracks: bool) -> None:
        self.tracks = tracks
        self.has_captured = False
        # This is None until the program uses CUDA.
        self.backend: Backend | None = None
        self.on_start: list[Callable[[Backend], None]] = []
        self.program_order = Order()
        self.actual_order = Order()
        self.shared_memory = SharedMemory(self.program_order)
        # This is set once work may be out of order: there is a second stream, or a copy that does not block.
        self.may_race = False
        # This maps delayed work to the number of uses that race with it and are still to come.
        self.delayed: dict[Work, int] = {}
        # This is the recorded graph capture that is in progress, in any thread.
        self.capture: Capture | None = None
        # This counts the captures in progress, including those that are not recorded.
        self.captures = 0
        # Each backward pass in progress has a function here that reports the latest waits of autograd's engine.
        self.engine_reporters: list[Callable[[], None]] = []
        self._known: list[Stream] = []
        self._has_untracked_fills = False
        self._uses = Uses()
        self.cross_stream = CrossStreamMemory(self._uses)
        # These are the ids of the threads that are inside `suspended`.
        self._suspended_threads: set[int] = set()

    def install(self, undo: ExitStack) -> None:
        when_started(undo, lambda backend: self._start(undo, backend))

    def _start(self, undo: ExitStack, backend: Backend) -> None:
        self.backend = backend
        wrap(undo, torch.Stream, "__enter__", self._set_stream)
        wrap(undo, torch._C, "_cuda_setStream", self._set_stream)
        wrap(undo, torch._C, "_accelerator_setStream", self._set_stream)
        wrap(undo, torch.UntypedStorage, "resize_", self._resize)
        wrap(undo, torch.Tensor, "record_stream", self._record_stream)
        for action in self.on_start:
            action(backend)

    @transparent
    def _set_stream(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wrap a change of the current stream, to learn of both the old stream and the new one."""
        is_suspended = threading.get_ident() in self._suspended_threads
        if self.backend is None or is_suspended or is_own_call(sys._getframe(2)):
            return pass_on(original, args, kwargs)
        self.current()
        result = pass_on(original, args, kwargs)
        # The new stream may be on another device, whose default stream has had work that was not followed.
        device = self.backend.current().device
        self._add_stream(self.backend.default(device))
        self.current()
        return result

    @transparent
    def _resize(self, original: Callable[..., Any], storage: torch.UntypedStorage, /, *args: Any) -> Any:
        # The storage gets other memory, so its uses no longer apply. Sharded training does this at each step.
        self.uses().forget(storage._cdata)
        return pass_on(original, (storage, *args), {})

    @transparent
    def _record_stream(self, original: Callable[..., None], tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> None:
        pass_on(original, (tensor, *args), kwargs)
        if self.backend is None or not self.tracks or is_own_call(sys._getframe(2)):
            return
        # The stream is the only argument, and may be given by name.
        [given] = [*args, *kwargs.values()]
        with internals.plain_torch():
            real = tensor_parts.unwrap(tensor)
            stream = self.backend.of(given)
            if stream and span_of(real):
                self.cross_stream.record_stream(real, stream)

    def set_tracking(self, tracks: bool) -> None:
        """Start or stop tracking, between two steps.

        Neither mode knows of the work that was queued in the other, so that work is finished first.
        """
        if tracks != self.tracks:
            self.finish()
            self.tracks = tracks

    def forked(self) -> None:
        """Forget the parent's device, which a child may not touch."""
        internals.keep_for_good(dict(vars(self)))
        self.backend = None
        self.may_race = False
        self.delayed = {}
        self._known = []
        self.shared_memory.forked()
        # The table is replaced, since another thread may have held its lock at the fork.
        self._uses = Uses()
        self.cross_stream = CrossStreamMemory(self._uses)

    def finish(self) -> None:
        """Wait for all queued work, so that the trace can be completed."""
        self.program_order.before_host_waits()
        self.delayed.clear()
        if self.may_race and not self.captures:
            self._wait_for_all()

    def current(self, device: torch.device | None = None) -> Stream:
        """Return the device's current stream, and follow it from now on if it is new."""
        assert self.backend is not None
        if self.engine_reporters:
            self._learn_engine_waits()
        stream = self.backend.current(device)
        if stream not in self._known:
            self._add_stream(stream)
        return stream

    def _add_stream(self, stream: Stream) -> None:
        assert self.backend is not None
        if stream in self._known:
            return
        # The stream is added first, so that if two threads bring new streams, one of them sees the other's.
        self._known.append(stream)
        others = [other for other in self._known if other.device == stream.device and other is not stream]
        if others:
            self.may_race = True
        # The recorder's own work on the other streams has not been tracked so far, so the new one waits for it.
        may_have_own_work = self.tracks or self._has_untracked_fills
        if may_have_own_work and self.may_wait():
            for other in others:
                self.backend.wait(other, stream)

    def devices(self) -> set[torch.device]:
        return {stream.device for stream in list(self._known)}

    def has_second_stream(self) -> bool:
        """Return whether any one device has more than one known stream."""
        return len(self._known) > len(self.devices())

    def position(self, stream: Stream) -> StreamPosition:
        """Return all the work that is queued on the stream now."""
        if self.engine_reporters:
            self._learn_engine_waits()
        return StreamPosition(self.program_order.up_to_now(stream.number), self.actual_order.up_to_now(stream.number))

    def waits_for(self, position: StreamPosition, waiter: Stream | None, *, own: bool = False) -> None:
        """Note that `waiter`, or the host if that is None, waits for `position`.

        `own` says that the wait is the recorder's, so that it does not count as one of the program's.
        """
        number = waiter.number if waiter else HOST
        if not own:
            self.program_order.wait_for(position.program_order, number)
        self.actual_order.wait_for(position.actual_order, number)

    def follows(self, stream: Stream, waiter: Stream | None, *, own: bool = False) -> None:
        """Note that `waiter`, or the host if that is None, waits for all that is queued on `stream`."""
        self.waits_for(self.position(stream), waiter, own=own)

    def _learn_engine_waits(self) -> None:
        for report_waits in list(self.engine_reporters):
            report_waits()

    def capturing(self) -> Capture | None:
        """Return the recorded capture that work queued now would go into, if there is one."""
        if self.capture and internals.capturing():
            return self.capture
        return None

    def claim(self, tensor: torch.Tensor) -> None:
        """During a capture, postpone the events of a device tensor until the replays, though it is not hashed."""
        capture = self.capturing()
        if capture and not tensor.is_cpu:
            capture.claim(tensor)

    def may_wait(self) -> bool:
        """Return whether the recorder may wait for the device now. A wait would spoil a capture, or end a delay."""
        if self.captures or self.delayed or internals.capturing():
            return False
        return threading.get_ident() not in self._suspended_threads

    def may_read_values(self) -> bool:
        """Return whether the recorder may read tensors now. That takes a wait, which could hide a race."""
        return self.may_wait() and not self.may_race

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Keep the recorder from queueing or fetching anything in this thread for a while.

        Changes of stream are ignored meanwhile, so the code inside must have joined its streams again by the end.
        """
        self._suspended_threads.add(threading.get_ident())
        try:
            yield
        finally:
            self._suspended_threads.discard(threading.get_ident())

    def uses(self) -> Uses:
        """Return the table for the work that is queued now. A capture has a table of its own."""
        capture = self.capture
        if capture and internals.capturing():
            return capture.uses
        return self._uses

    def is_on_device(self, tensor: torch.Tensor) -> bool:
        return self.backend is not None and tensor.is_cuda

    def add_own(self, tensor: torch.Tensor, *, writes: bool) -> None:
        """Note that the recorder has queued work on the tensor. The program cannot know to wait for that."""
        if not (self.tracks and self.is_on_device(tensor)):
            return
        if span := span_of(tensor):
            work = Work(self.current(tensor.device), now())
            self.uses().add(work, span, writes, tensor)

    def clear_for_fill(self, tensor: torch.Tensor) -> bool:
        """Before the recorder fills a new allocation, wait for the other streams that may still use its memory.

        Return False if such a wait is needed and cannot be made now.
        """
        if not self.cross_stream.freed:
            return True
        if self.backend is None or not self.is_on_device(tensor):
            return True
        current = self.current(tensor.device)
        others = self.cross_stream.streams_using_freed(current)
        if others and not self.may_wait():
            return False
        for other in others:
            self.backend.wait(other, current)
        return True

    def add_fill(self, tensor: torch.Tensor) -> None:
        """Note that the recorder has filled an allocation, which the program may write on any stream without a wait."""
        if self.tracks:
            self.add_own(tensor, writes=True)
        elif self.backend and self.is_on_device(tensor):
            self._has_untracked_fills = True
            current = self.current(tensor.device)
            for other in self.waitable_streams(current):
                self.backend.wait(current, other)

    def unfinished_writes(self, span: Span, waiter: int) -> list[Work]:
        """Return the writes that `waiter` must wait for before the recorder reads `span` there.

        A write that the program has already raced with is left out, so that the recorder sees what the program saw.
        """
        writes = self.uses().clashing(span, writes=False)
        return [use.work for use in writes if waiter not in use.raced_by and not self.is_finished(use.work, waiter)]

    def is_finished(self, work: Work, waiter: int) -> bool:
        """Return whether `work` is done as far as `waiter` goes, so that the recorder may read what it wrote.

        For its own work, a thread does not trust another thread's wait. That wait may have come just before the launch,
        or may not be over yet.
        """
        is_of_this_thread = work.thread == threading.get_ident()
        return self.actual_order.is_done(work.stream.number, work.time, waiter, this_thread_only=is_of_this_thread)

    def is_delayed(self, stream: Stream) -> bool:
        return any(work.stream is stream for work in list(self.delayed))

    def delayed_copies(self, tensor: torch.Tensor) -> list[Work]:
        """Return the unfinished copies to a host tensor if any of them is behind a delay, and otherwise nothing."""
        if not (self.delayed and tensor.is_cpu):
            return []
        span = span_of(tensor)
        if span is None:
            return []
        copies = self.unfinished_writes(span, HOST)
        if any(self.is_delayed(work.stream) for work in copies):
            return copies
        return []

    @contextmanager
    def looking(self, tensors: Sequence[torch.Tensor | None]) -> Iterator[None]:
        """Let the recorder read these tensors: work that it queues inside runs after the program's writes to them."""
        # Nothing is hashed during a capture that is not recorded.
        if not self.may_race or (internals.capturing() and not self.capture):
            yield
            return
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for given in tensors:
            if given is None:
                continue
            tensor = tensor_parts.unwrap(given)
            if self.is_on_device(tensor):
                by_device.setdefault(tensor.device, []).append(tensor)
            elif tensor.is_cpu and not self.delayed_copies(tensor):
                self._wait_for_copies_to(tensor)
        with ExitStack() as stack:
            for device, group in by_device.items():
                current = self.current(device)
                if self.tracks:
                    stack.enter_context(self._on_writers_stream(current, group))
                else:
                    stack.enter_context(self._between_waits(current))
            yield

    def _wait_for_copies_to(self, tensor: torch.Tensor) -> None:
        """Wait for the copies that are on their way to a host tensor."""
        if self.backend is None or self.captures:
            return
        span = span_of(tensor)
        if span is None:
            return
        if self.tracks:
            for stream in {work.stream for work in self.unfinished_writes(span, HOST)}:
                self.backend.wait(stream, None)
        elif internals.is_pinned(tensor):
            self._wait_for_all()

    def _wait_for_all(self) -> None:
        if self.backend:
            for stream in list(self._known):
                self.backend.wait(stream, None)

    def waitable_streams(self, stream: Stream) -> list[Stream]:
        """Return the other streams of the same device that may be waited for.

        No wait may cross the edge of a capture, so these are being captured if and only if the current stream is.
        """
        assert self.backend is not None
        others = [other for other in self._known if other.device == stream.device and other is not stream]
        if not self.captures:
            return others
        return [other for other in others if self.backend.is_capturing(other) == internals.capturing()]

    @contextmanager
    def _on_writers_stream(self, current: Stream, tensors: list[torch.Tensor]) -> Iterator[None]:
        """Queue the recorder's reads on the stream that is writing the tensors.

        Making the current stream wait for the write instead would hide a missing wait.
        """
        assert self.backend is not None
        writers = set()
        for span in spans_of(tensors):
            for work in self.unfinished_writes(span, current.number):
                writers.add(work.stream)
        with ExitStack() as stack:
            if writers:
                # A delayed stream is preferred, since any other would have to wait for the delay.
                chosen = max(writers, key=lambda stream: (self.is_delayed(stream), stream.number))
                for other in (*writers, current):
                    self.backend.wait(other, chosen)
                with internals.plain_torch(), internals.modes_off():
                    for tensor in filter(span_of, tensors):
                        # Without this, the allocator could hand the memory out again before it is read.
                        tensor.record_stream(chosen.real)
                stack.enter_context(self.backend.on(chosen))
            yield
            for tensor in tensors:
                self.add_own(tensor, writes=False)

    @contextmanager
    def _between_waits(self, current: Stream) -> Iterator[None]:
        """Order the recorder's reads against all other streams of the device, since their uses are not tracked."""
        assert self.backend is not None
        others = self.waitable_streams(current)
        for other in others:
            self.backend.wait(other, current)
        yield
        for other in others:
            self.backend.wait(current, other)
