"""Notes: all that an audited process reports other than events. In a trace, each is JSON with its tag and fields."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from detaudit.terms import Differs, Frame, Size, StrEnum
from detaudit.trace.sites import Kind, Place, SeedPlace, Site
from detaudit.trace.statements import Expression, StatementKey

BY_TAG: dict[str, type["Note"]] = {}


@dataclass(frozen=True, kw_only=True)
class Note:
    """The base of all notes. A subclass gives the `tag` that names it in a trace."""

    tag: ClassVar[str]
    # The reader fills in these two, from the header of the trace.
    process: str = ""
    rank: int | None = None

    def __init_subclass__(cls, tag: str) -> None:
        cls.tag = tag
        BY_TAG[tag] = cls


N = TypeVar("N", bound=Note)


class Notes:
    """A collection of notes, grouped by class. Each group keeps the order in which its notes were added."""

    def __init__(self) -> None:
        self._by_kind: dict[type[Note], list[Any]] = {}

    def add(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self._by_kind.setdefault(type(note), []).append(note)

    def of(self, kind: type[N]) -> list[N]:
        return self._by_kind.get(kind, [])


@dataclass(frozen=True, kw_only=True)
class FormLabel(Note, tag="form"):
    """Spells out a value's form number with a label such as `f32[2,3]`."""

    form: int
    label: str


@dataclass(frozen=True, kw_only=True)
class Environment(Note, tag="environment"):
    """Versions and flags at the first forward pass, in case the process is killed before its end."""

    environment: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class End(Note, tag="end"):
    """The process came to its end. A trace without this note was cut off. A field that is None was not recorded."""

    steps: int = 0
    stopped: bool = False  # The process was ended by --steps, or early.
    early: bool = False  # It was ended because the auditor needed no more of it.
    in_depth: tuple[tuple[int, int], ...] | None = None  # If some steps had the depth of steps, these ranges did not.
    new_steps: tuple[int, ...] = ()  # Among those shallow steps, these ran new code or were otherwise unusual.
    turns: int | None = None  # This hashes the order in which the program's threads drew from torch's generators.
    readings: dict[str, int] = field(default_factory=dict)  # This counts the user's clock readings, by their lines.
    # The remaining fields come only from a process that imported torch.
    environment: dict[str, str] | None = None
    lack: str | None = None  # This says what the run needed from torch and did not find.
    module_calls: int | None = None
    repeats: int = 0  # Ops were repeated this many times to provoke races.
    seconds: float | None = None  # This is the time since the first forward pass.
    nan: tuple[tuple[str, str], ...] = ()  # These results, given by role and name, held a NaN.
    gradients: dict[str, bool] = field(default_factory=dict)  # For each gradient, this says if it was ever non-zero.
    never_finite: tuple[str, ...] = ()  # These were never finite. It is empty if the parameters changed anyway.
    inputs: tuple[str, ...] = ()  # These gradients belong to a model's inputs, and not to a parameter.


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
    """Under the dispatch mode, torch may have computed this op differently than it does without one."""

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
    """This site built a DataLoader that hands out batches in the order in which they arrive."""

    site: Site
    step: int


@dataclass(frozen=True, kw_only=True)
class Overtaken(Note, tag="overtaken"):
    """This site handed data to a thread to save, and the data changed before the thread had written it."""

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
    earlier: Site | None = None  # This is where the other thread or task drew.


@dataclass(frozen=True, kw_only=True)
class SeveralStreams(Note, tag="streams"):
    """Work on a device may have been out of order, which only a run that records ops can follow."""


class Trial(StrEnum):
    """How the recorder treated a use of memory that lacked a wait."""

    UNTRIED = "untried"  # The recorder waited, and delayed nothing.
    RACED = "raced"  # The earlier work was delayed, and came second.
    OUTLASTED = "outlasted"  # The earlier work was delayed, and still came first.
    HELD = "held"  # The recorder added the wait, because the plan held it.


class Queuer(StrEnum):
    """Whose code queued some work during a backward pass."""

    USER = "user"
    LIBRARY = "library"  # A library's hook queued it. Its site has the user's line that started the pass.
    AUTOGRAD = "autograd"  # An autograd node queued it. Its site has the line of its forward call.


@dataclass(frozen=True, kw_only=True)
class MissingWait(Note, tag="missing_wait"):
    """The program used some memory at `site` without waiting for the work on it that was queued at `earlier`."""

    site: Site
    earlier: Site
    step: int
    writes: bool  # The earlier work writes the memory.
    wait: str  # This is the code of the missing wait.
    trial: Trial
    freed: bool = False  # The earlier work uses a freed tensor, whose memory the later use may be given.
    unfilled: bool = False  # The memory held no filler during the delay, so it may have had the right values.
    in_autograd: bool = False  # The use happens while no line of the user's is running.
    within_pass: bool = False  # Autograd makes the use, in the same backward pass that queued the work.
    queued_by: Queuer = Queuer.USER  # This is known only if `within_pass` is true.

    @property
    def unseen(self) -> bool:
        """Whether the use is by code outside torch, so that only the handover of the memory was seen."""
        return self.site.kind is Kind.HANDOVER

    @property
    def waits_after_work(self) -> bool:
        """Whether the wait belongs right after the work, because no line between the work and the use can take it."""
        return self.unseen or self.within_pass

    @property
    def supposed(self) -> bool:
        """Whether this is only a read that outside code could have made, and perhaps did not."""
        return self.unseen and self.writes

    @property
    def sentence(self) -> str:
        later = _op_at_line(self.site)
        earlier = _op_at_line(self.earlier)
        if self.freed:
            return f"{later} may be given freed memory that {earlier} still uses, with no wait or `record_stream`"
        if self.unseen:
            return f"no wait puts a use through {later} after {earlier}"
        return f"no wait puts {later} after {earlier}"


