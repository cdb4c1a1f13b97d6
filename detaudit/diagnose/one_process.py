"""Separates differences between processes from differences within one process.

A model's runs share a process, which is fast. But that hides what each process settles once, such as its hash seed,
and it carries state from run to run. Where either shows, the audit begins again with an interpreter for each run.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from detaudit.causes.origin import Symptom
from detaudit.causes.pattern import Confirm
from detaudit.causes.table import Cause, hypotheses
from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.diagnose.runner import Runner
from detaudit.diagnose.search import Search
from detaudit.errors import CannotReload, DetauditError
from detaudit.findings.blame import choices_behind
from detaudit.findings.suspects import Suspect
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.notes import Pinned, Repeated
from detaudit.trace.plan import Hold, HoldKind, OneProcessRun, Plan
from detaudit.trace.sites import Place

_CARRIED = "a process that has run the model gives other results the next time"
_PER_PROCESS = "the results differ from one process to the next"


def shares_a_process(runner: Runner) -> bool:
    """Return whether the runs share a process that detaudit can replace. Under the Python API it is the caller's."""
    return not runner.workload.fresh and not runner.workload.plan.setup.in_callers_process


def fresh_run(runner: Runner, first: Round, plan: Plan) -> Comparison:
    """Make a run in a new process, and raise `CannotReload` if it shows that the runs cannot share one."""
    fresh = runner.against(first, "comparing", replace(plan, fresh=True))
    if first.differs and not fresh.differs and _differs_alike_again(runner, first):
        _begin_again(runner, _CARRIED)
    if fresh.differs and not first.differs and _keeps_to_other_results(runner, first):
        _begin_again(runner, _PER_PROCESS)
    return fresh


def _differs_alike_again(runner: Runner, first: Round) -> bool:
    """Return whether the new process's second run differs just as the old one's did, which a rare race would not."""
    second = first.comparisons[0]
    return second.differs and _are_alike(second, runner.against(first, "comparing", first.plan))


def _keeps_to_other_results(runner: Runner, first: Round) -> bool:
    """Return whether two more runs in the new process both differ from the first run, and in the same way."""
    again = runner.against(first, "comparing", first.plan)
    return again.differs and _are_alike(again, runner.against(first, "comparing", first.plan))


def _are_alike(one: Comparison, other: Comparison) -> bool:
    return one.differs and other.differs and one.differences.signature == other.differences.signature


def _begin_again(runner: Runner, reason: str) -> NoReturn:
    """Forget the rounds so far, and make the audit start over with a new interpreter for each run."""
    runner.judged.clear()
    raise CannotReload(reason)


def results_beyond_labels(round: Round) -> set[tuple[str, str]]:
    """Return the differing results of a function that cannot be mere labels, such as times or ids.

    Those are all results except its reads, its saves and the numbers that it returns.
    """
    sites = (site for trace in round.main.traces[0] for site in trace.sites)
    numbers = {
        (site.op, name or "") for site in sites if site.op == Role.RETURNED and site.revision > 1 for name in site.names
    }
    differing = {key for comparison in round.comparisons for key in comparison.differences.first_steps}
    return {key for key in differing - numbers if key[0] not in READ_OR_SAVED}


def _check_in_new_processes(search: Search) -> None:
    """Raise `CannotReload` if sharing a process has caused a suspect, or has hidden one from the proof."""
    runner = search.runner
    # Leftover state shows from the second run on. A difference that shows only later is taken for a rare fault.
    shows_at_once = any(each.differs for round in runner.judged for each in round.comparisons[:1])
    for suspect in filter(_may_be_carried, search.suspects if shows_at_once else ()):
        others = frozenset(hold for other in search.suspects if other is not suspect for hold in other.holds)
        plan = replace(search.plan, holds=others | search.plan.holds, fresh=True)
        round = runner.play("checking in new processes", plan)
        runner.discard(round)
        if not round.differs:
            _begin_again(runner, _CARRIED)
    last = search.last
    if search.explained and runner.against(last, "checking in a new process", replace(last.plan, fresh=True)).differs:
        _begin_again(runner, _PER_PROCESS)


def _may_be_carried(suspect: Suspect) -> bool:
    """Return whether the suspect could be state that an earlier run left in the process.

    For example, a generator that was never seen to be seeded may simply have gone on from the last run.
    """
    is_unseen_seed = any(hold.kind is HoldKind.SEED and isinstance(hold.place, Place) for hold in suspect.holds)
    is_from_python = suspect.hypothesis.cause in (Cause.OUTSIDE_INPUT, Cause.OP_ORDER)
    return is_unseen_seed or is_from_python or suspect.origin.symptom is Symptom.RESEEDED


def _check_with_own_clock(search: Search) -> None:
    """Add a run with the real clock, since a proof under a replayed one misses a time that reaches the model."""
    last = search.last
    plan = replace(last.plan, setup=replace(last.plan.setup, same_clock=None))
    free = search.runner.against(last, "checking with the real clock", plan)
    if results_beyond_labels(replace(last, comparisons=[free])):
        last.comparisons.append(free)
        search.remarks.append("the clock reaches a result too; audit again after the fixes, to find where")


def reclassify(search: Search, environment: Mapping[str, str]) -> None:
    """Correct the cause of each suspect that follows an autotuner's choice, or repeats within one process.

    This first checks that a shared process or a shared clock has not misled the search.
    """
    if shares_a_process(search.runner):
        _check_in_new_processes(search)
    if search.plan.setup.same_clock and search.explained:
        _check_with_own_clock(search)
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
    """Return the places that repeat once the autotuners choose alike. A kernel that also races is left out."""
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
    """Return the places whose values differ between processes, but repeat within one."""
    repeated = search.notes.of(Repeated)
    places &= {note.site.place for note in search.notes.of(Pinned)}
    places -= {note.site.place for note in repeated if not note.steady}
    if not search.runner.workload.fresh or not places:
        return set()
    # A script cannot be run twice in one process, so only a known autotuner is named.
    if search.plan.is_script:
        benchmarked = environment.get("cudnn.benchmark") == "true"
        return places & {note.site.place for note in repeated if benchmarked and "convolution" in note.site.op}
    plan = replace(search.plan, kind=OneProcessRun(), holds=search.holds | search.plan.holds)
    try:
        round = search.runner.play("repeating within one process", plan, until=lambda _: False)
    # The model may not even load twice in one process.
    except DetauditError:
        return set()
    return places - {note.site.place for note in round.notes(Pinned)}
