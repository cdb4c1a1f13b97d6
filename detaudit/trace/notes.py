"""All that an audited process reports other than events. A class's tag and fields are its JSON in a trace."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from detaudit.terms import Differs, Frame, Size, StrEnum
from detaudit.trace.sites import Kind, Place, SeedPlace, Site
from detaudit.trace.statements import Expression, StatementKey

BY_TAG: dict[str, type["Note"]] = {}


@dataclass(frozen=True, kw_only=True)
class Note:
    tag: ClassVar[str]
    # Who wrote it. The reader fills these in.
    process: str = ""
    rank: int | None = None

    def __init_subclass__(cls, tag: str) -> None:
        cls.tag, BY_TAG[tag] = tag, cls


N = TypeVar("N", bound=Note)


class Notes:
    """Notes by kind, each kind in the order in which they were added."""

    def __init__(self) -> None:
        self._by_kind: dict[type[Note], list[Any]] = {}

    def add(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self._by_kind.setdefault(type(note), []).append(note)

    def of(self, kind: type[N]) -> list[N]:
        return self._by_kind.get(kind, [])


@dataclass(frozen=True, kw_only=True)
class FormLabel(Note, tag="form"):
    """What the form of a value stands for."""

    form: int
    label: str  # as in f32[2,3]


@dataclass(frozen=True, kw_only=True)
class Environment(Note, tag="environment"):
    """Versions and flags at the first forward pass, in case the process is killed before its end."""

    environment: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class End(Note, tag="end"):
    """The process came to its end. A trace without this note was cut off. None stands for not recorded."""

    steps: int = 0
    stopped: bool = False  # by --steps, or early
    early: bool = False  # the auditor needed no more of it
    in_depth: tuple[tuple[int, int], ...] | None = None  # first and last steps, if others had the depth of steps
    new_steps: tuple[int, ...] = ()  # those others that ran new code: a model or result at a new place, or a new graph
    turns: int | None = None  # a hash of the order in which the program's own threads drew from torch's generators
    readings: dict[str, int] = field(default_factory=dict)  # how often the user's code read the clock, by its lines
    # Only from a process that imported torch.
    environment: dict[str, str] | None = None
    lack: str | None = None  # what the run needed of torch, and did not find
    module_calls: int | None = None
    repeats: int = 0  # of ops, to provoke them
    seconds: float | None = None  # since the first forward pass
    nan: tuple[tuple[str, str], ...] = ()  # the results that held one, by role and name
    gradients: dict[str, bool] = field(default_factory=dict)  # whether each was ever other than zero
    never_finite: tuple[str, ...] = ()  # those gradients, unless the parameters were seen to change all the same
    inputs: tuple[str, ...] = ()  # those gradients that belong to a model's inputs, and to no parameter


@dataclass(frozen=True, kw_only=True)
class Remark(Note, tag="remark"):
    """A sentence for the report."""

    text: str


@dataclass(frozen=True, kw_only=True)
class NotCompared(Note, tag="not_compared"):
    """Something that the recorder could not look into."""

    text: str


@dataclass(frozen=True, kw_only=True)
class ChangedBits(Note, tag="changed_bits"):
    """Torch may have computed this op in another way than it does where ops are not watched."""

    op: str

    @property
    def sentence(self) -> str:
        op = self.op.removeprefix("aten.")
        return f"watching ops may have changed the last bits of `{op}` or of its gradient; `--depth steps` does not"


@dataclass(frozen=True, kw_only=True)
class LoaderWorker(Note, tag="loader"):
    """This process is a DataLoader's worker, and so may have read ahead."""


@dataclass(frozen=True, kw_only=True)
class ShallowWorker(Note, tag="shallow_loader"):
    """This DataLoader's worker has made a batch whose ops were not recorded."""


@dataclass(frozen=True, kw_only=True)
class ByArrival(Note, tag="by_arrival"):
    """The user's code takes the results of tasks in the order in which they finish."""


