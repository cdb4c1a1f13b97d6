"""Picks, from the origins of a comparison, those that the search should hold or report.

A *direct* origin, such as a kernel that gave different outputs for equal inputs, cannot follow from an earlier
difference. Any other may only be the *effect* of one that travelled outside torch. So for an effect, these functions
look among the earlier origins for its likeliest cause.
"""

import os
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from detaudit.causes import shared
from detaudit.causes.origin import Mismatch, Origin, Symptom
from detaudit.causes.pattern import Confirm
from detaudit.causes.source import Source
from detaudit.causes.table import Hypothesis, from_traces, holds_of
from detaudit.compare.round import Round
from detaudit.terms import Frame
from detaudit.trace.plan import HoldKind, Holds
from detaudit.trace.sites import Kind, Place, line_of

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
    holds: Holds
    # If the origin reaches no result itself, it is held to explain this difference.
    effect: Origin | None = None
    # The holds cover these origins too, such as the same place in other modules, or later draws.
    covered: list[Origin] = field(default_factory=list)
    # `covered` is complete, since such events were compared throughout the runs.
    covers_no_more: bool = False
    # Runs were seen to differ because of this origin.
    proven: bool = False
    # Its difference enters tensors at these places, as far as they are known.
    enters_at: frozenset[Place] = frozenset()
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

    @property
    def origins(self) -> list[Origin]:
        """Its own origin, and then those that its holds cover."""
        return [self.origin, *self.covered]


def all_holds(suspects: Iterable[Suspect]) -> Holds:
    return frozenset(hold for suspect in suspects for hold in suspect.holds)


def group(origins: list[Origin], effect: Origin | None) -> list[Suspect]:
    """Return one suspect for each set of holds. Those that reach no result themselves are to explain `effect`."""
    suspects: dict[Hashable, Suspect] = {}
    for origin in sorted(origins, key=lambda origin: (not origin.relevant, not origin.left_torch)):
        suspect = _suspect_for(origin, effect)
        key: Hashable = suspect.holds
        # Each input of an event has a hold of its own, but they are one suspect.
        if origin.slots or not suspect.holds:
            key = origin.site.place
        if key in suspects:
            suspects[key].covered.append(origin)
            suspects[key].holds |= suspect.holds
        else:
            suspects[key] = suspect
    return list(suspects.values())


def _suspect_for(origin: Origin, effect: Origin | None) -> Suspect:
    hypothesis = from_traces(origin)
    if not origin.relevant:
        return Suspect.of(origin, hypothesis, effect)
    proven = not origin.only_read and hypothesis.pattern.confirm is Confirm.HOLDING
    return Suspect.of(origin, hypothesis, proven=proven)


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
    has_surer_origin = bool(racing) or any(origin.symptom.is_direct for origin in relevant)
    if suppose and not has_surer_origin:
        racing = [origin for origin in origins if origin.race]
    suspects = group(racing, None)
    for suspect in suspects:
        suspect.effect = _effect_of_race(suspect.origin, relevant)
    return suspects


def _effect_of_race(origin: Origin, relevant: list[Origin]) -> Origin | None:
    """Return the first difference on either line of the missing wait, or else the first of all."""
    assert origin.race is not None
    lines = {line_of(origin.site.stack), line_of(origin.race.earlier.stack)}
    on_its_lines = [other for other in relevant if line_of(other.site.stack) in lines]
    return next(iter(on_its_lines or relevant), None)


def guesses_of(round: Round) -> list[Suspect]:
    """Return the guesses for a round whose ops may not have been recorded."""
    if unlocated := round.first_unlocated:
        return recent_draws(round.origins, unlocated)
    return guesses(round.origins)


def guesses(origins: list[Origin]) -> list[Suspect]:
    """Return the suspects that can be named without an experiment."""
    if racing := races(origins):
        return racing
    carrier = next((origin for origin in origins if origin.overwritten and origin.relevant), None)
    origins = [origin for origin in origins if not origin.overwritten]
    if carrier and not any(origin.relevant for origin in origins):
        # Outside code has handed the difference on, so it came from one that went where it could not be followed.
        lost = [origin for origin in origins if _was_lost_from_sight(origin) and carrier.follows(origin)]
        return group(lost[:1], carrier)
    direct = [origin for origin in origins if origin.symptom.is_direct and origin.relevant]
    effect = first_effect(origins)
    if effect is None or any(effect.follows(origin) for origin in direct):
        return group(direct, None)
    return group([_guess_cause(effect, origins)], effect) + group(direct, None)


def _was_lost_from_sight(origin: Origin) -> bool:
    return origin.symptom.is_direct and (origin.left_torch or origin.site.pooled)


def _guess_cause(effect: Origin, origins: list[Origin]) -> Origin:
    earlier = [origin for origin in origins if effect.follows(origin)]
    in_python = [origin for origin in earlier if _reaches_python(origin)]
    # Only a value that comes from Python can have been drawn there.
    if in_python and effect.symptom is not Symptom.UNSEEN_WRITE:
        return in_python[-1]
    return likeliest(earlier, effect)


def _reaches_python(origin: Origin) -> bool:
    drawn_in_python = origin.first_draw is not None and not origin.site.random
    return origin.symptom.is_direct and (origin.left_torch or drawn_in_python)


def recent_draws(origins: list[Origin], unlocated: Origin) -> list[Suspect]:
    """Return suspects for unseeded Python generators that first drew just before a difference without recorded ops.

    A generator that several lines draw from is left out, since only the ops can tell which line caused the difference.
    """
    unseeded = [origin for origin in origins if origin.site.kind is Kind.DRAW and origin.symptom is Symptom.UNSEEDED]
    draws = [draw for draw in unseeded if draw.step <= unlocated.step]
    suspects = []
    for suspect in group(draws, unlocated):
        first = suspect.origin
        is_recent = first.process == unlocated.process and first.step >= unlocated.step - 1
        has_one_line = all(draw.site.place == first.site.place for draw in suspect.covered)
        if is_recent and has_one_line:
            suspects.append(suspect)
    return suspects


