"""Notes how generators are seeded, and supplies fixed seeds where the plan holds one."""

import inspect
import os
import sys
import threading
from collections import Counter
from types import FrameType

from xxhash import xxh32_intdigest

from detaudit.record.chance.extremes import Extremes
from detaudit.record.frames import is_own, is_stdlib, task_of
from detaudit.record.lines.callees import seed_argument
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.trace.notes import FirstSeeding, SeededOften, SharedDraw
from detaudit.trace.plan import HoldKind, TrialRun
from detaudit.trace.sites import Place, Seeded, Seeding, SeedPlace, in_pool, in_process_pool, user_frame


class Seeds:
    """Decides the seed for each held place, and notes seedings and shared generators, for all three libraries."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self.extremes = Extremes(log)
        self._held = {hold.place: hold.number for hold in log.plan.holds if hold.kind is HoldKind.SEED}
        self._counts: Counter[Place | SeedPlace] = Counter()
        self._in_replicas: Counter[tuple[Place | SeedPlace, int]] = Counter()
        # For each thread of a pool, this has the frame of its latest task, and that task's own counts.
        self._tasks: dict[int, tuple[FrameType, Counter[Place | SeedPlace]]] = {}
        self._noted: set[object] = set()
        # There is one hash for each generator, since replicas on separate devices draw in any order.
        self._turns: dict[int, int] = {}

    @property
    def turns(self) -> int:
        """A hash of the order in which the program's own threads took over each of torch's generators."""
        return hash(tuple(sorted(self._turns.values()))) if self._turns else 0

    def at(self, place: Place | SeedPlace, *, unseeded: bool = False) -> int | None:
        """Return the seed to use at `place`, or None to leave the program's own.

        A held place gets a fixed seed. An `unseeded` generator in the first run gets one made from the plan's entropy,
        so that a later run which holds it can repeat those numbers. A place in `Run.reseeded` gets a random seed.
        """
        log, held = self._log, place in self._held
        repeatable = unseeded and log.plan.entropy and log.identity.guess_name() == "main"
        if not held and place in log.run.reseeded:
            return int.from_bytes(os.urandom(4), "big")
        if not held and not (repeatable and log.run.number == 0):
            return None
        earlier = self._counts[place]
        self._counts[place] += 1
        seed = self._held_seed(place, earlier) if held else 0
        if repeatable:
            seed = xxh32_intdigest(repr((log.plan.entropy, place, earlier)).encode())
        other = self._held.get(place, 0)
        return xxh32_intdigest(repr((seed, other)).encode()) if other else seed

    def _held_seed(self, place: Place | SeedPlace, earlier: int) -> int:
        # Each of a loader's workers starts anew in each epoch, so there even a first seeding is a repeat.
        is_first_repeat = earlier == (0 if self._log.loads_data else 1)
        at_start = isinstance(place, SeedPlace) and place.line is None
        if is_first_repeat and not at_start:
            self._log.note(SeededOften(place=place))
        # Replicas come here in any order, so each has seeds of its own.
        if replica := self._log.thread().replica:
            earlier = hash((replica, self._in_replicas[place, replica])) % 2**32
            self._in_replicas[place, replica] += 1
        elif task := task_of(sys._getframe()):
            # Any worker of a pool may get the task, so the count starts again in each task.
            earlier = self._count_in(task, place)
        # A trial uses the constant seed of the fix that is handed over. A hold counts up, so that code which needs new
        # numbers gets them.
        return 0 if isinstance(self._log.plan.kind, TrialRun) else earlier

    def _count_in(self, task: FrameType, place: Place | SeedPlace) -> int:
        """Return how often this task has come to `place` before, and count this time."""
        latest, counts = self._tasks.get(threading.get_ident(), (None, Counter()))
        counts = counts if latest is task else Counter()
        self._tasks[threading.get_ident()] = task, counts
        counts[place] += 1
        return counts[place] - 1

    def at_start(self, family: str) -> int | None:
        """Return the seed to give a library's global generator at the start of the process, if any."""
        seeding = Seeding(family=family, how=Seeded.NEVER)
        return self.at(seeding.place, unseeded=seeding.is_repeatable)

    def seeding(
        self, family: str, how: Seeded, call: str, frame: FrameType | None, *, shared: bool
    ) -> tuple[Seeding, int | None]:
        """Describe a call that seeds a generator. Also return the seed that is to replace its own, if any.

        `shared` says that the generator is the library's global one.
        """
        stack = self._log.frames.stack(frame)
        through, argument = self._argument(frame) if how is Seeded.ENTROPY else ("", "")
        seeding = Seeding(family=family, how=how, call=call, stack=stack, through=through, argument=argument)
        if shared and family not in self._noted and (line := user_frame(stack)) and how is Seeded.VALUE:
            self._noted.add(family)
            self._log.note(FirstSeeding(family=family, frame=line))
        return seeding, self.at(seeding.place, unseeded=seeding.is_repeatable)

    def _argument(self, frame: FrameType | None) -> tuple[str, str]:
        """Return the name of the library function that the user called, and of its parameter for a seed.

        Decorators, recognised by their `**kwargs`, are passed over. Both names are empty if there is no such parameter.
        """
        found = "", ""
        while frame is not None and not self._log.frames.is_user(frame.f_code.co_filename):
            code = frame.f_code
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            if not is_own(code.co_filename) and not is_stdlib(code.co_filename):
                if name := seed_argument(parameters):
                    is_init = code.co_name == "__init__"
                    found = type(frame.f_locals[parameters[0]]).__name__ if is_init else code.co_name, name
                elif not code.co_flags & inspect.CO_VARKEYWORDS:
                    found = "", ""
            frame = frame.f_back
        return found if frame else ("", "")

    def note_if_pool_shares(self, site: LoggedSite, seeding: Seeding) -> None:
        """Note a draw in a process pool from a generator that was seeded before the task, and so is shared by tasks."""
        if in_process_pool(site.stack) and not in_process_pool(seeding.stack):
            self.shared(site)

    def shared(self, site: LoggedSite, generator: int = 0, earlier: LoggedSite | None = None) -> None:
        """Note that another thread has drawn from this generator, at `earlier`."""
        if site.random and not (site.seeding or in_pool(site.stack)):
            self._turns[generator] = hash((self._turns.get(generator, 0), self._log.thread().number))
        if (site, earlier) not in self._noted:
            self._noted.add((site, earlier))
            self._log.note(SharedDraw(site=site, step=self._log.step, earlier=earlier))
