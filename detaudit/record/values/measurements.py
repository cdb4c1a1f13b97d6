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
from detaudit.record.device.capture import Capture
from detaudit.record.device.postponed import PostponedFingerprint
from detaudit.record.device.streams import Streams
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.store import Store
from detaudit.record.values.differing import DifferingResults
from detaudit.record.values.fingerprints import digest, settled
from detaudit.record.values.host import on_host
from detaudit.record.values.sizes import BUDGET, is_sampled, measure
from detaudit.record.values.stored import store_tensor
from detaudit.terms import Role
from detaudit.trace.notes import Measured
from detaudit.trace.plan import MeasureRun, TrialRun


class _Request(NamedTuple):
    """The tensors of one event, to be stored or measured."""

    site: LoggedSite
    step: int
    # This tells the event from any other of the run, and is the same in every run.
    event: object
    tensors: list[torch.Tensor]
    values: list[Any]
    # No verdict depends on an optional request, so it is dropped once the budget is spent.
    optional: bool


class Measurements:
    def __init__(self, log: EventLog, store: Store, streams: Streams) -> None:
        self._log = log
        self._store = store
        self._streams = streams
        self._tolerance = log.plan.tolerance
        kind = log.plan.kind
        self._samples_results = isinstance(kind, MeasureRun) or (isinstance(kind, TrialRun) and kind.measured)
        # Layers are measured in this step. `_layers` has their modules and phases, or is None for all of them.
        self._step = kind.step if isinstance(kind, MeasureRun) else None
        self._layers = kind.layers if isinstance(kind, MeasureRun) else frozenset()
        self._counts: Counter[tuple[str, int]] = Counter()
        # These requests wait for the end of a delay (see `intervene/delays.py`).
        self._waiting: deque[_Request] = deque()
        self._waiting_bytes = 0
        self.last_step = False
        self.differing = DifferingResults(log, streams)

    def result(self, site: LoggedSite, tensors: Sequence[torch.Tensor], values: list[Any]) -> None:
        self.differing.result(site, tensors, values)
        has_tolerance = self._tolerance is not None
        if has_tolerance or self._samples_results:
            capture = self._streams.capturing()
            if capture:
                self._at_each_replay(capture, partial(self.result, site), tensors, values)
                return
        if has_tolerance or (self.last_step and site.op == Role.ADVERSARIAL):
            self._request(site, tensors, values, optional=False)
        elif self._samples_results and (self.last_step or is_sampled(self._log.step - (self._step or 0))):
            self._request(site, tensors, values, optional=True)

    def layer(self, site: LoggedSite, tensors: Sequence[torch.Tensor], values: list[Any]) -> None:
        is_wanted = self._layers is None or (site.module, site.phase) in self._layers
        if not is_wanted:
            return
        capture = self._streams.capturing()
        if capture:
            self._at_each_replay(capture, partial(self.layer, site), tensors, values)
        elif self._log.step == self._step:
            self._request(site, tensors, values, optional=True)

    def catch_up(self) -> None:
        """Store or measure the values that have waited for the end of a delay."""
        while self._waiting:
            try:
                request = self._waiting.popleft()
            except IndexError:
                # Another thread came first.
                break
            self._store_or_measure(request)
        self._waiting_bytes = 0

    def finish(self) -> None:
        self.catch_up()
        self.differing.finish()

    def forked(self) -> None:
        self.differing.forked()
        internals.keep_for_good(self._waiting)
        self._waiting = deque()

    def _at_each_replay(
        self, capture: Capture, receiver: Callable[..., None], tensors: Sequence[torch.Tensor], values: list[Any]
    ) -> None:
        """Have each replay of a CUDA graph copy the tensors, and pass the copies and their values to `receiver`."""
        with internals.plain_torch(), self._streams.looking(tensors):
            copies = [None if tensor is None else _clone(tensor) for tensor in tensors]
        capture.script.append(lambda replayed: receiver(copies, replayed(values)))

    def _request(self, site: LoggedSite, tensors: Sequence[torch.Tensor], values: list[Any], *, optional: bool) -> None:
        log = self._log
        self._counts[site.key, log.step] += 1
        event = log.identity.key(), site.key, log.step, self._counts[site.key, log.step]
        request = _Request(site, log.step, event, list(tensors), values, optional)
        if self._streams.delayed and self._waiting_bytes < BUDGET:
            self._keep_for_later(request)
        else:
            self.catch_up()
            self._store_or_measure(request)

    def _keep_for_later(self, request: _Request) -> None:
        """Keep copies until the delay ends. Fetching now would wait it out, and hide the missing wait that it tests."""
        for slot, (fingerprint, *_) in enumerate(request.values):
            if isinstance(fingerprint, PostponedFingerprint):
                fingerprint.on_taken.append(partial(self._replace_with_copy, request.tensors, slot))
            elif fingerprint:
                self._replace_with_copy(request.tensors, slot)
        self._waiting.append(request)

    def _replace_with_copy(self, tensors: list[torch.Tensor], slot: int) -> None:
        with self._log.thread().pause(), internals.plain_torch(), self._streams.looking([tensors[slot]]):
            copy = _clone(tensors[slot])
            tensors[slot] = copy
            self._streams.add_own(copy, writes=True)
        self._waiting_bytes += copy.numel() * copy.element_size()

    def _store_or_measure(self, request: _Request) -> None:
        # This comes first, since settling replaces a tensor whose delayed copy arrives now with a clone of it.
        values = settled(request.values)
        for slot, (tensor, value) in enumerate(zip(request.tensors, values, strict=True)):
            fingerprint, _ = value
            # A tensor that cannot be read has a fingerprint of 0.
            if not fingerprint:
                continue
            if self._log.run.number > 0:
                self._measure(request, slot, value)
            elif not request.optional or self._fits_budget(tensor):
                stored = store_tensor(self._store, self._on_host(tensor))
                self._store.put(digest(request.event, slot), (value, stored))

    def _fits_budget(self, tensor: torch.Tensor) -> bool:
        return self._store.bytes_written + tensor.numel() * tensor.element_size() < BUDGET

    def _measure(self, request: _Request, slot: int, value: tuple[int, int]) -> None:
        """Write a note if the first run has stored this tensor with another value."""
        first = self._store.get(digest(request.event, slot))
        if first is None:
            return
        first_value, first_tensor = first
        if first_value == value:
            return
        size, within = measure(first_tensor.load(), self._on_host(request.tensors[slot]), self._tolerance)
        fingerprint, _ = value
        size = replace(size, grid=())
        self._log.note(
            Measured(site=request.site, step=request.step, slot=slot, fingerprint=fingerprint, size=size, within=within)
        )

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._streams.looking((tensor,)):
            return on_host(tensor)


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor_parts.unwrap(tensor).detach().clone()
