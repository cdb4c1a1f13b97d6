"""What the auditor asks of an audited process.

There are three levels. A `Setup` is the same throughout an audit. A `Plan` is the same throughout a round, which is a
group of runs that are compared with each other. A `Run` is one execution of a plan.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from detaudit.terms import Phase, StrEnum, Tolerance
from detaudit.trace.sides import SideRun, Variant
from detaudit.trace.sites import Depth as Depth
from detaudit.trace.sites import Kind, Place, SeedPlace
from detaudit.trace.statements import Expression, StatementKey

# As a slot (the position of a value in an event), this stands for all of an op's outputs.
OUTPUTS = -1
# This is the `op` of a place at which a NumPy array is allocated.
ARRAY = "numpy.empty"


@dataclass(frozen=True, kw_only=True)
class Zoom:
    """The steps that are recorded at a plan's depth. All others are recorded at the depth of steps."""

    # The first steps are included. The first run of a round settles how many.
    first: bool = True
    steps: frozenset[int] = frozenset()
    # This step and all after it are included.
    since: int | None = None
    # These steps are not included, but their ops are provoked.
    provoked: frozenset[int] = frozenset()
    # This is the last step that updates anything, once that is known.
    last: int | None = None

    def has(self, step: int) -> bool:
        """Return whether this step is recorded in depth, leaving aside the first steps."""
        return step in self.steps or (self.since is not None and step >= self.since)


class HoldKind(StrEnum):
    # Equal inputs at this place give the outputs that they gave first.
    OUTPUTS = "outputs"
    # Values that were written unseen are replaced with the first run's where they are first seen.
    VALUES = "values"
    # For equal inputs, this statement's calls and iterables give what they gave first.
    LINE = "line"
    # This allocation is filled with zeros.
    FILL = "fill"
    # The NumPy arrays that the user's code leaves unwritten are filled with zeros.
    ARRAYS = "arrays"
    # This seeding call gets a fixed seed. If no such call was seen, the generator of this draw gets one.
    SEED = "seed"
    # This place draws from a seeded generator of its own, and leaves the shared generator alone.
    DRAWS = "draws"
    # Compiled graphs are recorded kernel by kernel, so that places inside them can be held.
    INSIDE = "inside"
    # Autotuners get the timings that they first measured, and so choose alike.
    TIMINGS = "timings"
    HASH_SEED = "hash-seed"
    # Tensors and modules hash by order of use, not by address.
    TENSOR_HASH = "tensor-hash"
    # The program's threads run one after another.
    SERIAL = "serial"
    # Each pool of processes has a single worker.
    ONE_WORKER = "one worker"
    # This DataLoader hands out its batches in order.
    IN_ORDER = "in-order"
    # This place waits for the queued work that it clashes with.
    WAIT = "wait"
    # The host waits for the work that this place queues.
    FINISH = "finish"
    # Each run starts from the files that were there before the audit.
    FILES = "files"


# A hold on one place needs its ops to be recorded, unless it is of one of these kinds.
_APPLIED_WITHOUT_OPS = (HoldKind.IN_ORDER, HoldKind.ARRAYS)
# What a hold of these kinds does depends on how many times its place has been reached.
_COUNTING_TURNS = (HoldKind.VALUES, HoldKind.LINE, HoldKind.SEED, HoldKind.DRAWS)


@dataclass(frozen=True)
class Hold:
    """One way of keeping an origin fixed. With no place, it applies to the whole run."""

    kind: HoldKind
    place: Place | SeedPlace | StatementKey | None = None
    # Depending on the kind, this is the slot of a value, a hash seed, which of several seeds a generator gets, or 1 if
    # a statement's own value is held too.
    number: int = 0

    @classmethod
    def of_line(cls, statement: StatementKey, *, whole_value: bool) -> "Hold":
        """Return the hold on a statement's calls and iterables, and with `whole_value` on its own value too."""
        return cls(HoldKind.LINE, statement, int(whole_value))

    @property
    def needs_ops(self) -> bool:
        """Whether the hold can be applied only while ops are recorded."""
        if self.kind in _APPLIED_WITHOUT_OPS or not isinstance(self.place, Place):
            return False
        return self.place.kind is not Kind.DRAW and not self.place.kind.is_written

    @property
    def counts_turns(self) -> bool:
        """Whether the hold acts differently in a run that skips steps, as one does that resumes from a checkpoint."""
        return self.kind in _COUNTING_TURNS


Holds = frozenset[Hold]


class WorkloadKind(StrEnum):
    # One given model runs in detaudit's own loop, which announces its steps and results.
    MODEL = "model"
    # A live function is called. Its models and results are found as it runs.
    FUNCTION = "function"
    # A whole program is run. Its steps and phases are inferred too.
    SCRIPT = "script"


