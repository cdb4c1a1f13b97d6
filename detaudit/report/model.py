"""The report as plain data. Field names are the JSON's, so they are a public contract."""

from dataclasses import dataclass, field

from detaudit.causes.table import Cause
from detaudit.terms import Differs, Fix, Frame, Phase, Size, StrEnum, Tolerance

SCHEMA_VERSION = 1


class Verdict(StrEnum):
    IDENTICAL = "identical"
    TOLERATED = "tolerated"
    DIVERGED = "diverged"
    AT_RISK = "at_risk"
    INCONCLUSIVE = "inconclusive"

    @property
    def exit_status(self) -> int:
        return {"identical": 0, "tolerated": 0, "diverged": 1, "at_risk": 1, "inconclusive": 3}[self.value]


class Unfinished(StrEnum):
    """Why an audit ended before it had done all its work."""

    QUICK = "quick"
    BUDGET = "budget"
    INTERRUPTED = "interrupted"


class Evidence(StrEnum):
    OBSERVED = "observed"
    PREDICTED = "predicted"


class Status(StrEnum):
    IDENTICAL = "identical"
    ORIGIN = "origin"
    INHERITED = "inherited"


@dataclass(frozen=True, kw_only=True)
class Related:
    """Another line that explains a finding, such as where its generator was seeded."""

    label: str
    frame: Frame


@dataclass(frozen=True, kw_only=True)
class Graph:
    """A torch.compile graph that an origin is inside: where the compiled function is, and which module calls it."""

    module: str | None
    file: str | None
    line: int | None
    source: str | None
    inner_module: str | None  # the one of the finding's modules that it runs
    kernel: str | None  # the generated one; None where the graph calls the op itself


@dataclass(frozen=True, kw_only=True)
class Entry:
    """Where a value from Python first makes a tensor differ."""

    cause: Cause  # going by that place alone
    module: str | None
    phase: Phase
    file: str | None
    line: int | None
    source: str | None


@dataclass(frozen=True, kw_only=True)
class Traced:
    """What was found by following a value back through Python."""

    call: str | None  # that gave it
    differs: Differs | None
    entries: tuple[Entry, ...]  # those that were seen before it was held


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One origin: a place in the code where runs start to differ, or are predicted to."""

    evidence: Evidence
    cause: Cause
    headline: str  # stands alone; code is in backticks
    why: str = ""
    confirmed: bool = False  # holding it fixed was seen to remove its difference
    module: str | None = None  # "" is the model itself, None is outside any module
    module_type: str | None = None
    model: str | None = None  # where there are several outermost models, the one that `module` is part of
    modules: tuple[str, ...] = ()  # every module that hit this place, `module` first
    phase: Phase
    step: int | None = None
    rank: int | None = None
    op: str | None = None
    arguments: tuple[str, ...] = ()
    file: str | None = None
    line: int | None = None
    source: str | None = None
    stack: tuple[Frame, ...] = ()  # outermost first
    related: tuple[Related, ...] = ()
    notes: tuple[str, ...] = ()
    size: Size | None = None  # for equal inputs
    allowed: bool = False
    allowed_reason: str | None = None
    fix: Fix | None = None
    repro: str | None = None  # path of a standalone script
    graphs: tuple[Graph, ...] = ()  # for an origin inside compiled code
    traced: Traced | None = None  # for an origin that was followed back to this line

    @property
    def place(self) -> tuple[object, ...]:
        return self.cause, self.op, self.phase, self.file, self.line


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """Consecutive steps, both ends included, in which a layer differed."""

    first: int
    last: int
    status: Status


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One module in one phase, at the first step where the runs differ."""

    module: str
    module_type: str
    model: str | None = None  # as a finding's
    phase: Phase
    status: Status
    tensor: str | None = None
    runs_differing: int = 0  # repeats that differ from the first run here
    size: Size | None = None
    history: tuple[Stretch, ...] = ()  # identical at every other step that was recorded in depth


@dataclass(frozen=True, kw_only=True)
class Growth:
    """The largest difference among the results of one role (output, gradient, ...) at one step."""

    step: int
    role: str
    max_abs: float
    fraction: float


@dataclass(frozen=True, kw_only=True)
class Result:
    """A result that differed, at the first step where it did."""

    role: str
    name: str
    step: int
    size: Size | None = None
    tolerated: bool = False
    # Of a printed line or a file: the two versions, and where in the file they are.
    where: str | None = None
    first: str | None = None
    second: str | None = None


