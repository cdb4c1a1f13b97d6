"""What the auditor asks of a run that is one of two sides, and the sheet that each of its processes hands back."""

import pickle
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from detaudit.terms import Frame, Phase, Role, Size, Tolerance

SHEET = ".sheet"
EPSILON_64, EPSILON_32 = 2.0**-52, 2.0**-23


@dataclass(frozen=True, kw_only=True)
class Variant:
    """How the second side differs from the first."""

    text: str  # as the user wrote it
    key: str  # batch, compile, args, env, python, script, or the key of the spec that changes
    value: Any = field(default=None, hash=False)  # for a key of the spec, the whole of its new value


class Edge(Enum):
    """What kind of values the sides compare at a point."""

    INPUT = auto()  # of a module call
    OUTPUT = auto()
    STATE = auto()  # a model's parameters and buffers as a step begins
    GENERATOR = auto()  # the global generators as a step begins
    SETTING = auto()  # an optimizer's, such as `lr`
    MOMENT = auto()  # an optimizer's state for each parameter
    RESULT = auto()  # any but the output of a model
    OP = auto()  # what a module's own code computes


class Point(NamedTuple):
    """A moment that both sides have, however else they differ."""

    step: int  # as the first side counts
    edge: Edge
    call: str
    backward: int = 0  # for the gradients of those values: which backward pass, from 1


class ModuleKey(NamedTuple):
    """A module, by the names that both sides give it."""

    model: str
    module: str

    @property
    def has_weights(self) -> bool:
        """Has its model? The key of one without, such as a loss, ends in the number 0."""
        return not self.model.endswith(".0")


DeltaKey = tuple[Point, int, bool, str]


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """The op of a module's own code at which a delta began."""

    op: str | None
    stack: tuple[Frame, ...]
    sure: bool  # the other side has this op too, and its inputs were equal
    others: tuple[Frame, ...] = ()  # if not, the further lines that the other side lacks


@dataclass(kw_only=True, slots=True)
class Delta:
    """One tensor that differs between the sides at a point."""

    point: Point
    piece: int  # which sample, or which piece of the batch
    again: bool  # in a recomputation
    trimmed: bool  # the sample has lost its padding
    name: str
    owner: ModuleKey | None  # whose own code ran since the point before; None is outside any module
    call: str  # of the owner
    at: ModuleKey | None  # whose input or output it is
    phase: Phase
    role: Role | None  # if it is a result
    size: Size
    scale: float  # the magnitude that it is measured against
    epsilon: float  # of the coarser dtype; 0 for whole numbers
    stack: tuple[Frame, ...] = ()
    sharers: tuple[ModuleKey, ...] = ()  # of a tied parameter
    values: tuple[float, float] | None = None  # if there is only one on each side
    factor: float | None = None  # if the second side's is a multiple of the first's
    missing: bool = False  # the second side has no such value
    within: bool = False  # the tolerance
    culprit: Culprit | None = None

    @property
    def key(self) -> DeltaKey:
        return self.point, self.piece, self.again, self.name

    @property
    def error(self) -> float:
        """The largest difference, as a share of the largest magnitude."""
        return (self.size.max_abs or 0.0) / (self.scale or 1.0)


class Pinning(Enum):
    """What the second side does with a value that differs from the first side's."""

    NONE = auto()
    ALL = auto()  # it takes the first side's
    HELD = auto()  # it corrects those that are held. Parameters are the first side's again after each step


@dataclass(frozen=True, kw_only=True)
class SideRun:
    """Is one of two sides. The first keeps its values, and the second compares its own with those."""

    second: bool = False
    values: str | None = None  # names the kept ones. With none, the run only notes fingerprints of its results
    steps: range = range(0)  # those in which values are kept or compared, as the first side counts
    offset: int = 0  # what the first side calls this side's step 0
    resumed_at: int | None = None  # in this step only training is compared, since the rest came before the checkpoint
    evaluates: bool = False  # the variant trains nothing, and only evaluates what the first side has trained
    passed_over: frozenset[str] = frozenset()  # the first side's calls at its end that such a variant does not make
    caches: frozenset[str] = frozenset()  # the outputs that are one, and so depend on the padding
    same_program: bool = True
    skipped: frozenset[tuple[int, str]] = frozenset()  # reads and saves that have no one partner, by step and line
    unseeded: frozenset[str] = frozenset()  # generators that differ within one side, and so cannot matter to it
    layers: bool = False  # compare at every module call, and not only results
    gradients: bool = False  # and the gradients there too
    pinning: Pinning = Pinning.NONE
    held: frozenset[DeltaKey] = frozenset()
    exact: bool = False  # a held value is replaced, rather than corrected by the difference that was measured
    wide: bool = False  # in float64
    wide_at_once: bool = False  # from the start of the first step, since no module is called
    inside: frozenset[tuple[int, str, int]] = frozenset()  # calls whose own ops are compared: step, call and piece
    last: frozenset[tuple[Point, int]] = frozenset()  # a model's run ends once it has met these, each with its piece
    trails: frozenset[ModuleKey] = frozenset()  # modules whose own calls of torch are noted
    compiled: tuple[str, ...] = ("",)  # the modules that the variant `compile` compiles
    eager: tuple[str, ...] = ()  # and those inside them that it leaves out
    tolerance: Tolerance | None = None
    limit: int = 0  # bytes of values, after which no further step is kept