def likeliest(earlier: list[Origin], effect: Origin) -> Origin:
    """Return the first to try of the differences that may have caused `effect`. It may be `effect` itself."""
    for symptom in UPSTREAM:
        if found := [origin for origin in [*earlier, effect] if origin.symptom is symptom]:
            return max(found, key=_upstream_rank)
    return last_file_test(earlier, effect) or _cause_outside_torch(earlier, effect) or effect


def _upstream_rank(origin: Origin) -> tuple[bool, bool, bool]:
    """Threads that take turns at one line are held first, and a draw of the main thread's is the likelier."""
    draws_at_own_line = shared.draws_at_own_line(origin)
    return not draws_at_own_line, origin.relevant, draws_at_own_line and not origin.site.pooled


def _cause_outside_torch(earlier: list[Origin], effect: Origin) -> Origin | None:
    """Return a value that may have reached `effect` through Python, a thread, a process or outside code."""
    if effect.symptom is Symptom.ENTRY:
        # What another process has received may be the echo of an entry, which is followed back through Python anyway.
        earlier = [origin for origin in earlier if not origin.adopted]
    adopted = [origin for origin in earlier if origin.adopted and not _is_copy_for_sending(origin)]
    for origin in earlier:
        if _may_travel_unseen(origin, effect):
            return _adopted_before(origin, adopted) or origin
    return next((origin for origin in adopted if _may_arrive_at(origin, effect)), None)


def _is_copy_for_sending(origin: Origin) -> bool:
    return any(frame.file.endswith(_SENDING) for frame in origin.site.stack)


def _may_travel_unseen(origin: Origin, effect: Origin) -> bool:
    """Return whether the value can be held, and may have come to `effect` by a way round torch."""
    if origin.symptom.is_direct or origin.symptom.is_received:
        return False
    effect_came_unseen = effect.symptom in (Symptom.UNSEEN_WRITE, Symptom.OPAQUE) or effect.symptom.is_received
    if not origin.left_torch and not effect_came_unseen:
        return False
    # A view in pooled work needs no hold of its own, since it is held at its source.
    is_pooled_view = origin.symptom is Symptom.VIEW and origin.site.pooled
    return is_pooled_view or bool(holds_of(origin))


def _adopted_before(origin: Origin, adopted: list[Origin]) -> Origin | None:
    """In pooled work, a call seems to have written unseen if memory that differs was adopted in or before it."""
    is_pooled_call = origin.site.pooled and origin.site.boundary is not None
    if not is_pooled_call or origin.symptom is not Symptom.UNSEEN_WRITE:
        return None
    return next((other for other in adopted if other.site.pooled and other.step <= origin.step), None)


def _may_arrive_at(origin: Origin, effect: Origin) -> bool:
    """Tell whether a tensor can have come to `effect` with no op: from a thread, another process or a file."""
    is_loaded_back = origin.is_saved and effect.adopted
    return origin.site.pooled or origin.process != effect.process or is_loaded_back


def last_file_test(earlier: list[Origin], effect: Origin) -> Origin | None:
    """Return the latest test for a file's existence that came out differently in the process of `effect`."""
    tests = [origin for origin in earlier if origin.symptom is Symptom.FILE and origin.process == effect.process]
    return tests[-1] if tests else None


def removed_differences(origins: list[Origin], effect: Origin, steady: Round) -> list[Origin]:
    """Return the differences that a hold took away in the round `steady`, the likeliest to lead to its cause first.

    That is most often `effect`. But a time that is only printed looks like an effect too, for as long as a result
    differs, and is still there afterwards.
    """
    left = {(origin.symptom, origin.site.place) for comparison in steady.comparisons for origin in comparison.origins}
    indirect = [origin for origin in origins if not origin.symptom.is_direct]
    gone = [origin for origin in indirect if (origin.symptom, origin.site.place) not in left]
    if effect in gone:
        earlier = filter(effect.follows, gone)
        return [effect, *sorted(earlier, key=lambda origin: not origin.relevant)]
    return [origin for origin in gone if origin.relevant] or [effect]


def recurs(effect: Origin, round: Round) -> bool:
    """Return whether the round still has a difference like `effect` on its line."""
    if round.differs and _lacks_ops_for(effect, round):
        # Without the ops, it may well be the same difference.
        return True
    origins = round.origins
    if effect.site.kind is Kind.WRITTEN:
        return any(origin.site.place == effect.site.place for origin in origins)
    alike = [origin for origin in origins if _is_alike(origin, effect)]
    if not effect.relevant:
        return bool(alike)
    # Whether a difference can be followed through a pool depends on how that shared out its work.
    echoes = [origin for origin in origins if origin.relevant and origin.symptom is Symptom.UNTRACED]
    return any(origin.relevant or any(echo.follows(origin) for echo in echoes) for origin in alike)


def _lacks_ops_for(effect: Origin, round: Round) -> bool:
    if effect.symptom is Symptom.UNLOCATED:
        return True
    unlocated = round.first_unlocated
    return unlocated is not None and unlocated.step <= effect.step


def _is_alike(origin: Origin, effect: Origin) -> bool:
    """Return whether both differences are of one sort, and on one line. Output is never like a difference in torch."""
    if origin.symptom.is_direct != effect.symptom.is_direct:
        return False
    if origin.mismatch and not effect.mismatch:
        return False
    return line_of(origin.site.stack) == line_of(effect.site.stack)