@dataclass(frozen=True, kw_only=True)
class Attack:
    """When the runs of an attack parted, and how far apart they ended."""

    method: str
    gradient_step: int | None = None
    input_step: int | None = None
    final: Size | None = None


@dataclass(frozen=True, kw_only=True)
class Proof:
    """The last round of holding origins fixed."""

    held: int
    runs: int
    identical: int  # runs equal to the first, itself included
    rounds: int
    max_rounds: int


@dataclass(frozen=True, kw_only=True)
class FixTrial:
    """The outcome of `--fix`."""

    verified: bool
    runs: int
    remedies: tuple[Fix, ...] = ()  # the smallest set found with which all runs were identical
    rejected: tuple[str, ...] = ()  # each remedy that did not help, with the reason
    slowdown: float | None = None
    values_changed: bool | None = None  # beyond rounding; None where that could not be measured
    held: int = 0  # the findings that no remedy cured, and that were held fixed while `remedies` cured the rest


@dataclass(frozen=True, kw_only=True)
class Skipped:
    """Results of one role that were not compared, for one reason."""

    role: str
    reason: str
    count: int
    example: str | None = None  # where one of them is
    blocks_pass: bool = False


@dataclass(frozen=True, kw_only=True)
class Account:
    """What became of each result, summed over the repeats. A result and its partner in the first run count once."""

    total: int = 0
    equal: int = 0
    differing: int = 0
    not_compared: tuple[Skipped, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """What the audit looked at."""

    loop: str | None = None
    steps: int = 0
    fresh: bool = False
    processes: int = 1
    module_calls: int = 0
    ops: int = 0
    # If ops or layers were recorded only in some steps: the first and last of each stretch of those.
    steps_in_depth: tuple[tuple[int, int], ...] | None = None
    results: int = 0
    phases_not_reached: tuple[Phase, ...] = ()
    not_compared: tuple[str, ...] = ()  # in words; includes those of the account
    account: Account | None = None


@dataclass(frozen=True, kw_only=True)
class Change:
    """An entry of the environment that differs between two recordings, or two sides."""

    name: str
    first: str | None
    second: str | None


@dataclass(frozen=True, kw_only=True)
class LayerError:
    """How far two sides are apart at one layer, as a share of the tensor's largest magnitude."""

    module: str | None
    module_type: str | None = None
    model: str | None = None
    phase: Phase
    cause: Cause | None = None  # if it is an origin
    added: float = 0.0  # by its own code, given equal inputs
    total: float | None = None  # at its output, with nothing held fixed


@dataclass(frozen=True, kw_only=True)
class Variation:
    """What `--vary` compared, and how far apart the sides are."""

    change: str
    unsteady: str | None = None  # `first` or `variant`: this side does not repeat, and the report is about that
    judged_by: str | None = None  # what told rounding from the rest: `float64`, `precision`, or `bits` for lost state
    error: float | None = None  # the largest among the results
    resumed_at: int | None = None
    layers: tuple[LayerError, ...] = ()  # in execution order


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Why there is no answer. `details` holds the user's traceback or the tail of the log."""

    message: str
    details: str = ""


@dataclass(frozen=True, kw_only=True)
class Report:
    """The whole answer of one audit."""

    schema_version: int = SCHEMA_VERSION
    verdict: Verdict
    runs: int
    explained: bool = False
    findings: tuple[Finding, ...] = ()
    layers: tuple[Layer, ...] = ()  # in execution order
    name: str = ""  # the audit's name, or its target
    files: tuple[str, ...] = ()  # the model's file or the program, and the spec, as far as the audit has those
    first_step: int | None = None  # the step that `layers` describes
    results: tuple[Result, ...] = ()
    growth: tuple[Growth, ...] = ()
    agreement: tuple[tuple[int, ...], ...] = ()  # runs with equal results, numbered from 1
    attack: Attack | None = None
    proof: Proof | None = None
    fix_trial: FixTrial | None = None
    tolerance: Tolerance | None = None
    forecast: str | None = None
    vary: Variation | None = None
    coverage: Coverage = Coverage()
    # Always has detaudit, python, torch, device and threads once a run has started; then seed, flags and so on.
    environment: dict[str, str] = field(default_factory=dict)
    changes: tuple[Change, ...] = ()
    remarks: tuple[str, ...] = ()
    failure: Failure | None = None
    unfinished: Unfinished | None = None
    timings: dict[str, float] = field(default_factory=dict)  # seconds

    def __str__(self) -> str:
        from detaudit.report.terminal import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from detaudit.report.formats.html import notebook_html

        return notebook_html(self)
