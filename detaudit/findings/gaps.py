"""Says what runs that agree have left unproved."""

from collections.abc import Iterable

from detaudit.compare.round import Round
from detaudit.findings import coverage
from detaudit.findings.waits import untried_waits
from detaudit.report.phrases import count, listing, skipped_sentence
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.notes import End
from detaudit.trace.plan import WorkloadKind


def why_no_pass(round: Round) -> str | None:
    """Why it would be no pass if these runs agreed: that proves nothing of what was not compared."""
    if not all(comparison.compared or comparison.warm for comparison in round.comparisons):
        if round.plan.setup.workload is WorkloadKind.FUNCTION:
            return "nothing was recorded: the function called no module and read no tensor; return those to compare"
        if not round.plan.is_script:
            return "nothing was recorded: the model returned no values that could be compared"
        if not any(trace.sites for trace in round.main.traces[0]):
            return "nothing was compared: the program printed nothing, left no file and was seen to run no torch code"
        if not coverage.unrecorded(round) and not coverage.account(round).not_compared:
            return "nothing was compared: the program printed nothing, left no file, called no model and read no tensor"
    if commands := coverage.unrecorded(round):
        return (
            f"the runs agree as far as they were recorded, but `{commands[0]}` ran Python without the recorder; "
            "it must be Python 3.10 or later with xxhash, started without -I, -E and -S, "
            "and be handed PYTHONPATH and the DETAUDIT_ variables, as in `PYTHONPATH=src:$PYTHONPATH`"
        )
    skipped = coverage.account(round).not_compared
    if not all(comparison.compared or comparison.warm for comparison in round.comparisons):
        return (
            f"nothing was compared, since all that the runs made is {listing(list(map(skipped_sentence, skipped)), 3)}"
        )
    if blocking := [skipped_sentence(each) for each in skipped if each.blocks_pass]:
        return f"the runs agree where they could be paired, but that leaves out {listing(blocking, 3)}"
    for trace in (trace for comparison in round.comparisons for run in comparison.traces for trace in run):
        if trace.end is None and trace.own_results:
            return f"the runs agree as far as both go, but `{trace.process}` was killed or could not write its trace"
    if untried := untried_waits(round):
        return f"the runs agree, but {untried[0].sentence}, and no delay could try that; add `{untried[0].wait}`"
    if nan := [f"{role} {name}".strip() for role, name in _nan(round) if not _may_be_nan(round, role, name)]:
        return f"the runs agree, but NaN hides differences, and there is NaN in {listing(nan, 3)}"
    if Role.PARAMETER in round.main.roles and (overflow := lasting_overflow(round.ends())):
        return f"the runs agree, but {overflow}"
    if (gradients := _gradients(round)) and not any(gradients.values()):
        return "the runs agree, but every gradient is zero, so backward was not put to the test"
    return None


def how_far(round: Round) -> str:
    """What the runs of an unfinished audit have shown, if that is no failure."""
    if round.is_doubtful:
        step = min(step for each in round.telling if (step := each.differences.first_step) is not None)
        return f"values differ at step {step:,}, but it was not yet seen whether the program uses them"
    whole = not round.is_cut and any(not comparison.unfinished for comparison in round.comparisons)
    runs = 1 + sum(not comparison.unfinished for comparison in round.comparisons) if whole else round.runs
    steps = count(round.main.steps, "step")
    agree = "stay within the tolerance" if round.differs else "agree"
    return f"{runs} runs {agree} {f'in all {steps}' if whole else f'in the first {steps}'}, and the rest is unproved"


def weaknesses(round: Round) -> list[str]:
    """What lessens a pass without ruling it out."""
    found = []
    if nan := [f"{role} {name}".strip() for role, name in _nan(round) if _may_be_nan(round, role, name)]:
        found.append(f"there is NaN in {listing(nan, 3)}, which may hide differences there")
    gradients = _gradients(round)
    zero = sum(not nonzero for nonzero in gradients.values())
    if len(gradients) / 2 < zero < len(gradients):
        found.append(f"{zero} of {len(gradients)} gradients are all zero, so backward was hardly put to the test")
    return found


def lasting_overflow(ends: Iterable[End]) -> str | None:
    """Why a loop that trains has proved nothing of backward, if its gradients overflowed in every step."""
    names = sorted({name for end in ends for name in end.never_finite if not name.startswith("input[")})
    if not names:
        return None
    return (
        f"in every step there is NaN or infinity in the gradient of {listing(names, 3)}, which hides differences; "
        "if a loss scaler skipped those steps, audit more `--steps`"
    )


def _nan(round: Round) -> list[tuple[str, str]]:
    return sorted({result for end in round.ends() for result in end.nan})


def _gradients(round: Round) -> dict[str, bool]:
    """Whether each was ever other than zero, in any process."""
    pairs = [pair for end in round.ends() for pair in end.gradients.items()]
    return dict(sorted(pairs))  # True sorts last, and so wins


def _may_be_nan(round: Round, role: str, name: str) -> bool:
    roles = round.main.roles
    if role in READ_OR_SAVED:
        return bool(roles - READ_OR_SAVED)  # a metric may be NaN by design
    if role == Role.GRADIENT and Role.PARAMETER in roles:
        return True  # a loss scaler skips steps whose gradients overflow
    if round.plan.is_script:
        return False
    # The loop asks for the gradient of every input, also of labels and boxes that have none.
    of_parameters = any(not other.startswith("input[") for other in _gradients(round))
    return role == Role.GRADIENT and name.startswith("input[") and of_parameters
