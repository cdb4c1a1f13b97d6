"""What the auditor asks of an audited process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from detaudit.terms import Phase, StrEnum, Tolerance
from detaudit.trace.sides import SideRun, Variant
from detaudit.trace.sites import Depth as Depth
from detaudit.trace.sites import Kind, Place, SeedPlace
from detaudit.trace.statements import Expression, StatementKey

OUTPUTS = -1  # the slot that stands for all of an op's outputs
ARRAY = "numpy.empty"  # as the op of a place


@dataclass(frozen=True, kw_only=True)
class Zoom:
    """The steps that are recorded at a plan's depth. All others are recorded at the depth of steps."""

    first: bool = True  # the first ones; the first run of a round settles how many
    steps: frozenset[int] = frozenset()
    since: int | None = None  # this step, and all after it
    provoked: frozenset[int] = frozenset()  # of the others, those whose ops are provoked
    last: int | None = None  # the last step that updates anything, once it is known

    def has(self, step: int) -> bool:
        """Is this one of the later steps that are recorded in depth?"""
        return step in self.steps or (self.since is not None and step >= self.since)


class HoldKind(StrEnum):
    OUTPUTS = "outputs"  # equal inputs at this place give the outputs that they gave first
    VALUES = "values"  # these values, written unseen, are pinned where they are first seen
    LINE = "line"  # this statement's calls and iterables give, for equal inputs, what they gave first
    FILL = "fill"  # this allocation is filled with zeros
    ARRAYS = "arrays"  # the arrays that the user's code leaves unwritten are filled with zeros
    SEED = "seed"  # this seeding call gets a fixed seed; or, where none was seen, the generator of this draw does
    DRAWS = "draws"  # this place draws from a seeded generator of its own, and leaves the shared one as it is
    INSIDE = "inside"  # compiled graphs are recorded kernel by kernel, so that places inside them can be held
    TIMINGS = "timings"  # autotuners get the timings that they first measured, and so choose alike
    HASH_SEED = "hash-seed"
    TENSOR_HASH = "tensor-hash"  # tensors and modules hash by order of use, not by address
    SERIAL = "serial"  # the program's threads run one after another
    ONE_WORKER = "one worker"  # each pool of processes has a single one
    IN_ORDER = "in-order"  # this DataLoader hands out its batches in order
    WAIT = "wait"  # this place waits for the queued work that it clashes with
    FINISH = "finish"  # the host waits for the work that this place queues
    FILES = "files"  # each run starts from the files that there were before the audit


@dataclass(frozen=True)
class Hold:
    """One way of keeping an origin fixed. With no place, it applies to the whole run."""

    kind: HoldKind
    place: Place | SeedPlace | StatementKey | None = None
    number: int = 0  # the slot of a value, a hash seed, or 1 if a statement's own value is held too

    @property
    def needs_ops(self) -> bool:
        """Can it be applied only while ops are recorded?"""
        in_python = self.kind in (HoldKind.IN_ORDER, HoldKind.ARRAYS)
        if in_python or not isinstance(self.place, Place):
            return False
        return self.place.kind is not Kind.DRAW and not self.place.kind.is_written


class WorkloadKind(StrEnum):
    MODEL = "model"  # one given model, in a loop that announces its steps and results
    FUNCTION = "function"  # a live function; its models and results are found as it runs
    SCRIPT = "script"  # a whole program; its steps and phases are inferred too


class AllowedOutput(NamedTuple):
    """An entry of the allow list for what is printed or written."""

    output: str | None  # a glob over files
    text: str | None  # a regular expression over lines


class Forced(NamedTuple):
    """The unseeded draws that are given their extremes in all runs but the first."""

    draws: frozenset[str]  # by the key of their `ChanceDraw`
    starts_high: bool = False  # a line's first draw gets one extreme, and its second the other


class SameClock(NamedTuple):
    """All runs of a live function get the first one's clock, so that the times which it saves are equal."""

    reseeded: frozenset[SeedPlace | Place]  # as in a `Run`


class ChosenSeed(NamedTuple):
    """A hash seed that stands for a random one. The program is not to notice that it was set."""

    number: int
    shown: str | None  # what the program finds in the variable instead


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What is the same in every run of an audit."""

    workload: WorkloadKind = WorkloadKind.MODEL
    user_paths: tuple[str, ...] = ()  # counted as the user's own code even where installed
    steps: int | None = None  # after which a script is stopped
    step_on: str | None = None
    allowed_output: tuple[AllowedOutput, ...] = ()
    patient: bool = False  # missing waits are tried harder, since a first try changed nothing
    forced: Forced | None = None
    same_clock: SameClock | None = None
    in_callers_process: bool = False  # that of the Python API
    forecast: str | None = None  # `cuda`, or a GPU as in `cuda:a100`. With no GPU, calls for one then go to the CPU
    variant: Variant | None = None  # on the second of two sides


@dataclass(frozen=True, kw_only=True)
class CompareRun:
    """The verdict is about these. Under a tolerance, every result is measured against the first run's."""

    tolerance: Tolerance | None = None
    entropy: int = 0  # if given, the first run seeds unseeded generators from it, and held seeds repeat those


