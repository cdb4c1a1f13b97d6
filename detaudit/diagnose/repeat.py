"""Makes the runs that decide the verdict, and the extra run that a forecast needs.

Runs can agree by luck. So while they agree, further runs try to bring out a difference: with provoked ops, a new
process, other hash seeds, longer delays, unrecorded ops, or extreme values for unseeded draws.
"""

from dataclasses import replace

from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.compare.tolerance import is_tolerated
from detaudit.diagnose import zoom
from detaudit.diagnose.draws import with_forced_draws
from detaudit.diagnose.one_process import fresh_run, results_beyond_labels, shares_a_process
from detaudit.diagnose.runner import Runner, Until
from detaudit.errors import RunError
from detaudit.findings.forecast import predictions
from detaudit.findings.gaps import failed_check
from detaudit.findings.varied import lost_race, varied_calls
from detaudit.findings.waits import may_need_longer_delay
from detaudit.report.model import Failure, Finding
from detaudit.trace.notes import ChangedBits, MissingWait, Predicted, SeveralStreams
from detaudit.trace.plan import Depth, ForecastRun, Plan, SameClock, WorkloadKind
from detaudit.workloads.hash_seeds import unmoved_sets

MOST_RUNS_FOR_SETS = 3


def repeat(runner: Runner, plan: Plan, depth: str, is_enough: Until) -> tuple[Round, Failure | None]:
    """Return the round that decides the verdict, and a failure if something went wrong on the way.

    The failure is a run that failed after a difference was seen, or a race that did not show again. `depth` is the
    user's choice. A round that differs ends early if its runs are long, or if `is_enough` says so.
    """

    def until(round: Round) -> bool:
        return not is_tolerated(round) and (round.is_long or is_enough(round))

    plan = zoom.with_depth(plan, depth)
    try:
        first = runner.look("comparing", plan, until)
        if depth == "auto" and not plan.provoke:
            first = _with_a_provoked_run(runner, first, until)
        elif shares_a_process(runner):
            _add_all_but_last(runner, first, until)
            _add_fresh_run(runner, first, until)
        first = runner.complete(first, "comparing", until)
        first = _with_sets_reordered(runner, first, until)
        first = _without_labels(runner, first, until)
    except RunError as error:
        differing = [round for round in runner.judged if round.differs and not round.is_doubtful]
        if not differing:
            raise
        return differing[-1], Failure(message=str(error), details=error.details)
    deciding = first
    for bring_out_difference in (_with_patience, _without_watching_ops, with_forced_draws):
        if other := bring_out_difference(runner, first, until):
            deciding = other
            break
    if doubt := lost_race(runner.judged, deciding):
        return deciding, Failure(message=doubt)
    return deciding, None


def _add_all_but_last(runner: Runner, first: Round, until: Until) -> None:
    while first.runs < runner.runs - 1 and not until(first):
        runner.extend(first, "comparing")
    if shares_a_process(runner) and not first.differs:
        # The last run gets a new process, which must not leave a rare race fewer runs in this one.
        in_its_place = runner.against(first, "comparing", first.plan)
        if in_its_place.differs:
            first.comparisons.append(in_its_place)


def _add_fresh_run(runner: Runner, first: Round, until: Until) -> None:
    """Add a run in a new process, if the runs so far have shared one."""
    if not shares_a_process(runner):
        return
    fresh = fresh_run(runner, first, first.plan)
    if not (first.differs and until(first)):
        first.comparisons.append(fresh)
        runner.announcer.run_compared(first)


def _with_a_provoked_run(runner: Runner, first: Round, until: Until) -> Round:
    """Make the runs of a model. If they agree, the last one provokes faults.

    If that run differs or uses several streams, a round with ops follows, and may be returned instead.
    """
    _add_all_but_last(runner, first, until)
    if first.differs:
        _add_fresh_run(runner, first, until)
        return first
    plan = replace(first.plan, provoke=True)
    provoked = _run_in_own_process(runner, first, plan)
    if varied_calls(provoked) and not provoked.differs:
        with_other_outcomes = runner.against(first, "comparing", plan)
        if with_other_outcomes.differs:
            provoked = with_other_outcomes
    if provoked.differs or any(provoked.notes(SeveralStreams)):
        in_depth = zoom.around(first.plan, provoked.differences.first_step or 0)
        second = runner.play("recording ops", in_depth, until)
        shows_only_missing_wait = not provoked.differs and any(second.notes(MissingWait))
        if second.differs or shows_only_missing_wait:
            return second
    if provoked.differs:
        provoked = _unless_provoking_explains(provoked, runner, first)
    first.comparisons.append(provoked)
    return first


