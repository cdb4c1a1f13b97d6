"""Finds the *gaps*: reasons why runs that agree are still no pass.

Each function in `GAPS` takes the `Grounds`, and returns a sentence for the user if its reason applies.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from detaudit.compare.round import Round
from detaudit.errors import RunError
from detaudit.findings import coverage
from detaudit.findings.killed import cut_short
from detaudit.findings.waits import untried_waits
from detaudit.report.model import Account, Failure
from detaudit.report.phrases import count, listing, result_label, skipped_sentence
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.notes import End, MissingWait, Writing
from detaudit.trace.plan import WorkloadKind
from detaudit.trace.reader import Trace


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
        return lack if self.are_sides else f"the runs agree{extent}, but {lack}"


def failed_check(check: str, error: RunError) -> Failure:
    """Return an entry for `failed_checks`. `check` names what was tried, as in "the run in float64"."""
    return Failure(message=f"{check} failed: {error}", details=error.details)


def killed_among(traces: Iterable[Trace]) -> list[str]:
    """Return the processes whose results may be incomplete. The events of each must have been read."""
    return [trace.process for trace in traces if trace.end is None and (trace.own_results or trace.notes.of(Writing))]


def grounds_of(round: Round, failed_checks: Sequence[Failure] = ()) -> Grounds:
    return Grounds(
        workload=round.plan.setup.workload,
        account=coverage.account(round),
        has_compared=all(comparison.compared or comparison.warm for comparison in round.comparisons),
        ends=round.ends(),
        roles=round.main.roles,
        has_run_torch=any(trace.sites for trace in round.main.traces[0]),
        unrecorded=coverage.unrecorded(round),
        killed=[trace.process for trace in cut_short(round)],
        waits=untried_waits(round),
        failed_checks=failed_checks,
    )


def _nothing_recorded(grounds: Grounds) -> str | None:
    if grounds.has_compared or (grounds.are_sides and grounds.account.not_compared):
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
    skipped = listing([skipped_sentence(each) for each in grounds.account.not_compared], 3)
    if grounds.are_sides:
        return f"the sides cannot be matched: nothing was compared, since all that they made is {skipped}"
    return f"nothing was compared, since all that the runs made is {skipped}"


def _unmatched_steps(grounds: Grounds) -> str | None:
    return next(iter(grounds.unmatched), None)


def _unpaired_results(grounds: Grounds) -> str | None:
    blocking = [skipped_sentence(each) for each in grounds.account.not_compared if each.blocks_pass]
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
    names = sorted({name for end in grounds.ends for name in end.never_finite} - _inputs(grounds))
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
    sentences = (rule(grounds) for rule in GAPS)
    return next((Failure(message=sentence) for sentence in sentences if sentence), None)


def why_no_pass(round: Round) -> str | None:
    """Return why it would be no pass if this round's runs agreed, or None if it would be one."""
    gap = gap_in(grounds_of(round))
    return gap.message if gap else None


def how_far(round: Round) -> str:
    """Say what the runs of an unfinished audit have shown, if that is no failure."""
    if round.is_doubtful:
        step = min(step for each in round.telling if (step := each.differences.first_step) is not None)
        return f"values differ at step {step:,}, but it was not yet seen whether the program uses them"
    whole = not round.is_cut and any(not comparison.unfinished for comparison in round.comparisons)
    runs = 1 + sum(not comparison.unfinished for comparison in round.comparisons) if whole else round.runs
    steps = count(round.main.steps, "step")
    agree = "stay within the tolerance" if round.differs else "agree"
    return f"{runs} runs {agree} {f'in all {steps}' if whole else f'in the first {steps}'}, and the rest is unproved"


def weaknesses(round: Round) -> list[str]:
    """Return remarks on what weakens a pass without ruling it out."""
    found = []
    grounds = grounds_of(round)
    if nan := [result_label(role, name) for role, name in _nan(grounds) if _may_be_nan(grounds, role, name)]:
        found.append(f"there is NaN in {listing(nan, 3)}, which may hide differences there")
    gradients = _gradients(grounds)
    zero = sum(not nonzero for nonzero in gradients.values())
    if len(gradients) / 2 < zero < len(gradients):
        found.append(f"{zero} of {len(gradients)} gradients are all zero, so backward was hardly put to the test")
    return found


def _nan(grounds: Grounds) -> list[tuple[str, str]]:
    return sorted({result for end in grounds.ends for result in end.nan})


def _gradients(grounds: Grounds) -> dict[str, bool]:
    """Map each gradient's name to whether it was ever other than zero, in any process."""
    pairs = [pair for end in grounds.ends for pair in end.gradients.items()]
    # True sorts last, and so wins over False for the same name.
    return dict(sorted(pairs))


def _inputs(grounds: Grounds) -> set[str]:
    return {name for end in grounds.ends for name in end.inputs}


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
