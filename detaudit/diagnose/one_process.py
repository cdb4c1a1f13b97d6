"""Tells a choice that each process makes once from a race, which also shows within one process."""

from collections.abc import Mapping
from dataclasses import replace

from detaudit.causes.pattern import Confirm
from detaudit.causes.table import hypotheses
from detaudit.diagnose.search import Search
from detaudit.errors import DetauditError
from detaudit.trace.notes import Pinned, Repeated
from detaudit.trace.plan import OneProcessRun
from detaudit.trace.sites import Place


def reclassify(search: Search, environment: Mapping[str, str]) -> None:
    """Give each suspect that repeats within one process the cause that says so."""
    options = {
        suspect: found[0] for suspect in search.suspects if (found := hypotheses(suspect.origin, Confirm.ONE_PROCESS))
    }
    steady = _steady_places(search, {suspect.origin.site.place for suspect in options}, environment)
    for suspect, hypothesis in options.items():
        if suspect.origin.site.place in steady:
            suspect.hypothesis = hypothesis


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
