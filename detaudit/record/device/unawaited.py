"""Tracks the memory that collectives are filling, at any depth, so that no result is hashed before it is complete.

Every run must leave out the same results. So this goes by the program's own calls, and never by whether the work is
done: memory counts as being filled from the call until the program waits for it.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from detaudit.record.device.uses import Span, span_of
from detaudit.record.log.event_log import EventLog


@dataclass(eq=False)
class Filling:
    """The memory of one output of a collective, from the call until the program's wait."""

    span: Span
    # The weak reference keeps a dead storage's id from going to a new one.
    storage: StorageWeakRef
    step: int
    thread: int = field(default_factory=threading.get_ident)
    on_end: list[Callable[[], None]] = field(default_factory=list)


class Unawaited:
    """The outputs of the collectives that the program has called and not yet waited for."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        # The key is the storage's id.
        self.fillings: dict[int, list[Filling]] = {}
        # This is set once the program has called a collective from Python.
        self.is_used = False
        self._by_handle: weakref.WeakKeyDictionary[object, list[Filling]] = weakref.WeakKeyDictionary()
        self._this_thread = threading.local()
        self._step_of_last_sweep = 0

    def begin(self, filled: list[torch.Tensor]) -> list[Filling]:
        """Note a call of a collective that fills these tensors, and return their fillings."""
        self.is_used = True
        if self._is_ignored():
            return []
        self._forget_stale()
        begun = []
        for tensor in filled:
            if span := span_of(tensor):
                filling = Filling(span, StorageWeakRef(tensor.untyped_storage()), self._log.step)
                begun.append(filling)
                self.fillings.setdefault(span.storage, []).append(filling)
        return begun

    def ends_with(self, handle: object, fillings: list[Filling]) -> None:
        """Tie the fillings to the handle or future that the program can wait for. With None, end them now."""
        if handle is None:
            self._end(fillings)
        elif fillings:
            self._by_handle.setdefault(handle, []).extend(fillings)

    def of(self, handle: object) -> list[Filling]:
        return self._by_handle.get(handle, [])

    def waited_for(self, handle: object) -> None:
        """End the fillings of a handle or future that has been waited for.

        A pool's thread waits at no fixed point of the program, so it ends only the fillings that it began itself.
        """
        fillings = self.of(handle)
        if not fillings or self._is_ignored():
            return
        if self._log.thread().pooled:
            self._end([filling for filling in fillings if filling.thread == threading.get_ident()])
        else:
            self._end(list(fillings))

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """Ignore this thread's calls and waits for a while. This is for code that runs at a point decided by timing."""
        was_ignored = self._is_ignored()
        self._this_thread.is_ignored = True
        try:
            yield
        finally:
            self._this_thread.is_ignored = was_ignored

    def is_filling(self, tensor: torch.Tensor) -> bool:
        return self._filling_of(tensor) is not None

    def when_whole(self, tensor: torch.Tensor, action: Callable[[], None]) -> None:
        """Call `action` once nothing is filling the tensor: now, or right after the program's wait if it makes one."""
        if filling := self._filling_of(tensor):
            filling.on_end.append(partial(self.when_whole, tensor, action))
        else:
            action()

    def forget(self) -> None:
        self.fillings = {}

    def _filling_of(self, tensor: torch.Tensor) -> Filling | None:
        span = span_of(tensor)
        if span is None:
            return None
        for filling in self.fillings.get(span.storage, []):
            if self._is_recent(filling) and filling.span.overlaps(span):
                return filling
        return None

    def _end(self, ended: list[Filling]) -> None:
        # All are removed first, since an action checks whether anything else is still filling its tensor.
        for filling in ended:
            self._remove(filling)
        for filling in ended:
            actions = filling.on_end
            filling.on_end = []
            if self._is_recent(filling):
                for action in actions:
                    action()

    def _remove(self, filling: Filling) -> None:
        storage = filling.span.storage
        others = [other for other in self.fillings.get(storage, []) if other is not filling]
        if others:
            self.fillings[storage] = others
        else:
            self.fillings.pop(storage, None)

    def _forget_stale(self) -> None:
        """Drop the fillings that are not recent, once in each step."""
        if self._step_of_last_sweep == self._log.step:
            return
        self._step_of_last_sweep = self._log.step
        stale = []
        for fillings in list(self.fillings.values()):
            stale += [filling for filling in fillings if not self._is_recent(filling)]
        self._end(stale)

    def _is_recent(self, filling: Filling) -> bool:
        """Return whether the filling began in this step or the one before.

        A program may wait in ways that are not seen, as by a barrier. It is taken to have done so by the step after
        next.
        """
        return filling.step >= self._log.step - 1

    def _is_ignored(self) -> bool:
        return getattr(self._this_thread, "is_ignored", False)
