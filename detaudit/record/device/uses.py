"""Remembers which queued work has read and written which memory."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from detaudit.record.device.backend import Stream
from detaudit.record.internals import PLAIN, storage_id
from detaudit.record.log.logged_site import LoggedSite

MAX_USES = 256  # of one storage; a flat buffer has one for each part
_new = tuple.__new__  # a named tuple's own constructor is written in Python


class Span(NamedTuple):
    """The bytes of a storage that a tensor covers. Of each `pitch` bytes, it covers only the first `width`."""

    storage: int
    start: int
    end: int
    pitch: int = 0
    width: int = 0

    def overlaps(self, other: "Span") -> bool:
        if self.start >= other.end or other.start >= self.end:
            return False
        if not self.pitch or self.pitch != other.pitch:
            return True
        shift = other.start - self.start
        return shift % self.pitch < self.width or -shift % self.pitch < other.width


def span_of(tensor: torch.Tensor) -> Span | None:
    """None for a tensor that has no memory of its own."""
    if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
        return None
    return covered(tensor)


def covered(tensor: torch.Tensor) -> Span:
    """The span of a strided tensor that has elements."""
    size = tensor.element_size()
    storage, start = storage_id(tensor), int(tensor.storage_offset()) * size
    if tensor.is_contiguous():
        return _new(Span, (storage, start, start + tensor.nbytes, 0, 0))
    axes = [(stride * size, length - 1) for stride, length in zip(tensor.stride(), tensor.shape, strict=True)]
    reach = size + sum(step * steps for step, steps in axes)
    pitch, rows = max(axis for axis in axes if axis[1])
    return Span(storage, start, start + reach, pitch, reach - pitch * rows)


@dataclass(eq=False, slots=True)
class Work:
    """One launch on a stream."""

    stream: Stream
    time: int  # by the clock of `Order`
    site: LoggedSite | None = None  # None for the recorder's own
    handle: Callable[[], object] | None = field(default=None, kw_only=True)  # a collective's, weakly
    turn: int = 0  # how often its place had been reached
    seconds: float = 0.0  # when it was queued
    replica: int = 0  # each counts its own turns, since they reach a place in any order
    thread: int = field(default_factory=threading.get_ident)  # that queued it
    unfilled: Collection[int] = ()  # storages that it writes after a delay, and that hold no filler until then


@dataclass(eq=False, slots=True)
class Use:
    work: Work
    span: Span
    writes: bool
    met: set[int] = field(default_factory=set)  # the streams, or the host, that went on to use it without waiting


# The fields of a span, whether it is written, the stream's number, and whether the work is the recorder's own.
_Key = tuple[int, ...]


class Uses:
    """A stream's latest use of a span stands for its earlier ones, since they are done if that is.

    Most programs have one stream and never ask, so until then a use is only its key and its work. The garbage
    collector stops visiting a flat tuple of numbers, where it would visit an object for several steps.
    """

    def __init__(self) -> None:
        self._storages: dict[int, dict[_Key, Use | Work]] = {}
        self._references: dict[int, StorageWeakRef] = {}  # each keeps a dead storage's id from going to a new one
        self._homes: dict[int, Stream] = {}  # the streams that the storages were allocated on, where that was seen
        self._limit = 1024
        self._lock = threading.RLock()

    def add(self, work: Work, span: Span, writes: bool, owner: "torch.Tensor | Uses") -> None:
        """Add a use. `owner` is the tensor, or a table that knows its storage."""
        with self._lock:
            self._add(work, (*span, writes, work.stream.number, work.site is None), owner)

    def add_made(self, stream: Stream, tensors: Iterable[torch.Tensor]) -> None:
        """Take in the outputs of an op. Those that no use is known of have just been allocated on `stream`."""
        with self._lock:
            for tensor in tensors:
                is_ordinary = type(tensor) in PLAIN and tensor.layout is torch.strided
                if is_ordinary and tensor.device == stream.device and (key := storage_id(tensor)) not in self._storages:
                    self._add_storage(key, tensor)
                    self._homes[key] = stream

    def home_of(self, storage: int) -> Stream | None:
        return self._homes.get(storage)

    def is_unused(self, storage: int) -> bool:
        """Has the program done nothing with it but allocate it?"""
        return all(use.work.site is None for use in self._of_storage(storage))

    def is_freed(self, storage: int) -> bool:
        reference = self._references.get(storage)
        return reference is None or bool(reference.expired())

    def keep_only(self, storage: int, streams: set[Stream]) -> None:
        """Forget all but the program's uses on these streams."""
        with self._lock:
            uses = self._storages.get(storage, {})
            for key, use in list(uses.items()):
                work = use if isinstance(use, Work) else use.work
                if work.site is None or work.stream not in streams:
                    del uses[key]

    def add_all(self, work: Work, tensors: Iterable[torch.Tensor], writes: bool) -> None:
        """Add a use of each tensor that has memory of its own."""
        how = writes, work.stream.number, work.site is None
        with self._lock:
            for tensor in tensors:
                if span := span_of(tensor):
                    self._add(work, span + how, tensor)

    def _add(self, work: Work, key: _Key, owner: "torch.Tensor | Uses") -> None:
        uses = self._storages.get(key[0])
        if uses is None:
            uses = self._add_storage(key[0], owner)
        uses.pop(key, None)
        uses[key] = work
        if len(uses) > MAX_USES:
            del uses[next(iter(uses))]

    def _add_storage(self, storage: int, owner: "torch.Tensor | Uses") -> dict[_Key, Use | Work]:
        if len(self._storages) > self._limit:
            for dead in [key for key, reference in self._references.items() if reference.expired()]:
                self.forget(dead)
            self._limit = 1024 + 2 * len(self._storages)
        known = owner._references[storage] if isinstance(owner, Uses) else StorageWeakRef(owner.untyped_storage())
        self._references[storage] = known
        return self._storages.setdefault(storage, {})

    def _of_storage(self, storage: int) -> list[Use]:
        with self._lock:
            uses = self._storages.get(storage, {})
            for key, use in uses.items():
                if isinstance(use, Work):
                    uses[key] = Use(use, Span(*key[:5]), bool(key[5]))
            return cast("list[Use]", list(uses.values()))

    def clashing(self, span: Span, writes: bool) -> list[Use]:
        """The uses that must be done before this one begins, the latest first."""
        uses = self._of_storage(span.storage)
        return [use for use in reversed(uses) if (writes or use.writes) and use.span.overlaps(span)]

    def forget(self, storage: int) -> None:
        with self._lock:
            self._storages.pop(storage, None)
            self._references.pop(storage, None)
            self._homes.pop(storage, None)

    def of_program(self) -> Iterator[Use]:
        """The program's uses of storages that are still alive."""
        alive = (self._of_storage(key) for key, reference in self._references.items() if not reference.expired())
        return (use for uses in alive for use in uses if use.work.site)
