"""The strategy for causes that leave no event in a trace, such as the hash seed.

Each such cause in the table is held for a round. It is confirmed if the difference goes away, and its own check passes.
"""

import os
from dataclasses import replace

from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.pattern import Confirm, Pattern
from detaudit.causes.table import from_traces, hypotheses, to_try
from detaudit.compare.round import Round
from detaudit.diagnose.search.entries import own_places
from detaudit.diagnose.search.state import Search
from detaudit.diagnose.search.strategy import Clues, Proposal
from detaudit.diagnose.search.traced_lines import Traced, TracedLines
from detaudit.findings.suspects import UPSTREAM, Suspect, all_holds, recurs, removed_differences
from detaudit.flow.picking import are_all_sets, array_sources, set_source
from detaudit.trace.names import is_fixed_hash_seed
from detaudit.trace.notes import EmptyArray, Hashed, Note
from detaudit.trace.plan import ARRAY, Hold, HoldKind
from detaudit.trace.sites import Kind, Place, line_of
from detaudit.workloads.hash_seeds import LOWEST_CHOSEN_SEED, seed_against

# These seeds are tried against the held seed, which is 0.
HASH_SEEDS = (1, 2, 3, 4)
# At most this many entries are followed back for one cause.
MOST_ENTRIES = 8
# An origin with one of these symptoms is a cause in itself.
_SELF_EXPLAINING = (*UPSTREAM, Symptom.FILE)
# The recorder writes these notes when the user's code does what the hold acts on.
_ACTS_ON: dict[Confirm, type[Note]] = {Confirm.HASHING: Hashed, Confirm.ALLOCATING: EmptyArray}


def hold_order_of_sets(search: Search, clues: Clues) -> Proposal | None:
    """Hold the hash seed, if the traced runs have already shown both ways that a set of strings is an origin.

    The first traced run has the hash seed of the audit's first run, and the second has another.
    """
    traced = _traced_first(search, clues)
    if traced is None or traced.hashes_by_address or not traced.is_current(search) or traced.same_seed is None:
        return None
    if not search.is_first_attempt(hold_order_of_sets):
        return None
    relevant = [origin for origin in clues.origins if origin.relevant and from_traces(origin).pattern.from_python]
    gone = [origin for origin in relevant if not recurs(origin, traced.same_seed)]
    for entry in gone[:MOST_ENTRIES]:
        earlier = [origin for origin in relevant if entry.follows(origin) and origin not in gone]
        feed = clues.lines.own_feed_of(entry, earlier[:MOST_ENTRIES])
        if feed is None or not are_all_sets(feed.flow, feed.chain.roots):
            continue
        (hypothesis,) = hypotheses(entry, Confirm.OTHER_SEED)
        # Behind another difference, the entry may only seem to reach a result.
        suspect = Suspect.of(entry, hypothesis, proven=entry is clues.likeliest)
        steady = _play_with(search, [suspect])
        if recurs(entry, steady):
            return None
        suspect.source = set_source(feed.flow, feed.chain)
        clues.lines.named_sources |= feed.chain.roots.keys()
        suspect.enters_at = own_places(entry, search.start)
        return Proposal([suspect], steady)
    return None


def _traced_first(search: Search, clues: Clues) -> Traced | None:
    """Trace the lines now, if that is needed whichever cause the likeliest difference has. It rules some causes out."""
    difference = clues.likeliest
    if difference is None or difference.symptom in _SELF_EXPLAINING or not from_traces(difference).pattern.from_python:
        return None
    # For unwritten arrays, the runs must be traced without the fill that the other causes need.
    if _may_have_empty_arrays(search):
        return None
    return clues.lines.runs_for(difference, search.holds)


def _may_have_empty_arrays(search: Search) -> bool:
    return any(search.last.notes(EmptyArray)) or not search.last.plan.provoke


def try_eventless_causes(search: Search, clues: Clues) -> Proposal | None:
    """Try each cause that leaves no event on the likeliest difference, once for each line or file."""
    difference = clues.likeliest
    if difference is None or difference.symptom in _SELF_EXPLAINING:
        return None
    candidates = _untried(search, difference, _traced_first(search, clues))
    if not candidates:
        return None
    # They are tried together first, since most often none of them is the cause.
    together = _play_with(search, candidates)
    if recurs(difference, together):
        candidates = []
    candidates = [suspect for suspect in candidates if _has_acted(suspect, together)]
    for suspect in candidates:
        alone = together if len(candidates) == 1 else _play_with(search, [suspect])
        if not recurs(difference, alone) and _passes_own_check(search, suspect, alone):
            return _locate(search, clues.lines, suspect, alone)
        search.discard(alone)
    search.discard(together)
    return None