@dataclass(frozen=True, kw_only=True)
class UnorderedLoader(Note, tag="unordered"):
    """A DataLoader that hands out batches as they arrive was built here."""

    site: Site
    step: int


@dataclass(frozen=True, kw_only=True)
class Overtaken(Note, tag="overtaken"):
    """What this line handed to a thread to save was changed before the thread had written it."""

    site: Site
    step: int


@dataclass(frozen=True, kw_only=True)
class SeveralThreads(Note, tag="threads"):
    """More than one thread has recorded a result here."""

    site: Site


@dataclass(frozen=True, kw_only=True)
class SharedDraw(Note, tag="shared"):
    """This draw is from a generator that another thread or task draws from too."""

    site: Site
    step: int
    earlier: Site | None = None  # that thread's draw


@dataclass(frozen=True, kw_only=True)
class SeveralStreams(Note, tag="streams"):
    """Work on a device may have been out of order, which only a run that records ops can follow."""


class Trial(StrEnum):
    """What became of a use that lacked a wait."""

    UNTRIED = "untried"  # the recorder waited
    RACED = "raced"  # the earlier work was delayed, and came second
    OUTLASTED = "outlasted"  # it was delayed, and still came first
    HELD = "held"  # the wait was added, as the plan asked


class Queuer(StrEnum):
    """Whose code queued some work during a backward pass."""

    USER = "user"
    LIBRARY = "library"  # a library's hook, whose site has the user's line that started the pass
    AUTOGRAD = "autograd"  # a node, whose site has the line of its forward call


@dataclass(frozen=True, kw_only=True)
class MissingWait(Note, tag="missing_wait"):
    """No wait of the program's put this use of some memory after the work that was queued at `earlier`."""

    site: Site
    earlier: Site
    step: int
    writes: bool  # the earlier work does
    wait: str  # the code that is missing
    trial: Trial
    freed: bool = False  # the earlier work uses a tensor that is gone, whose memory this one may be given
    unfilled: bool = False  # the memory held no filler during the delay, so it may have had the right values
    in_autograd: bool = False  # no line of the user's is running
    within_pass: bool = False  # autograd makes the use, in the backward pass that also queued the work
    queued_by: Queuer = Queuer.USER  # known only within a pass

    @property
    def unseen(self) -> bool:
        """Is the use by outside code, of which only the handover is known?"""
        return self.site.kind is Kind.HANDOVER

    @property
    def waits_after_work(self) -> bool:
        """Does the wait belong right after the work, since there is no line between that and the use to put it on?"""
        return self.unseen or self.within_pass

    @property
    def supposed(self) -> bool:
        """Is it a read that outside code could have made, and perhaps did not?"""
        return self.unseen and self.writes

    @property
    def sentence(self) -> str:
        later, earlier = (f"`{site.op.removeprefix('aten.')}` at {site.where}" for site in (self.site, self.earlier))
        if self.freed:
            return f"{later} may be given freed memory that {earlier} still uses, with no wait or `record_stream`"
        return f"no wait puts {'a use through ' * self.unseen}{later} after {earlier}"


@dataclass(frozen=True, kw_only=True)
class FirstSeeding(Note, tag="seeded"):
    """The first line of the user's that gave a global generator a seed."""

    family: str
    frame: Frame


@dataclass(frozen=True, kw_only=True)
class SeededOften(Note, tag="reseeded"):
    """A held seeding ran more than once, or in a loader's worker, so a constant seed would repeat its numbers."""

    place: Place | SeedPlace


@dataclass(frozen=True, kw_only=True)
class ChanceDraw(Note, tag="chance"):
    """One of a line's first draws from an unseeded generator, whose state there was not the first run's."""

    key: str  # names the line in every run
    turn: int
    op: str
    file: str
    line: int


