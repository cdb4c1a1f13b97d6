"""Origins: the places where two runs were seen to start differing, before any experiment has confirmed them."""

from dataclasses import dataclass, field
from enum import Enum, auto

from detaudit.terms import Role
from detaudit.trace.notes import MissingWait
from detaudit.trace.sites import Seeded, Seeding, Site


class Symptom(Enum):
    """How a difference first showed in two traces. The comment on each member says what was seen."""

    # The first four are direct: they cannot follow from an earlier difference.

    # One of torch's ops had equal inputs and different outputs.
    KERNEL = auto()
    # A draw came from a generator that was given no seed.
    UNSEEDED = auto()
    # An allocation was read before it was written.
    UNINITIALIZED = auto()
    # A collective had equal inputs on every rank, and different outputs.
    COLLECTIVE = auto()

    # The next group may only be the effect of an earlier difference that travelled outside torch. So each is blamed
    # only once no other difference comes before it.

    # A draw came from a generator that several threads use.
    SHARED = auto()
    # A use of memory lacked a wait, and a delay made it come before the work that it clashes with.
    RACE = auto()
    # A DataLoader hands out batches as they arrive.
    ARRIVAL = auto()
    # A tensor changed while a thread had yet to save it.
    OVERTAKEN = auto()
    # A draw came from a generator that was given different seeds.
    RESEEDED = auto()
    # A test of whether a file exists came out differently.
    FILE = auto()
    # A custom op or a compiled graph had equal inputs and different outputs.
    OPAQUE = auto()
    # A tensor changed, and no op wrote to it.
    UNSEEN_WRITE = auto()
    # A tensor made from Python data differs.
    ENTRY = auto()
    # An argument that is not a tensor differs.
    CONSTANT = auto()
    # An op got another part of the same tensor.
    VIEW = auto()
    # An op got another tensor.
    SWAP = auto()
    # Only one run has the event.
    PARTING = auto()

    # The next two most likely come from another process or thread.

    # A tensor differs that no event has made.
    UNTRACED = auto()
    # A collective delivered different values, and its inputs were not known to be equal.
    RECEIVED = auto()

    # A value differs that was made while ops were not recorded. This is no origin, only a place to look closer.
    UNLOCATED = auto()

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
    # This is the name of the stream or the file.
    name: str
    # `first` and `second` are the two runs' versions, as the report shows them.
    first: str
    second: str
    site: Site
    step: int
    # This glob finds the file in any run that has the same clock.
    pattern: str = ""
    # This is the place within the file.
    where: str = ""
    process: str = "main"
    rank: int | None = None


@dataclass(eq=False, kw_only=True)
class Origin:
    """One place where two traces start to differ, with all that the comparison learned about it."""

    symptom: Symptom
    site: Site
    step: int
    # This is the event's index in its process. It is -1 in a pool, whose events have no fixed order.
    position: int
    process: str
    rank: int | None = None
    # These are the positions of the inputs that differ.
    slots: set[int] = field(default_factory=set)
    arguments: tuple[str, ...] = ()
    # These are the two runs' shapes, if they start to differ here.
    shapes: tuple[str, str] | None = None
    # If only one run has the event, this says whether that is the first run.
    only_in_first: bool | None = None
    # This is where the memory was given to code outside torch.
    handover: Site | None = None
    # This is what the other run did instead, or for a shared generator the other thread's draw.
    counterpart: Site | None = None
    # This is the generator's first draw since it was last seeded.
    first_draw: Site | None = None
    race: MissingWait | None = None
    # The tensor lies in memory that Python handed to torch in this process, and did not come from another process.
    adopted: bool = False
    # Code outside torch wrote this allocation, so it may only pass on a difference from elsewhere.
    overwritten: bool = False
    # This is set if the difference first shows in what is printed or written.
    mismatch: Mismatch | None = None
    # The difference reaches a result through tensors.
    relevant: bool = False
    # The difference reaches only a read or a save, which may or may not be what is printed or written.
    only_read: bool = False
    # The differing value was read into Python, or by code outside torch.
    left_torch: bool = False
    # That first happened at this position. It is -1 if the position is not known.
    left_at: int = -1
    # The difference reaches a value that was saved, and so may come back from a file.
    is_saved: bool = False
    # The difference was written into the weights of a trained model, so it is no mere label.
    reaches_weights: bool = False

    @property
    def seeding(self) -> Seeding | None:
        """How the generator was seeded, if the origin is a draw and that is known."""
        if self.first_draw is None:
            return None
        return self.first_draw.seeding

    @property
    def has_unseen_seed(self) -> bool:
        """Whether a generator got differing seeds at a call that is not recorded. A replayed clock might hide that."""
        if self.symptom is not Symptom.RESEEDED:
            return False
        return self.seeding is None or not self.seeding.stack

    def follows(self, other: "Origin") -> bool:
        """Return whether this difference could have come from `other`, going by their order."""
        if other is self:
            return False
        # Events of another process, and pooled events, have no fixed position among this origin's events.
        if other.process != self.process or self.site.pooled:
            return True
        if other.site.pooled:
            return other.step <= self.step
        return other.position < self.position


def seeding_symptom(site: Site) -> Symptom:
    """Return the symptom of a draw at which the generator's state differed."""
    if site.seeding is None:
        # The generator's state is as the last draw left it, so that draw must have been another thread's.
        return Symptom.SHARED
    if site.seeding.how is Seeded.VALUE:
        return Symptom.RESEEDED
    return Symptom.UNSEEDED
