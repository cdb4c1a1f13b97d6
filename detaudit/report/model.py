"""The report as plain data.

Field names are those of the JSON, so they are a public contract. The docstrings of the classes go into its schema.
"""

from dataclasses import dataclass, field

from detaudit.causes.table import Cause
from detaudit.migrations.formats import REPORT
from detaudit.terms import Differs, Fix, Frame, Phase, Size, StrEnum, Tolerance


class Verdict(StrEnum):
    IDENTICAL = "identical"
    TOLERATED = "tolerated"
    DIVERGED = "diverged"
    AT_RISK = "at_risk"
    INCONCLUSIVE = "inconclusive"

    @property
    def exit_status(self) -> int:
        return {"identical": 0, "tolerated": 0, "diverged": 1, "at_risk": 1, "inconclusive": 3}[self.value]

    @property
    def is_pass(self) -> bool:
        return self.exit_status == 0

    @property
    def is_failure(self) -> bool:
        """Whether runs differ or are predicted to. An inconclusive audit is neither a pass nor a failure."""
        return self.exit_status == 1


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
    # This is the one of the finding's modules that the graph runs.
    inner_module: str | None
    # This is the generated kernel, or None where the graph calls the op itself.
    kernel: str | None


@dataclass(frozen=True, kw_only=True)
class Entry:
    """Where a value from Python first makes a tensor differ."""

    # This is the cause that the place alone would point to.
    cause: Cause
    module: str | None
    phase: Phase
    file: str | None
    line: int | None
    source: str | None


@dataclass(frozen=True, kw_only=True)
class Traced:
    """What was found by following a value back through Python."""

    # This is the call that gave the value.
    call: str | None
    differs: Differs | None
    # These are the entries that were seen before the value was held.
    entries: tuple[Entry, ...]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One origin: a place in the code where runs start to differ, or are predicted to."""

    evidence: Evidence
    cause: Cause
    # The headline makes sense on its own. Code in it is in backticks.
    headline: str
    why: str = ""
    # Holding the origin fixed was seen to remove its difference.
    confirmed: bool = False
    # "" is the model itself, and None is outside any module.
    module: str | None = None
    module_type: str | None = None
    # Where there are several outermost models, this is the one that `module` is part of.
    model: str | None = None
    # These are all the modules in which this origin occurred, with `module` first.
    modules: tuple[str, ...] = ()
    phase: Phase
    step: int | None = None
    rank: int | None = None
    op: str | None = None
    arguments: tuple[str, ...] = ()
    file: str | None = None
    line: int | None = None
    source: str | None = None
    # The outermost frame comes first.
    stack: tuple[Frame, ...] = ()
    related: tuple[Related, ...] = ()
    notes: tuple[str, ...] = ()
    # This is how far the outputs differ for equal inputs.
    size: Size | None = None
    allowed: bool = False
    allowed_reason: str | None = None
    fix: Fix | None = None
    # This is the path of a standalone script that shows the fault.
    repro: str | None = None
    # This is set for an origin inside compiled code.
    graphs: tuple[Graph, ...] = ()
    # This is set for an origin whose value was followed back through Python to this line.
    traced: Traced | None = None

    @property
    def place(self) -> tuple[object, ...]:
        """A key for the origin that leaves out its module, so that the parts of a split finding share it."""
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
    # This has the same meaning as `Finding.model`.
    model: str | None = None
    phase: Phase
    status: Status
    tensor: str | None = None
    # This counts the repeats that differ from the first run here.
    runs_differing: int = 0
    size: Size | None = None
    # At every other step that was recorded in depth, the layer was identical.
    history: tuple[Stretch, ...] = ()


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
    # For a printed line or a file, these give the place in the file and the two versions.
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
    # This counts the runs that equal the first, including the first itself.
    identical: int
    rounds: int
    max_rounds: int


@dataclass(frozen=True, kw_only=True)
class FixTrial:
    """The outcome of `--fix`."""

    verified: bool
    runs: int
    # This is the smallest set found with which all runs were identical.
    remedies: tuple[Fix, ...] = ()
    # This has each remedy that did not help, with the reason.
    rejected: tuple[str, ...] = ()
    slowdown: float | None = None
    # This says whether values changed by more than rounding. It is None where that could not be measured.
    values_changed: bool | None = None
    # This counts the findings that no remedy cured. They were held fixed while `remedies` cured the rest.
    held: int = 0


@dataclass(frozen=True, kw_only=True)
class Skipped:
    """Results of one role that were not compared, for one reason."""

    role: str
    reason: str
    count: int
    # This says where one of the results is.
    example: str | None = None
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
    # If ops or layers were recorded only in some steps, this has the first and last step of each such stretch.
    steps_in_depth: tuple[tuple[int, int], ...] | None = None
    results: int = 0
    phases_not_reached: tuple[Phase, ...] = ()
    # These are sentences, and they include what `account` lists as not compared.
    not_compared: tuple[str, ...] = ()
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
    # The cause is set only if the layer is an origin.
    cause: Cause | None = None
    # This is the error that the layer's own code adds, given equal inputs.
    added: float = 0.0
    # This is the error at the layer's output, with nothing held fixed.
    total: float | None = None


@dataclass(frozen=True, kw_only=True)
class Variation:
    """What `--vary` compared, and how far apart the sides are."""

    change: str
    # If one side does not repeat, this is `first` or `variant`, and the report is about the runs of that side.
    unsteady: str | None = None
    # This says what told rounding from other differences: `float64` or `precision`. It is `bits` for lost state, and
    # `output` if only what is printed or written differs.
    judged_by: str | None = None
    # This is the largest error among the results.
    error: float | None = None
    resumed_at: int | None = None
    # The layers are in execution order.
    layers: tuple[LayerError, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Why there is no answer. `details` holds the user's traceback or the tail of the log."""

    message: str
    details: str = ""


@dataclass(frozen=True, kw_only=True)
class Report:
    """The whole answer of one audit."""

    schema_version: int = REPORT.version
    verdict: Verdict
    runs: int
    explained: bool = False
    findings: tuple[Finding, ...] = ()
    # The layers are in execution order.
    layers: tuple[Layer, ...] = ()
    # This is the audit's name, or else its target.
    name: str = ""
    # These are the model's file or the program, and the spec, as far as the audit has them.
    files: tuple[str, ...] = ()
    # This is the step that `layers` describes.
    first_step: int | None = None
    results: tuple[Result, ...] = ()
    growth: tuple[Growth, ...] = ()
    # Each group lists runs with equal results, numbered from 1.
    agreement: tuple[tuple[int, ...], ...] = ()
    attack: Attack | None = None
    proof: Proof | None = None
    fix_trial: FixTrial | None = None
    tolerance: Tolerance | None = None
    forecast: str | None = None
    vary: Variation | None = None
    coverage: Coverage = Coverage()
    # Once a run has started, this always has detaudit, python, torch, device and threads. Seed, flags and more follow.
    environment: dict[str, str] = field(default_factory=dict)
    changes: tuple[Change, ...] = ()
    remarks: tuple[str, ...] = ()
    failure: Failure | None = None
    unfinished: Unfinished | None = None
    # The times are in seconds.
    timings: dict[str, float] = field(default_factory=dict)