@dataclass(frozen=True, kw_only=True)
class Hashed(Note, tag="hashed"):
    """A line of the user's hashed a tensor or a module."""


@dataclass(frozen=True, kw_only=True)
class EmptyArray(Note, tag="empty_array"):
    """A line of the user's allocated a NumPy array, which was filled with zeros."""

    frame: Frame


@dataclass(frozen=True, kw_only=True)
class Overwritten(Note, tag="overwritten"):
    """No op wrote the first allocation here, yet none of its fill was left when it was read. Outside code wrote it."""

    site: Site


@dataclass(frozen=True, kw_only=True)
class UnwrittenState(Note, tag="unwritten_state"):
    """When its model was first called, nothing had written the parameter or buffer that was allocated here."""

    site: Site
    name: str
    role: str
    in_state_dict: bool
    frame: Frame | None = None  # the user's line that registered it


class Items(StrEnum):
    """What it takes to sort the items of a value."""

    SORTABLE = "sortable"
    KEYS = "keys"  # of a dict, and sortable
    ENTRIES = "entries"  # of a folder
    ADDRESSED = "addressed"  # objects that hash by their address
    UNSORTABLE = "unsortable"


@dataclass(frozen=True, kw_only=True)
class Probed(Note, tag="probed"):
    """A part of a held statement had the first run's inputs, and gave another value."""

    site: Site
    step: int
    run: int
    statement: StatementKey
    expression: Expression
    differs: Differs
    held: bool  # the first run's value took its place
    items: Items = Items.UNSORTABLE
    is_set: bool = False
    # Of a call.
    in_place: bool = False  # what differs is not its value, but the object or argument that it changed
    library: str = ""
    seed_argument: str = ""  # that it takes, and was not given
    defaults: tuple[Frame, ...] = ()  # if it makes an object of the user's: those of the fields that differ


@dataclass(frozen=True, kw_only=True)
class Measured(Note, tag="size"):
    """A result or a layer's value differs from the first run's by this much."""

    site: Site
    step: int
    slot: int
    fingerprint: int
    size: Size
    within: bool  # the tolerance


@dataclass(frozen=True, kw_only=True)
class Pinned(Note, tag="pin"):
    """A held value differed by this much, and was replaced with the first run's."""

    site: Site
    step: int
    size: Size
    sure: bool  # all of its inputs are known to have been equal, as only an op's can be


@dataclass(frozen=True, kw_only=True)
class Writing(Note, tag="writing"):
    """How a child process writes its results from here on, which tells what is lost if it is killed."""

    at_once: bool


@dataclass(frozen=True, kw_only=True)
class Provoked(Note, tag="provoked"):
    """An op that is known to race was repeated on the spot."""

    site: Site
    varied: bool


@dataclass(frozen=True, kw_only=True)
class Repeated(Note, tag="repeated"):
    """A pinned op that differed from the first run's was repeated within this process."""

    site: Site
    steady: bool


@dataclass(frozen=True, kw_only=True)
class Chose(Note, tag="chose"):
    """An autotuner picked one of several candidates for the kernel that is the site's op."""

    site: Site
    turn: int  # among the choices for kernels of that name
    choice: str
    compiling: bool  # the choice decides what code is generated


@dataclass(frozen=True, kw_only=True)
class Recognised(Note, tag="known"):
    """The arguments of a pinned op that differed meet this row of the table of known ops."""

    site: Site
    row: str


@dataclass(frozen=True, kw_only=True)
class ReproSaved(Note, tag="repro"):
    """The inputs of a pinned op that differed are at this path, with a script beside them."""

    site: Site
    path: str


@dataclass(frozen=True, kw_only=True)
class Predicted(Note, tag="prediction"):
    """What a call is expected to do on CUDA, by this row of the table of known ops."""

    site: Site
    step: int
    arguments: tuple[str, ...]
    row: str
    op: str  # what CUDA would run
    reason: str
    certain: bool
    raises: bool
