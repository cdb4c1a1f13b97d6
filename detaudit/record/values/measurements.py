"""Stores the first run's values where figures are wanted, and measures later runs against them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.device.streams import Streams
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.values.fingerprints import digest, settled
from detaudit.record.values.sizes import measure, on_host
from detaudit.record.values.store import Store
from detaudit.terms import Role
from detaudit.trace.notes import Measured
from detaudit.trace.plan import MeasureRun, TrialRun

BUDGET = 1 << 30  # bytes for figures that no verdict depends on


def is_sampled(step: int) -> bool:
    """Is this step after the first difference measured? Every one is at first, then eight for each doubling."""
    return step >= 0 and (step < 32 or step % (1 << (step.bit_length() - 4)) == 0)


class Measurements:
    def __init__(self, log: EventLog, store: Store, streams: Streams) -> None:
        self._log, self._store, self._plan, self._streams = log, store, log.plan, streams
        kind = self._plan.kind
        self._step, self._layers = (kind.step, kind.layers) if isinstance(kind, MeasureRun) else (None, frozenset())
        self._samples = isinstance(kind, MeasureRun) or (isinstance(kind, TrialRun) and kind.measured)
        self._measures_all = self._plan.tolerance is not None
        self._counts: Counter[tuple[str, int]] = Counter()
        self.last_step = False

    def result(self, site: LoggedSite, tensors: Sequence[torch.Tensor], values: list[Any]) -> None:
        if (self._measures_all or self._samples) and self._put_off(self.result, site, tensors, values):
            return
        if self._measures_all or (self.last_step and site.op == Role.ADVERSARIAL):
            self._offer(site, tensors, values, optional=False)
        elif self._samples and (self.last_step or is_sampled(self._log.step - (self._step or 0))):
            self._offer(site, tensors, values, optional=True)

    def layer(self, site: LoggedSite, tensors: Sequence[torch.Tensor], values: list[Any]) -> None:
        wanted = self._layers is None or (site.module, site.phase) in self._layers
        if wanted and not self._put_off(self.layer, site, tensors, values) and self._log.step == self._step:
            self._offer(site, tensors, values, optional=True)

    def _put_off(
        self, offer: Callable[..., None], site: LoggedSite, tensors: Sequence[torch.Tensor], values: list[Any]
    ) -> bool:
        """During a capture, have each replay keep the values, and offer those."""
        if capture := self._streams.capturing():
            with internals.plain_torch(), self._streams.looking(tensors):
                kept = [tensor if tensor is None else internals.unwrap(tensor).detach().clone() for tensor in tensors]
            capture.script.append(lambda replayed: offer(site, kept, replayed(values)))
        return capture is not None

    def _offer(self, site: LoggedSite, tensors: Sequence[torch.Tensor], values: list[Any], optional: bool) -> None:
        """Store the values in the first run, and measure them in the others. `optional` ones share a budget."""
        log = self._log
        self._counts[site.key, log.step] += 1
        event = log.identity.key(), site.key, log.step, self._counts[site.key, log.step]
        for slot, (tensor, fingerprint) in enumerate(zip(tensors, settled(values), strict=True)):
            if not fingerprint[0]:
                continue  # has no values that can be read
            key = digest(event, slot)
            if log.run.number == 0:
                if not optional or self._store.bytes_written + tensor.numel() * tensor.element_size() < BUDGET:
                    self._store.put(key, (list(fingerprint), self._on_host(tensor)))
            elif (first := self._store.get(key)) is not None and tuple(first[0]) != fingerprint:
                size, within = measure(first[1], self._on_host(tensor), self._plan.tolerance)
                log.note(
                    Measured(
                        site=site,
                        step=log.step,
                        slot=slot,
                        fingerprint=fingerprint[0],
                        size=replace(size, grid=()),
                        within=within,
                    )
                )

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._streams.looking((tensor,)):
            return on_host(tensor)
