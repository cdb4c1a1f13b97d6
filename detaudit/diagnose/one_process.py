"""Tells a choice that each process makes once from a race, which also shows within one process."""

from collections.abc import Mapping
from dataclasses import replace

from detaudit.causes.pattern import Confirm
from detaudit.causes.table import hypotheses
from detaudit.diagnose.search import Search
from detaudit.errors import DetauditError
from detaudit.findings.blame import choices_behind
from detaudit.trace.notes import Pinned, Repeated
from detaudit.trace.plan import Hold, HoldKind, OneProcessRun
from detaudit.trace.sites import Place


def reclassify(search: Search, environment: Mapping[str, str]) -> None:
    """Give each suspect that follows an autotuner's choice, or repeats within one process, the cause that says so."""
    options = {
        suspect: found[0] for suspect in search.suspects if (found := hypotheses(suspect.origin, Confirm.ONE_PROCESS))
    }
    tuned = {s.origin.site.place for s in options if s.holds and choices_behind(s.origin, search.notes)}
    steady = _steady_with_one_choice(search, tuned)
    steady |= _steady_places(search, {suspect.origin.site.place for suspect in options} - tuned, environment)
    for suspect, hypothesis in options.items():
        if suspect.origin.site.place in steady:
            suspect.hypothesis = hypothesis


def _steady_with_one_choice(search: Search, places: set[Place]) -> set[Place]:
    """Those at which nothing is left to pin once the autotuners choose alike. A kernel that also races is not one."""
    if not places:
        return set()
    plan = replace(search.plan, holds=search.holds | search.plan.holds | {Hold(HoldKind.TIMINGS)})
    try:
        round = search.runner.play("holding the autotuners' choices", plan, until=lambda _: False)
    except DetauditError:
        return set()
    still = {origin.site.place for origin in round.origins}
    return places - still - {note.site.place for note in round.notes(Pinned)}


def _steady_places(search: Search, places: set[Place], environment: Mapping[str, str]) -> set[Place]:
    repeated = search.notes.of(Repeated)
    places &= {note.site.place for note in search.notes.of(Pinned)}
    places -= {note.site.place for note in repeated if not note.steady}
    if not search.runner.workload.fresh or not places:
        return set()
    if search.plan.is_script:  # it cannot be run twice in one process, so only a known autotuner is named
        benchmarked = environment.get("cudnn.benchmark") == "true"
        return places & {note.site.place for note in repeated if benchmarked and "convolution" in note.site.op}
    plan = replace(search.plan, kind=OneProcessRun(), holds=search.holds | search.plan.holds)
    try:
        round = search.runner.play("repeating within one process", plan, until=lambda _: False)
    except DetauditError:  # the model may not even load twice in one process
        return set()
    return places - {note.site.place for note in round.notes(Pinned)}
