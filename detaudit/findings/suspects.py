"""Picks, from the origins of a comparison, those that the search should hold or report.

A *direct* origin, such as a kernel that gave different outputs for equal inputs, cannot follow from an earlier
difference. Any other may only be the *effect* of one that travelled outside torch. So for an effect, these functions
look among the earlier origins for its likeliest cause.
"""

import os
from dataclasses import dataclass, field

from detaudit.causes import shared
from detaudit.causes.origin import Mismatch, Origin, Symptom
from detaudit.causes.pattern import Confirm
from detaudit.causes.source import Source
from detaudit.causes.table import Hypothesis, from_traces, holds_of
from detaudit.compare.round import Round
from detaudit.terms import Frame
from detaudit.trace.plan import Hold, HoldKind
from detaudit.trace.sites import Kind, line_of

# In this file, torch adopts a tensor's memory to copy it for another process.
_SENDING = os.path.join("torch", "storage.py")
# These explain whatever follows them, so they are held before anything else is tried. The likeliest comes first.
UPSTREAM = (Symptom.OVERTAKEN, Symptom.ARRIVAL, Symptom.SHARED, Symptom.RESEEDED)


@dataclass(eq=False)
class Suspect:
    """An origin that has been picked, with its supposed cause and what holds it."""

    origin: Origin
    hypothesis: Hypothesis
    # The set is empty if the origin cannot be held, or was only guessed at.
    holds: frozenset[Hold]
    # If the origin reaches no result itself, it is held to explain this difference.
    effect: Origin | None = None
    # The holds cover these origins too, such as the same place in other modules, or later draws.
    covered: list[Origin] = field(default_factory=list)
    # `covered` is complete, since such events were compared throughout the runs.
    covers_no_more: bool = False
    # Runs were seen to differ because of this origin.
    proven: bool = False
    # Its difference was seen to stop once it was held.
    gone: bool = False
    # The difference begins at this line of Python, if it was followed back to one.
    source: Source | None = None
    # If the difference reaches nothing but files, they are named here.
    only_files: tuple[str, ...] = ()
    # If the difference reaches only one file or one printing line, this is its mismatch.
    only_mismatch: Mismatch | None = None
    # The generator's seed begins to differ at this line.
    seed_source: Frame | None = None

    @classmethod
    def of(
        cls, origin: Origin, hypothesis: Hypothesis, effect: Origin | None = None, *, proven: bool = False
    ) -> "Suspect":
        return cls(origin, hypothesis, hypothesis.pattern.holds(origin), effect, proven=proven)

    @property
    def hold_kinds(self) -> set[HoldKind]:
        return {hold.kind for hold in self.holds}


def first_effect(origins: list[Origin]) -> Origin | None:
    """Return the earliest difference that reaches a result and is not direct, and so may follow from another.

    Differences in printed or written output come last, after those that were received from another process.
    """
    effects = [origin for origin in origins if origin.relevant and not origin.symptom.is_direct]
    return min(effects, key=lambda origin: (origin.mismatch is not None, origin.symptom.is_received), default=None)


def races(origins: list[Origin], *, suppose: bool = False) -> list[Suspect]:
    """Return a suspect for each missing wait. Until the wait is added, the ops around it seem to be at fault.

    With `suppose`, a read that outside code only may have made counts too, if no surer origin is left.
    """
    relevant = [origin for origin in origins if origin.relevant]
    racing = [origin for origin in origins if origin.race and not origin.race.supposed]
    if suppose and not racing and not any(origin.symptom.is_direct for origin in relevant):
        racing = [origin for origin in origins if origin.race]
    suspects = group(racing, None)
    for suspect in suspects:
        assert suspect.origin.race is not None
        lines = {line_of(site.stack) for site in (suspect.origin.site, suspect.origin.race.earlier)}
        suspect.effect = min(relevant, key=lambda origin: line_of(origin.site.stack) not in lines, default=None)
    return suspects


def guesses(origins: list[Origin]) -> list[Suspect]:
    """Return the suspects that can be named without an experiment."""
    if racing := races(origins):
        return racing
    carrier = next((origin for origin in origins if origin.overwritten and origin.relevant), None)
    origins = [origin for origin in origins if not origin.overwritten]
    if carrier and not any(origin.relevant for origin in origins):
        # Outside code has handed the difference on, so it came from one that went where it could not be followed.
        lost = [o for o in origins if o.symptom.is_direct and (o.left_torch or o.site.pooled) and carrier.follows(o)]
        return group(lost[:1], carrier)
    direct = [origin for origin in origins if origin.symptom.is_direct and origin.relevant]
    effect = first_effect(origins)
    if effect is None or any(effect.follows(origin) for origin in direct):
        return group(direct, None)
    earlier = [origin for origin in origins if effect.follows(origin)]
    # Only a value that comes from Python can have been drawn there.
    sources = [] if effect.symptom is Symptom.UNSEEN_WRITE else list(filter(_reaches_python, earlier))
    return group([sources[-1] if sources else likeliest(earlier, effect)], effect) + group(direct, None)


def guesses_of(round: Round) -> list[Suspect]:
    """Return the guesses for a round whose ops may not have been recorded."""
    return prompt_draws(round.origins, blur) if (blur := round.blur) else guesses(round.origins)


