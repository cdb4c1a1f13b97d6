"""Measures how much results and layers differ from the first run's.

A hash shows only that two tensors differ. So where a size is wanted, the first run of a round stores its tensors, and
each later run loads those whose hashes differ and writes a `Measured` note.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from detaudit.record import internals, tensor_parts
from detaudit.record.device.postponed import PostponedFingerprint
from detaudit.record.device.streams import Streams
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.values.fingerprints import digest, settled
from detaudit.record.values.sizes import measure, on_host
from detaudit.record.values.store import Store
from detaudit.terms import Role
from detaudit.trace.notes import Measured
from detaudit.trace.plan import MeasureRun, TrialRun

# At most this many bytes are stored for figures that no verdict depends on.
BUDGET = 1 << 30


def is_sampled(step: int) -> bool:
    """Return whether to measure `step`, counted from the first difference: the first 32, then 8 for each doubling."""
    return step >= 0 and (step < 32 or step % (1 << (step.bit_length() - 4)) == 0)


class _Offer(NamedTuple):
    """The tensors of one event, to be stored or measured. `event` tells it from any other of the run."""

    site: LoggedSite
    step: int
    event: object
    tensors: list[torch.Tensor]
    values: list[Any]
    optional: bool


class Measurements:
    def __init__(self, log: EventLog, store: Store, streams: Streams) -> None:
        self._log, self._store, self._plan, self._streams = log, store, log.plan, streams
        kind = self._plan.kind
        self._step, self._layers = (kind.step, kind.layers) if isinstance(kind, MeasureRun) else (None, frozenset())
        self._samples = isinstance(kind, MeasureRun) or (isinstance(kind, TrialRun) and kind.measured)
        self._measures_all = self._plan.tolerance is not None
        self._counts: Counter[tuple[str, int]] = Counter()
        # These offers wait for the end of a delay (see `intervene/delays.py`).
        self._waiting: deque[_Offer] = deque()
        self._waiting_bytes = 0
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
        """During a capture, have each replay copy the tensors and pass them to `offer`. Return True in a capture."""
        if capture := self._streams.capturing():
            with internals.plain_torch(), self._streams.looking(tensors):
                kept = [
                    tensor if tensor is None else tensor_parts.unwrap(tensor).detach().clone() for tensor in tensors
                ]
            capture.script.append(lambda replayed: offer(site, kept, replayed(values)))
        return capture is not None

    def _offer(self, site: LoggedSite, tensors: Sequence[torch.Tensor], values: list[Any], optional: bool) -> None:
        """Store the values in the first run, and measure them in the others. `optional` ones share a budget."""
        log = self._log
        self._counts[site.key, log.step] += 1
        event = log.identity.key(), site.key, log.step, self._counts[site.key, log.step]
        offer = _Offer(site, log.step, event, list(tensors), values, optional)
        if self._streams.delayed and self._waiting_bytes < BUDGET:
            self._keep_for_later(offer)
        else:
            self.catch_up()
            self._take(offer)

    def _keep_for_later(self, offer: _Offer) -> None:
        """Keep copies until the delay ends. Fetching now would wait it out, and hide the missing wait that it tests."""
        for slot, (fingerprint, *_) in enumerate(offer.values):
            if isinstance(fingerprint, PostponedFingerprint):
                fingerprint.on_taken.append(partial(self._copy, offer.tensors, slot))
            elif fingerprint:
                self._copy(offer.tensors, slot)
        self._waiting.append(offer)

    def _copy(self, tensors: list[torch.Tensor], slot: int) -> None:
        with self._log.thread().pause(), internals.plain_torch(), self._streams.looking([tensors[slot]]):
            copy = tensors[slot] = tensor_parts.unwrap(tensors[slot]).detach().clone()
            self._streams.add_own(copy, writes=True)
        self._waiting_bytes += copy.numel() * copy.element_size()

    def catch_up(self) -> None:
        """Store or measure the values that have waited for the end of a delay."""
        while self._waiting:
            try:
                offer = self._waiting.popleft()
            except IndexError:
                # Another thread came first.
                break
            self._take(offer)
        self._waiting_bytes = 0

    def forked(self) -> None:
        internals.keep_for_good(self._waiting)
        self._waiting = deque()

    def _take(self, offer: _Offer) -> None:
        log = self._log
        site, step, event, tensors, values, optional = offer
        # This comes first, since settling replaces a tensor whose delayed copy arrives now with a clone of it.
        fingerprints = settled(values)
        for slot, (tensor, fingerprint) in enumerate(zip(tensors, fingerprints, strict=True)):
            if not fingerprint[0]:
                # The tensor has no values that can be read.
                continue
            key = digest(event, slot)
            if log.run.number == 0:
                if not optional or self._store.bytes_written + tensor.numel() * tensor.element_size() < BUDGET:
                    self._store.put(key, (list(fingerprint), self._on_host(tensor)))
            elif (first := self._store.get(key)) is not None and tuple(first[0]) != fingerprint:
                size, within = measure(first[1], self._on_host(tensor), self._plan.tolerance)
                log.note(
                    Measured(
                        site=site,
                        step=step,
                        slot=slot,
                        fingerprint=fingerprint[0],
                        size=replace(size, grid=()),
                        within=within,
                    )
                )

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._streams.looking((tensor,)):
            return on_host(tensor)
