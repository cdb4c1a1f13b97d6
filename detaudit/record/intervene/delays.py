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
from detaudit.record.store import Store
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.trace.notes import Trial
from detaudit.trace.sites import Place

# A delay lasts twice the time between the two uses plus this margin, up to a limit.
MARGIN_S = 0.05
MAX_DELAY_S = 2.0
# Delays are this many times as long in a round that tries harder.
PATIENCE = 5
# A pair of racing uses is tried this many times in a row, and after that at each power of two. One try is not enough,
# since at first the old values may well equal the new.
FIRST_TRIES = 4
# The tensors that `late_copy` makes are never freed, so their total size is limited.
MAX_KEPT_BYTES = 1 << 30
# A delay is given up if its racing use has not come after this long, since a run may take another path.
GIVE_UP_S = 60.0
_LOADING = "CUDA_MODULE_LOADING"
# This key is in the store once any process of the first run has planned a delay.
_ANY_DELAYS = digest("delays")
# A piece of work is known across runs by its place and replica, and by how often that place had been reached.
WorkKey = tuple[str, int]
# Each planned delay has its seconds, and the number of uses that race with it.
PlannedDelays = dict[WorkKey, tuple[float, int]]


class Delays:
    def __init__(self, log: EventLog, streams: Streams, store: Store, fingerprints: Fingerprints) -> None:
        self._log = log
        self._streams = streams
        self._store = store
        self._fingerprints = fingerprints
        # This counts the races between each pair of places, the earlier one first.
        self._race_counts: Counter[tuple[Place, Place]] = Counter()
        # This is None until the first work is queued.
        self._planned: PlannedDelays | None = None
        # These are the turns in the planned keys, which rule out most work without building its key.
        self._planned_turns: set[int] = set()
        # For each delayed work, this function tells whether its delay is over.
        self._is_over: dict[Work, Callable[[], bool]] = {}
        self._lock = threading.RLock()
        # Fillers are written on these streams, since the delayed one would write them too late.
        self._filler_streams: dict[torch.device, Stream] = {}
        self._late_copies: list[torch.Tensor] = []

    def install(self, undo: ExitStack) -> None:
        """Have CUDA load its kernels at the start, if this run will delay anything.

        By default it loads each at its first launch, and waits for the whole device to do so. That would end a delay
        just before the use that it was made for.
        """
        if self._may_delay() and self._store.path(_ANY_DELAYS).exists():
            # This leaves `os.environ` as it is, since the program may print that.
            os.putenv(_LOADING, "EAGER")
            undo.callback(_restore_variable, _LOADING)

    def before(self, work: Work, behind: Stream | None) -> None:
        """Delay the work that is about to be queued, if the first run has asked for that."""
        planned = self._planned
        if planned is None:
            planned = self._load()
        if work.turn in self._planned_turns and _key(work) in planned:
            _, racing_uses = planned[_key(work)]
            self._begin(work, behind, racing_uses)
        for delayed in list(self._streams.delayed):
            if work.seconds - delayed.seconds > GIVE_UP_S:
                self._end(delayed)

    def _begin(self, work: Work, behind: Stream | None, racing_uses: int) -> None:
        backend = self._streams.backend
        if backend is None:
            return
        # The first hash on a device checks its kernel, which would wait the delay out.
        self._fingerprints.prepare(work.stream.device)
        if behind:
            backend.wait(behind, work.stream)
        self._delay(work)
        self._streams.delayed[work] = racing_uses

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
        backend = self._streams.backend
        device = work.stream.device
        if backend is None or not self._can_copy_late(like, device):
            return None
        filler_stream = self._filler_streams.get(device)
        if filler_stream is None:
            filler_stream = self._filler_streams.setdefault(device, backend.new_stream(device))
        with internals.plain_torch(), internals.modes_off():
            with backend.on(filler_stream):
                late = torch.empty_like(like, pin_memory=like.is_cpu)
                provoke.fill(late, provoke.filler(late, self._log.run.number, 0))
            backend.wait(filler_stream, None)
            # CUDA may have waited for the device to make the first stream, or to allocate.
            if self._has_elapsed(work):
                self._delay(work)
            late.copy_(source, non_blocking=True)
        # The program's waits do not cover the filler's stream, which must therefore never get this memory back.
        self._late_copies.append(late)
        return late

    def _can_copy_late(self, like: torch.Tensor, device: torch.device) -> bool:
        if self._streams.captures or span_of(like) is None:
            return False
        # Only a copy to the device's own memory or to pinned memory is queued behind the delay.
        if like.device != device and not internals.is_pinned(like):
            return False
        kept_bytes = sum(tensor.nbytes for tensor in self._late_copies)
        return kept_bytes + like.nbytes <= MAX_KEPT_BYTES

    def on_racing_use(self, work: Work, place: Place, waiter: int) -> Trial:
        """Note a use that nothing has ordered after `work`, and return what becomes of it if no wait is added."""
        streams = self._streams
        if self._log.run.number == 0 and self._log.plan.provoke:
            with self._lock:
                self._plan(work, place)
        # Any thread may end a delay.
        with self._lock:
            if work not in streams.delayed:
                return Trial.UNTRIED
            is_over = self._is_over[work]
            streams.delayed[work] -= 1
        # Any wait of the host's counts here too.
        recorder_has_waited = streams.actual_order.is_done(work.stream.number, work.time, waiter)
        if recorder_has_waited:
            return Trial.UNTRIED
        return Trial.OUTLASTED if is_over() else Trial.RACED

    def end_completed(self) -> None:
        """Forget the delays whose uses have come, or that the program has waited out."""
        streams = self._streams
        for work, uses_to_come in list(streams.delayed.items()):
            if uses_to_come <= 0 or streams.program_order.is_done(work.stream.number, work.time, HOST):
                self._end(work)

    def end_if_over(self, work: Work) -> None:
        """Give up a delay that ended before its work was queued. The uses that race with that stay untried."""
        if self._has_elapsed(work):
            self._end(work)

    def _has_elapsed(self, work: Work) -> bool:
        """Return whether the work has a delay that the device has already got past."""
        is_over = self._is_over.get(work)
        return is_over is not None and is_over()

    def _end(self, work: Work) -> None:
        with self._lock:
            self._streams.delayed.pop(work, None)
            self._is_over.pop(work, None)

    def _plan(self, work: Work, later: Place) -> None:
        """In the first run, ask the later ones to delay `work`, if this race is one to try."""
        assert work.site is not None
        pair = work.site.place, later
        self._race_counts[pair] += 1
        count = self._race_counts[pair]
        is_power_of_two = count.bit_count() == 1
        if count > FIRST_TRIES and not is_power_of_two:
            return
        if self._planned is None:
            self._planned = {}
        seconds, racing_uses = self._planned.get(_key(work), (0.0, 0))
        between_uses = time.monotonic() - work.seconds
        needed = min(2 * between_uses + MARGIN_S, MAX_DELAY_S)
        self._planned[_key(work)] = max(seconds, needed), racing_uses + 1
        with self._log.thread().pause():
            self._store.put(self._store_key(), self._planned)
            self._store.put(_ANY_DELAYS, True)

    def _may_delay(self) -> bool:
        return self._log.run.number > 0 and self._log.plan.provoke

    def _load(self) -> PlannedDelays:
        """Read the delays that the first run has planned for this process."""
        stored: PlannedDelays = {}
        if self._may_delay():
            with self._log.thread().pause():
                stored = self._store.get(self._store_key()) or {}
        with self._lock:
            if self._planned is None:
                # The turns are set first, since other threads look without the lock.
                self._planned_turns = {turn for _, turn in stored}
                self._planned = stored
            return self._planned

    def _store_key(self) -> int:
        return digest("delays", self._log.identity.guess_name(), self._log.identity.launch)


def _restore_variable(name: str) -> None:
    """Give a variable of the process's environment the value that it has in `os.environ`."""
    if name in os.environ:
        os.putenv(name, os.environ[name])
    else:
        os.unsetenv(name)


def _key(work: Work) -> WorkKey:
    assert work.site is not None
    return repr((work.site.place, work.replica)), work.turn
