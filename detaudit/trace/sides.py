"""What the auditor asks of a run under --vary, and what each of its processes hands back.

--vary compares two setups, called sides. One side saves its tensors at points that both sides reach, such as the inputs
of a module call. The other then compares its own tensors with those. A `SideRun` says what to save or compare, and a
`ProcessRecord` is the answer. Here the "first side" is the one that saves, and the "second" compares.
"""

import pickle
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from detaudit.terms import Frame, Phase, Role, Size, Tolerance

_SUFFIX = ".side"


@dataclass(frozen=True, kw_only=True)
class Variant:
    """How the second side differs from the first."""

    # This is the change as the user wrote it.
    text: str
    # The key is `batch`, `compile`, `args`, `env`, `python`, `script`, or the key of the spec that changes.
    key: str
    # For a key of the spec, this is the whole of its new value.
    value: Any = field(default=None, hash=False)


class PointKind(Enum):
    """What kind of values the sides compare at a point."""

    # These are the inputs and outputs of a module call.
    INPUT = auto()
    OUTPUT = auto()
    # These are a model's parameters and buffers, and the global generators, as a step begins.
    STATE = auto()
    GENERATOR = auto()
    # These are an optimizer's settings, such as `lr`, and its state for each parameter.
    SETTING = auto()
    OPTIMIZER_STATE = auto()
    # This is any result but the output of a model.
    RESULT = auto()
    # This is what an op in a module's own code computes.
    OP = auto()


class Point(NamedTuple):
    """A moment that both sides have, however else they differ."""

    # Steps are numbered as on the first side.
    step: int
    kind: PointKind
    call: str
    # If the point is for the gradients of the values, this is the number of the backward pass, from 1.
    backward: int = 0


class ModuleKey(NamedTuple):
    """A module, by the names that both sides give it."""

    model: str
    module: str

    @property
    def has_weights(self) -> bool:
        """Whether the module's model has parameters. The key of a model without any, such as a loss, ends in `.0`."""
        return not self.model.endswith(".0")


# This identifies a `Delta` across runs: its point, piece, `recomputed` and name.
DeltaKey = tuple[Point, int, bool, str]


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """The op in a module's own code at which a difference between the sides began."""

    op: str | None
    stack: tuple[Frame, ...]
    # It is sure if the other side has this op too, and its inputs were equal.
    sure: bool
    # If it is not sure, these are the further lines that the other side lacks.
    others: tuple[Frame, ...] = ()


@dataclass(kw_only=True, slots=True)
class Delta:
    """One tensor that differs between the sides at a point."""

    point: Point
    # This numbers the sample, or the piece of a batch that is processed in pieces.
    piece: int
    # The tensor comes from a recomputation, as under activation checkpointing.
    recomputed: bool
    # The sample's padding was removed.
    trimmed: bool
    name: str
    # The owner is the module whose own code ran since the previous point, and `call` is that module's call. Outside any
    # module the owner is None.
    owner: ModuleKey | None
    call: str
    # The tensor is an input or output of this module.
    at: ModuleKey | None
    phase: Phase
    # Only a result has a role.
    role: Role | None
    size: Size
    # The difference is measured against this magnitude.
    scale: float
    # This is the epsilon of the coarser of the two dtypes, or 0 for integers.
    epsilon: float
    stack: tuple[Frame, ...] = ()
    # For a tied parameter, these are the other modules that use it.
    sharers: tuple[ModuleKey, ...] = ()
    # If the tensor has a single element, these are its values on the two sides.
    values: tuple[float, float] | None = None
    # This is set if the second side's tensor is a multiple of the first side's.
    factor: float | None = None
    # The second side has no such value.
    missing: bool = False
    # The difference is within the tolerance.
    within: bool = False
    culprit: Culprit | None = None

    @property
    def key(self) -> DeltaKey:
        return self.point, self.piece, self.recomputed, self.name

    @property
    def error(self) -> float:
        """The largest difference, as a share of the largest magnitude."""
        return (self.size.max_abs or 0.0) / (self.scale or 1.0)


class Pinning(Enum):
    """What the second side does with a value that differs from the first side's."""

    NONE = auto()
    # It goes on with the first side's value.
    ALL = auto()
    # It corrects only the values in `SideRun.held`. Parameters are reset to the first side's after each step.
    HELD = auto()


