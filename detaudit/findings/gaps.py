"""Finds the *gaps*: reasons why runs that agree are still no pass.

Each function in `GAPS` takes the `Grounds`, and returns a sentence for the user if its reason applies.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import chain

from detaudit.compare.round import Round
from detaudit.errors import RunError
from detaudit.findings import coverage
from detaudit.findings.killed import killed_in_round
from detaudit.findings.waits import untried_waits
from detaudit.report.model import Account, Failure
from detaudit.report.phrases import count, listing, result_label, skipped_sentence
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.notes import End, MissingWait
from detaudit.trace.plan import WorkloadKind


@dataclass(frozen=True, kw_only=True)
class Grounds:
    """What a pass would rest on, whether for the runs of one setup, two recordings or two sides."""

    workload: WorkloadKind
    account: Account
    # Something other than an exit status was compared.
    has_compared: bool
    # These are the closing notes of every process of every run.
    ends: Sequence[End]
    # The recorded results have these roles.
    roles: Collection[str]
    has_run_torch: bool = True
    # The runs are the two sides of `--vary`.
    are_sides: bool = False
    # These commands ran Python without the recorder.
    unrecorded: Sequence[str] = ()
    # These processes were killed, and may have lost results.
    killed: Sequence[str] = ()
    # Each sentence says why some steps have no partner.
    unmatched: Sequence[str] = ()
    # No delay could test these missing waits.
    waits: Sequence[MissingWait] = ()
    failed_checks: Sequence[Failure] = ()

    def despite_agreeing(self, lack: str, extent: str = "") -> str:
        """Word a gap as a sentence. Sides that differ are told of gaps too, so theirs claims no agreement."""
        if self.are_sides:
            return lack
        return f"the runs agree{extent}, but {lack}"


def failed_check(check: str, error: RunError) -> Failure:
    """Return an entry for `failed_checks`. `check` names what was tried, as in "the run in float64"."""
    return Failure(message=f"{check} failed: {error}", details=error.details)


def grounds_of(round: Round, failed_checks: Sequence[Failure] = ()) -> Grounds:
    return Grounds(
        workload=round.plan.setup.workload,
        account=coverage.account(round),
        has_compared=all(comparison.compared or comparison.warm for comparison in round.comparisons),
        ends=round.ends(),
        roles=round.main.roles,
        has_run_torch=any(trace.sites for trace in round.main.traces[0]),
        unrecorded=coverage.unrecorded(round),
        killed=killed_in_round(round),
        waits=untried_waits(round),
        failed_checks=failed_checks,
    )


def _nothing_recorded(grounds: Grounds) -> str | None:
    if grounds.has_compared:
        return None
    # Sides that have made results, which could not be matched, are left to `_all_set_aside`.
    if grounds.are_sides and grounds.account.not_compared:
        return None
    if grounds.workload is WorkloadKind.FUNCTION:
        return "nothing was recorded: the function called no module and read no tensor; return those to compare"
    if grounds.workload is WorkloadKind.MODEL:
        return "nothing was recorded: the model returned no values that could be compared"
    if not grounds.has_run_torch:
        return "nothing was compared: the program printed nothing, left no file and was seen to run no torch code"
    if not grounds.unrecorded and not grounds.account.not_compared:
        return "nothing was compared: the program printed nothing, left no file, called no model and read no tensor"
    return None


def _unrecorded_process(grounds: Grounds) -> str | None:
    if not grounds.unrecorded:
        return None
    lack = (
        f"`{grounds.unrecorded[0]}` ran Python without the recorder; "
        "it must be Python 3.10 or later with xxhash, started without -I, -E and -S, "
        "and be handed PYTHONPATH and the DETAUDIT_ variables, as in `PYTHONPATH=src:$PYTHONPATH`"
    )
    return grounds.despite_agreeing(lack, " as far as they were recorded")


def _all_set_aside(grounds: Grounds) -> str | None:
    if grounds.has_compared:
        return None
    set_aside = listing([skipped_sentence(skipped) for skipped in grounds.account.not_compared], 3)
    if grounds.are_sides:
        return f"the sides cannot be matched: nothing was compared, since all that they made is {set_aside}"
    return f"nothing was compared, since all that the runs made is {set_aside}"


def _unmatched_steps(grounds: Grounds) -> str | None:
    return next(iter(grounds.unmatched), None)


def _unpaired_results(grounds: Grounds) -> str | None:
    blocking = [skipped_sentence(skipped) for skipped in grounds.account.not_compared if skipped.blocks_pass]
    if not blocking:
        return None
    lack = f"that leaves out {listing(blocking, 3)}"
    if grounds.are_sides:
        return f"the sides cannot be matched in full: {lack}"
    return grounds.despite_agreeing(lack, " where they could be paired")


def _killed_process(grounds: Grounds) -> str | None:
    if not grounds.killed:
        return None
    lack = f"`{grounds.killed[0]}` was killed or could not write its trace"
    return grounds.despite_agreeing(lack, " as far as both go")


def _untried_wait(grounds: Grounds) -> str | None:
    if not grounds.waits:
        return None
    first = grounds.waits[0]
    return grounds.despite_agreeing(f"{first.sentence}, and no delay could try that; add `{first.wait}`")


def _nan_in_results(grounds: Grounds) -> str | None:
    labels = [result_label(role, name) for role, name in _nan(grounds) if not _may_be_nan(grounds, role, name)]
    if not labels:
        return None
    return grounds.despite_agreeing(f"NaN hides differences, and there is NaN in {listing(labels, 3)}")


def _lasting_overflow(grounds: Grounds) -> str | None:
    """Report gradients that overflowed in every step, since such training proves nothing about backward."""
    may_train = grounds.workload is WorkloadKind.SCRIPT or Role.PARAMETER in grounds.roles
    never_finite = chain.from_iterable(end.never_finite for end in grounds.ends)
    names = sorted(set(never_finite) - _inputs(grounds))
    if not (may_train and names):
        return None
    return grounds.despite_agreeing(
        f"in every step there is NaN or infinity in the gradient of {listing(names, 3)}, which hides differences; "
        "if a loss scaler skipped those steps, audit more `--steps`"
    )


def _zero_gradients(grounds: Grounds) -> str | None:
    gradients = _gradients(grounds)
    if not gradients or any(gradients.values()):
        return None
    return grounds.despite_agreeing("every gradient is zero, so backward was not put to the test")


# Only the first gap that applies is reported.
GAPS: tuple[Callable[[Grounds], str | None], ...] = (
    _nothing_recorded,
    _unrecorded_process,
    _all_set_aside,
    _unmatched_steps,
    _unpaired_results,
    _killed_process,
    _untried_wait,
    _nan_in_results,
    _lasting_overflow,
    _zero_gradients,
)


def gap_in(grounds: Grounds) -> Failure | None:
    """Return why it would be no pass if the runs agreed, or differed only in accepted ways."""
    if grounds.failed_checks:
        return grounds.failed_checks[0]
    for rule in GAPS:
        if sentence := rule(grounds):
            return Failure(message=sentence)
    return None


def why_no_pass(round: Round) -> str | None:
    """Return why it would be no pass if this round's runs agreed, or None if it would be one."""
    gap = gap_in(grounds_of(round))
    return gap.message if gap else None


