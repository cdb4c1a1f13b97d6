"""Remembers which queued work has read and written which memory."""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from detaudit.record.device.backend import Stream
from detaudit.record.internals import PLAIN, storage_id
from detaudit.record.log.logged_site import LoggedSite

# This many uses are kept for one storage. A flat buffer has one for each of its parts.
MAX_USES = 256
# A table with no more storages than this is never searched for freed ones.
_FEWEST_TO_SWEEP = 1024
# The journal is entered into the table when it has more entries than this, if nothing has asked for that sooner.
_LONGEST_JOURNAL = 4096
# This is faster than a named tuple's own constructor, which is written in Python.
_new_tuple = tuple.__new__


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
        """Return whether two spans of one storage may have a byte in common."""
        if self.start >= other.end or other.start >= self.end:
            return False
        if not self.pitch or self.pitch != other.pitch:
            return True
        shift = other.start - self.start
        return shift % self.pitch < self.width or -shift % self.pitch < other.width


# This has the five fields of a span. It may be a plain tuple, which is faster to make.
SpanFields = tuple[int, int, int, int, int]


def span_of(tensor: torch.Tensor) -> Span | None:
    """Return the tensor's span, or None unless it is a plain strided tensor that has elements."""
    if type(tensor) not in PLAIN or tensor.layout is not torch.strided:
        return None
    if tensor.is_nested or not tensor.numel():
        return None
    return covered(tensor)


def spans_of(tensors: Iterable[torch.Tensor]) -> list[Span]:
    """Return the spans of those tensors that have one."""
    return [span for span in map(span_of, tensors) if span]


def covered(tensor: torch.Tensor) -> Span:
    """Return the span of a strided tensor that has elements."""
    element_size = tensor.element_size()
    storage = storage_id(tensor)
    start = int(tensor.storage_offset()) * element_size
    if tensor.is_contiguous():
        return _new_tuple(Span, (storage, start, start + tensor.nbytes, 0, 0))
    # Each axis is its stride in bytes, and its last index.
    axes = [(stride * element_size, length - 1) for stride, length in zip(tensor.stride(), tensor.shape, strict=True)]
    extent = element_size + sum(stride * last_index for stride, last_index in axes)
    pitch, last_row = max((stride, last_index) for stride, last_index in axes if last_index)
    width = extent - pitch * last_row
    return Span(storage, start, start + extent, pitch, width)


@dataclass(eq=False, slots=True)
class Work:
    """One launch on a stream, such as a kernel or a copy."""

    stream: Stream
    # The time is that of the logical clock in `order.py`.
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
    # For a lone op, the hashing collects the spans of its tensors here, until they go into the table.
    spans: list[SpanFields] = field(init=False, repr=False)


@dataclass(eq=False, slots=True)
class Use:
    """A read or write of one span by one piece of work."""

    work: Work
    span: Span
    writes: bool
    # These streams, or the host, went on to use the span without waiting for the work.
    raced_by: set[int] = field(default_factory=set)


# A key is the fields of a span, whether it is written, the stream's number, and whether the work is the recorder's own.
_Key = tuple[int, ...]


