"""Remembers the allocations that were filled to bring out a read before a write, until something writes them."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from detaudit.record.internals import storage_id
from detaudit.record.intervene import provoke
from detaudit.record.log.logged_site import LoggedSite


class Unwritten:
    def __init__(self) -> None:
        # The filler of each CPU storage is kept by its id. The weak reference keeps a dead storage's id from being
        # reused.
        self._fills: dict[int, tuple[provoke.Fill, StorageWeakRef]] = {}
        self._limit = 256
        # A hold has filled these with zeros.
        self.held: dict[int, tuple[LoggedSite, StorageWeakRef]] = {}
        # This has the first allocation of each site, until an op reads or writes it.
        self.firsts: dict[int, tuple[LoggedSite, provoke.Fill, StorageWeakRef]] = {}
        self._sites: set[LoggedSite] = set()

    def add(self, tensor: torch.Tensor, fill: provoke.Fill, site: LoggedSite | None = None) -> None:
        if site and site not in self._sites and not site.fill:
            self._sites.add(site)
            self.firsts = {key: entry for key, entry in list(self.firsts.items()) if not entry[2].expired()}
            self.firsts[storage_id(tensor)] = site, fill, StorageWeakRef(tensor.untyped_storage())
        if site and site.fill:
            self.held[storage_id(tensor)] = site, StorageWeakRef(tensor.untyped_storage())
        if not tensor.is_cpu:
            return
        if len(self._fills) > self._limit:
            self._fills = {key: entry for key, entry in list(self._fills.items()) if not entry[1].expired()}
            self._limit = 256 + 2 * len(self._fills)
        self._fills[storage_id(tensor)] = fill, StorageWeakRef(tensor.untyped_storage())

    def copied(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """Note that a copy of unwritten memory is unwritten too, as in `torch.empty(n).pin_memory()`."""
        if entry := self._fills.get(storage_id(source)):
            self.add(copy, entry[0])

    def written(self, storage: int) -> None:
        self._fills.pop(storage, None)
        self.held.pop(storage, None)
        self.firsts.pop(storage, None)

    def overwritten_site(self, tensor: torch.Tensor) -> LoggedSite | None:
        """Return the site of one of the `firsts` if its fill is all gone, which means that outside code wrote it."""
        entry = self.firsts.pop(storage_id(tensor), None)
        # An integer may well be given the value of the fill, so only floats count.
        if entry is None or not tensor.is_floating_point():
            return None
        site, fill, _ = entry
        return None if (tensor.detach() == provoke.filling(tensor, fill)).any() else site

    def has_fill(self, tensor: torch.Tensor, *, in_part: bool = False) -> bool:
        """Return whether the fill is still there. `torch.empty(n).numpy()` asks for a buffer, not for its contents."""
        entry = self._fills.get(storage_id(tensor)) if tensor.layout is torch.strided and tensor.is_cpu else None
        if entry is None:
            return False
        same = tensor.detach() == provoke.filling(tensor, entry[0])
        return bool(same.any() if in_part else same.all())