@dataclass(frozen=True, kw_only=True)
class SearchRun:
    """Looks for origins, with those found so far held fixed."""

    repro: bool = False  # save each op that differs as a script


@dataclass(frozen=True, kw_only=True)
class LineRun:
    """Records the values at the user's own lines, to find where a difference from Python begins."""

    files: tuple[str, ...] = ()  # for each of these, also the lines that change it


@dataclass(frozen=True, kw_only=True)
class OneProcessRun:
    """Repeats a model without loading it again, to tell a race from a choice that each process makes once."""


@dataclass(frozen=True, kw_only=True)
class MeasureRun:
    """Measures a sample of the results against the first run's, from this step on, and these layers at this step."""

    step: int | None = None
    layers: frozenset[tuple[str, Phase]] | None = frozenset()  # None for all


@dataclass(frozen=True, kw_only=True)
class ForecastRun:
    """Judges each call against the table of known ops, as if it ran on CUDA."""


@dataclass(frozen=True, kw_only=True)
class TrialRun:
    """Tries a fix exactly as it is handed over: these lines of Python, these edits, and the plan's holds."""

    code: tuple[str, ...] = ()
    edits: tuple[tuple[Expression, str], ...] = ()  # each with the code that takes its place
    measured: bool = False  # a sample of the results is measured, as in a `MeasureRun`


@dataclass(frozen=True, kw_only=True)
class RecordRun:
    """Is saved, to be compared with a run that it knows nothing of."""

    portable: bool = False  # fingerprints are the same on every device
    salt: int = 0  # makes two recordings fill unwritten memory differently


RunKind = CompareRun | SearchRun | LineRun | OneProcessRun | MeasureRun | ForecastRun | TrialRun | RecordRun | SideRun


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What is the same in every run of a round."""

    setup: Setup = Setup()
    kind: RunKind = CompareRun()
    depth: Depth = Depth.LAYERS
    zoom: Zoom | None = None  # with none, the whole run has that depth
    provoke: bool = False  # repeat ops that may race, and fill memory that nothing has written
    holds: frozenset[Hold] = frozenset()
    # These two are for single runs.
    fresh: bool = False  # it gets a new interpreter, even where runs otherwise share one
    chosen_seed: ChosenSeed | None = None

    @property
    def is_script(self) -> bool:
        return self.setup.workload is WorkloadKind.SCRIPT

    @property
    def finds_models(self) -> bool:
        """Is any module that is called a model, and anything that is read or saved a result?"""
        return self.setup.workload is not WorkloadKind.MODEL

    @property
    def entropy(self) -> int:
        return self.kind.entropy if isinstance(self.kind, CompareRun) else 0

    @property
    def follows_python(self) -> bool:
        """Are generators, reads, saves and tests for files recorded? A model's layers go without."""
        return self.depth is not Depth.LAYERS or self.finds_models

    @property
    def is_all_ops(self) -> bool:
        return self.depth is Depth.OPS and self.zoom is None

    @property
    def tolerance(self) -> Tolerance | None:
        return self.kind.tolerance if isinstance(self.kind, CompareRun) else None

    def has_hold(self, kind: HoldKind, place: Place | None = None) -> bool:
        return Hold(kind, place) in self.holds


@dataclass(frozen=True, kw_only=True)
class Run:
    """One execution of a plan. This is what travels to the audited process, pickled."""

    plan: Plan = Plan()
    number: int = 0  # in its round, from 0
    folder: str  # for its traces
    store: str  # for the values that the runs of a round share
    stops: Mapping[str, int] = field(default_factory=dict)  # by process, the steps after which the first run was ended
    until: int | None = None  # every process is ended after so many steps
    clock_to: str = ""  # a folder for its readings of the clock
    clock_from: str = ""  # one with those of an earlier run, which it is given
    unreplayed: frozenset[str] = frozenset()  # keys of `End.readings`; they end a loop, and get the real clock
    # These get a new seed, since a replayed clock may hide that it varies.
    reseeded: frozenset[SeedPlace | Place] = frozenset()
