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

# This many uses are kept for one storage. A flat buffer has one for each of its parts.
MAX_USES = 256
# This is faster than a named tuple's own constructor, which is written in Python.
_new = tuple.__new__


class Span(NamedTuple):
    """The bytes of a storage that a tensor covers.

    If the tensor is not contiguous, it covers at most the first `width` of every `pitch` bytes. That tells apart, for
    example, two slices of a matrix's columns.
    """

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
    """Return the tensor's span, or None unless it is a plain strided tensor that has elements."""
    if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
        return None
    return covered(tensor)


def covered(tensor: torch.Tensor) -> Span:
    """Return the span of a strided tensor that has elements."""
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
    """One launch on a stream, such as a kernel or a copy."""

    stream: Stream
    # This is by the logical clock of `order.py`.
    time: int
    # The recorder's own work has no site.
    site: LoggedSite | None = None
    # For a collective, this is a weak reference to its handle.
    handle: Callable[[], object] | None = field(default=None, kw_only=True)
    # This counts how often the site's place had been reached.
    turn: int = 0
    # This is `time.monotonic()` when the work was queued.
    seconds: float = 0.0
    # Each `DataParallel` replica counts its own turns, since the replicas reach a place in any order.
    replica: int = 0
    thread: int = field(default_factory=threading.get_ident)
    # Delayed work writes these storages, which could not be given a filler. They may hold the right values already.
    unfilled: Collection[int] = ()


@dataclass(eq=False, slots=True)
class Use:
    work: Work
    span: Span
    writes: bool
    # These streams, or the host, went on to use the span without waiting for the work.
    met: set[int] = field(default_factory=set)


# A key is the five fields of a span, whether it is written, the stream's number, and whether the work is the recorder's
# own.
_Key = tuple[int, ...]


class Uses:
    """A table of the queued reads and writes of each storage.

    A stream's latest use of a span stands for its earlier ones, since they are done if that one is.

    Most programs have one stream and never query the table, so a `Use` is built only on demand. Until then an entry is
    just its key and its work. The garbage collector stops visiting a flat tuple of numbers, where it would visit an
    object for several steps.
    """

    def __init__(self) -> None:
        self._storages: dict[int, dict[_Key, Use | Work]] = {}
        # Each weak reference keeps a dead storage's id from going to a new one.
        self._references: dict[int, StorageWeakRef] = {}
        # This is the stream that each storage was allocated on, where that was seen.
        self._homes: dict[int, Stream] = {}
        self._limit = 1024
        self._lock = threading.RLock()

    def add(self, work: Work, span: Span, writes: bool, owner: "torch.Tensor | Uses") -> None:
        """Add a use. `owner` is the tensor, or a table that knows its storage."""
        with self._lock:
            self._add(work, (*span, writes, work.stream.number, work.site is None), owner)

    def add_made(self, stream: Stream, tensors: Iterable[torch.Tensor]) -> None:
        """Note the outputs of an op. Those that are not in the table yet have just been allocated on `stream`."""
        with self._lock:
            for tensor in tensors:
                is_ordinary = type(tensor) in PLAIN and tensor.layout is torch.strided
                if is_ordinary and tensor.device == stream.device and (key := storage_id(tensor)) not in self._storages:
                    self._add_storage(key, tensor)
                    self._homes[key] = stream

    def home_of(self, storage: int) -> Stream | None:
        return self._homes.get(storage)

    def is_unused(self, storage: int) -> bool:
        """Return whether the program has done nothing with the storage but allocate it."""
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
        """Return the uses that must be done before a read or write of `span` begins, the latest first."""
        uses = self._of_storage(span.storage)
        return [use for use in reversed(uses) if (writes or use.writes) and use.span.overlaps(span)]

    def forget(self, storage: int) -> None:
        with self._lock:
            self._storages.pop(storage, None)
            self._references.pop(storage, None)
            self._homes.pop(storage, None)

    def of_program(self) -> Iterator[Use]:
        """Return the program's uses of the storages that are still alive."""
        alive = (self._of_storage(key) for key, reference in self._references.items() if not reference.expired())
        return (use for uses in alive for use in uses if use.work.site)