class AllowedOutput(NamedTuple):
    """An entry of the allow list for what is printed or written."""

    # `output` is a glob over files, and `text` is a regular expression over lines.
    output: str | None
    text: str | None


class Forced(NamedTuple):
    """The unseeded random draws that are forced to extreme values in all runs but the first."""

    # Each is the key of a `ChanceDraw` note.
    draws: frozenset[str]
    # A line's first draw gets one extreme, and its second gets the other. This says which comes first.
    starts_high: bool = False


class SameClock(NamedTuple):
    """Gives all runs of a live function the first run's clock, so that the times which it saves are equal."""

    # See `Run.reseeded`.
    reseeded: frozenset[SeedPlace | Place]


class ChosenSeed(NamedTuple):
    """A hash seed that the auditor picked in place of a random one. The program must not notice that it was set."""

    number: int
    # The program finds this in PYTHONHASHSEED instead.
    shown: str | None
    # Otherwise the processes that the program starts get seeds of their own, as they do without detaudit.
    is_inherited: bool = True


class SizesTask(Enum):
    """What a run does so that a program's differing results are measured. See `record/values/differing.py`."""

    SIGN = auto()
    SAVE = auto()
    MEASURE = auto()
    # The run only takes the saved values of entries, for its shadows.
    FOLLOW = auto()


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What is the same in every run of an audit."""

    workload: WorkloadKind = WorkloadKind.MODEL
    # These paths count as the user's own code, even if they are installed.
    user_paths: tuple[str, ...] = ()
    # A script is stopped after this many steps.
    steps: int | None = None
    step_on: str | None = None
    allowed_output: tuple[AllowedOutput, ...] = ()
    # Work that lacks a wait is delayed for longer, because a first try changed nothing.
    patient: bool = False
    forced: Forced | None = None
    same_clock: SameClock | None = None
    # The audit runs inside the process that called the Python API.
    in_callers_process: bool = False
    # This is `cuda`, or a GPU as in `cuda:a100`. If it is set and there is no GPU, calls for one go to the CPU.
    forecast: str | None = None
    # Under --vary, this is set in the runs of the variant.
    variant: Variant | None = None


@dataclass(frozen=True, kw_only=True)
class CompareRun:
    """A run that the verdict is about. Under a tolerance, every result is measured against the first run's."""

    tolerance: Tolerance | None = None


@dataclass(frozen=True, kw_only=True)
class SearchRun:
    """A run that looks for origins, with those found so far held fixed."""

    # Each op that differs is saved as a script.
    repro: bool = False


@dataclass(frozen=True, kw_only=True)
class LineRun:
    """A run that records the values at the user's own lines, to find where a difference from Python begins."""

    # The run also records which lines change each of these files.
    files: tuple[str, ...] = ()
    # The first run keeps the values of these statements, in case they are to be held.
    prepared: frozenset[StatementKey] = frozenset()


@dataclass(frozen=True, kw_only=True)
class OneProcessRun:
    """A run that repeats a model without reloading it, to tell a race from a choice that each process makes once."""


@dataclass(frozen=True, kw_only=True)
class MeasureRun:
    """A run that measures differences from the first run: in some results from `step` on, and in `layers` at it."""

    step: int | None = None
    # None means all layers.
    layers: frozenset[tuple[str, Phase]] | None = frozenset()


@dataclass(frozen=True, kw_only=True)
class ForecastRun:
    """A run that judges each call against the table of known ops, as if it ran on CUDA."""


@dataclass(frozen=True, kw_only=True)
class TrialRun:
    """A run that tries a fix exactly as the user gets it: these lines of Python, these edits, and the plan's holds."""

    code: tuple[str, ...] = ()
    # Each edit is an expression and the code that takes its place.
    edits: tuple[tuple[Expression, str], ...] = ()
    # A sample of the results is measured, as in a `MeasureRun`.
    measured: bool = False


@dataclass(frozen=True, kw_only=True)
class RecordRun:
    """A run that is saved, to be compared later with a run that it knows nothing of."""

    # Portable fingerprints are the same on every device.
    portable: bool = False
    # The salt makes two recordings fill unwritten memory differently.
    salt: int = 0


