"""Keeps the first run's values where figures are wanted, and measures later runs against them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from detaudit.record.log.event_log import EventLog, Mark
from detaudit.record.values.fingerprints import digest, settled
from detaudit.record.values.sizes import measure, on_host
from detaudit.record.values.store import Store
from detaudit.trace.plan import Keep

BUDGET = 1 << 30  # bytes for figures that no verdict depends on


def is_sampled(step: int) -> bool:
    """Every step at first, then eight for each doubling."""
    return step < 32 or step % (1 << (step.bit_length() - 4)) == 0


class Measurements:
    def __init__(self, log: EventLog, store: Store) -> None:
        self._log, self._store, self._plan = log, store, log.plan
        self._layers = set(self._plan.keep_layers)
        self._counts: Counter[tuple[str, int]] = Counter()
        self.last_step = False

    def result(self, mark: Mark, tensors: Sequence[torch.Tensor], values: list[Any]) -> None:
        keep = self._plan.keep
        if keep is Keep.ALL or (self.last_step and mark.site.op == "adversarial"):
            self._offer(mark, tensors, values, optional=False)
        elif keep is Keep.SAMPLED and (self.last_step or is_sampled(self._log.step)):
            self._offer(mark, tensors, values, optional=True)

    def layer(self, mark: Mark, tensors: Sequence[torch.Tensor], values: list[Any]) -> None:
        if self._log.step == self._plan.keep_step and (mark.site.module, mark.site.phase) in self._layers:
            self._offer(mark, tensors, values, optional=True)

    def _offer(self, mark: Mark, tensors: Sequence[torch.Tensor], values: list[Any], optional: bool) -> None:
        log, site = self._log, mark.site
        self._counts[site.key, log.step] += 1
        event = log.identity, site.key, log.step, self._counts[site.key, log.step]
        for slot, (tensor, fingerprint) in enumerate(zip(tensors, settled(values), strict=True)):
            if not fingerprint[0]:
                continue  # has no values that can be read
            key = digest(event, slot)
            if self._plan.run == 0:
                if not optional or self._store.bytes_written + tensor.numel() * tensor.element_size() < BUDGET:
                    self._store.put(key, (list(fingerprint), on_host(tensor)))
            elif (first := self._store.get(key)) is not None and tuple(first[0]) != fingerprint:
                size, within = measure(first[1], on_host(tensor), self._plan.tolerance)
                fields = {"site": mark.number, "step": log.step, "slot": slot, "fingerprint": fingerprint[0]}
                log.writer.note("size", **fields, size={**vars(size), "grid": ()}, within=within)
