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

from xxhash import xxh3_64_intdigest

from detaudit.record.frames import arguments_of, true_caller
from detaudit.record.lines.callees import library_behind, unused_seed_argument
from detaudit.record.lines.digests import Digests
from detaudit.record.lines.first_values import FirstValue, kind_of_items
from detaudit.record.lines.lookup import is_instance
from detaudit.record.lines.probes import Probe
from detaudit.record.lines.work_names import WorkNames
from detaudit.record.log.event_log import EventLog
from detaudit.record.store import Store
from detaudit.terms import Differs, Frame
from detaudit.trace.notes import Items, Probed
from detaudit.trace.plan import Hold, LineRun
from detaudit.trace.sites import Kind
from detaudit.trace.statements import COMPREHENSIONS, StatementKey

# A turn is slow if it takes longer than this.
SLOW_TURN_SECONDS = 0.001
# A probe is switched off once its slow turns have taken this long in all.
MAX_SECONDS_PER_PROBE = 10.0
# A statement that is only prepared is given up after this many turns of one probe. All of them are given up once
# their slow turns have taken this long together.
MOST_PREPARED_TURNS = 2000
MOST_PREPARED_SECONDS = 1.0
MOST_PREPARED_BYTES = 16 << 20
# A key has the probe's expression, the role in which it acts, and the process or task that does the work.
Key = tuple[Any, ...]
# These are the arguments that a call changed in place, each with its position and its new state.
ChangedArguments = tuple[tuple[int, FirstValue], ...]
# A turn of the first run has its inputs, the fields of its `FirstValue`, and the arguments that it changed. These are
# plain tuples, since there may be millions.
Turn = tuple[object, tuple[Any, ...], ChangedArguments]
T = TypeVar("T")


class TurnDetails(NamedTuple):
    """Describes the call or expression that gave a value, for the `Probed` note."""

    probe: int
    # This is None if the expression is no call.
    callee: Any = None
    positional_count: int = 0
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
        in_any_process = self._replace(process=None)
        return self, in_any_process, self._replace(data=None), in_any_process._replace(data=None)


@dataclass
class TurnSeries:
    """The first run's turns under one key, and how far this run has come through them."""

    first_turns: list[Turn]
    count: int = 0
    # A call has left its arguments in another state than in the first run.
    is_changed_in_place: bool = False
    last_note: Probed | None = None
    # A note has been sent from inside each of these modules.
    noted_modules: set[str | None] = field(default_factory=set)
    _first_fingerprints: set[int | None] = field(default_factory=set)
    # This is the sum of this run's fingerprints, less that of the first run's. Order does not change a sum.
    _surplus: int = 0

    def next(self) -> Turn | None:
        """Count a turn of this run, and return the first run's matching turn if it had that many."""
        self.count += 1
        if self.count > len(self.first_turns):
            return None
        return self.first_turns[self.count - 1]

    def add_difference(self, fingerprint: int | None, first_fingerprint: int | None) -> None:
        self._surplus += (fingerprint or 0) - (first_fingerprint or 0)

    @property
    def is_only_reordered(self) -> bool:
        """Whether the values so far are the first run's, in any order."""
        return self.count > 1 and self._surplus == 0 and not self.is_changed_in_place

    def first_run_had(self, fingerprint: int | None) -> bool:
        """Return whether the first run had this value at any turn."""
        if not self._first_fingerprints:
            self._first_fingerprints = {value[0] for _, value, _ in self.first_turns}
        return fingerprint in self._first_fingerprints


