"""Counts which results of two sides were equal, differed or were not compared, and gathers what a pass rests on."""

from collections import Counter
from collections.abc import Sequence

from detaudit.compare.account import Fate, RunningAccount
from detaudit.compare.written.tally import WrittenTally
from detaudit.findings.coverage import summed
from detaudit.findings.gaps import Grounds
from detaudit.report.model import Account, Change, Coverage, Failure
from detaudit.report.phrases import listing, skipped_sentence
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.plan import WorkloadKind
from detaudit.vary.align import Alignment
from detaudit.vary.launch import Sheets


def account_of(compared: Sheets, alignment: Alignment, output: WrittenTally, *, is_script: bool) -> Account:
    account = RunningAccount()
    for sheet in compared.all:
        for (role, reason), names in sheet.unpaired.items():
            example = listing([name for name in dict.fromkeys(names) if name], 2)
            account.add(Fate[reason.name], role, len(names), example=example)
        for role, count in sheet.equal.items():
            account.add(Fate.EQUAL, role, count)
    for delta in compared.differing:
        account.add(Fate.DIFFERS, str(delta.role), 1)
    for (fate, role), count in alignment.counts.items():
        account.add(fate, role, count)
    for (fate, role), count in output.counts.items():
        account.add(fate, role, count, example=output.examples[fate, role])
    account.add(Fate.BEFORE_RESUMING, Role.OUTPUT, len(alignment.passed_over))
    # `answered_for` has the roles whose uncompared results do not block a pass.
    answered_for: set[Role] = set()
    if is_script and Role.PARAMETER in compared.main.counts:
        # Where a script trains, its parameters answer for its outputs, and one side may well log or save more.
        answered_for = {*READ_OR_SAVED, Role.OUTPUT}
    elif alignment.evaluates:
        answered_for = {*READ_OR_SAVED}
    return summed([account], answered_for)


def has_compared(surveys: Sequence[Sheets], compared: Sheets, alignment: Alignment, output: WrittenTally) -> bool:
    """Return whether anything was compared. Equal output does not count if the program has tensors."""
    if not any(survey.main.results for survey in surveys):
        return bool(output.compared)
    was_equal = any(fate is Fate.EQUAL for fate, _ in alignment.counts)
    return was_equal or bool(compared.differing) or any(sheet.equal for sheet in compared.all)


def coverage_of(first: Sheets, alignment: Alignment, account: Account, *, fresh: bool, is_script: bool) -> Coverage:
    loop = (first.end.environment or {}).get("loop")
    steps = min(alignment.common.stop, first.end.steps + (not is_script)) - alignment.common.start
    return Coverage(
        loop="forward" if loop == "backward" and Role.GRADIENT not in first.main.counts else loop,
        steps=steps,
        fresh=fresh,
        processes=max(1, len(first.all)),
        module_calls=first.end.module_calls or 0,
        results=account.equal + account.differing,
        not_compared=tuple(map(skipped_sentence, account.not_compared)),
        account=account,
    )


def changes_of(first: Sheets, second: Sheets) -> tuple[Change, ...]:
    """Return the versions and settings that differ between the sides."""
    before, after = first.end.environment or {}, second.end.environment or {}
    # A library that only one side imports is no change of the setup.
    settings = (name for name in before | after if name in before.keys() & after.keys() or name.isupper())
    names = (name for name in settings if before.get(name) != after.get(name))
    return tuple(Change(name=name, first=before.get(name), second=after.get(name)) for name in names)


def grounds_of_sides(
    sides: Sequence[Sheets],
    alignment: Alignment,
    account: Account,
    workload: WorkloadKind,
    *,
    is_compared: bool,
    full_at: int | None,
    failed_checks: Sequence[Failure],
) -> Grounds:
    """Gather the facts that decide whether sides that agree may pass."""
    unmatched = []
    if full_at is not None:
        steps = f"`--steps {full_at - alignment.offset}`"
        unmatched.append(f"there was no room to keep values from step {full_at:,} on; {steps} compares those before it")
    lead = "the sides cannot be matched in full"
    if one_sided := _skipped_by_one_side(sides, alignment):
        unmatched.append(f"{lead}: {one_sided}; start the scaler with a smaller `init_scale`")
    if alignment.left_over:
        unmatched.append(f"{lead}: {alignment.left_over}; `--steps K` compares only the first K")
    return Grounds(
        workload=workload,
        account=account,
        has_compared=is_compared,
        ends=[end for side in sides for end in side.ends],
        roles={role for side in sides for sheet in side.all for role in sheet.counts},
        are_sides=True,
        unrecorded=[command for side in sides for command in side.unrecorded],
        killed=[process for side in sides for process in side.killed],
        unmatched=unmatched,
        failed_checks=failed_checks,
    )


def _skipped_by_one_side(sides: Sequence[Sheets], alignment: Alignment) -> str | None:
    """Describe the first update that only one side's loss scaler skipped, if there is one.

    After such a step the sides train on other batches. Float64 does not overflow, and so would call that rounding.
    """
    first = Counter(sides[0].main.overflows)
    variant = Counter(step + alignment.offset for step in sides[1].main.overflows)
    for step in sorted(first | variant):
        if step in alignment.common and first[step] != variant[step]:
            side = "the first side" if first[step] > variant[step] else "the variant"
            return f"at step {step:,} the loss scaler of {side} skips an update that the other side makes"
    return None