def _op_at_line(site: Site) -> str:
    op = site.op.removeprefix("aten.")
    return f"`{op}` at {site.where}"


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
class Reseeded(Note, tag="other_seed"):
    """A held generator was given another seed than in the first run, and got the first run's instead."""

    place: Place | SeedPlace


@dataclass(frozen=True, kw_only=True)
class ChanceDraw(Note, tag="chance"):
    """One of a line's first draws from an unseeded generator, whose state differed from that in the first run."""

    key: str  # This identifies the line in every run.
    turn: int
    op: str
    file: str
    line: int


@dataclass(frozen=True, kw_only=True)
class Hashed(Note, tag="hashed"):
    """A line of the user's hashed a tensor or a module."""


@dataclass(frozen=True, kw_only=True)
class ByAddress(Note, tag="by_address"):
    """In a traced run, a line of the user's hashed a tensor or a module, or walked a small set of other objects."""


@dataclass(frozen=True, kw_only=True)
class EmptyArray(Note, tag="empty_array"):
    """A line of the user's allocated a NumPy array without writing it."""

    frame: Frame


@dataclass(frozen=True, kw_only=True)
class Overwritten(Note, tag="overwritten"):
    """Outside code wrote the first allocation at this site: no op did, yet none of its filler was left when read."""

    site: Site


@dataclass(frozen=True, kw_only=True)
class UnwrittenState(Note, tag="unwritten_state"):
    """The parameter or buffer that this site allocated was still unwritten when its model was first called."""

    site: Site
    name: str
    role: str
    in_state_dict: bool
    frame: Frame | None = None  # This is the user's line that registered it.


class Items(StrEnum):
    """What kind of items a value has, which decides how a fix could sort them."""

    SORTABLE = "sortable"
    KEYS = "keys"  # They are the keys of a dict, and can be sorted.
    ENTRIES = "entries"  # They are the entries of a folder.
    ADDRESSED = "addressed"  # They are objects that hash by their address.
    UNSORTABLE = "unsortable"


@dataclass(frozen=True, kw_only=True)
class Probed(Note, tag="probed"):
    """An expression in a held statement had the same inputs as in the first run, and gave another value."""

    site: Site
    step: int
    run: int
    statement: StatementKey
    expression: Expression
    differs: Differs
    held: bool  # The first run's value was put in its place.
    items: Items = Items.UNSORTABLE
    is_set: bool = False
    # The remaining fields apply only to a call. `in_place` means that what differs is not the call's value, but the
    # object or argument that it changed.
    in_place: bool = False
    library: str = ""
    seed_argument: str = ""  # The callee takes a seed by this name, and was not given one.
    defaults: tuple[Frame, ...] = ()  # If it builds an object of the user's, these are the differing fields' defaults.


@dataclass(frozen=True, kw_only=True)
class Measured(Note, tag="size"):
    """A result or a layer's value differs from the first run's by this much."""

    site: Site
    step: int
    slot: int
    fingerprint: int
    size: Size
    within: bool  # The difference is within the tolerance.


@dataclass(frozen=True, kw_only=True)
class Pinned(Note, tag="pin"):
    """A held value differed by this much, and was replaced with the first run's."""

    site: Site
    step: int
    size: Size
    sure: bool  # All inputs are known to have been equal. That can be known only of an op.


@dataclass(frozen=True, kw_only=True)
class Varied(Note, tag="varied"):
    """A pinned op had the first run's inputs here, and for the first time gave other outputs."""

    site: Site
    step: int
    position: int  # This many events came before it.
    arguments: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Reached(Note, tag="reached"):
    """This result would differ if just one origin were let go, which has the index `followed` in `Plan.followed`."""

    site: Site
    followed: int
    is_used: bool = False  # The program went on to use it.
    spellings: tuple[str, ...] = ()  # If a single number was read, these are the ways to print all of its bits.


@dataclass(frozen=True, kw_only=True)
class Writing(Note, tag="writing"):
    """Says whether a child process now writes its results at once, and so what is lost if it is killed."""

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
    turn: int  # This numbers the choices for kernels of that name.
    choice: str
    compiling: bool  # The choice decides what code is generated.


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
    op: str  # This is the op that CUDA would run.
    reason: str
    certain: bool
    raises: bool
