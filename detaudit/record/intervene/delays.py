"""Delays work that the program does not wait for, to show whether that matters.

The first run of a round adds each missing wait, and stores a list of the work that the waits were for. Later runs delay
that work and leave the wait out, so the two differ in nothing but the order of the two uses.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

import torch

from detaudit.record import internals
from detaudit.record.device.backend import Stream
from detaudit.record.device.order import HOST
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import Work, span_of
from detaudit.record.intervene import provoke
from detaudit.record.log.event_log import EventLog
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.record.values.store import Store
from detaudit.trace.notes import Trial
from detaudit.trace.sites import Place

MARGIN_S = 0.05
MAX_DELAY_S = 2.0
# Delays are this many times as long in a round that tries harder.
PATIENCE = 5
MAX_KEPT_BYTES = 1 << 30
# A delay is given up if its racing use has not come after this long, since a run may take another path.
GIVE_UP_S = 60.0
_LOADING = "CUDA_MODULE_LOADING"
# This key is in the store once any process of the first run has planned a delay.
_ANY_DELAYS = digest("delays")
# A piece of work is known across runs by its place and replica, and by how often that place had been reached.
Key = tuple[str, int]


class Delays:
    def __init__(self, log: EventLog, streams: Streams, store: Store, fingerprints: Fingerprints) -> None:
        self._log, self._streams, self._store = log, streams, store
        self._fingerprints = fingerprints
        self._seen: Counter[tuple[Place, Place]] = Counter()
        # Each planned delay has its seconds, and the number of uses that race with it.
        self._planned: dict[Key, tuple[float, int]] | None = None
        # These are the second halves of the planned keys, for a quick first test.
        self._turns: set[int] = set()
        self._is_over: dict[Work, Callable[[], bool]] = {}
        self._lock = threading.RLock()
        self._idle: dict[torch.device, Stream] = {}
        self._late_copies: list[torch.Tensor] = []

    def install(self, undo: ExitStack) -> None:
        """Have CUDA load its kernels at the start, if this run will delay anything.

        By default it loads each at its first launch, and waits for the whole device to do so. That would end a delay
        just before the use that it was made for.
        """
        if self._may_delay() and self._store.path(_ANY_DELAYS).exists():
            # This leaves `os.environ` as it is, since the program may print that.
            os.putenv(_LOADING, "EAGER")
            undo.callback(_put_back, _LOADING)

    def before(self, work: Work, behind: Stream | None) -> None:
        """Delay the work that is about to be queued, if the first run has asked for that."""
        planned = self._load() if self._planned is None else self._planned
        if work.turn in self._turns and (entry := planned.get(_key(work))) and self._streams.backend:
            # The first hash on a device checks its kernel, which would wait the delay out.
            self._fingerprints.prepare(work.stream.device)
            if behind:
                self._streams.backend.wait(behind, work.stream)
            self._delay(work)
            self._streams.delayed[work] = entry[1]
        for late in [each for each in list(self._streams.delayed) if work.seconds - each.seconds > GIVE_UP_S]:
            self._end(late)

    def _delay(self, work: Work) -> None:
        assert self._streams.backend is not None and self._planned is not None
        seconds, _ = self._planned[_key(work)]
        if self._log.plan.setup.patient:
            seconds *= PATIENCE
        self._is_over[work] = self._streams.backend.delay(work.stream, seconds)

    def late_copy(self, work: Work, source: torch.Tensor, like: torch.Tensor) -> torch.Tensor | None:
        """Return a tensor that holds a filler until the delayed work is done and then `source`, or None if none can.

        An allocator hands out the same block again and again, so the work's own output may hold the right values before
        it is written, from an earlier step or run.
        """
        backend, device = self._streams.backend, work.stream.device
        kept_bytes = sum(tensor.nbytes for tensor in self._late_copies) + like.nbytes * bool(span_of(like))
        is_queued = like.device == device or internals.is_pinned(like)
        if not (backend and span_of(like) and is_queued) or self._streams.captures or kept_bytes > MAX_KEPT_BYTES:
            return None
        idle = self._idle.get(device) or self._idle.setdefault(device, backend.new_stream(device))
        with internals.plain_torch(), internals.modes_off():
            with backend.on(idle):
                late = torch.empty_like(like, pin_memory=like.is_cpu)
                provoke.fill(late, provoke.filler(late, self._log.run.number, 0))
            backend.wait(idle, None)
            # CUDA may have waited for the device to make the first stream, or to allocate.
            if (is_over := self._is_over.get(work)) and is_over():
                self._delay(work)
            late.copy_(source, non_blocking=True)
        # The program's waits do not cover the idle stream, which must therefore never get this memory back.
        self._late_copies.append(late)
        return late

    def meet(self, work: Work, later: Place, waiter: int) -> Trial:
        """Note a use that nothing has ordered after `work`, and return what becomes of it if no wait is added."""
        streams = self._streams
        if self._log.run.number == 0 and self._log.plan.provoke:
            with self._lock:
                self._plan(work, later)
        # Any thread may end a delay.
        with self._lock:
            if work not in streams.delayed:
                return Trial.UNTRIED
            is_over = self._is_over[work]
            streams.delayed[work] -= 1
        if any(streams.actual.is_done(work.stream.number, work.time, each) for each in (waiter, HOST)):
            # The recorder itself had to wait for the work.
            return Trial.UNTRIED
        return Trial.OUTLASTED if is_over() else Trial.RACED

    def tidy(self) -> None:
        """Forget the delays whose uses have come, or that the program has waited out."""
        streams = self._streams
        for work, uses in list(streams.delayed.items()):
            if uses <= 0 or streams.meant.is_done(work.stream.number, work.time, HOST):
                self._end(work)

    def end_if_over(self, work: Work) -> None:
        """Give up a delay that ended before its work was queued. The uses that race with that stay untried."""
        if (is_over := self._is_over.get(work)) and is_over():
            self._end(work)

    def _end(self, work: Work) -> None:
        with self._lock:
            self._streams.delayed.pop(work, None)
            self._is_over.pop(work, None)

    def _plan(self, work: Work, later: Place) -> None:
        """In the first run, ask the later ones to delay `work`: the first four times, and then at each power of two."""
        assert work.site is not None
        seen = self._seen[work.site.place, later] = self._seen[work.site.place, later] + 1
        # One try is not enough, since at first the old values may well equal the new.
        if seen <= 4 or seen.bit_count() == 1:
            planned = self._planned = self._planned or {}
            seconds, uses = planned.get(_key(work), (0.0, 0))
            needed = min(2 * (time.monotonic() - work.seconds) + MARGIN_S, MAX_DELAY_S)
            planned[_key(work)] = max(seconds, needed), uses + 1
            with self._log.thread().pause():
                self._store.put(self._file(), planned)
                self._store.put(_ANY_DELAYS, True)

    def _may_delay(self) -> bool:
        return self._log.run.number > 0 and self._log.plan.provoke

    def _load(self) -> dict[Key, tuple[float, int]]:
        with self._log.thread().pause():
            stored = self._store.get(self._file()) if self._may_delay() else None
        with self._lock:
            if self._planned is None:
                # This is set first, since other threads look without the lock.
                self._turns = {turn for _, turn in stored or {}}
                self._planned = stored or {}
            return self._planned

    def _file(self) -> int:
        return digest("delays", self._log.identity.guess_name(), self._log.identity.launch)


def _put_back(variable: str) -> None:
    if variable in os.environ:
        os.putenv(variable, os.environ[variable])
    else:
        os.unsetenv(variable)


def _key(work: Work) -> Key:
    assert work.site is not None
    return repr((work.site.place, work.replica)), work.turn