class LeftOut(Enum):
    """Why a result was not compared. Each has a `Fate` of the same name, with the words."""

    ONE_SIDE = auto()
    SHAPE = auto()
    NO_BATCH_AXIS = auto()
    CACHE = auto()
    SPLIT = auto()
    THREAD = auto()
    BEFORE_RESUMING = auto()
    GENERATOR = auto()


@dataclass(frozen=True, kw_only=True)
class ModuleTraits:
    """What a module is like, for the words of a finding."""

    model: str  # as the user's code calls it
    kind: str
    built_in: bool  # its code is torch's
    training: bool
    settings: str  # as it prints them
    time_first: bool  # it has `batch_first=False`
    definition: tuple[Frame, ...]
    called_from: tuple[Frame, ...]  # the first time


class ResultKey(NamedTuple):
    step: int  # as its own side counts
    role: Role
    call: str
    piece: int
    trains: bool  # it is part of training, unlike an evaluation, a read or a save


class ReadNumber(NamedTuple):
    """A single number that a script has taken out of torch."""

    step: int  # as its own side counts
    line: str  # tells apart the places that read, also those in a library
    value: float


@dataclass(kw_only=True)
class Sheet:
    """All that one process of a side tells the auditor."""

    process: str = ""
    results: dict[ResultKey, int] = field(default_factory=dict)  # fingerprints
    counts: Counter[Role] = field(default_factory=Counter)  # of the tensors in those
    sizes: dict[ResultKey, int] = field(default_factory=dict)  # how many tensors each has
    inputs: dict[ResultKey, int] = field(default_factory=dict)  # fingerprints of what a script's models were given
    starts: dict[int, int] = field(default_factory=dict)  # fingerprints of the parameters that each step starts from
    start_norm: float = 0.0  # of the first of those
    generators: dict[str, int] = field(default_factory=dict)  # fingerprints, as training begins
    modules: dict[ModuleKey, ModuleTraits] = field(default_factory=dict)  # in the order of their first calls
    calls: int = 0
    recomputed: set[ModuleKey] = field(default_factory=set)  # the modules that were called during backward
    has_optimizer: bool = False
    overflows: list[int] = field(default_factory=list)  # the step of each update that a loss scaler skipped
    deltas: list[Delta] = field(default_factory=list)
    equal: Counter[Role] = field(default_factory=Counter)  # results
    unpaired: dict[tuple[Role, LeftOut], list[str]] = field(default_factory=dict)
    epsilon: float = 0.0  # of the coarsest precision that it was seen to compute in
    narrow: dict[ModuleKey, str] = field(default_factory=dict)  # an op of each module that has no float64
    trails: dict[ModuleKey, dict[object, tuple[Frame, ...]]] = field(default_factory=dict)  # each call, with its stack
    full_at: int | None = None  # the first step whose values were not kept, for want of room
    remarks: list[str] = field(default_factory=list)
    strangers: tuple[str, ...] = ()  # weights of a port that found no namesake
    caches: set[str] = field(default_factory=set)  # outputs
    # These help to judge what a script prints and writes.
    pid: int = 0
    numbers: list[ReadNumber] = field(default_factory=list)
    writers: dict[str, tuple[Frame, ...]] = field(default_factory=dict)  # by path, the latest stack to open it
    setup_sizes: dict[str, int] = field(default_factory=dict)  # by path, the bytes from before the first model's call
    gpu_generators: set[bytes] = field(default_factory=set)  # their states, whenever something was saved

    def write(self, folder: str) -> None:
        Path(folder, self.process + SHEET).write_bytes(pickle.dumps(self))


def read_sheets(folder: Path) -> list[Sheet]:
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"*{SHEET}"))]


def rounding_bound(epsilon: float) -> float:
    """The largest error that passes for rounding, where only the precision is known."""
    return epsilon * (8 if epsilon > 1e-6 else 1024 if epsilon > EPSILON_64 else 2**18)
