"""Postpones the fingerprint of a host tensor whose copy is being delayed, since waiting would end the delay.

A copy "lands" when the device has finished it.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

import torch

from detaudit.record.device.order import HOST
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import Work
from detaudit.record.internals import storage_id


class Landing:
    """A fingerprint of a host tensor that is taken once the copies to that tensor have finished."""

    def __init__(self, streams: Streams, copies: list[Work], storage: int, take: Callable[[], int]) -> None:
        self._streams, self._copies, self.storage = streams, copies, storage
        self._take: Callable[[], int] | None = take
        self._value = 0
        # These are called while the tensor still has the values that were hashed.
        self.on_landed: list[Callable[[], None]] = []

    def has_landed(self) -> bool:
        return all(self._streams.has_landed(work, HOST) for work in self._copies)

    def value(self) -> int:
        """Return the fingerprint. The first call takes it, after waiting for the copies if it has to."""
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
        """Return a postponed fingerprint of the tensor, or None if it can be taken now."""
        if not (copies := self._streams.delayed_copies(tensor)):
            return None
        self._waiting.append(landing := Landing(self._streams, copies, storage_id(tensor), partial(take, tensor)))
        return landing

    def settle(self, written: Collection[int]) -> None:
        """Take the fingerprints whose copies have finished, and those of storages that are about to be `written`."""
        if self._waiting and not self._streams.captures:
            for each in [each for each in list(self._waiting) if each.storage in written or each.has_landed()]:
                each.value()
                # Another thread may have removed it first.
                with suppress(ValueError):
                    self._waiting.remove(each)
