"""Decides which suspects are reported, once the runs have become identical or the search has given up."""

from dataclasses import replace

from detaudit.causes.origin import Symptom
from detaudit.causes.table import Cause
from detaudit.compare.round import Round
from detaudit.diagnose.search.entries import places_of, reaches_result
from detaudit.diagnose.search.state import Search
from detaudit.findings.suspects import Suspect, guesses, guesses_of, recent_draws
from detaudit.findings.waits import untried_waits
from detaudit.trace.notes import Pinned

_RELEASING = "checking that each origin matters"
_FROM_PYTHON = (Symptom.ENTRY, Symptom.CONSTANT, Symptom.UNTRACED)
_REORDER_OPS = (Cause.HASH_ORDER, Cause.OP_ORDER)
_SEEN_TO_RACE = (Symptom.SHARED, Symptom.OVERTAKEN)


def release_the_innocent(search: Search) -> None:
    """Release each unproven hold in turn. If the runs stay identical without it, its suspect was no origin."""
    _doubt_what_later_holds_may_explain(search)
    for suspect in list(search.suspects):
        if _needs_release(search, suspect):
            _release(search, suspect)
        else:
            suspect.proven = True
    if not search.suspects:
        search.remarks.append("the runs differed at first, but not when they were repeated")
        guessed = guesses_of(search.start)
        _add_guesses(search, [guess for guess in guessed if not guess.holds & search.needless_seeds])
    search.announce(search.suspects)


def _doubt_what_later_holds_may_explain(search: Search) -> None:
    for index, suspect in enumerate(search.suspects[:-1]):
        later = search.suspects[index + 1 :]
        if _may_be_echo(suspect, search.last) or _may_be_mispaired(suspect, later):
            suspect.proven = False
            suspect.enters_at = frozenset()


def _may_be_echo(suspect: Suspect, proof: Round) -> bool:
    """Return whether a value from Python, whose source was not found, stopped differing under the later holds."""
    if suspect.source or not suspect.hypothesis.pattern.from_python:
        return False
    places = {hold.place for hold in suspect.holds}
    return not any(note.site.place in places for note in proof.notes(Pinned))


def _may_be_mispaired(suspect: Suspect, later: list[Suspect]) -> bool:
    """Return whether a value from Python was followed to a result while a set still put the ops in another order.

    Ops that are paired out of order can read memory that still carries the difference of an unrelated, dead tensor.
    """
    ops_were_reordered = any(other.hypothesis.cause in _REORDER_OPS for other in later)
    return suspect.origin.symptom in _FROM_PYTHON and ops_were_reordered


def _needs_release(search: Search, suspect: Suspect) -> bool:
    """Return whether it takes a round without the suspect's holds to know that they matter."""
    if suspect.proven or not suspect.holds:
        return False
    if search.holds_without(suspect) in search.differed_under or _was_followed_to_result(search, suspect):
        return False
    if all(map(search.is_in_baseline, search.suspects)):
        return False
    return bool(search.holds_without(suspect)) or not _differs_without_first_run(search)


def _was_followed_to_result(search: Search, suspect: Suspect) -> bool:
    """Return whether a shadow of the suspect came to a result in the proof, from places that are its alone."""
    others = [origin for other in search.suspects if other is not suspect for origin in other.origins]
    if suspect.enters_at & places_of(others):
        return False
    return reaches_result(suspect.enters_at, suspect.origins, search.last)


def _differs_without_first_run(search: Search) -> bool:
    """Return whether the runs differ with nothing held, and not only the first from the rest.

    The first round may have stopped at its second run. One more run of it costs less than a round.
    """
    start = search.start
    if start.runs < search.runner.runs and not start.is_cut and not start.plan.holds:
        search.runner.extend(start, _RELEASING)
        search.note_difference(start, frozenset())
    return frozenset() in search.differed_under


def _release(search: Search, suspect: Suspect) -> None:
    holds = search.holds_without(suspect)
    round = search.finish(_RELEASING, search.begin(_RELEASING, search.plan_with(holds), is_decisive=True), holds)
    suspect.proven = round.differs
    untried = [note for note in untried_waits(round) if note.site.place == suspect.origin.site.place]
    if untried:
        search.remarks.append(f"{untried[0].sentence}, which could not be tried with the other origins held")
    if not round.differs:
        search.suspects.remove(suspect)
        search.last = round


def settle_for_guesses(search: Search) -> None:
    """End without a proof. Keep the suspects that there is evidence against, and guess at what is still open."""
    search.suspects = [suspect for suspect in search.suspects if _has_evidence(suspect, search.suspects)]
    if search.suspects and not search.is_out_of_rounds:
        return
    origins = search.open_origins()
    unlocated = search.last.first_unlocated
    if unlocated is None:
        _add_guesses(search, guesses(origins))
    else:
        draws = recent_draws(origins, unlocated)
        _add_guesses(search, [draw for draw in draws if not _was_held_in_vain(search, draw)])


def _has_evidence(suspect: Suspect, suspects: list[Suspect]) -> bool:
    """Return whether the suspect reaches a result, or alone removed a difference that does."""
    origin = suspect.origin
    if origin.overwritten:
        return False
    if suspect.effect is None:
        is_supposed_race = origin.race is not None and origin.race.supposed
        return not is_supposed_race
    if not suspect.holds or origin.symptom in _SEEN_TO_RACE:
        return True
    removed_effect = [other for other in suspects if other.effect is suspect.effect and other.gone]
    return removed_effect == [suspect]


def _was_held_in_vain(search: Search, suspect: Suspect) -> bool:
    return any(suspect.holds <= holds for holds in search.differed_under)


def _add_guesses(search: Search, guessed: list[Suspect]) -> None:
    # A suspect without holds is never reported as confirmed.
    search.suspects += [replace(guess, holds=frozenset()) for guess in guessed]