@dataclass(frozen=True, kw_only=True)
class SideRun:
    """A run of one of two sides. The first side saves its values, and the second compares its own with those."""

    # This is the side that compares.
    second: bool = False
    # This names the set of saved values. If it is None, the run only notes the fingerprints of its results.
    values: str | None = None
    # Values are saved or compared in these steps, numbered as on the first side.
    steps: range = range(0)
    # This is the first side's number for this side's step 0.
    offset: int = 0
    # In this step only training is compared, since the rest of it came before the checkpoint.
    resumed_at: int | None = None
    # The variant trains nothing, and only evaluates what the first side has trained.
    evaluates: bool = False
    # Such a variant does not make these calls, which the first side makes at its end.
    extra_calls: frozenset[str] = frozenset()
    # These outputs are caches, and so depend on the padding.
    caches: frozenset[str] = frozenset()
    # Both sides run the same source, so their reads and saves can be paired by line.
    same_program: bool = True
    # These reads and saves, given by step and line, have no single partner on the other side.
    skipped: frozenset[tuple[int, str]] = frozenset()
    # These generators differ between runs of one side whose results repeat, so they cannot matter to it.
    unseeded: frozenset[str] = frozenset()
    # The sides compare at every module call, and not only their results.
    layers: bool = False
    # They compare the gradients at those calls too.
    gradients: bool = False
    pinning: Pinning = Pinning.NONE
    held: frozenset[DeltaKey] = frozenset()
    # A held value is replaced, rather than corrected by the difference that was measured.
    exact: bool = False
    # The run computes in float64, to tell rounding from a different computation.
    in_float64: bool = False
    # In such a run, a convolution on the CPU stays in float32. It takes each sample alone, so both sides round alike.
    narrows_convolutions: bool = False
    # Float64 begins with the first step, because the program calls no module that could begin it.
    float64_from_start: bool = False
    # The ops in the own code of these calls are compared. Each is given by its step, call and piece.
    ops_in: frozenset[tuple[int, str, int]] = frozenset()
    # A model's run ends once it has reached all of these points, each with its piece.
    ends_after: frozenset[tuple[Point, int]] = frozenset()
    # The torch calls that these modules' own code makes are noted in `ProcessRecord.torch_calls`.
    torch_calls: frozenset[ModuleKey] = frozenset()
    # Under `--vary compile`, the modules in `compiled` are compiled, except for those in `eager` inside them.
    compiled: tuple[str, ...] = ("",)
    eager: tuple[str, ...] = ()
    tolerance: Tolerance | None = None
    # Once this many bytes of values are saved, no further step is saved.
    limit: int = 0


class LeftOut(Enum):
    """Why a result was not compared. Each member has a `Fate` of the same name, which has the report's words."""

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
    """The facts about a module that the text of a finding needs."""

    # This is the name that the user's code has for the model.
    model: str
    kind: str
    # The module's code is torch's own.
    built_in: bool
    training: bool
    # This is its `extra_repr()`.
    settings: str
    # It has `batch_first=False`.
    time_first: bool
    definition: tuple[Frame, ...]
    # This is the stack of its first call.
    called_from: tuple[Frame, ...]


class ResultKey(NamedTuple):
    """Identifies a result across runs. The step is numbered as on the result's own side."""

    step: int
    role: Role
    call: str
    piece: int
    # The result is part of training, unlike an evaluation, a read or a save.
    trains: bool


class ReadNumber(NamedTuple):
    """A single number that a script has read out of a tensor. The step is numbered as on the script's own side."""

    step: int
    # This tells apart the places that read, including those in a library.
    line: str
    value: float


@dataclass(kw_only=True)
class ProcessRecord:
    """All that one process reports to the auditor about its run of a side. It is pickled into the run's folder."""

    process: str = ""
    # This has each result's fingerprint.
    results: dict[ResultKey, int] = field(default_factory=dict)
    # These count the tensors in the results, by role and by result.
    counts: Counter[Role] = field(default_factory=Counter)
    sizes: dict[ResultKey, int] = field(default_factory=dict)
    # These are fingerprints of what a script's models were given.
    inputs: dict[ResultKey, int] = field(default_factory=dict)
    # These are fingerprints of the parameters that each step starts from, and the norm of the first such set.
    start_parameters: dict[int, int] = field(default_factory=dict)
    start_norm: float = 0.0
    # These are fingerprints of the generators as training begins.
    generators: dict[str, int] = field(default_factory=dict)
    # The modules are in the order of their first calls.
    modules: dict[ModuleKey, ModuleTraits] = field(default_factory=dict)
    # This counts the module calls that were followed.
    calls: int = 0
    # These modules were called during backward.
    recomputed: set[ModuleKey] = field(default_factory=set)
    has_optimizer: bool = False
    # This has the step of each update that a loss scaler skipped.
    overflows: list[int] = field(default_factory=list)
    deltas: list[Delta] = field(default_factory=list)
    # These are the results that were equal, and the names of those that were not compared.
    equal: Counter[Role] = field(default_factory=Counter)
    unpaired: dict[tuple[Role, LeftOut], list[str]] = field(default_factory=dict)
    # This is the epsilon of the coarsest precision that the process was seen to compute in.
    epsilon: float = 0.0
    # For each module that cannot run wholly in float64, this names an op that prevents it.
    float32_ops: dict[ModuleKey | None, str] = field(default_factory=dict)
    # `SideRun.narrows_convolutions` has applied to some call.
    has_narrowed_convolutions: bool = False
    # This has each distinct torch call of the modules in `SideRun.torch_calls`, with its stack.
    torch_calls: dict[ModuleKey, dict[object, tuple[Frame, ...]]] = field(default_factory=dict)
    # From this step on, there was no room to save values.
    full_at: int | None = None
    remarks: list[str] = field(default_factory=list)
    # These weights of a ported model have no counterpart of the same name and shape in the first model.
    unmatched_weights: tuple[str, ...] = ()
    # These outputs were found to be caches.
    caches: set[str] = field(default_factory=set)
    # The remaining fields help to judge what a script prints and writes.
    pid: int = 0
    numbers: list[ReadNumber] = field(default_factory=list)
    # For each path, these are the latest stack to open it for writing, and its size before the first model call.
    writers: dict[str, tuple[Frame, ...]] = field(default_factory=dict)
    setup_sizes: dict[str, int] = field(default_factory=dict)
    # These are the states that the GPUs' generators had whenever something was saved.
    gpu_generators: set[bytes] = field(default_factory=set)

    def write(self, folder: str) -> None:
        Path(folder, self.process + _SUFFIX).write_bytes(pickle.dumps(self))


def read_process_records(folder: Path) -> list[ProcessRecord]:
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"*{_SUFFIX}"))]