def _run_in_own_process(runner: Runner, first: Round, plan: Plan) -> Comparison:
    """Make a run, in a new process if the runs so far have shared one that can be replaced."""
    if shares_a_process(runner):
        return fresh_run(runner, first, plan)
    return runner.against(first, "comparing", plan)


def _with_sets_reordered(runner: Runner, first: Round, until: Until) -> Round:
    """Add runs while one of the user's small sets has had the same order in all of them.

    A single hash seed cannot be relied on to reorder every set.
    """
    for _ in range(MOST_RUNS_FOR_SETS):
        if first.differs and not is_tolerated(first):
            break
        if not any(walk.may_show for walk in unmoved_sets(first.folder / "store", first.runs)):
            break
        if shares_a_process(runner):
            _add_fresh_run(runner, first, until)
        else:
            runner.extend(first, "comparing")
        first = runner.complete(first, "comparing", until)
    return first


def _without_labels(runner: Runner, first: Round, until: Until) -> Round:
    """Return a function's round under one clock, if that removes differences in what it saves, reads or returns."""
    if first.plan.setup.workload is not WorkloadKind.FUNCTION or not first.differs:
        return first
    beyond_labels = results_beyond_labels(first)
    if _differing(first) == beyond_labels or any(origin.has_unseen_seed for origin in first.origins):
        return first
    setup = replace(first.plan.setup, same_clock=SameClock(runner.replays.reseeded))
    second = runner.begin("replaying the clock", replace(first.plan, setup=setup))
    if not any(second.clock.glob("*")):
        return first
    second = runner.complete(second, "replaying the clock", until)
    gone = _differing(first) - _differing(second)
    were_labels = bool(gone) and gone.isdisjoint(beyond_labels)
    return second if were_labels else first


def _differing(round: Round) -> set[tuple[str, str]]:
    """Return the results that differ in any run, by role and name."""
    results: set[tuple[str, str]] = set()
    for comparison in round.comparisons:
        results.update(comparison.differences.first_steps)
    return results


def _without_watching_ops(runner: Runner, first: Round, until: Until) -> Round | None:
    """Return a round without ops if it differs. It is played only if recording may have changed an op's bits."""
    if first.differs or not any(first.notes(ChangedBits)):
        return None
    second = runner.play("comparing without watching ops", zoom.without_ops(first.plan), until)
    return second if second.differs else None


def _with_patience(runner: Runner, first: Round, until: Until) -> Round | None:
    """Return a round with longer delays at missing waits if it differs. A short delay can end too soon to show."""
    if not may_need_longer_delay(first):
        return None
    plan = replace(first.plan, setup=replace(first.plan.setup, patient=True))
    try:
        second = runner.play("delaying for longer", plan, until)
    except RunError as error:
        runner.failed_checks.append(failed_check("the run with longer delays", error))
        return None
    return second if second.differs else None


def _unless_provoking_explains(provoked: Comparison, runner: Runner, first: Round) -> Comparison:
    """Return the provoked run, or a plain one if provoking itself caused the difference.

    Provoking changes how some ops round, but in the same way each time.
    """
    again = runner.against(first, "comparing", replace(first.plan, provoke=True))
    if again.differs and again.differences.signature == provoked.differences.signature:
        return runner.against(first, "comparing", first.plan)
    return provoked


def forecast(runner: Runner, first: Round) -> tuple[list[Finding], list[str]]:
    """Return the findings and remarks that are predicted for CUDA.

    It takes a run of its own, in which `.cpu()` makes a copy as it does on a GPU. That must not change the verdict.
    """
    plan = replace(first.plan, kind=ForecastRun(), depth=Depth.OPS, provoke=False, zoom=None)
    return predictions(runner.notes_of_one_run("forecasting", plan, Predicted))
