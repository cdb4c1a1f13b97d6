"""Measures what a fix costs: how much slower the program gets, and whether its results change."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.terms import SizeKind
from detaudit.trace.notes import Measured
from detaudit.trace.plan import Depth, HoldKind, Plan, TrialRun
from detaudit.trace.sites import Kind

MAX_TIMINGS = 7
# A fix's slowdown is timed until the timings add up to this.
ENOUGH_S = 2.0
# A single timing that is shorter than this is only noise.
TOO_SHORT_S = 0.1
_PURPOSE = "measuring the remedy"


class Cost(NamedTuple):
    """What a fix costs. None stands for something that could not be measured."""

    slowdown: float | None = None
    # The first results that the fix changes differ by more than rounding.
    changes_values: bool | None = None


def cost_of(runner: Runner, unfixed: Plan, fixed: Plan) -> Cost:
    """Run the workload with and without the fix, and compare."""
    if any(hold.kind in (HoldKind.WAIT, HoldKind.FINISH) for hold in fixed.holds):
        # A run without the wait has no single result or time to compare with.
        return Cost()
    # If the remedy works only while ops are recorded, they are recorded both with and without it.
    depth = Depth.OPS if any(hold.needs_ops for hold in fixed.holds) else Depth.LAYERS
    unfixed = replace(unfixed, depth=depth, provoke=False, zoom=None)
    fixed = replace(fixed, depth=depth, provoke=False, zoom=None)
    try:
        round = runner.begin(_PURPOSE, _with_values_measured(unfixed))
        values = runner.against(round, _PURPOSE, _with_values_measured(fixed))
        slowdown = _slowdown(runner, round, unfixed, fixed)
    except RunError:
        return Cost()
    runner.discard(round)
    return Cost(slowdown, _changes_values(values))


def _with_values_measured(plan: Plan) -> Plan:
    assert isinstance(plan.kind, TrialRun)
    return replace(plan, kind=replace(plan.kind, measured=True))


def cost_in_trial(trial: Round) -> Cost:
    """Return what a program's trial has shown of a fix's cost by itself. That leaves out the time."""
    notes = _of_results(trial.notes(Measured))
    return Cost(changes_values=_is_beyond_rounding(notes) if notes else None)


def _of_results(notes: Iterable[Measured]) -> list[Measured]:
    return [note for note in notes if note.site.kind is Kind.RESULT]


def _changes_values(comparison: Comparison) -> bool | None:
    notes = _of_results(comparison.notes(Measured))
    if not notes:
        return None if comparison.differs else False
    return _is_beyond_rounding(notes)


def _is_beyond_rounding(notes: list[Measured]) -> bool:
    first_sizes = [note.size for note in notes if note.step == notes[0].step]
    return any(size.kind is not SizeKind.ROUNDING for size in first_sizes)


def _slowdown(runner: Runner, round: Round, unfixed: Plan, fixed: Plan) -> float | None:
    """Time both plans in turn, and return the ratio of their best times."""
    most_timings = 1 if unfixed.owns_process else MAX_TIMINGS
    without_fix: list[float] = []
    with_fix: list[float] = []
    while len(with_fix) < most_timings and sum(without_fix) + sum(with_fix) < ENOUGH_S:
        without_fix.append(_seconds(runner, round, unfixed))
        with_fix.append(_seconds(runner, round, fixed))
    noise = TOO_SHORT_S if len(with_fix) == 1 else 0
    if min(without_fix + with_fix) <= noise:
        return None
    return min(with_fix) / min(without_fix)


def _seconds(runner: Runner, round: Round, plan: Plan) -> float:
    ends = runner.against(round, _PURPOSE, plan).ends((1,))
    return max((end.seconds or 0.0 for end in ends), default=0.0)
