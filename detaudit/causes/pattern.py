"""The shape of the table of causes."""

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

    # The traces tell these patterns apart.
    HOLDING = auto()  # if it was followed to a result, the difference must go once it is held
    RELEASING = auto()  # as HOLDING, and the difference must come back once it alone is let go
    # These leave no event. Their holds are tried on a difference that has come from Python.
    TRYING = auto()  # as RELEASING
    OTHER_SEED = auto()  # as TRYING, but another hash seed must bring the difference back, and repeat it
    HASHING = auto()  # as TRYING, and the user's code must have hashed a tensor or module
    ALLOCATING = auto()  # as TRYING, and the user's code must have allocated an array
    # These take the place of the pattern that an origin was held as.
    ONE_PROCESS = auto()  # it differs from one process to the next, and repeats within one
    SOURCE = auto()  # the line where its value begins was found


@dataclass(frozen=True)
class Words:
    """What a finding says. Code is in backticks."""

    headline: str
    why: str
    fix: Fix
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sighting:
    """What a finding's words are chosen from."""

    origin: Origin
    device: str  # its type
    known: KnownOp | None  # the row that the op's arguments were seen to meet
    source: Source | None = None
    unwritten: tuple[UnwrittenState, ...] = ()  # the parameters and buffers in its allocation

    @property
    def op(self) -> str:
        return short(self.origin.site.op)


@dataclass(frozen=True, kw_only=True, eq=False)
class Pattern:
    """One way in which a cause shows, with how it is held, confirmed, worded and mended."""

    symptoms: tuple[Symptom, ...]
    when: Callable[[Origin], bool] | None = None  # a further condition; it goes before a pattern that has none
    hold: Callable[[Origin], Iterable[Hold]] = lambda origin: ()
    confirm: Confirm = Confirm.HOLDING
    likeliest_for: tuple[Symptom, ...] = ()  # among the patterns that leave no event, it is tried first for these
    words: Callable[[Sighting], Words]
    remedy: Callable[[Origin], Fix] | None = None  # the edit that does what the hold does, for `--fix`
    advice: Callable[[Sighting], Advice | None] | None = None  # an edit that `--fix` tries before that
    from_python: bool = False  # the value is followed back through the user's lines

    def fits(self, origin: Origin) -> bool:
        return origin.symptom in self.symptoms and (self.when is None or self.when(origin))

    def holds(self, origin: Origin) -> frozenset[Hold]:
        return frozenset(self.hold(origin))


@dataclass(frozen=True, kw_only=True)
class CauseRow:
    """All that is known of one cause."""

    patterns: tuple[Pattern, ...]
    races: bool = False  # `--fix` tries torch's flags, the drop-ins and one thread on it
    title: str  # of its rule in SARIF
    # For `detaudit explain` and docs/causes.md.
    meaning: str
    mechanism: str
    evidence: str
    advice: str

    @property
    def has_remedy(self) -> bool:
        """May `--fix` have something to try? For a choice made once in each process, it has the cuDNN flags."""
        return self.races or any(each.remedy or each.confirm is Confirm.ONE_PROCESS for each in self.patterns)


def say(headline: str, why: str, advice: str, *notes: str) -> Callable[[Sighting], Words]:
    """Words that are always the same, but for `{op}`."""

    def words(seen: Sighting) -> Words:
        texts = [text.replace("{op}", seen.op) for text in (headline, why, advice, *notes)]
        return Words(texts[0], texts[1], Fix(summary=texts[2]), tuple(texts[3:]))

    return words


def short(op: str) -> str:
    return op.removeprefix("aten.")
