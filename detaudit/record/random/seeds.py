"""Notes how generators are seeded, and supplies the seeds of those that the plan holds."""

import inspect
import os
import sys
import threading
from collections import Counter
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from xxhash import xxh32_intdigest

from detaudit.record.chance.extremes import Extremes
from detaudit.record.frames import is_own, is_stdlib, task_of
from detaudit.record.lines.callees import seed_argument
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.random.kept_seeds import KeptSeeds, plain_seed
from detaudit.trace.notes import FirstSeeding, Reseeded, SeededOften, SharedDraw
from detaudit.trace.plan import HoldKind, TrialRun
from detaudit.trace.sites import Place, Seeded, Seeding, SeedPlace, in_pool, in_process_pool, user_frame

# A seed is given at a call that seeds, or at a draw from a generator whose seeding was not seen.
AnyPlace = Place | SeedPlace
Key = TypeVar("Key")


class _SeedParameter(NamedTuple):
    """A library function that the user called, and its parameter for a seed. Both are empty if there is none."""

    function: str = ""
    name: str = ""


class _PoolTask(NamedTuple):
    """A task of a pool, and how often it has come to each place."""

    frame: FrameType
    visits: Counter[AnyPlace]


class Seeds:
    """Decides the seed for each held place, and notes seedings and shared generators, for all three libraries."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self.extremes = Extremes(log)
        self.kept = KeptSeeds(log)
        # The number of a hold picks one of many fixed seeds, so that the search can try several.
        self._hold_numbers = {hold.place: hold.number for hold in log.plan.holds_of(HoldKind.SEED)}
        self._visits: Counter[AnyPlace] = Counter()
        self._visits_of_replicas: Counter[tuple[AnyPlace, int]] = Counter()
        self._latest_task_of_thread: dict[int, _PoolTask] = {}
        self._noted_families: set[str] = set()
        self._noted_shared_draws: set[tuple[LoggedSite, LoggedSite | None]] = set()
        # There is one hash for each generator, since replicas on separate devices draw in any order.
        self._order_of_threads: dict[int, int] = {}

    @property
    def turns(self) -> int:
        """A hash of the order in which the program's own threads took over each of torch's generators."""
        if not self._order_of_threads:
            return 0
        return hash(tuple(sorted(self._order_of_threads.values())))

    def seeding(
        self, family: str, how: Seeded, call: str, frame: FrameType | None, own: object, *, is_global: bool
    ) -> tuple[Seeding, Any]:
        """Describe a call that seeds a generator. Also return the seed that is to replace its `own`, if any."""
        stack = self._log.frames.stack(frame)
        parameter = self._seed_parameter(frame) if how is Seeded.ENTROPY else _SeedParameter()
        seeding = Seeding(
            family=family, how=how, call=call, stack=stack, through=parameter.function, argument=parameter.name
        )
        if is_global and how is Seeded.VALUE:
            self._note_if_first(seeding)
        return seeding, self.for_seeding(seeding, own)

    def for_seeding(self, seeding: Seeding, own: object = None) -> Any:
        return self.for_place(seeding.place, own, takes_any_seed=seeding.takes_any_seed)

    def for_place(self, place: AnyPlace, own: object = None, *, takes_any_seed: bool = False) -> Any:
        """Return the seed to use at `place`, or None to leave the generator's `own`, which may be unknown.

        A held place gets the first run's seed if that was kept, and else a fixed one. A place in `Run.reseeded` gets a
        random seed. So does a generator that `takes_any_seed` in a first run, since its own entropy cannot be kept.
        """
        seed = None
        if place in self._hold_numbers:
            seed = self._held_seed(place, own)
        elif place in self._log.run.reseeded or (takes_any_seed and self.kept.is_on):
            seed = int.from_bytes(os.urandom(4), "big")
        self.kept.keep(place, own if seed is None else seed)
        return seed

    def _held_seed(self, place: AnyPlace, own: object) -> Any:
        earlier_visits = _visit(self._visits, place)
        self._note_if_seeded_often(place, earlier_visits)
        repeats_first_run = self._log.kept.repeats(HoldKind.SEED, place)
        if repeats_first_run:
            seed = self.kept.of_first_run(place, earlier_visits)
        else:
            seed = self._fixed_seed(place, earlier_visits)
        if hold_number := self._hold_numbers[place]:
            return _seed_from(seed, hold_number)
        if not repeats_first_run or seed is None:
            return seed
        # The generator may have been put back to a later state, as checkpointing does, which seeding would undo.
        if plain_seed(own) == seed:
            return None
        self._log.note_once(Reseeded(place=place))
        return seed

    def _fixed_seed(self, place: AnyPlace, earlier_visits: int) -> int:
        """Return the seed of a held place. It counts up, so that code which needs new numbers gets them."""
        # A trial uses the constant seed of the fix that is handed over.
        if isinstance(self._log.plan.kind, TrialRun):
            return 0
        # Replicas come here in any order, so each has seeds of its own.
        if replica := self._log.thread().replica:
            visits_of_replica = _visit(self._visits_of_replicas, (place, replica))
            return hash((replica, visits_of_replica)) % 2**32
        # Any worker of a pool may get the task, so the count starts again in each task.
        if task_frame := task_of(sys._getframe()):
            return _visit(self._task_at(task_frame).visits, place)
        return earlier_visits

    def _task_at(self, frame: FrameType) -> _PoolTask:
        thread = threading.get_ident()
        task = self._latest_task_of_thread.get(thread)
        if task is None or task.frame is not frame:
            task = _PoolTask(frame, Counter())
            self._latest_task_of_thread[thread] = task
        return task

    def _seed_parameter(self, frame: FrameType | None) -> _SeedParameter:
        """Return the parameter through which the user could pass a seed to the library code that runs at `frame`."""
        found = _SeedParameter()
        while frame is not None:
            code = frame.f_code
            if self._log.frames.is_user(code.co_filename):
                return found
            if not is_own(code.co_filename) and not is_stdlib(code.co_filename):
                parameter = _seed_parameter_of(frame)
                # A decorator, which is recognised by its `**kwargs`, passes a seed on without naming it.
                is_decorator = code.co_flags & inspect.CO_VARKEYWORDS
                if parameter.name or not is_decorator:
                    found = parameter
            frame = frame.f_back
        return _SeedParameter()

    def _note_if_first(self, seeding: Seeding) -> None:
        """Note the first of the user's lines that seeds a library's global generator."""
        if seeding.family in self._noted_families:
            return
        if line := user_frame(seeding.stack):
            self._noted_families.add(seeding.family)
            self._log.note(FirstSeeding(family=seeding.family, frame=line))

    def _note_if_seeded_often(self, place: AnyPlace, earlier_visits: int) -> None:
        # Each of a loader's workers starts anew in each epoch, so there even a first seeding is a repeat.
        visits_before_first_repeat = 0 if self._log.loads_data else 1
        is_start_of_process = isinstance(place, SeedPlace) and place.line is None
        if earlier_visits == visits_before_first_repeat and not is_start_of_process:
            self._log.note(SeededOften(place=place))

    def note_if_pool_shares(self, site: LoggedSite, seeding: Seeding) -> None:
        """Note a draw in a process pool from a generator that was seeded before the task, and so is shared by tasks."""
        if in_process_pool(site.stack) and not in_process_pool(seeding.stack):
            self.note_shared(site)

    def note_shared(self, site: LoggedSite, generator_id: int = 0, earlier: LoggedSite | None = None) -> None:
        """Note that another thread, at the site `earlier`, has drawn from the generator that `site` draws from."""
        continues_torch_generator = site.random and not site.seeding
        if continues_torch_generator and not in_pool(site.stack):
            order_so_far = self._order_of_threads.get(generator_id, 0)
            self._order_of_threads[generator_id] = hash((order_so_far, self._log.thread().number))
        if (site, earlier) not in self._noted_shared_draws:
            self._noted_shared_draws.add((site, earlier))
            self._log.note(SharedDraw(site=site, step=self._log.step, earlier=earlier))


def _visit(visits: Counter[Key], key: Key) -> int:
    """Count one more visit, and return how many came before it."""
    earlier_visits = visits[key]
    visits[key] += 1
    return earlier_visits


def _seed_from(*parts: object) -> int:
    return xxh32_intdigest(repr(parts).encode())


def _seed_parameter_of(frame: FrameType) -> _SeedParameter:
    """Return the parameter for a seed of the function that runs in `frame`. A constructor is named by its class."""
    code = frame.f_code
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    name = seed_argument(parameters)
    if not name:
        return _SeedParameter()
    if code.co_name == "__init__":
        instance = frame.f_locals[parameters[0]]
        return _SeedParameter(type(instance).__name__, name)
    return _SeedParameter(code.co_name, name)
