"""Separates differences between processes from differences within one process.

A model's runs share a process, which is fast. But that hides what each process settles once, such as its hash seed,
and it carries state from run to run. Where either shows, the audit begins again with an interpreter for each run.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NoReturn

from detaudit.causes.origin import Symptom
from detaudit.causes.pattern import Confirm
from detaudit.causes.table import CAUSES, hypotheses
from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.diagnose.runner import Runner
from detaudit.diagnose.search.state import Search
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
    numbers = set(_returned_numbers(round.main))
    beyond = set()
    for comparison in round.comparisons:
        for role, name in comparison.differences.first_steps:
            if role not in READ_OR_SAVED and (role, name) not in numbers:
                beyond.add((role, name))
    return beyond


def _returned_numbers(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Yield the role and name of each value that the first run returned, and that is no tensor."""
    for trace in comparison.traces[0]:
        for site in trace.sites:
            if site.op == Role.RETURNED:
                yield from ((site.op, name or "") for name in site.names[site.tensor_count :])


def _check_in_new_processes(search: Search) -> None:
    """Raise `CannotReload` if sharing a process has caused a suspect, or has hidden one from the proof."""
    runner = search.runner
    # Leftover state shows from the second run on. A difference that shows only later is taken for a rare fault.
    second_runs = [round.comparisons[0] for round in runner.judged if round.comparisons]
    if any(comparison.differs for comparison in second_runs):
        for suspect in search.suspects:
            if _may_be_carried(suspect) and not _shows_in_new_processes(search, suspect):
                _begin_again(runner, _CARRIED)
    if search.explained:
        fresh = runner.against(search.last, "checking in a new process", replace(search.last.plan, fresh=True))
        if fresh.differs:
            _begin_again(runner, _PER_PROCESS)


def _shows_in_new_processes(search: Search, suspect: Suspect) -> bool:
    """Return whether runs in processes of their own differ while all other suspects are held."""
    holds = search.plan.holds
    for other in search.suspects:
        if other is not suspect:
            holds |= other.holds
    round = search.runner.play("checking in new processes", replace(search.plan, holds=holds, fresh=True))
    search.runner.discard(round)
    return round.differs


def _may_be_carried(suspect: Suspect) -> bool:
    """Return whether the suspect could be state that an earlier run left in the process.

    For example, a generator that was never seen to be seeded may simply have gone on from the last run.
    """
    is_unseen_seed = any(hold.kind is HoldKind.SEED and isinstance(hold.place, Place) for hold in suspect.holds)
    is_from_python = CAUSES[suspect.hypothesis.cause].may_be_leftover_state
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
    # Each of these suspects gets another cause if its place turns out to be steady.
    alternatives = {}
    for suspect in search.suspects:
        if found := hypotheses(suspect.origin, Confirm.ONE_PROCESS):
            alternatives[suspect] = found[0]
    places = {suspect.origin.site.place for suspect in alternatives}
    tuned = {suspect.origin.site.place for suspect in alternatives if _follows_a_choice(search, suspect)}
    steady = _steady_with_one_choice(search, tuned)
    steady |= _steady_places(search, places - tuned, environment)
    for suspect, hypothesis in alternatives.items():
        if suspect.origin.site.place in steady:
            suspect.hypothesis = hypothesis


def _follows_a_choice(search: Search, suspect: Suspect) -> bool:
    return bool(suspect.holds) and bool(choices_behind(suspect.origin, search.notes))


def _steady_with_one_choice(search: Search, places: set[Place]) -> set[Place]:
    """Return the places that repeat once the autotuners choose alike. A kernel that also races is left out."""
    if not places:
        return set()
    plan = replace(search.plan, holds=search.holds | search.plan.holds | {Hold(HoldKind.TIMINGS)})
    try:
        round = search.runner.play("holding the autotuners' choices", plan, until=lambda _: False)
    except DetauditError:
        return set()
    still_differing = {origin.site.place for origin in round.origins}
    return places - still_differing - _pinned_places(round)


def _steady_places(search: Search, places: set[Place], environment: Mapping[str, str]) -> set[Place]:
    """Return the places whose values differ between processes, but repeat within one."""
    repeated = search.notes.of(Repeated)
    places &= {note.site.place for note in search.notes.of(Pinned)}
    places -= {note.site.place for note in repeated if not note.steady}
    if not search.runner.workload.fresh or not places:
        return set()
    # A script cannot be run twice in one process, so only a known autotuner is named.
    if search.plan.owns_process:
        if environment.get("cudnn.benchmark") != "true":
            return set()
        return places & {note.site.place for note in repeated if "convolution" in note.site.op}
    plan = replace(search.plan, kind=OneProcessRun(), holds=search.holds | search.plan.holds)
    try:
        round = search.runner.play("repeating within one process", plan, until=lambda _: False)
    # The model may not even load twice in one process.
    except DetauditError:
        return set()
    return places - _pinned_places(round)


def _pinned_places(round: Round) -> set[Place]:
    """Return the held places at which a value differed, and had to be replaced."""
    return {note.site.place for note in round.notes(Pinned)}
