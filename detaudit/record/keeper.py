"""Keeps the first run's values where figures are wanted, and measures later runs against them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from detaudit.record.fingerprints import digest, settled
from detaudit.record.journal import Journal, Mark
from detaudit.record.plan import Keep
from detaudit.record.sizes import measure, on_host
from detaudit.record.store import Store

BUDGET = 1 << 30  # bytes for figures that no verdict depends on


def is_sampled(step: int) -> bool:
    """Every step at first, then eight for each doubling."""
    return step < 32 or step % (1 << (step.bit_length() - 4)) == 0


class Keeper:
    def __init__(self, journal: Journal, store: Store) -> None:
        self._journal, self._store, self._plan = journal, store, journal.plan
        self._layers = set(self._plan.keep_layers)
        self._counts: Counter[tuple[str, int]] = Counter()
        self.last_step = False

    def result(self, mark: Mark, tensors: Sequence[torch.Tensor], values: list[Any]) -> None:
        keep = self._plan.keep
        if keep is Keep.ALL or (self.last_step and mark.site.op == "adversarial"):
            self._offer(mark, tensors, values, optional=False)
        elif keep is Keep.SAMPLED and (self.last_step or is_sampled(self._journal.step)):
            self._offer(mark, tensors, values, optional=True)

    def layer(self, mark: Mark, tensors: Sequence[torch.Tensor], values: list[Any]) -> None:
        if self._journal.step == self._plan.keep_step and (mark.site.module, mark.site.phase) in self._layers:
            self._offer(mark, tensors, values, optional=True)

    def _offer(self, mark: Mark, tensors: Sequence[torch.Tensor], values: list[Any], optional: bool) -> None:
        journal, site = self._journal, mark.site
        self._counts[site.key, journal.step] += 1
        event = journal.identity, site.key, journal.step, self._counts[site.key, journal.step]
        for slot, (tensor, fingerprint) in enumerate(zip(tensors, settled(values), strict=True)):
            if not fingerprint[0]:
                continue  # has no values that can be read
            key = digest(event, slot)
            if self._plan.run == 0:
                if not optional or self._store.bytes_written + tensor.numel() * tensor.element_size() < BUDGET:
                    self._store.put(key, (list(fingerprint), on_host(tensor)))
            elif (first := self._store.get(key)) is not None and tuple(first[0]) != fingerprint:
                size, within = measure(first[1], on_host(tensor), self._plan.tolerance)
                fields = {"site": mark.number, "step": journal.step, "slot": slot, "fingerprint": fingerprint[0]}
                journal.writer.note("size", **fields, size={**vars(size), "grid": ()}, within=within)
