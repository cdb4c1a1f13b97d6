"""Postpones the fingerprint of a host tensor whose copy is being delayed, since waiting would end the delay."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

import torch

from detaudit.record.device.order import HOST
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import Work
from detaudit.record.internals import storage_id


class PostponedFingerprint:
    """A postponed fingerprint of a host tensor. It is taken once the copies to that tensor have finished."""

    def __init__(self, streams: Streams, copies: list[Work], storage: int, take: Callable[[], int]) -> None:
        self._streams = streams
        self._copies = copies
        self.storage = storage
        # This function computes the fingerprint. It is dropped once it has been called, which releases the tensor.
        self._take: Callable[[], int] | None = take
        self._fingerprint = 0
        # These are called right after the fingerprint is taken, while the tensor still has the same values.
        self.on_taken: list[Callable[[], None]] = []

    def are_copies_finished(self) -> bool:
        return all(self._streams.is_finished(work, HOST) for work in self._copies)

    def value(self) -> int:
        """Return the fingerprint. The first call takes it, after waiting for the copies if it has to."""
        take = self._take
        backend = self._streams.backend
        if take is None or backend is None:
            return self._fingerprint
        if not self.are_copies_finished():
            for work in self._copies:
                backend.wait(work.stream, None)
        self._fingerprint = take()
        self._take = None
        for action in self.on_taken:
            action()
        return self._fingerprint


class PostponedFingerprints:
    """Keeps the postponed fingerprints, and takes each before its tensor is written again."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._postponed: list[PostponedFingerprint] = []

    def put_off(self, tensor: torch.Tensor, take: Callable[[torch.Tensor], int]) -> PostponedFingerprint | None:
        """Return a postponed fingerprint of the tensor, or None if it can be taken now."""
        copies = self._streams.delayed_copies(tensor)
        if not copies:
            return None
        fingerprint = PostponedFingerprint(self._streams, copies, storage_id(tensor), partial(take, tensor))
        self._postponed.append(fingerprint)
        return fingerprint

    def take_due(self, written: Collection[int]) -> None:
        """Take the fingerprints whose copies have finished, and those of storages that are about to be `written`."""
        if not self._postponed or self._streams.captures:
            return
        due = []
        for fingerprint in list(self._postponed):
            if fingerprint.storage in written or fingerprint.are_copies_finished():
                due.append(fingerprint)
        for fingerprint in due:
            fingerprint.value()
            # Another thread may have removed it first.
            with suppress(ValueError):
                self._postponed.remove(fingerprint)
