"""The small types that every stage shares.

Those that a report holds are part of its JSON format, and their docstrings are part of its schema.
"""

from dataclasses import dataclass
from enum import Enum

# These are the default numbers of runs. With `--vary`, each of the two setups gets SIDE_RUNS.
MODEL_RUNS = 5
SCRIPT_RUNS = 3
SIDE_RUNS = 2


class StrEnum(str, Enum):
    """An enum whose members print as their values. Python 3.10 has none."""

    def __str__(self) -> str:
        return str.__str__(self)


class Phase(StrEnum):
    SETUP = "setup"
    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


class SizeKind(StrEnum):
    # Only the last bits differ.
    ROUNDING = "rounding"
    # The same values are in another order.
    REORDERED = "reordered"
    GROSS = "gross"
    # The shapes or dtypes differ, so there are no figures.
    SHAPE = "shape"


class Differs(StrEnum):
    """What differs about a Python value."""

    VALUES = "values"
    # The items are the same, but in another order.
    ORDER = "order"
    # The number of items differs.
    NUMBER = "number"


@dataclass(frozen=True, kw_only=True)
class Frame:
    """One line of a call stack. `user` is false for installed libraries."""

    file: str
    line: int
    function: str = ""
    # This is the text of the whole line. It is empty for a library's frame.
    source: str = ""
    user: bool = True


@dataclass(frozen=True, kw_only=True)
class Size:
    """How far apart two values of one tensor are. The maxima cover the pairs where both are finite."""

    # This is the dtype and shape, as in f32[512,128].
    tensor: str
    kind: SizeKind
    elements: int
    differing: int
    # This counts the differing elements where either value is NaN or infinite.
    non_finite: int = 0
    max_abs: float | None = None
    max_rel: float | None = None
    max_ulp: int | None = None
    # Each cell of this coarse grid has the share of its elements that differ. The tensor's last dimension runs across,
    # and the others run down.
    grid: tuple[tuple[float, ...], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    atol: float = 0.0
    rtol: float = 0.0
    max_fraction: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Edit:
    """Lines to paste, and where."""

    where: str
    code: str


@dataclass(frozen=True, kw_only=True)
class Fix:
    """Advice for one finding. `verified` is None unless a trial was made."""

    summary: str
    verified: bool | None = None
    # This is the device type that the advice holds for, or None if it holds for all.
    device: str | None = None
    edits: tuple[Edit, ...] = ()


class Role(StrEnum):
    """The kind of a result, which is a value that the verdict depends on."""

    # This is the output of an outermost module.
    OUTPUT = "output"
    GRADIENT = "gradient"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    LOSS = "loss"
    # This is the perturbed input of an attack.
    ADVERSARIAL = "adversarial"
    # The user's own step or function returned the value.
    RETURNED = "returned"
    # The user's own step changed this input in place.
    INPUT = "input"
    # The program read a tensor's value into Python.
    READ = "read"
    SAVED = "saved"
    PRINTED = "printed line"
    FILE = "file"
    # This is one line of a file that is not compared as a whole.
    WRITTEN_LINE = "written line"
    STATUS = "exit status"


# This is the name of the op for a compiled graph that is recorded as one event.
GRAPH = "torch.compile graph"
# These are the results that the program itself takes out of torch.
READ_OR_SAVED = frozenset({Role.READ, Role.SAVED})
# These are the results that can be seen from outside the process.
WRITTEN = frozenset({Role.PRINTED, Role.FILE, Role.WRITTEN_LINE, Role.STATUS})
