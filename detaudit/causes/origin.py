"""Where two runs were seen to start differing, before any experiment has confirmed it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from detaudit.terms import Role
from detaudit.trace.notes import MissingWait
from detaudit.trace.sites import Seeded, Site


class Symptom(Enum):
    """How a difference first showed in two traces."""

    # Direct: these cannot follow from an earlier difference.
    KERNEL = auto()  # one of torch's ops had equal inputs and different outputs
    UNSEEDED = auto()  # a draw from a generator that was given no seed
    UNINITIALIZED = auto()  # an allocation was read before it was written
    COLLECTIVE = auto()  # a collective had equal inputs on every rank, and different outputs
    # These may only echo an earlier difference that took a way round torch. Each is blamed only once it comes first.
    SHARED = auto()  # a draw from a generator that several threads use
    RACE = auto()  # a use that lacked a wait was made to come before the work that it clashes with
    ARRIVAL = auto()  # a DataLoader hands out batches as they arrive
    OVERTAKEN = auto()  # a tensor changed while a thread had yet to save it
    RESEEDED = auto()  # a draw from a generator that was given different seeds
    FILE = auto()  # a test of whether a file exists came out differently
    OPAQUE = auto()  # a custom op or compiled graph had equal inputs and different outputs
    UNSEEN_WRITE = auto()  # a tensor changed, and no op wrote to it
    ENTRY = auto()  # a tensor made from Python data differs
    CONSTANT = auto()  # an argument that is no tensor differs
    VIEW = auto()  # an op got another part of the same tensor
    SWAP = auto()  # an op got another tensor
    PARTING = auto()  # only one run has the event
    # Received: these most likely come from another process or thread.
    UNTRACED = auto()  # a tensor differs that no event has made
    RECEIVED = auto()  # a collective delivered different values, and its inputs were not known to be equal
    # No origin at all, but the place from which to look closer.
    UNWATCHED = auto()  # a value differs that was made while ops were not recorded

    @property
    def is_direct(self) -> bool:
        return self in (Symptom.KERNEL, Symptom.UNSEEDED, Symptom.UNINITIALIZED, Symptom.COLLECTIVE)

    @property
    def is_received(self) -> bool:
        return self in (Symptom.UNTRACED, Symptom.RECEIVED)


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    """The first difference in what one line of code has printed, or in one file."""

    role: Role
    name: str  # of the stream or file
    first: str  # each run's version, as a reader is shown it
    second: str
    site: Site
    step: int
    pattern: str = ""  # a glob that finds the file in any run with the same clock
    where: str = ""  # in the file
    process: str = "main"
    rank: int | None = None


@dataclass(eq=False, kw_only=True)
class Origin:
    symptom: Symptom
    site: Site
    step: int
    position: int  # in its process; -1 in a pool, whose events have no order
    process: str
    rank: int | None = None
    slots: set[int] = field(default_factory=set)  # the inputs that differ
    arguments: tuple[str, ...] = ()
    shapes: tuple[str, str] | None = None  # where they part
    only_in_first: bool | None = None  # which run has an event that the other lacks
    handover: Site | None = None  # where the memory was given to outside code
    counterpart: Site | None = None  # what the other run did instead
    first_draw: Site | None = None  # of a generator, since it was last seeded
    race: MissingWait | None = None
    adopted: bool = False  # in memory that Python handed to torch here, and not another process
    overwritten: bool = False  # an allocation that outside code wrote, so that it may only pass a difference on
    mismatch: Mismatch | None = None  # if it first shows in what is printed or written
    relevant: bool = False  # reaches a result through tensors
    only_read: bool = False  # it only reaches a read or a save, which may or may not be what is printed or written
    left_torch: bool = False  # was read into Python or by outside code
    is_saved: bool = False  # reaches a value that was saved, and so may come back from a file

    @property
    def has_unseen_seed(self) -> bool:
        """Did a generator get differing seeds at a call that is not followed? A replayed clock might hide that."""
        seeding = self.first_draw.seeding if self.first_draw else None
        return self.symptom is Symptom.RESEEDED and not (seeding and seeding.stack)

    def follows(self, other: "Origin") -> bool:
        """Could this difference have come from `other`?"""
        if other.process == self.process and other.site.pooled and not self.site.pooled:
            return other.step <= self.step
        unordered = other.process != self.process or self.site.pooled
        return other is not self and (unordered or other.position < self.position)


def seeding_symptom(site: Site) -> Symptom:
    """The symptom of a draw at which the generator's state differed."""
    if site.seeding is None:
        return Symptom.SHARED  # its state is as the last draw left it, so that draw was another thread's
    return Symptom.UNSEEDED if site.seeding.how is not Seeded.VALUE else Symptom.RESEEDED
