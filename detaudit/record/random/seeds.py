"""Notes how generators are seeded, and supplies fixed seeds where the plan holds one."""

from collections import Counter
from types import FrameType

from detaudit.record.log.event_log import EventLog, Mark, in_pool, in_process_pool
from detaudit.trace.events import Seeded, Seeding, user_frame
from detaudit.trace.plan import HoldKind, seed_place


class Seeds:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._held = {hold.place for hold in log.plan.holds if hold.kind is HoldKind.SEED}
        self._counts: Counter[str] = Counter()
        self._noted: set[object] = set()
        self.turns = 0  # a hash of the order in which the program's own threads took over one of torch's generators

    def at(self, place: str) -> int | None:
        """The seed to use at `place`, if it is held."""
        if place not in self._held:
            return None
        self._counts[place] += 1
        if self._counts[place] == 2 - self._log.loads_data and not place.endswith(" start"):
            self._log.writer.note("reseeded", place=place)
        # A hold counts up, so that code which needs new numbers each time still gets them.
        # A remedy is tried exactly as it is handed over.
        return 0 if self._log.plan.trial else self._counts[place] - 1

    def at_start(self, family: str) -> int | None:
        return self.at(seed_place(Seeding(family=family, how=Seeded.NEVER)))

    def seeding(
        self, family: str, how: Seeded, call: str, frame: FrameType | None, *, shared: bool
    ) -> tuple[Seeding, int | None]:
        """Describe a call that seeds a generator, and give the seed that is to replace its own."""
        stack = self._log.frames.stack(frame)
        seeding = Seeding(family=family, how=how, call=call, stack=stack)
        if shared and family not in self._noted and (line := user_frame(stack)) and how is Seeded.VALUE:
            self._noted.add(family)
            self._log.writer.note("seeded", family=family, frame=vars(line))
        return seeding, self.at(seed_place(seeding))

    def note_if_pool_shares(self, mark: Mark, seeding: Seeding) -> None:
        """In a process pool, the tasks that a worker happens to get share whatever was seeded before them."""
        if in_process_pool(mark.site.stack) and not in_process_pool(seeding.stack):
            self.shared(mark, seeding.family)

    def shared(self, mark: Mark, family: str) -> None:
        """Another thread drew from this generator last."""
        if mark.site.random and not (mark.site.seeding or in_pool(mark.site.stack)):
            self.turns = hash((self.turns, self._log.thread().number))
        if mark not in self._noted:
            self._noted.add(mark)
            self._log.writer.note("shared", site=mark.number, step=self._log.step, family=family)