def how_far(round: Round) -> str:
    """Say what the runs of an unfinished audit have shown, if that is no failure."""
    if round.is_doubtful:
        first_steps = (comparison.differences.first_step for comparison in round.informative)
        step = min(step for step in first_steps if step is not None)
        return f"values differ at step {step:,}, but it was not yet seen whether the program uses them"
    agree = "stay within the tolerance" if round.differs else "agree"
    steps = count(round.main.steps, "step")
    finished = [comparison for comparison in round.comparisons if not comparison.unfinished]
    if finished and not round.is_cut:
        return f"{1 + len(finished)} runs {agree} in all {steps}, and the rest is unproved"
    return f"{round.runs} runs {agree} in the first {steps}, and the rest is unproved"


def weaknesses(round: Round) -> list[str]:
    """Return remarks on what weakens a pass without ruling it out."""
    found = []
    grounds = grounds_of(round)
    if nan := [result_label(role, name) for role, name in _nan(grounds) if _may_be_nan(grounds, role, name)]:
        found.append(f"there is NaN in {listing(nan, 3)}, which may hide differences there")
    gradients = _gradients(grounds)
    zero = list(gradients.values()).count(False)
    if len(gradients) / 2 < zero < len(gradients):
        found.append(f"{zero} of {len(gradients)} gradients are all zero, so backward was hardly put to the test")
    return found


def _nan(grounds: Grounds) -> list[tuple[str, str]]:
    return sorted(set(chain.from_iterable(end.nan for end in grounds.ends)))


def _gradients(grounds: Grounds) -> dict[str, bool]:
    """Map each gradient's name to whether it was ever other than zero, in any process."""
    was_nonzero: dict[str, bool] = {}
    for end in grounds.ends:
        for name, nonzero in end.gradients.items():
            was_nonzero[name] = nonzero or was_nonzero.get(name, False)
    return was_nonzero


def _inputs(grounds: Grounds) -> set[str]:
    return set(chain.from_iterable(end.inputs for end in grounds.ends))


def _may_be_nan(grounds: Grounds, role: str, name: str) -> bool:
    """Return whether NaN in this result only weakens a pass, and does not rule it out."""
    if role in READ_OR_SAVED:
        # A metric may be NaN by design, so that is accepted if there are other kinds of result.
        return bool(set(grounds.roles) - READ_OR_SAVED)
    if role != Role.GRADIENT:
        return False
    if Role.PARAMETER in grounds.roles:
        # A loss scaler skips the steps whose gradients overflow.
        return True
    # The loop asks for the gradient of every input, also of labels and boxes that have none.
    inputs = _inputs(grounds)
    return name in inputs and bool(_gradients(grounds).keys() - inputs)