RunKind = CompareRun | SearchRun | LineRun | OneProcessRun | MeasureRun | ForecastRun | TrialRun | RecordRun | SideRun


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What is the same in every run of a round."""

    setup: Setup = Setup()
    kind: RunKind = CompareRun()
    depth: Depth = Depth.LAYERS
    # Without a zoom, the whole run is recorded at `depth`.
    zoom: Zoom | None = None
    # Provoking repeats the ops that may race, and fills memory that nothing has written.
    provoke: bool = False
    holds: Holds = frozenset()
    # A search may follow, so the first run keeps the values that holds could need.
    may_search: bool = False
    # Each of these has the places at which one held origin enters torch. See `record/intervene/shadows.py`.
    followed: tuple[frozenset[Place], ...] = ()
    # The last two fields are set for single runs. A fresh run gets a new interpreter, even where runs share one.
    fresh: bool = False
    chosen_seed: ChosenSeed | None = None

    @property
    def is_script(self) -> bool:
        return self.setup.workload is WorkloadKind.SCRIPT

    @property
    def owns_process(self) -> bool:
        """Whether a run is the whole life of its process: it is followed from the first line, and ends by exiting."""
        return self.is_script

    @property
    def infers_steps(self) -> bool:
        """Whether steps and phases are worked out from what torch does, since no loop of detaudit's announces them."""
        return self.is_script

    @property
    def follows_io(self) -> bool:
        """Whether printed text, the clock, loaded checkpoints and saves by threads are followed."""
        return self.is_script

    @property
    def calls_function(self) -> bool:
        """Whether a step is one call of a live function. The models that it has called are then among its results."""
        return self.setup.workload is WorkloadKind.FUNCTION

    @property
    def compares_processes(self) -> bool:
        """Whether the runs repeat one setup in processes of detaudit's, where a choice made once may be made anew."""
        return not self.setup.in_callers_process and not isinstance(self.kind, RecordRun | SideRun)

    @property
    def finds_models(self) -> bool:
        """Whether any module that is called counts as a model, and anything that is read or saved as a result."""
        return self.setup.workload is not WorkloadKind.MODEL

    @property
    def builds_own_state(self) -> bool:
        """Whether each run makes or loads its own weights and seeds its own generators, so that these may differ."""
        return self.is_script

    @property
    def follows_python(self) -> bool:
        """Whether generators, reads, saves and tests for files are recorded. A model's run by layers omits them."""
        return self.finds_models or not self.records_layers

    @property
    def follows_generators(self) -> bool:
        """Whether random draws are followed, to record them or to hold them."""
        return self.follows_python or bool(self.holds)

    @property
    def records_ops(self) -> bool:
        """Whether ops are recorded in any step."""
        return self.depth.records_ops

    @property
    def records_layers(self) -> bool:
        return self.depth.records_layers

    @property
    def is_all_ops(self) -> bool:
        return self.records_ops and self.zoom is None

    @property
    def first_depth(self) -> Depth:
        """The depth of the first step."""
        if self.zoom is None:
            return self.depth
        depth = self.depth if self.zoom.first or self.zoom.has(0) else Depth.STEPS
        if depth.ignores_ops and 0 in self.zoom.provoked:
            return Depth.PROVOKED
        return depth

    def watches_ops(self, depth: Depth) -> bool:
        """Return whether the ops of a step at this depth pass through the recorder, to be recorded or only provoked."""
        if depth.records_layers:
            return self.provoke
        return not depth.ignores_ops

    @property
    def tolerance(self) -> Tolerance | None:
        return self.kind.tolerance if isinstance(self.kind, CompareRun) else None

    def has_hold(self, kind: HoldKind, place: Place | None = None) -> bool:
        return Hold(kind, place) in self.holds

    def holds_of(self, *kinds: HoldKind) -> list[Hold]:
        """Return the holds of these kinds, wherever they apply."""
        return [hold for hold in self.holds if hold.kind in kinds]

    def with_setup(self, **changes: Any) -> "Plan":
        """Return the plan with these fields of its setup changed."""
        return replace(self, setup=replace(self.setup, **changes))


@dataclass(frozen=True, kw_only=True)
class Run:
    """One execution of a plan. This is what travels to the audited process, pickled."""

    plan: Plan = Plan()
    # Runs are numbered from 0 within their round.
    number: int = 0
    # The run writes its traces to `folder`. The values that the runs of a round share are in `store`.
    folder: str
    store: str
    # For each process, this is the number of steps after which the first run was ended.
    stops: Mapping[str, int] = field(default_factory=dict)
    # Every process is ended after this many steps.
    until: int | None = None
    # The run logs its clock readings to the folder `clock_to`, and is given an earlier run's from `clock_from`.
    clock_to: str = ""
    clock_from: str = ""
    # These keys of `End.readings` end a loop, so they get the real clock.
    unreplayed: frozenset[str] = frozenset()
    # These places get a new random seed, since a replayed clock could hide that their seed varies.
    reseeded: frozenset[SeedPlace | Place] = frozenset()
    # The first run was made without these holds, so they give the values that it has kept in the folder `kept`.
    added: Holds = frozenset()
    kept: str = ""
    sizes_task: SizesTask | None = None
    sizes_folder: str = ""

    @property
    def keeps(self) -> bool:
        """Whether this is a first run that keeps the values which later holds could need."""
        may_be_searched_from = isinstance(self.plan.kind, CompareRun | SearchRun | LineRun)
        return self.number == 0 and bool(self.kept) and self.plan.may_search and may_be_searched_from
