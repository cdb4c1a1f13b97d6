"""Measures a program's differing results in the runs that an audit makes anyway.

1. The first run keeps a signature of each result.
2. A later run that is compared with it saves the tensors of those results whose signature is new.
3. A run of the search measures its own results against the saved ones.

The outputs of modules in the first step are treated in the same way. So a program that repeats saves no tensor,
and a difference is measured however late it comes. A tensor that is made from Python data is saved too, since a shadow
may begin with it.
"""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from detaudit.record.device.streams import Streams
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.kept import room_in
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.store import Store
from detaudit.record.values.fingerprints import digest, settled
from detaudit.record.values.host import is_plain_and_strided, on_host
from detaudit.record.values.sizes import BUDGET, is_sampled, measure
from detaudit.record.values.stored import StoredTensor, store_tensor
from detaudit.trace.events import FINGERPRINT
from detaudit.trace.notes import Measured
from detaudit.trace.plan import SizesTask

# The first run keeps this many signatures. Later results are not measured in this way.
MOST_SIGNATURES = 500_000
MOST_SAVES_OF_AN_ENTRY = 8
_FINGERPRINT = itemgetter(FINGERPRINT)
# This has the fingerprint and the values of each saved tensor of one result, by slot.
_Saved = dict[int, tuple[int, StoredTensor]]


class DifferingResults:
    """Does the part of one process, which `Run.sizes_task` gives."""

    def __init__(self, log: EventLog, streams: Streams) -> None:
        self._log = log
        self._streams = streams
        self._task = log.run.sizes_task
        self._store = Store(log.run.sizes_folder)
        self._site_numbers: dict[LoggedSite, int] = {}
        # This counts the results of each site in the step `_step`.
        self._counts: Counter[int] = Counter()
        self._step = 0
        self._signatures = array("q")
        # The next two are read when they are first needed, since a process gets its name late.
        self._first_signatures: set[int] | None = None
        self._saved: dict[int, _Saved] | None = None
        self._first_differing_steps: dict[int, int] = {}
        self._saves: Counter[str] = Counter()

    def wants_layers(self) -> bool:
        """Return whether the outputs of modules count as results. That costs time, so only the first step's do."""
        if self._task in (None, SizesTask.FOLLOW) or self._log.step or not self._streams.may_read_values():
            return False
        return self._store.bytes_written < BUDGET // 4

    def entry(self, site: LoggedSite, tensor: torch.Tensor, value: Any) -> StoredTensor | None:
        """Treat a tensor that is made from Python data as a result, but return what was saved in place of measuring."""
        if self._task is None or site.pooled or not is_plain_and_strided(tensor) or not self._may_look(site):
            return None
        if self._task in (SizesTask.MEASURE, SizesTask.FOLLOW):
            _, other = self._saved_for(self._event(site)).get(0, (0, None))
            return other
        if self._saves[site.key] < MOST_SAVES_OF_AN_ENTRY:
            self.result(site, [tensor], [value])
        return None

    def result(self, site: LoggedSite, tensors: Sequence[torch.Tensor], values: list[Any]) -> None:
        if self._task in (None, SizesTask.FOLLOW) or site.pooled or site.incidental or not self._may_look(site):
            return
        event = self._event(site)
        if self._task is SizesTask.MEASURE:
            self._measure(site, event, tensors, values)
            return
        fingerprints = self._fingerprints(values)
        signature = hash((event, *fingerprints))
        if self._task is SizesTask.SIGN:
            if len(self._signatures) < MOST_SIGNATURES:
                self._signatures.append(signature)
        elif self._is_new(signature):
            self._save(site, event, tensors, fingerprints)

    def _may_look(self, site: LoggedSite) -> bool:
        """On a device this takes a wait, which only a step with recorded ops and a single stream can afford."""
        streams = self._streams
        if streams.backend is None:
            return True
        return not site.shallow and streams.may_read_values()

    def _fingerprints(self, values: list[Any]) -> list[int]:
        fingerprints = list(map(_FINGERPRINT, values))
        if set(map(type, fingerprints)) == {int}:
            return fingerprints
        return [fingerprint for fingerprint, _ in settled(values)]

    def _event(self, site: LoggedSite) -> int:
        """Return a number that tells this result from all others of the process, and is the same in every run."""
        if site not in self._site_numbers:
            self._site_numbers[site] = xxh3_64_intdigest(site.key.encode())
        number = self._site_numbers[site]
        if self._step != self._log.step:
            self._step = self._log.step
            self._counts.clear()
        self._counts[number] += 1
        return hash((number, self._step, self._counts[number]))

    @property
    def _process(self) -> int:
        return digest(self._log.identity.key())

    def _is_new(self, signature: int) -> bool:
        if self._first_signatures is None:
            self._first_signatures = set(self._store.get(self._process) or ())
        are_all_known = 0 < len(self._first_signatures) < MOST_SIGNATURES
        return are_all_known and signature not in self._first_signatures

    def _save(self, site: LoggedSite, event: int, tensors: Sequence[torch.Tensor], fingerprints: list[int]) -> None:
        first_step = self._first_differing_steps.setdefault(self._site_numbers[site], self._step)
        if not is_sampled(self._step - first_step):
            return
        self._saves[site.key] += 1
        store = self._store
        room = room_in(store, BUDGET)
        saved: _Saved = {}
        for slot, (tensor, fingerprint) in enumerate(zip(tensors, fingerprints, strict=True)):
            # A tensor that cannot be read has a fingerprint of 0.
            if fingerprint and store.bytes_written + tensor.numel() * tensor.element_size() < room:
                saved[slot] = fingerprint, store_tensor(store, self._on_host(tensor))
        store.add_record((self._process, event, saved), at_once=True)
        # The program may close files that it does not know, so none is left open.
        store.close()

    def _saved_for(self, event: int) -> _Saved:
        if self._saved is None:
            own = self._process
            self._saved = {number: saved for process, number, saved in self._store.records() if process == own}
        return self._saved.get(event, {})

    def _measure(self, site: LoggedSite, event: int, tensors: Sequence[torch.Tensor], values: list[Any]) -> None:
        saved = self._saved_for(event)
        if not saved:
            return
        for slot, (tensor, fingerprint) in enumerate(zip(tensors, self._fingerprints(values), strict=True)):
            other_fingerprint, other = saved.get(slot, (fingerprint, None))
            if other is None or not fingerprint or other_fingerprint == fingerprint:
                continue
            size, _ = measure(self._on_host(tensor), other.load())
            size = replace(size, grid=())
            self._log.note(
                Measured(site=site, step=self._step, slot=slot, fingerprint=other_fingerprint, size=size, within=False)
            )

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._streams.looking((tensor,)):
            return on_host(tensor)

    def forked(self) -> None:
        self._signatures = array("q")
        self._first_signatures = None
        self._saved = None

    def finish(self) -> None:
        if self._signatures:
            self._store.put(self._process, self._signatures)
