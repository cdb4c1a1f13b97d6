"""Keeps the calls of collectives that are still pending, by the memory that they read and write."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from detaudit.record.collectives.calls import CollectiveCall, Completion, has_memory
from detaudit.record.collectives.queueing import WaitTarget
from detaudit.record.device.capture import Capture
from detaudit.record.device.uses import Work, covered
from detaudit.record.internals import storage_id
from detaudit.record.log.logged_site import LoggedSite


class Caller(Enum):
    """Who called a collective, and so who gets its handle."""

    # The call came through the functions of `torch.distributed`, which give the handle to Python code.
    PYTHON_API = auto()
    # Torch made the call in C++, and will wait for it there.
    CPP = auto()
    OTHER = auto()


@dataclass(eq=False, kw_only=True)
class PendingCall:
    """A collective that has been called, and whose outputs have yet to be fingerprinted."""

    site: LoggedSite
    step: int
    call: CollectiveCall
    # The id is the same for the same call on every rank.
    call_id: int
    received: list[torch.Tensor]
    caller: Caller
    capture: Capture | None
    # This is None for a call on the host.
    wait_target: WaitTarget | None
    # This is the call's `torch.distributed.Work`, once the program has it.
    handle: Any = None
    # These are the futures that the program got from the handle.
    futures: list[Any] = field(default_factory=list)
    # A batched call does not start until its batch is closed.
    is_batched: bool = False
    # This says that a barrier was called since. Gloo's barrier waits for all earlier work.
    is_behind_barrier: bool = False
    # This is set when the recorder begins to record the call's delivery.
    is_finished: bool = False

    def is_completed(self) -> bool:
        """Return whether the handle says that the work is done. This never waits."""
        if self.handle is None:
            return False
        try:
            # Gloo completes the future first, and runs its callbacks before the work counts as completed.
            return bool(self.handle.is_completed() or self.handle.get_future().done())
        except RuntimeError:
            # Not every handle has a future.
            return False

    @property
    def nccl_work(self) -> Work | None:
        """The call's launch on NCCL's stream, if it has one."""
        if self.wait_target is None:
            return None
        return self.wait_target.nccl_work

    @property
    def on_host(self) -> bool:
        return self.call.device is None or self.call.device.type == "cpu"

    @property
    def may_end_unseen(self) -> bool:
        """Whether C++ may wait for the call, directly or through a future, without the recorder seeing it."""
        if self.call.completion is not Completion.BY_HANDLE:
            return False
        return self.caller is not Caller.PYTHON_API or bool(self.futures)


class _MemoryUse(NamedTuple):
    """A range of bytes in one storage that a pending call reads or writes."""

    pending: PendingCall
    start: int
    end: int
    writes: bool


class PendingCalls:
    """The pending calls of this process, indexed by the storages that they use."""

    def __init__(self) -> None:
        self._storages_by_call: dict[PendingCall, set[int]] = {}
        self._uses_by_storage: dict[int, list[_MemoryUse]] = {}

    def __len__(self) -> int:
        return len(self._storages_by_call)

    def __iter__(self) -> Iterator[PendingCall]:
        """Iterate from the oldest call to the newest. Calls may be removed meanwhile."""
        return iter(list(self._storages_by_call))

    def add(self, pending: PendingCall) -> None:
        self._storages_by_call[pending] = set()
        self._add_uses(pending, pending.received, writes=True)
        self._add_uses(pending, pending.call.read_late, writes=False)

    def _add_uses(self, pending: PendingCall, tensors: list[torch.Tensor], *, writes: bool) -> None:
        for tensor in filter(has_memory, tensors):
            span = covered(tensor)
            self._storages_by_call[pending].add(span.storage)
            use = _MemoryUse(pending, span.start, span.end, writes)
            self._uses_by_storage.setdefault(span.storage, []).append(use)

    def remove(self, pending: PendingCall) -> None:
        for storage in self._storages_by_call.pop(pending, ()):
            other_uses = [use for use in self._uses_by_storage[storage] if use.pending is not pending]
            if other_uses:
                self._uses_by_storage[storage] = other_uses
            else:
                del self._uses_by_storage[storage]

    def with_handle(self, handle: object) -> list[PendingCall]:
        return [pending for pending in self if pending.handle is handle]

    def with_future(self, future: object) -> list[PendingCall]:
        return [pending for pending in self if any(known is future for known in pending.futures)]

    def touching(self, tensors: Iterable[torch.Tensor], *, or_reading: bool = False) -> list[PendingCall]:
        """Return the calls that write any memory of these tensors. With `or_reading`, add those that read it."""
        found = []
        for tensor in tensors:
            uses = self._uses_of_storage(tensor)
            if not uses:
                continue
            span = covered(tensor)
            for use in uses:
                overlaps = use.start < span.end and span.start < use.end
                if overlaps and (use.writes or or_reading):
                    found.append(use.pending)
        return list(dict.fromkeys(found))

    def writing_storage_of(self, tensor: torch.Tensor) -> list[PendingCall]:
        writers = [use.pending for use in self._uses_of_storage(tensor) if use.writes]
        return list(dict.fromkeys(writers))

    def _uses_of_storage(self, tensor: torch.Tensor) -> list[_MemoryUse]:
        try:
            uses = self._uses_by_storage.get(storage_id(tensor))
        except (RuntimeError, TypeError, ValueError):
            # The tensor has no storage, or is None.
            return []
        if uses and has_memory(tensor):
            return uses
        return []
