"""Remembers the allocations that were filled to bring out a read before a write, until something writes them."""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from detaudit.record.internals import storage_id
from detaudit.record.intervene.provoke import Fill, filled_values
from detaudit.record.log.logged_site import LoggedSite

# The fillers of dead storages are dropped once there are more than this many fillers.
_FIRST_PRUNING = 256


class Unwritten:
    """Its dicts are keyed by a storage's id. Each entry ends in a weak reference, which keeps that id from reuse."""

    def __init__(self) -> None:
        # This has the filler of each storage on the CPU.
        self._fillers: dict[int, tuple[Fill, StorageWeakRef]] = {}
        self._next_pruning = _FIRST_PRUNING
        # This has the allocations that a hold has filled with zeros.
        self.held: dict[int, tuple[LoggedSite, StorageWeakRef]] = {}
        # This has the first allocation of each site that is not held, until an op reads or writes it.
        self.firsts: dict[int, tuple[LoggedSite, Fill, StorageWeakRef]] = {}
        self._sites_that_allocated: set[LoggedSite] = set()

    def add(self, tensor: torch.Tensor, fill: Fill, site: LoggedSite) -> None:
        """Remember that the allocation at `site` has been filled."""
        if site.fill:
            self.held[storage_id(tensor)] = site, StorageWeakRef(tensor.untyped_storage())
        elif site not in self._sites_that_allocated:
            self._sites_that_allocated.add(site)
            self.firsts = _without_dead(self.firsts)
            self.firsts[storage_id(tensor)] = site, fill, StorageWeakRef(tensor.untyped_storage())
        if tensor.is_cpu:
            self._keep_filler(tensor, fill)

    def copied(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """Note that a copy of unwritten memory is unwritten too, as in `torch.empty(n).pin_memory()`."""
        entry = self._fillers.get(storage_id(source))
        if entry and copy.is_cpu:
            fill, _ = entry
            self._keep_filler(copy, fill)

    def _keep_filler(self, tensor: torch.Tensor, fill: Fill) -> None:
        if len(self._fillers) > self._next_pruning:
            self._fillers = _without_dead(self._fillers)
            self._next_pruning = _FIRST_PRUNING + 2 * len(self._fillers)
        self._fillers[storage_id(tensor)] = fill, StorageWeakRef(tensor.untyped_storage())

    def written(self, storage: int) -> None:
        self._fillers.pop(storage, None)
        self.held.pop(storage, None)
        self.firsts.pop(storage, None)

    def overwritten_site(self, tensor: torch.Tensor) -> LoggedSite | None:
        """Return the site of one of the `firsts` if its fill is all gone, which means that outside code wrote it."""
        entry = self.firsts.pop(storage_id(tensor), None)
        # An integer may well be given the value of the fill, so only floats count.
        if entry is None or not tensor.is_floating_point():
            return None
        site, fill, _ = entry
        if _where_filled(tensor, fill).any():
            return None
        return site

    def has_fill(self, tensor: torch.Tensor, *, in_part: bool = False) -> bool:
        """Return whether the fill is still there. `torch.empty(n).numpy()` asks for a buffer, not for its contents."""
        if tensor.layout is not torch.strided or not tensor.is_cpu:
            return False
        entry = self._fillers.get(storage_id(tensor))
        if entry is None:
            return False
        fill, _ = entry
        if in_part:
            return bool(_where_filled(tensor, fill).any())
        return bool(_where_filled(tensor, fill).all())


def _where_filled(tensor: torch.Tensor, fill: Fill) -> torch.Tensor:
    return tensor.detach() == filled_values(tensor, fill)


def _without_dead(entries: dict[int, Any]) -> dict[int, Any]:
    # The items are copied first, since another thread may add one meanwhile.
    return {storage: entry for storage, entry in list(entries.items()) if not entry[-1].expired()}
