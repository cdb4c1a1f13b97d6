"""Streams and events. No clock or thread decides when work lands, so a race is a fact of the test.

Work lands as soon as it can, or else as late as it can. Either way, a `sleep` lasts until the host waits for what is
behind it, and all that can land meanwhile does.
"""

import contextlib
import itertools
import threading
import types
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch._utils import CallbackRegistry

NAME = "toy"
POLLS = 3  # work that is polled this often has had time to land
_SLEEP = object()
_CURRENT = "toy stream"


@dataclass
class Counts:
    syncs: int = 0  # how often the host has waited for the device
    threads: set[int] = field(default_factory=set)  # the threads that queued work


class Mark(NamedTuple):
    """The first so many entries of a stream's queue."""

    stream: "Stream"
    count: int

    @property
    def landed(self):
        return self.stream.landed >= self.count


counts = Counts()
captures = []  # in progress
_state = types.SimpleNamespace(late=False, forked=False)
_lock = threading.RLock()
_streams = []
_handles = itertools.count(1)
# What `torch.cuda._gpu_trace` reports, and like there before it happens.
trace = types.SimpleNamespace(
    **{
        f"{name}Callbacks": CallbackRegistry(name)
        for name in (
            "EventRecord",
            "EventWait",
            "EventDeletion",
            "EventSynchronization",
            "StreamSynchronization",
            "DeviceSynchronization",
        )
    }
)


class Stream:
    def __init__(self, device=None, priority=0):
        self.cuda_stream = len(_streams)
        self.queue, self.landed, self.polls = deque(), 0, 0
        self.graph = None  # that it is being captured into
        _streams.append(self)

    def mark(self):
        return Mark(self, self.landed + len(self.queue))

    def is_idle(self):
        """Would work that is queued now land at once?"""
        return not (self.queue or self.graph or _state.late)

    def put(self, entry):
        """Queue a function, a sleep, or the mark of another stream to wait for."""
        refuse_in_bad_fork()
        with _lock:
            self.queue.append(entry)
            if not _state.late:
                _land_what_can()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        trace.StreamSynchronizationCallbacks.fire_callbacks(self.cuda_stream)
        host_waits(self.mark())

    def query(self):
        return poll(self, self.mark())


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.cuda_event = next(_handles)
        self.mark = self.graph = None
        self.polls = 0

    def __del__(self, deleted=trace.EventDeletionCallbacks.fire_callbacks):
        deleted(self.cuda_event)

    def record(self, stream=None):
        stream = stream or current_stream()
        trace.EventRecordCallbacks.fire_callbacks(self.cuda_event, stream.cuda_stream)
        self.mark, self.graph, self.polls = stream.mark(), stream.graph, 0

    def wait(self, stream=None):
        stream = stream or current_stream()
        if self.mark is None:
            return
        trace.EventWaitCallbacks.fire_callbacks(self.cuda_event, stream.cuda_stream)
        if self.graph in captures:
            self.graph.join(stream)
        elif stream.graph:
            refuse_in_capture()
        else:
            stream.put(self.mark)

    def synchronize(self):
        if self.mark:
            trace.EventSynchronizationCallbacks.fire_callbacks(self.cuda_event)
            host_waits(self.mark)

    def query(self):
        return self.mark is None or poll(self, self.mark)


Stream()


def land_late(late):
    _state.late = late


def forked():
    _state.forked = True


def in_bad_fork():
    return _state.forked


def refuse_in_bad_fork():
    if _state.forked:
        raise RuntimeError("Cannot re-initialize the device in a forked subprocess")


def refuse_in_capture():
    """As on CUDA, this spoils the capture, whichever thread it is in."""
    for graph in captures:
        graph.spoilt = True
    if captures:
        raise RuntimeError("operation not permitted when stream is capturing")


def default_stream(device=None):
    return _streams[0]


def external_stream(handle, device=None):
    return _streams[handle]


def current_stream(device=None):
    # Autograd carries what is kept here over to its own thread.
    return _streams[torch._C._get_obj_in_tls(_CURRENT) if torch._C._is_key_in_tls(_CURRENT) else 0]


def set_stream(stream):
    torch._C._stash_obj_in_tls(_CURRENT, stream.cuda_stream)


@contextlib.contextmanager
def on_stream(stream):
    before = current_stream()
    torch.toy.set_stream(stream or before)
    try:
        yield
    finally:
        torch.toy.set_stream(before)


def sleep(cycles):
    current_stream().put(_SLEEP)


def synchronize(device=None):
    trace.DeviceSynchronizationCallbacks.fire_callbacks()
    host_waits(*(stream.mark() for stream in _streams))


def host_waits(*marks):
    refuse_in_bad_fork()
    refuse_in_capture()
    counts.syncs += 1
    with _lock:
        for mark in marks:
            _land(mark)
        if not _state.late:
            _land_what_can()


def poll(asker, mark):
    refuse_in_capture()
    asker.polls += 1
    if asker.polls % POLLS == 0:
        with _lock:
            _land(mark)
    return mark.landed


def _land(mark):
    while not mark.landed:
        entry = mark.stream.queue[0]
        if isinstance(entry, Mark):
            _land(entry)
        elif entry is _SLEEP:
            _land_what_can()
        if mark.stream.queue and mark.stream.queue[0] is entry:
            _land_next(mark.stream)


def _land_what_can():
    while stream := next((each for each in _streams if each.queue and _can_land(each.queue[0])), None):
        _land_next(stream)


def _can_land(entry):
    return entry.landed if isinstance(entry, Mark) else entry is not _SLEEP


def _land_next(stream):
    entry = stream.queue.popleft()
    stream.landed += 1
    if callable(entry):
        entry()