class Uses:
    """A table of the queued reads and writes of each storage.

    A stream's latest use of a span stands for its earlier ones, since they are done if that one is.

    Most programs have one stream and never query the table. So uses first go into a journal, and most of them never
    leave it: by then their storage is freed, or a later use stands for them. A `Use` too is built only on demand. Until
    then an entry is just its key and its work. The garbage collector stops visiting a flat tuple of numbers, where it
    would visit an object for several steps.
    """

    def __init__(self) -> None:
        self._storages: dict[int, dict[_Key, Use | Work]] = {}
        # Each entry has some work, the spans that it reads and then those that it writes, and how many it reads.
        self._journal: list[tuple[Work, tuple[SpanFields | None, ...], int]] = []
        # Each known storage has a weak reference here, which keeps its id from going to a new one when it dies.
        self._references: dict[int, StorageWeakRef] = {}
        # A storage is missing here if its allocation was not seen.
        self._allocating_streams: dict[int, Stream] = {}
        # Freed storages are swept out when the table has more storages than this.
        self._sweep_above = _FEWEST_TO_SWEEP
        self._lock = threading.RLock()

    def add(self, work: Work, span: Span, writes: bool, owner: "torch.Tensor | Uses") -> None:
        """Add a use. `owner` is the tensor, or a table that knows its storage."""
        with self._lock:
            if isinstance(owner, Uses):
                self._references.setdefault(span.storage, owner._references[span.storage])
            self.add_op(work, (span,), (owner,), reads=int(not writes), given=1)

    def add_op(
        self, work: Work, spans: Sequence[SpanFields | None], tensors: Sequence[Any], reads: int, given: int
    ) -> None:
        """Add the uses of an op, which reads the first `reads` of the tensors and writes the others.

        Those after the first `given` are its outputs, as in `add_outputs`. A tensor without a span is left out.
        """
        references = self._references
        with self._lock:
            for index, span in enumerate(spans):
                if span and span[0] not in references:
                    storage = span[0]
                    references[storage] = StorageWeakRef(tensors[index].untyped_storage())
                    if index >= given:
                        self._allocating_streams[storage] = work.stream
            self._journal.append((work, tuple(spans), reads))
            if len(references) > self._sweep_above:
                self._sweep()
            elif len(self._journal) > _LONGEST_JOURNAL:
                self._enter_journal()

    def add_outputs(self, stream: Stream, tensors: Iterable[torch.Tensor]) -> None:
        """Note the outputs of an op. Those that are not in the table yet have just been allocated on `stream`."""
        with self._lock:
            for tensor in tensors:
                is_ordinary = type(tensor) in PLAIN and tensor.layout is torch.strided
                if not is_ordinary or tensor.device != stream.device:
                    continue
                storage = storage_id(tensor)
                if storage not in self._references:
                    self._references[storage] = StorageWeakRef(tensor.untyped_storage())
                    self._allocating_streams[storage] = stream
            if len(self._references) > self._sweep_above:
                self._sweep()

    def clashing(self, span: Span, writes: bool) -> list[Use]:
        """Return the uses that must be done before a read or write of `span` begins, the latest first."""
        uses = self._of_storage(span.storage)
        return [use for use in reversed(uses) if (writes or use.writes) and use.span.overlaps(span)]

    def of_program(self) -> list[Use]:
        """Return the program's uses of the storages that are still alive."""
        uses = []
        for storage, reference in self._references.items():
            if not reference.expired():
                uses += [use for use in self._of_storage(storage) if use.work.site]
        return uses

    def allocating_stream(self, storage: int) -> Stream | None:
        return self._allocating_streams.get(storage)

    def is_unused(self, storage: int) -> bool:
        """Return whether the program has done nothing with the storage but allocate it."""
        return all(use.work.site is None for use in self._of_storage(storage))

    def is_freed(self, storage: int) -> bool:
        reference = self._references.get(storage)
        return reference is None or bool(reference.expired())

    def keep_only(self, storage: int, streams: set[Stream]) -> None:
        """Forget all uses of the storage but the program's on these streams."""
        with self._lock:
            self._enter_journal()
            entries = self._storages.get(storage, {})
            for key, entry in list(entries.items()):
                work = entry if isinstance(entry, Work) else entry.work
                if work.site is None or work.stream not in streams:
                    del entries[key]

    def forget(self, storage: int) -> None:
        with self._lock:
            self._forget([storage])

    def _forget(self, storages: list[int]) -> None:
        for storage in storages:
            self._storages.pop(storage, None)
            self._references.pop(storage, None)
            self._allocating_streams.pop(storage, None)
        # Their ids may go to new storages now, so the journal must not keep them.
        self._enter_journal()

    def _sweep(self) -> None:
        """Forget the storages that have been freed."""
        self._forget([storage for storage, reference in self._references.items() if reference.expired()])
        self._sweep_above = _FEWEST_TO_SWEEP + 2 * len(self._references)

    def _enter_journal(self) -> None:
        """Move the latest uses of the known storages from the journal into the table."""
        known = self._references
        latest: dict[_Key, Work] = {}
        for work, spans, reads in reversed(self._journal):
            for index in reversed(range(len(spans))):
                span = spans[index]
                if span and span[0] in known:
                    latest.setdefault((*span, index >= reads, work.stream.number, work.site is None), work)
        for key, work in reversed(latest.items()):
            entries = self._storages.setdefault(key[0], {})
            # The old entry is removed first, so that the dict stays in the order of the latest use.
            entries.pop(key, None)
            entries[key] = work
            if len(entries) > MAX_USES:
                oldest = next(iter(entries))
                del entries[oldest]
        self._journal.clear()

    def _of_storage(self, storage: int) -> list[Use]:
        """Return the uses of a storage, and build the `Use` of each entry that has none yet."""
        with self._lock:
            if self._journal:
                self._enter_journal()
            entries = self._storages.get(storage, {})
            for key, entry in entries.items():
                if isinstance(entry, Work):
                    entries[key] = Use(entry, Span(*key[:5]), writes=bool(key[5]))
            return cast("list[Use]", list(entries.values()))
