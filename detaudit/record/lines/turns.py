"""Matches each *turn* of a probe with the first run's, and tells the auditor of those that differ.

A turn is one value that passes through a probe. Turns with the same key form a series, and are matched in order.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from detaudit.record.frames import arguments_of, true_caller
from detaudit.record.lines.callees import library_behind, unused_seed_argument
from detaudit.record.lines.digests import Digests, is_instance
from detaudit.record.lines.keeping import FirstValue, kind_of_items
from detaudit.record.lines.probes import Probe
from detaudit.record.lines.spool import Spool
from detaudit.record.log.event_log import EventLog
from detaudit.terms import Differs, Frame
from detaudit.trace.notes import Items, Probed
from detaudit.trace.sites import Kind
from detaudit.trace.statements import COMPREHENSIONS
from detaudit.trace.visits import records_in

SLOW_S = 0.001
# A probe is switched off once its slow turns have taken this long in all.
SECONDS_FOR_ONE = 10.0
# A key has the probe's number, the part of it that acts, and the process or task that does the work.
Key = tuple[Any, ...]
# A turn of the first run has its inputs, its value, and the arguments that it changed, by position. These are plain
# tuples, since there may be millions.
Turn = tuple[object, tuple[Any, ...], tuple[tuple[int, FirstValue], ...]]
T = TypeVar("T")


class Occasion(NamedTuple):
    """Describes the call or expression that gave a value, for the `Probed` note."""

    probe: int
    callee: Any = None
    positional: int = 0
    # Only keywords with a value other than None are listed.
    keywords: tuple[str, ...] = ()
    ran_ops: bool = False
    is_set: bool = False
    in_place: bool = False
    defaults: tuple[Frame, ...] = ()


class TaskKey(NamedTuple):
    """The key of a series of turns in pooled work."""

    # This has the probe, its inputs, and the integers and strings that the task's function was given.
    call: Key
    # This is the fingerprint of the tensors and arrays that the task works on.
    data: tuple[int | None] | None
    # Threads of several ranks or loader workers may have tasks that look alike, so the process tells them apart.
    process: tuple[str, str] | None

    def widened(self) -> tuple["TaskKey", ...]:
        """Return this key, and then those that also match a task in another process or with other data."""
        elsewhere = self._replace(process=None)
        return self, elsewhere, self._replace(data=None), elsewhere._replace(data=None)


@dataclass
class TurnSeries:
    """The first run's turns under one key, and how far this run has come through them."""

    first: list[Turn]
    count: int = 0
    # The balance is zero if the values so far are the first run's, in any order.
    balance: int = 0
    # This is the latest note on the series.
    told: Probed | None = None
    # A note has been sent from inside each of these modules.
    modules: set[str | None] = field(default_factory=set)
    _known: set[int | None] = field(default_factory=set)

    def next(self) -> Turn | None:
        self.count += 1
        return self.first[self.count - 1] if self.count <= len(self.first) else None

    def has(self, fingerprint: int | None) -> bool:
        """Return whether the first run had this value at any turn."""
        self._known = self._known or {value[0] for _, value, _ in self.first}
        return fingerprint in self._known


class Turns:
    def __init__(self, log: EventLog, digests: Digests, probes: list[Probe]) -> None:
        self._log, self._digests, self._probes = log, digests, probes
        folder = Path(log.run.store, "held")
        self._spool, self.is_first = Spool(log, folder), log.run.number == 0
        self._first: dict[Key, list[Turn]] = defaultdict(list)
        for key, turn in () if self.is_first else records_in(folder):
            for each in key.widened() if isinstance(key, TaskKey) else [key]:
                self._first[each].append(turn)
        self._series: dict[Key, TurnSeries] = {}
        self._seconds: dict[int, float] = defaultdict(float)

    def finish(self) -> None:
        self._spool.flush()
        for series in list(self._series.values()):
            if series.told and series.count > 1 and not series.balance:
                self._log.note(replace(series.told, differs=Differs.ORDER, items=Items.UNSORTABLE))

    def is_open(self, probe: int) -> bool:
        return self._log.open and self._seconds[probe] < SECONDS_FOR_ONE

    def aside(self, probe: int, work: Callable[..., T], *args: Any) -> T:
        """Do a probe's own work with recording paused, and count its time against the probe's budget."""
        thread, started = self._log.thread(), time.perf_counter()
        thread.paused += 1
        try:
            return work(*args)
        finally:
            thread.paused -= 1
            if (taken := time.perf_counter() - started) > SLOW_S:
                self._seconds[probe] += taken

    def key(self, probe: int, part: str, inputs: object) -> Key:
        """Return the key of the series that this turn belongs to.

        Pooled work has no order, so there a turn is counted among those of one task with equal inputs. A task is known
        by the integers and strings that its function was given, and by its data and process if the first run had the
        same.
        """
        if process := self._spool.process():
            return probe, part, process
        given = self._arguments()
        names = self._digests.of([each for each in given if type(each) in (int, str)])
        data = self._digests.of(list(filter(_is_data, given)))
        identity = self._log.identity
        key = TaskKey(
            call=(probe, part, inputs, names.fingerprint),
            data=(data.fingerprint,),
            process=(identity.guess_name(), identity.launch),
        )
        return next((each for each in key.widened() if each in self._first), key)

    def keep(
        self, key: Key, inputs: object, value: FirstValue, changed: tuple[tuple[int, FirstValue], ...] = ()
    ) -> None:
        self._spool.add((key, (inputs, tuple(value), changed)))

    def series(self, key: Key) -> TurnSeries:
        return self._series.get(key) or self._series.setdefault(key, TurnSeries(self._first.get(key, [])))

    def is_news(self, series: TurnSeries, held: bool) -> bool:
        """Return whether a difference needs a note: it is the first, the first not held, or in a new module."""
        told = series.told
        return told is None or (told.held and not held) or self._log.thread().scope.context.module not in series.modules

    def tell(self, series: TurnSeries, occasion: Occasion, differs: Differs, items: Any, held: bool) -> None:
        log, probe, callee, thread = self._log, self._probes[occasion.probe], occasion.callee, self._log.thread()
        series.modules.add(thread.scope.context.module)
        series.told = Probed(
            site=log.site(Kind.ENTRY, "", thread.phase, thread, true_caller(sys._getframe())),
            step=log.step,
            run=log.run.number,
            statement=probe.statement,
            expression=probe.expression,
            differs=differs,
            held=held and (series.told is None or series.told.held),
            items=kind_of_items(items),
            is_set=occasion.is_set,
            in_place=occasion.in_place,
            library="" if callee is None else library_behind(callee, self._digests),
            defaults=occasion.defaults,
            seed_argument=""
            if callee is None
            else unused_seed_argument(callee, occasion.positional, occasion.keywords),
        )
        log.note(series.told)
        # A worker may be ended without warning.
        if log.identity.parent:
            log.writer.flush()

    def _arguments(self) -> list[object]:
        """Return the arguments of the user's innermost function on the stack."""
        frame: FrameType | None = sys._getframe(1)
        while frame and (
            not self._log.frames.is_user(frame.f_code.co_filename) or frame.f_code.co_name in COMPREHENSIONS
        ):
            frame = frame.f_back
        return arguments_of(frame) if frame else []


def _is_data(value: object) -> bool:
    return is_instance(value, "torch", "Tensor") or is_instance(value, "numpy", "ndarray")