def prompt_draws(origins: list[Origin], blur: Origin) -> list[Suspect]:
    """Return suspects for unseeded Python generators that first drew just before `blur`, a difference without ops.

    A generator that several lines draw from is left out, since only the ops can tell which line caused the difference.
    """
    draws = [o for o in origins if o.site.kind is Kind.DRAW and o.symptom is Symptom.UNSEEDED and o.step <= blur.step]
    return [
        suspect
        for suspect in group(draws, blur)
        if suspect.origin.process == blur.process
        and suspect.origin.step >= blur.step - 1
        and all(other.site.place == suspect.origin.site.place for other in suspect.covered)
    ]


def _reaches_python(origin: Origin) -> bool:
    drawn_in_python = origin.first_draw is not None and not origin.site.random
    return origin.symptom.is_direct and (origin.left_torch or drawn_in_python)


def group(origins: list[Origin], effect: Origin | None) -> list[Suspect]:
    """Return one suspect for each set of holds. Those that reach no result themselves are to explain `effect`."""
    suspects: dict[object, Suspect] = {}
    for origin in sorted(origins, key=lambda origin: (not origin.relevant, not origin.left_torch)):
        hypothesis = from_traces(origin)
        proven = origin.relevant and not origin.only_read and hypothesis.pattern.confirm is Confirm.HOLDING
        suspect = Suspect.of(origin, hypothesis, None if origin.relevant else effect, proven=proven)
        # Each input of an event has a hold of its own, but they are one suspect.
        key = suspect.holds if suspect.holds and not origin.slots else origin.site.place
        if (first := suspects.setdefault(key, suspect)) is not suspect:
            first.covered.append(origin)
            first.holds |= suspect.holds
    return list(suspects.values())


def likeliest(earlier: list[Origin], effect: Origin) -> Origin:
    """Return the first to try of the differences that may have caused `effect`. It may be `effect` itself."""
    for symptom in UPSTREAM:
        if found := [origin for origin in [*earlier, effect] if origin.symptom is symptom]:
            # Threads that take turns at one line are held first, and a draw of the main thread's is the likelier.
            return max(
                found, key=lambda o: (not shared.is_apart(o), o.relevant, shared.is_apart(o) and not o.site.pooled)
            )
    if test := last_file_test(earlier, effect):
        return test
    # A value can only have caused it by a way round torch: through Python, a thread, a process or outside code.
    unseen = effect.symptom in (Symptom.UNSEEN_WRITE, Symptom.OPAQUE) or effect.symptom.is_received
    # What another process has received may be the echo of an entry, which is followed back through Python anyway.
    earlier = [origin for origin in earlier if not (origin.adopted and effect.symptom is Symptom.ENTRY)]
    adopted = [o for o in earlier if o.adopted and not any(frame.file.endswith(_SENDING) for frame in o.site.stack)]
    for origin in earlier:
        indirect = not origin.symptom.is_direct and not origin.symptom.is_received
        # A view in pooled work needs no hold of its own, since it is held at its source.
        is_pooled_view = origin.symptom is Symptom.VIEW and origin.site.pooled
        if indirect and (origin.left_torch or unseen) and (holds_of(origin) or is_pooled_view):
            # In pooled work, a call seems to have written unseen if memory that differs was adopted in or before it.
            is_call = origin.site.pooled and origin.symptom is Symptom.UNSEEN_WRITE and origin.site.boundary
            return next((o for o in adopted if is_call and o.site.pooled and o.step <= origin.step), origin)
    return next((origin for origin in adopted if _may_arrive_at(origin, effect)), effect)


def _may_arrive_at(origin: Origin, effect: Origin) -> bool:
    """Tell whether a tensor can have come to `effect` with no op: from a thread, another process or a file."""
    is_loaded_back = origin.is_saved and effect.adopted
    return origin.site.pooled or origin.process != effect.process or is_loaded_back


def last_file_test(earlier: list[Origin], effect: Origin) -> Origin | None:
    """Return the latest test for a file's existence that came out differently in the process of `effect`."""
    tests = [origin for origin in earlier if origin.symptom is Symptom.FILE and origin.process == effect.process]
    return tests[-1] if tests else None


def steadied(origins: list[Origin], effect: Origin, steady: Round) -> list[Origin]:
    """Return the differences that a hold took away in the round `steady`, the likeliest to lead to its cause first.

    That is most often `effect`. But a time that is only printed looks like an effect too, for as long as a result
    differs, and is still there afterwards.
    """
    left = {(each.symptom, each.site.place) for comparison in steady.comparisons for each in comparison.origins}
    gone = [each for each in origins if not each.symptom.is_direct and (each.symptom, each.site.place) not in left]
    if effect in gone:
        return [effect, *sorted(filter(effect.follows, gone), key=lambda each: not each.relevant)]
    return [each for each in gone if each.relevant] or [effect]


def recurs(effect: Origin, round: Round) -> bool:
    """Return whether the round still has a difference like `effect` on its line."""
    if round.differs and (effect.symptom is Symptom.UNWATCHED or (round.blur and round.blur.step <= effect.step)):
        # The runs differ and the ops were not recorded, so it may well be the same difference.
        return True
    if effect.site.kind is Kind.WRITTEN:
        return any(origin.site.place == effect.site.place for origin in round.origins)
    line = line_of(effect.site.stack)
    # Whether a difference can be followed through a pool depends on how that shared out its work.
    echoes = [origin for origin in round.origins if origin.relevant and origin.symptom is Symptom.UNTRACED]
    return any(
        origin.symptom.is_direct == effect.symptom.is_direct
        and (origin.mismatch is None or effect.mismatch is not None)
        and line_of(origin.site.stack) == line
        and (origin.relevant or not effect.relevant or any(echo.follows(origin) for echo in echoes))
        for origin in round.origins
    )
