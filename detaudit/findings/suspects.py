"""Picks, from the origins of a comparison, those to act on."""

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

_SENDING = os.path.join("torch", "storage.py")  # where torch adopts a tensor's memory to copy it for another process
# These explain whatever follows them, so they are held before anything else is tried. The likeliest comes first.
UPSTREAM = (Symptom.OVERTAKEN, Symptom.ARRIVAL, Symptom.SHARED, Symptom.RESEEDED)


@dataclass(eq=False)
class Suspect:
    """An origin that has been picked, with its supposed cause and what holds it."""

    origin: Origin
    hypothesis: Hypothesis
    holds: frozenset[Hold]  # empty if it cannot be held, or was only guessed at
    effect: Origin | None = None  # the difference that it was held to explain, if it does not reach a result itself
    covered: list[Origin] = field(default_factory=list)  # by its holds: the same place in other modules, later draws
    covers_no_more: bool = False  # those are from the whole of the runs
    proven: bool = False  # runs were seen to differ because of it
    gone: bool = False  # its difference was seen to stop once it was held
    source: Source | None = None  # the line where it begins, if that is in Python
    only_files: tuple[str, ...] = ()  # all that it reaches, if that is nothing but files
    only_mismatch: Mismatch | None = None  # all that it reaches, if that is one file or one printing line
    seed_source: Frame | None = None  # the line where its generator's seed begins to differ

    @classmethod
    def of(
        cls, origin: Origin, hypothesis: Hypothesis, effect: Origin | None = None, *, proven: bool = False
    ) -> "Suspect":
        return cls(origin, hypothesis, hypothesis.pattern.holds(origin), effect, proven=proven)

    @property
    def hold_kinds(self) -> set[HoldKind]:
        return {hold.kind for hold in self.holds}


def first_effect(origins: list[Origin]) -> Origin | None:
    """The earliest difference that reaches a result and is not direct, and so may be the effect of another."""
    effects = [origin for origin in origins if origin.relevant and not origin.symptom.is_direct]
    return min(effects, key=lambda origin: (origin.mismatch is not None, origin.symptom.is_received), default=None)


def races(origins: list[Origin], *, suppose: bool = False) -> list[Suspect]:
    """A suspect for each missing wait. Until it is added, the ops around it look as if they were at fault.

    With `suppose`, also for a read that was not seen, if no surer origin is left.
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
    """The origins that can be named without an experiment."""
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
    """As `guesses`, for a round whose ops may not have been recorded."""
    return prompt_draws(round.origins, blur) if (blur := round.blur) else guesses(round.origins)


def prompt_draws(origins: list[Origin], blur: Origin) -> list[Suspect]:
    """The unseeded generators of Python whose first draw came just before a difference that was not followed.

    Only the ops tell which of several lines that draw from one generator has caused it.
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
    """One suspect for each way of holding. Those that reach no result themselves are to explain `effect`."""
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
    """Of the differences that may have caused `effect`, the one to try first. It may be `effect` itself."""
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
        is_pooled_view = origin.symptom is Symptom.VIEW and origin.site.pooled  # it is held at its source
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
    """The latest test for a file that came out differently in the process of `effect`."""
    tests = [origin for origin in earlier if origin.symptom is Symptom.FILE and origin.process == effect.process]
    return tests[-1] if tests else None


def steadied(origins: list[Origin], effect: Origin, steady: Round) -> list[Origin]:
    """The differences that a hold has taken away in the round `steady`, the likeliest to lead to its cause first.

    That is most often `effect`. But a time that is only printed looks like an effect too, for as long as a result
    differs, and is still there afterwards.
    """
    left = {(each.symptom, each.site.place) for comparison in steady.comparisons for each in comparison.origins}
    gone = [each for each in origins if not each.symptom.is_direct and (each.symptom, each.site.place) not in left]
    if effect in gone:
        return [effect, *sorted(filter(effect.follows, gone), key=lambda each: not each.relevant)]
    return [each for each in gone if each.relevant] or [effect]


def recurs(effect: Origin, round: Round) -> bool:
    """Does the round have a difference like `effect` on its line?"""
    if round.differs and (effect.symptom is Symptom.UNWATCHED or (round.blur and round.blur.step <= effect.step)):
        return True  # for all that was seen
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
