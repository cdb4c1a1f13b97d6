"""Makes the runs that the verdict is about, and the one that a forecast needs."""

from dataclasses import replace

from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.compare.tolerance import is_tolerated
from detaudit.diagnose import zoom
from detaudit.diagnose.runner import Runner, Until
from detaudit.errors import RunError
from detaudit.findings.forecast import predictions
from detaudit.findings.waits import may_need_patience
from detaudit.report.model import Failure, Finding
from detaudit.trace.notes import ChangedBits, MissingWait, Predicted, SeveralStreams
from detaudit.trace.plan import Depth, ForecastRun, Plan


def repeat(runner: Runner, plan: Plan, depth: str, is_enough: Until) -> tuple[Round, Failure | None]:
    """The round that the verdict is about, and why it ended early if a run failed after a difference was seen.

    `depth` is the user's choice. A round that differs ends early if it is long, or if that `is_enough`.
    """

    def until(round: Round) -> bool:
        return not is_tolerated(round) and (round.is_long or is_enough(round))

    plan = zoom.with_depth(plan, depth)
    try:
        first = runner.look("comparing", plan, until)
        if depth == "auto" and not plan.provoke:
            first = _with_a_provoked_run(runner, first, until)
        first = runner.complete(first, "comparing", until)
    except RunError as error:
        if not (differing := [round for round in runner.judged if round.differs and not round.is_doubtful]):
            raise
        return differing[-1], Failure(message=str(error), details=error.details)
    other = _with_patience(runner, first, until) or _unwatched(runner, first, until)
    return other or first, None


def _with_a_provoked_run(runner: Runner, first: Round, until: Until) -> Round:
    """Make the runs of a model. If all is quiet, the last tries harder, and what it brings out takes a deeper round."""
    while first.runs < runner.runs - 1 and not until(first):
        runner.extend(first, "comparing")
    if first.differs:
        return first
    provoked = runner.against(first, "comparing", replace(first.plan, provoke=True))
    if provoked.differs or any(provoked.notes(SeveralStreams)):
        in_depth = zoom.around(first.plan, provoked.differences.first_step or 0)
        second = runner.play("recording ops", in_depth, until)
        if second.differs or (not provoked.differs and any(second.notes(MissingWait))):
            return second
    first.comparisons.append(_unless_provoking_explains(provoked, runner, first) if provoked.differs else provoked)
    return first


def _unwatched(runner: Runner, first: Round, until: Until) -> Round | None:
    """A round that differs once no op is watched. It is played only if watching may have changed an op's bits."""
    if first.differs or not any(first.notes(ChangedBits)):
        return None
    second = runner.play("comparing without watching ops", zoom.without_ops(first.plan), until)
    return second if second.differs else None


def _with_patience(runner: Runner, first: Round, until: Until) -> Round | None:
    """A round that differs once the missing waits are tried harder. A delay can end too soon to show anything."""
    if not may_need_patience(first):
        return None
    plan = replace(first.plan, setup=replace(first.plan.setup, patient=True))
    try:
        second = runner.play("delaying for longer", plan, until)
    except RunError:  # loading every kernel at once takes memory that the program may need
        return None
    return second if second.differs else None


def _unless_provoking_explains(provoked: Comparison, runner: Runner, first: Round) -> Comparison:
    """The provoked run, or a plain one in its place: provoking changes how some ops round, but alike each time."""
    again = runner.against(first, "comparing", replace(first.plan, provoke=True))
    alike = again.differs and again.differences.signature == provoked.differences.signature
    return runner.against(first, "comparing", first.plan) if alike else provoked


def forecast(runner: Runner, first: Round) -> tuple[list[Finding], list[str]]:
    """What is predicted for CUDA: findings, and remarks.

    It takes a run of its own, in which `.cpu()` makes a copy as it does on a GPU. That must not change the verdict.
    """
    plan = replace(first.plan, kind=ForecastRun(), depth=Depth.OPS, provoke=False, zoom=None)
    return predictions(runner.notes_of_one_run("forecasting", plan, Predicted))