class Turns:
    """The turns of all probes in one process. The first run stores them, and a later run reads them back."""

    def __init__(self, log: EventLog, digests: Digests, probes: list[Probe], prepared: frozenset[StatementKey]) -> None:
        """The `prepared` statements are not held. The first run stores their turns for a later round."""
        self._log = log
        self._digests = digests
        self._probes = probes
        self._store = Store.create(Path(log.run.store, "held"))
        self._work_names = WorkNames(log)
        self._is_first_run = log.run.number == 0
        self._is_traced = isinstance(log.plan.kind, LineRun)
        self._first_turns = {} if self._is_first_run else _read_turns(self._store)
        # A later round may have fewer probes, so a key cannot have a probe's number.
        self._probe_keys = [xxh3_64_intdigest(repr(probe.expression).encode()) for probe in probes]
        # Each probe of a prepared statement has its number of turns here.
        self._prepared_turns = {number: 0 for number, probe in enumerate(probes) if probe.statement in prepared}
        self._prepared_seconds = 0.0
        for statement in prepared:
            log.kept.list(Hold.of_line(statement, whole_value=True))
        self._series: dict[Key, TurnSeries] = {}
        self._slow_seconds: dict[int, float] = defaultdict(float)

    def finish(self) -> None:
        """Write what is left, and note each series that turned out to have the first run's values in another order."""
        self._store.close()
        for series in list(self._series.values()):
            if series.last_note and series.is_only_reordered:
                self._log.note(replace(series.last_note, differs=Differs.ORDER, items=Items.UNSORTABLE))

    def only_stores(self, probe: int) -> bool:
        """Return whether the probe leaves its values as they are. A prepared one acts alike in all traced runs."""
        return self._is_first_run or probe in self._prepared_turns

    def is_active(self, probe: int) -> bool:
        if probe in self._prepared_turns:
            return self._log.open and self._is_still_prepared(probe)
        return self._log.open and self._slow_seconds[probe] < MAX_SECONDS_PER_PROBE

    def _is_still_prepared(self, probe: int) -> bool:
        turns = self._prepared_turns[probe]
        if turns > MOST_PREPARED_TURNS:
            return False
        if turns < MOST_PREPARED_TURNS and self._prepared_seconds < MOST_PREPARED_SECONDS:
            self._prepared_turns[probe] += 1
            return True
        self._give_up(probe)
        return False

    def gives_up_on(self, probe: int, value: Any) -> bool:
        """Give up a prepared probe if its value is too large to copy in case it is needed. Return whether it was."""
        is_array = probe in self._prepared_turns and is_instance(value, "numpy", "ndarray")
        if not is_array or value.nbytes <= MOST_PREPARED_BYTES:
            return False
        self._give_up(probe)
        return True

    def _give_up(self, probe: int) -> None:
        self._prepared_turns[probe] = MOST_PREPARED_TURNS + 1
        self._log.kept.list(Hold.of_line(self._probes[probe].statement, whole_value=True), is_whole=False)

    def run_paused(self, probe: int, work: Callable[..., T], *args: Any) -> T:
        """Do a probe's own work with recording paused, and count its time against the probe's budget."""
        thread = self._log.thread()
        started = time.perf_counter()
        thread.paused += 1
        # Hashing a deep object may fill the stack, and Python drops a trace function that fails for that reason.
        tracer = sys.gettrace() if self._is_traced else None
        if tracer:
            sys.settrace(None)
        try:
            return work(*args)
        finally:
            if tracer:
                sys.settrace(tracer)
            thread.paused -= 1
            seconds = time.perf_counter() - started
            if seconds > SLOW_TURN_SECONDS:
                self._slow_seconds[probe] += seconds
                if probe in self._prepared_turns:
                    self._prepared_seconds += seconds

    def key(self, probe: int, role: str, inputs: object) -> Key:
        """Return the key of the series that this turn belongs to.

        Pooled work has no order, so there a turn is counted among those of one task with equal inputs. A task is known
        by the integers and strings that its function was given, and by its data and process if the first run had the
        same.
        """
        probe_key = self._probe_keys[probe]
        if process := self._work_names.current():
            return probe_key, role, process
        arguments = self._task_arguments()
        names = self._digests.of([argument for argument in arguments if type(argument) in (int, str)])
        data = self._digests.of([argument for argument in arguments if _is_data(argument)])
        identity = self._log.identity
        exact = TaskKey(
            call=(probe_key, role, inputs, names.fingerprint),
            data=(data.fingerprint,),
            process=(identity.guess_name(), identity.launch),
        )
        for key in exact.widened():
            if key in self._first_turns:
                return key
        return exact

    def store(self, key: Key, inputs: object, value: FirstValue, changed: ChangedArguments = ()) -> None:
        """Store a turn of the first run."""
        if self._is_first_run:
            turn = inputs, tuple(value), changed
            self._store.add_record((key, turn), at_once=bool(self._log.identity.parent))

    def series(self, key: Key) -> TurnSeries:
        if series := self._series.get(key):
            return series
        # Another thread may be adding the same series.
        return self._series.setdefault(key, TurnSeries(self._first_turns.get(key, [])))

    def needs_note(self, series: TurnSeries, *, is_held: bool) -> bool:
        """Return whether a difference needs a note: it is the first, the first not held, or in a new module."""
        if series.last_note is None:
            return True
        if series.last_note.held and not is_held:
            return True
        return self._log.thread().scope.context.module not in series.noted_modules

    def note(self, series: TurnSeries, details: TurnDetails, differs: Differs, items: Any, *, is_held: bool) -> None:
        """Tell the auditor that a turn differed. `items` are its value's items, from which the advice is chosen."""
        log = self._log
        thread = log.thread()
        probe = self._probes[details.probe]
        library = ""
        seed_argument = ""
        if details.callee is not None:
            library = library_behind(details.callee, self._digests)
            seed_argument = unused_seed_argument(details.callee, details.positional_count, details.keywords)
        was_always_held = series.last_note is None or series.last_note.held
        series.noted_modules.add(thread.scope.context.module)
        series.last_note = Probed(
            site=log.site(Kind.ENTRY, "", thread.phase, thread, true_caller(sys._getframe())),
            step=log.step,
            run=log.run.number,
            statement=probe.statement,
            expression=probe.expression,
            differs=differs,
            held=is_held and was_always_held,
            items=kind_of_items(items),
            is_set=details.is_set,
            in_place=details.in_place,
            library=library,
            defaults=details.defaults,
            seed_argument=seed_argument,
        )
        log.note(series.last_note)
        # A worker may be ended without warning.
        if log.identity.parent:
            log.writer.flush()

    def _task_arguments(self) -> list[object]:
        """Return the arguments of the user's innermost function on the stack."""
        frame: FrameType | None = sys._getframe(1)
        while frame:
            code = frame.f_code
            if self._log.frames.is_user(code.co_filename) and code.co_name not in COMPREHENSIONS:
                return arguments_of(frame)
            frame = frame.f_back
        return []


def _read_turns(store: Store) -> dict[Key, list[Turn]]:
    """Return the first run's turns. That of a task is listed under each key by which a later task may look for it."""
    turns: dict[Key, list[Turn]] = defaultdict(list)
    for stored_key, turn in store.records():
        keys = stored_key.widened() if isinstance(stored_key, TaskKey) else [stored_key]
        for key in keys:
            turns[key].append(turn)
    return turns


def _is_data(value: object) -> bool:
    return is_instance(value, "torch", "Tensor") or is_instance(value, "numpy", "ndarray")
