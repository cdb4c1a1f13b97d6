"""The loop of the search: take the first proposal, play a round under its holds, and go on from that round."""

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.round import Round
from detaudit.diagnose.search.ending import release_the_innocent, settle_for_guesses
from detaudit.diagnose.search.entries import entries_of, places_of
from detaudit.diagnose.search.seeds import agreed_by_chance
from detaudit.diagnose.search.state import Search, is_held_by
from detaudit.diagnose.search.strategies.order import STRATEGIES
from detaudit.diagnose.search.strategy import Clues, Proposal
from detaudit.diagnose.search.traced_lines import TracedLines
from detaudit.errors import RunError
from detaudit.findings.suspects import Suspect, all_holds, recurs
from detaudit.trace.plan import HoldKind, SearchRun


def find_origins(search: Search) -> None:
    """Carry out the search. Its suspects are fit to report however it ends, even by Ctrl-C."""
    lines = TracedLines(search)
    try:
        while search.last.differs and not search.is_out_of_rounds:
            if not _advance(search, Clues(search, lines)):
                break
        if not search.last.differs:
            release_the_innocent(search)
    except RunError as error:
        search.remarks.append(f"the search ended early, since a run with origins held fixed failed: {error}")
    finally:
        if search.last.differs:
            settle_for_guesses(search)
        else:
            # A difference that went while a suspect was held confirms nothing until that suspect is proven.
            for suspect in search.suspects:
                suspect.gone = suspect.gone and suspect.proven


def _advance(search: Search, clues: Clues) -> bool:
    """Act on the first proposal, and return whether the search can go on."""
    for strategy in STRATEGIES:
        proposal = strategy(search, clues)
        if proposal is None:
            continue
        if proposal.suspects:
            return _hold(search, proposal, clues.origins)
        if proposal.round is None:
            return False
        _go_on_from(search, proposal.round)
        return not proposal.ends_search
    return False


def _hold(search: Search, proposal: Proposal, origins: list[Origin]) -> bool:
    """Add the proposal's suspects, and see what their holds do. Return False if none of them can be held."""
    new = proposal.suspects
    for suspect in new:
        # A hold also covers what comes later at its place, or from its generator.
        others = (origin for origin in origins if origin is not suspect.origin)
        suspect.covered = [origin for origin in others if is_held_by(origin, suspect.holds)]
        suspect.covers_no_more = search.last.shows_all(suspect.origin.site.kind)
    search.suspects += new
    search.announce(new)
    if not any(map(_changes_next_round, new)):
        return False

    purpose = search.next_purpose
    search.rounds += 1
    round = proposal.round or search.play(purpose, search.holds)
    if agreed_by_chance(search, new, round):
        search.needless_seeds |= all_holds(new)
        search.suspects = [suspect for suspect in search.suspects if suspect not in new]
        return True

    for suspect in new:
        _note_what_hold_did(search, suspect, round)
    _note_reach(search, new, round)
    search.announce([suspect for suspect in new if suspect.gone])
    _go_on_from(search, round)
    return True


def _changes_next_round(suspect: Suspect) -> bool:
    # A test for a file needs no hold: in the next round, every run finds the file.
    return bool(suspect.holds) or suspect.origin.symptom is Symptom.FILE


def _note_what_hold_did(search: Search, suspect: Suspect, round: Round) -> None:
    """Note whether the suspect's difference is gone in `round`, which is the first to hold it."""
    is_back = recurs(suspect.effect or suspect.origin, round)
    suspect.gone = bool(suspect.holds) and not is_back
    # What still differs there has another cause, so a shadow from there would not be this suspect's.
    if suspect.enters_at & places_of([*round.origins, *entries_of(round)]):
        suspect.enters_at = frozenset()
    is_file_test = suspect.origin.symptom is Symptom.FILE and not suspect.holds
    if is_file_test and is_back and not recurs(suspect.origin, round):
        # Every run has now found the file, so the test does not explain a difference that is still there.
        search.suspects.remove(suspect)


def _note_reach(search: Search, new: list[Suspect], round: Round) -> None:
    """Note whether the new suspects changed nothing but printed or written output.

    That can be told only if all other holds are seeds, since a held value could hide more of their effects.
    """
    other_holds = all_holds(suspect for suspect in search.suspects if suspect not in new)
    if round.differs or any(hold.kind is not HoldKind.SEED for hold in other_holds):
        return
    for suspect in new:
        suspect.only_files = search.last.only_files
        suspect.only_mismatch = search.last.only_mismatch


def _go_on_from(search: Search, round: Round) -> None:
    """Make `round` the last round, and free the disk space of the one before."""
    # Repro scripts stay in their round's store until they are copied out.
    earlier = search.last
    has_repros = earlier.plan.kind == SearchRun(repro=True)
    search.last = round
    if not has_repros:
        search.discard(earlier)