def _untried(search: Search, difference: Origin, traced: Traced | None) -> list[Suspect]:
    held = search.holds | search.plan.holds
    where = line_of(difference.site.stack) or difference.site.place
    suspects = []
    for hypothesis in to_try(difference):
        pattern = hypothesis.pattern
        # The check with another seed shows all that releasing the hold would, so that cause counts as proven.
        suspect = Suspect.of(difference, hypothesis, proven=pattern.confirm is Confirm.OTHER_SEED)
        if suspect.holds <= held or not search.is_first_attempt((pattern, where)):
            continue
        if _is_possible(search, pattern, difference, traced):
            suspects.append(suspect)
    return suspects


def _is_possible(search: Search, pattern: Pattern, difference: Origin, traced: Traced | None) -> bool:
    """Return whether the runs so far leave this cause possible."""
    if pattern.confirm is Confirm.ALLOCATING:
        return _may_have_empty_arrays(search)
    if pattern.confirm is Confirm.HASHING:
        return traced is None or traced.hashes_by_address
    if traced and traced.same_seed and traced.is_current(search) and recurs(difference, traced.same_seed):
        return False
    return search.runner.workload.fresh and not is_fixed_hash_seed(os.environ)


def _play_with(search: Search, suspects: list[Suspect]) -> Round:
    causes = " and ".join(suspect.hypothesis.cause for suspect in suspects)
    return search.play(f"testing for {causes}", search.holds | all_holds(suspects))


def _has_acted(suspect: Suspect, round: Round) -> bool:
    """Return whether the user's code did anything that the suspect's hold acts on."""
    note = _ACTS_ON.get(suspect.hypothesis.pattern.confirm)
    return note is None or any(round.notes(note))


def _passes_own_check(search: Search, suspect: Suspect, steady: Round) -> bool:
    """Run the pattern's own check. `steady` is the round in which its hold removed the difference."""
    if suspect.hypothesis.pattern.confirm is Confirm.OTHER_SEED:
        return search.is_in_baseline(suspect) or _other_hash_seed_differs(search, suspect.origin, steady)
    return _has_acted(suspect, steady)


def _other_hash_seed_differs(search: Search, difference: Origin, steady: Round) -> bool:
    """Return whether another hash seed brings the difference back, while runs under that seed agree.

    Runs under a single seed could have agreed by luck.
    """
    seeds = list(HASH_SEEDS)
    reordering = seed_against(steady.folder / "store", range(HASH_SEEDS[-1] + 1, LOWEST_CHOSEN_SEED))
    if reordering:
        seeds.insert(0, reordering)
    for seed in seeds:
        holds = search.holds | search.plan.holds | {Hold(HoldKind.HASH_SEED, number=seed)}
        plan = replace(steady.plan, holds=holds)
        run = search.runner.against(steady, "trying another hash seed", plan, may_end=True)
        if recurs(difference, Round(steady.plan, steady.folder, [run])):
            return not recurs(difference, search.play("trying another hash seed", holds))
    return False


def _locate(search: Search, lines: TracedLines, suspect: Suspect, steady: Round) -> Proposal:
    """Find the line of a cause that is confirmed. `steady` is the round in which its hold removed the difference."""
    if suspect.hypothesis.pattern.confirm is Confirm.ALLOCATING:
        return _at_its_arrays(search, lines, suspect, steady)
    return Proposal([_at_its_set(search, lines, suspect, steady)], steady)


def _at_its_arrays(search: Search, lines: TracedLines, suspect: Suspect, steady: Round) -> Proposal:
    """Move the suspect to the empty arrays that feed its difference, and hold only those."""
    feed = lines.feed_of(suspect.origin, fills_arrays=False)
    allocations = list(dict.fromkeys(note.frame for note in steady.notes(EmptyArray)))
    located = []
    for source in array_sources(feed, allocations):
        place = Place.of_call(ARRAY, source.frame, Kind.EMPTY)
        located.append(replace(suspect, source=source, holds=frozenset([Hold(HoldKind.ARRAYS, place)])))
    if not located:
        return Proposal([suspect], steady)
    if len(located) >= len(allocations):
        return Proposal(located, steady)
    # Filling every array with zeros would hide the next one that is at fault.
    narrow = search.play("holding origins fixed", search.holds | all_holds(located))
    if recurs(suspect.origin, narrow):
        return Proposal([suspect], steady)
    return Proposal(located, narrow)


def _at_its_set(search: Search, lines: TracedLines, suspect: Suspect, steady: Round) -> Suspect:
    """Move the suspect to the first difference that leads back to a set. One from a pool leads nowhere."""
    entries = removed_differences(search.last.origins, suspect.origin, steady)
    for entry in entries[:MOST_ENTRIES]:
        feed = lines.feed_of(entry)
        if feed is None:
            continue
        if source := set_source(feed.flow, feed.chain):
            lines.named_sources |= feed.chain.roots.keys()
            return replace(suspect, origin=entry, source=source)
    return replace(suspect, origin=entries[0])
