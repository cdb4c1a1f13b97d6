"""A place where two runs were seen to start differing, before any experiment has confirmed it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from detaudit.record.log.event_log import in_process_pool
from detaudit.trace.events import Seeded, Site
from detaudit.trace.plan import OUTPUTS, Hold, HoldKind, draw_place, seed_place


class Symptom(Enum):
    """What was seen."""

    # These speak for themselves.
    KERNEL = auto()  # equal inputs, different outputs
    UNSEEDED = auto()
    UNINITIALIZED = auto()
    # These may only echo an earlier difference that took a way round torch. Each is blamed only once it comes first.
    SHARED = auto()  # a generator that several threads draw from
    ARRIVAL = auto()  # a DataLoader that hands out batches as they arrive
    RESEEDED = auto()  # a generator that was given different seeds
    FILE = auto()
    OPAQUE = auto()  # a custom op or compiled graph with equal inputs and different outputs
    UNSEEN_WRITE = auto()
    ENTRY = auto()
    CONSTANT = auto()  # an argument that is no tensor
    VIEW = auto()  # another part of the same tensor
    SWAP = auto()  # another tensor
    PARTING = auto()
    # These most likely come from another process or thread.
    UNTRACED = auto()
    COLLECTIVE = auto()

    @property
    def is_direct(self) -> bool:
        return self in (Symptom.KERNEL, Symptom.UNSEEDED, Symptom.UNINITIALIZED)

    @property
    def is_received(self) -> bool:
        return self in (Symptom.UNTRACED, Symptom.COLLECTIVE)


@dataclass(eq=False, kw_only=True)
class Origin:
    symptom: Symptom
    site: Site
    step: int
    position: int  # in its process; -1 in a pool, whose events have no order
    process: str
    rank: int | None = None
    slots: set[int] = field(default_factory=set)
    arguments: tuple[str, ...] = ()
    shapes: tuple[str, str] | None = None  # where they part
    only_in_first: bool | None = None  # which run has an event that the other lacks
    handover: Site | None = None  # where the memory was given to outside code
    counterpart: Site | None = None  # what the other run did instead
    first_draw: Site | None = None  # of a generator, since it was last seeded
    adopted: bool = False  # in memory that Python handed to torch here, and not another process
    relevant: bool = False  # reaches a result through tensors
    left_torch: bool = False  # was read into Python or by outside code

    @property
    def holds(self) -> frozenset[Hold]:
        """What would keep it fixed; empty if nothing would."""
        symptom, place = self.symptom, self.site.place
        # A value with no inputs is known by its turn, which is the same in each run only if a pool has one worker.
        in_turn = [Hold(HoldKind.SERIAL)] * (symptom is not Symptom.CONSTANT and in_process_pool(self.site.stack))
        if symptom in (Symptom.KERNEL, Symptom.OPAQUE):
            return frozenset([Hold(HoldKind.OUTPUTS, place)])
        if symptom in (Symptom.UNSEEN_WRITE, Symptom.UNTRACED):
            values = [Hold(HoldKind.VALUES, place, slot) for slot in self.slots]
            return frozenset(values and values + in_turn)
        if symptom in (Symptom.ENTRY, Symptom.CONSTANT):
            return frozenset([Hold(HoldKind.VALUES, place, OUTPUTS), *in_turn])
        if symptom is Symptom.UNINITIALIZED:
            return frozenset([Hold(HoldKind.FILL, place)])
        if symptom is Symptom.ARRIVAL:
            return frozenset([Hold(HoldKind.IN_ORDER, place)])
        if symptom is Symptom.SHARED:
            return frozenset([Hold(HoldKind.SERIAL)])
        if self.first_draw and (seeding := self.first_draw.seeding):
            seen = seeding.stack or seeding.how is Seeded.NEVER
            return frozenset([Hold(HoldKind.SEED, seed_place(seeding) if seen else draw_place(self.first_draw))])
        return frozenset()

    def follows(self, other: "Origin") -> bool:
        """Could this difference have come from `other`?"""
        unordered = other.process != self.process or other.site.pooled or self.site.pooled
        return other is not self and (unordered or other.position < self.position)


def seeding_symptom(site: Site) -> Symptom:
    if site.seeding is None:
        return Symptom.SHARED  # its state is as the last draw left it, so that draw was another thread's
    return Symptom.UNSEEDED if site.seeding.how is not Seeded.VALUE else Symptom.RESEEDED
