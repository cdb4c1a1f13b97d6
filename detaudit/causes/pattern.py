"""The types that the table of causes is made of.

A cause has a row, and a row has a pattern for each way in which the cause can show in traces.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from detaudit.causes.advice import Advice
from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.source import Source
from detaudit.ops.known import KnownOp
from detaudit.terms import Fix
from detaudit.trace.notes import UnwrittenState
from detaudit.trace.plan import Hold


class Confirm(Enum):
    """The experiment that shows a pattern to be the cause."""

    # The traces alone point to a pattern with HOLDING or RELEASING.

    # If the origin was followed to a result, the difference must go once it is held.
    HOLDING = auto()
    # As with HOLDING, and the difference must also come back once this hold alone is let go.
    RELEASING = auto()

    # A cause with one of the next three leaves no event, so its hold is tried on any difference from Python. The
    # difference must go, and the cause must pass a check of its own.

    # Another hash seed must bring the difference back, and must itself repeat.
    OTHER_SEED = auto()
    # As with RELEASING, and the user's code must have hashed a tensor or a module.
    HASHING = auto()
    # As with RELEASING, and the user's code must have allocated a NumPy array.
    ALLOCATING = auto()

    # A pattern with one of the last two replaces the pattern under which the origin was held.

    # The origin differs from one process to the next, and repeats within one.
    ONE_PROCESS = auto()
    # The line where the origin's value begins was found.
    SOURCE = auto()


@dataclass(frozen=True)
class Words:
    """What a finding says. Code is in backticks."""

    headline: str
    why: str
    fix: Fix
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sighting:
    """An origin, with the other facts from which the words of its finding are chosen."""

    origin: Origin
    # This is the device's type, such as `cuda`.
    device: str
    # This is the row of the table of known ops that the op's arguments were seen to match.
    known: KnownOp | None
    source: Source | None = None
    # For uninitialised memory, these are the parameters and buffers that lie in the allocation.
    unwritten: tuple[UnwrittenState, ...] = ()

    @property
    def op(self) -> str:
        return op_name(self.origin.site.op)


@dataclass(frozen=True, kw_only=True, eq=False)
class Pattern:
    """One way in which a cause shows, with how it is held, confirmed, worded and mended."""

    symptoms: tuple[Symptom, ...]
    # This is a further condition on the origin. A pattern that has one is preferred to a pattern that has none.
    when: Callable[[Origin], bool] | None = None
    # With `Confirm.SOURCE`, this is a condition on the line that was found. A pattern that has one goes before all.
    when_source: Callable[[Source], bool] | None = None
    hold: Callable[[Origin], Iterable[Hold]] = lambda origin: ()
    confirm: Confirm = Confirm.HOLDING
    # Among the patterns that leave no event, this one is tried first for these symptoms.
    likeliest_for: tuple[Symptom, ...] = ()
    words: Callable[[Sighting], Words]
    # This gives the edit that does what the hold does, for `--fix`.
    remedy: Callable[[Origin], Fix] | None = None
    # This gives an edit that `--fix` tries before the remedy.
    advice: Callable[[Sighting], Advice | None] | None = None
    # With this set, the differing value is followed back through the user's lines.
    from_python: bool = False

    def fits(self, origin: Origin, source: Source | None) -> bool:
        if origin.symptom not in self.symptoms:
            return False
        if self.when_source and not (source and self.when_source(source)):
            return False
        return self.when is None or self.when(origin)

    def holds(self, origin: Origin) -> frozenset[Hold]:
        return frozenset(self.hold(origin))


@dataclass(frozen=True, kw_only=True)
class CauseRow:
    """One cause: its patterns, and the text that describes it."""

    patterns: tuple[Pattern, ...]
    # With this set, `--fix` tries torch's deterministic flags, the drop-ins and a single thread.
    races: bool = False
    # State that an earlier run left in a shared process would look like this cause. So new processes are tried.
    may_be_leftover_state: bool = False
    # Findings of this cause on one line are one finding, even if one is in the backward pass.
    spans_passes: bool = False
    # This is the title of the cause's rule in SARIF.
    title: str
    # The other fields are shown by `detaudit explain` and in docs/reference/causes.md.
    meaning: str
    mechanism: str
    evidence: str
    advice: str

    @property
    def has_remedy(self) -> bool:
        """Whether `--fix` may have something to try."""
        return self.chooses_kernels or any(pattern.remedy for pattern in self.patterns)

    @property
    def chooses_kernels(self) -> bool:
        """Whether its remedies pick other kernels. For a choice made once in each process, those are cuDNN's flags."""
        return self.races or any(pattern.confirm is Confirm.ONE_PROCESS for pattern in self.patterns)


def say(headline: str, why: str, advice: str, *notes: str) -> Callable[[Sighting], Words]:
    """Return a `words` function for fixed text, in which `{op}` stands for the op's name."""

    def words(sighting: Sighting) -> Words:
        def filled(text: str) -> str:
            return text.replace("{op}", sighting.op)

        return Words(filled(headline), filled(why), Fix(summary=filled(advice)), tuple(map(filled, notes)))

    return words


def op_name(op: str) -> str:
    """Return the op's name as a report shows it."""
    return op.removeprefix("aten.")
