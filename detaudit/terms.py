"""The words that every stage shares. Those that a report holds are part of its JSON."""

from dataclasses import dataclass
from enum import Enum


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
    ROUNDING = "rounding"  # the last bits only
    REORDERED = "reordered"  # the same values in another order
    GROSS = "gross"
    SHAPE = "shape"  # shapes or dtypes differ, so there are no figures


class Differs(StrEnum):
    """What differs about a Python value."""

    VALUES = "values"
    ORDER = "order"  # the same items
    NUMBER = "number"  # of items


@dataclass(frozen=True, kw_only=True)
class Frame:
    """One line of a call stack. `user` is false for installed libraries."""

    file: str
    line: int
    function: str = ""
    source: str = ""  # the whole line, if it is the user's
    user: bool = True


@dataclass(frozen=True, kw_only=True)
class Size:
    """How far apart two values of one tensor are. The maxima cover the pairs where both are finite."""

    tensor: str  # dtype and shape, as in f32[512,128]
    kind: SizeKind
    elements: int
    differing: int
    non_finite: int = 0  # differing elements where either value is NaN or infinite
    max_abs: float | None = None
    max_rel: float | None = None
    max_ulp: int | None = None
    # The share of differing elements in each cell of a coarse grid: last dimension across, the others down.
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
    device: str | None = None  # the device type that the advice holds for; None for all
    edits: tuple[Edit, ...] = ()


class Role(StrEnum):
    """What a result is."""

    OUTPUT = "output"  # of an outermost module
    GRADIENT = "gradient"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    LOSS = "loss"
    ADVERSARIAL = "adversarial"  # an attack's perturbed input
    RETURNED = "returned"  # by the user's own step or function
    INPUT = "input"  # that the user's own step changed in place
    READ = "read"  # into Python
    SAVED = "saved"
    PRINTED = "printed line"
    FILE = "file"  # that a run leaves
    WRITTEN_LINE = "written line"  # of a file, where it is not compared as a whole
    STATUS = "exit status"


GRAPH = "torch.compile graph"  # as the op of a compiled graph that is taken as a whole
READ_OR_SAVED = frozenset({Role.READ, Role.SAVED})  # what the program itself takes out of torch
WRITTEN = frozenset({Role.PRINTED, Role.FILE, Role.WRITTEN_LINE, Role.STATUS})  # what shows from outside
