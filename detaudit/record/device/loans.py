"""Follows memory that one stream has allocated and another uses.

Once such a tensor is freed, torch hands its memory to the next op on the first stream, whether or not the other stream
is done with it. The program must prevent that, by a wait or by `record_stream`.
"""

import weakref
from dataclasses import dataclass, field

import torch

from detaudit.record.device.backend import Stream
from detaudit.record.device.uses import Span, Uses
from detaudit.record.internals import storage_id


@dataclass(eq=False)
class _Loan:
    """A storage that was allocated on one stream, its `home`, and is used on others, its `borrowers`."""

    whole: Span
    home: Stream
    watcher: weakref.ref[torch.UntypedStorage]
    borrowers: set[Stream] = field(default_factory=set)
    # The program has called `record_stream` for these streams, so the allocator waits for them.
    recorded: set[Stream] = field(default_factory=set)


class Loans:
    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        # The key is the storage's id.
        self._open: dict[int, _Loan] = {}
        # The key is the stream that allocated them.
        self.freed: dict[Stream, list[_Loan]] = {}

    def use(self, tensor: torch.Tensor, span: Span, user: Stream) -> None:
        home = self._uses.home_of(span.storage)
        if home and home is not user:
            self._loan(tensor, home).borrowers.add(user)

    def record(self, tensor: torch.Tensor, stream: Stream) -> None:
        """Note a call of `record_stream`."""
        if home := self._uses.home_of(storage_id(tensor)):
            self._loan(tensor, home).recorded.add(stream)

    def borrowers(self, home: Stream) -> set[Stream]:
        """Return the streams that may still be using the memory that `home` allocates next."""
        return {stream for loan in self.freed.get(home, []) for stream in loan.borrowers}

    def take_freed(self, home: Stream) -> list[Span]:
        """Remove and return the freed memory that `home` may get next.

        Of the uses of that memory, only those that the allocator does not wait for are kept.
        """
        # If `Uses` has forgotten a storage, its id may belong to a new one by now.
        loans = [loan for loan in self.freed.pop(home, []) if self._uses.is_freed(loan.whole.storage)]
        for loan in loans:
            self._uses.keep_only(loan.whole.storage, loan.borrowers)
        return [loan.whole for loan in loans]

    def _loan(self, tensor: torch.Tensor, home: Stream) -> _Loan:
        key = storage_id(tensor)
        if key not in self._open:
            storage = tensor.untyped_storage()
            watcher = weakref.ref(storage, lambda _: self._free(key))
            self._open[key] = _Loan(Span(key, 0, storage.nbytes()), home, watcher)
        return self._open[key]

    def _free(self, key: int) -> None:
        loan = self._open.pop(key)
        loan.borrowers -= loan.recorded
        if loan.borrowers:
            self.freed.setdefault(loan.home, []).append(loan)
