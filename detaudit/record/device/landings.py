"""Puts off the fingerprint of a host tensor whose copy is delayed, since waiting for it would end the delay."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

import torch

from detaudit.record.device.order import HOST
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import Work
from detaudit.record.internals import storage_id


class Landing:
    """A fingerprint that is taken once its copies have landed."""

    def __init__(self, streams: Streams, copies: list[Work], storage: int, take: Callable[[], int]) -> None:
        self._streams, self._copies, self.storage = streams, copies, storage
        self._take: Callable[[], int] | None = take
        self._value = 0
        self.on_landed: list[Callable[[], None]] = []  # called while the tensor still has the values that were hashed

    def has_landed(self) -> bool:
        return all(self._streams.has_landed(work, HOST) for work in self._copies)

    def value(self) -> int:
        if (take := self._take) and (backend := self._streams.backend):
            for work in () if self.has_landed() else self._copies:
                backend.wait(work.stream, None)
            self._value, self._take = take(), None
            for action in self.on_landed:
                action()
        return self._value


class Landings:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._waiting: list[Landing] = []

    def put_off(self, tensor: torch.Tensor, take: Callable[[torch.Tensor], int]) -> Landing | None:
        """The fingerprint to come, or None if it can be taken now."""
        if not (copies := self._streams.delayed_copies(tensor)):
            return None
        self._waiting.append(landing := Landing(self._streams, copies, storage_id(tensor), partial(take, tensor)))
        return landing

    def settle(self, written: Collection[int]) -> None:
        """Take the fingerprints of what has landed, and of the storages that are about to be written."""
        if self._waiting and not self._streams.captures:
            for each in [each for each in list(self._waiting) if each.storage in written or each.has_landed()]:
                each.value()
                with suppress(ValueError):  # another thread came first
                    self._waiting.remove(each)
