"""Says what became of the results of two sides, and why their agreement would be no pass."""

from collections import Counter
from collections.abc import Sequence

from detaudit.findings.gaps import lasting_overflow
from detaudit.report.model import Account, Change, Coverage, Skipped
from detaudit.report.phrases import listing, result_label, skipped_sentence
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.sides import LeftOut
from detaudit.vary.align import Alignment
from detaudit.vary.launch import Sheets

_EXPECTED = (LeftOut.NO_BATCH_AXIS, LeftOut.CACHE, LeftOut.SPLIT)


def account_of(compared: Sheets, alignment: Alignment, *, is_script: bool) -> Account:
    names: dict[tuple[Role, LeftOut], list[str]] = {}
    for sheet in compared.all:
        for key, each in sheet.unpaired.items():
            names.setdefault(key, []).extend(each)
    trains = is_script and Role.PARAMETER in compared.main.counts
    skipped = tuple(
        Skipped(
            role=role,
            reason=reason,
            count=len(each),
            example=listing([name for name in dict.fromkeys(each) if name], 2) or None,
            # Where a script trains, its parameters answer for its outputs, and one side may well log or save more.
            blocks_pass=reason not in _EXPECTED and not (trains and (role in READ_OR_SAVED or role is Role.OUTPUT)),
        )
        for (role, reason), each in names.items()
    )
    equal, differing = alignment.equal + sum(sheet.equal for sheet in compared.all), len(compared.differing)
    total = equal + differing + sum(each.count for each in skipped)
    return Account(total=total, equal=equal, differing=differing, not_compared=skipped)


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
    before, after = first.end.environment or {}, second.end.environment or {}
    # A library that only one side imports is no change of the setup.
    settings = (name for name in before | after if name in before.keys() & after.keys() or name.isupper())
    names = (name for name in settings if before.get(name) != after.get(name))
    return tuple(Change(name=name, first=before.get(name), second=after.get(name)) for name in names)


def why_no_pass(sides: Sequence[Sheets], alignment: Alignment, account: Account, *, is_script: bool) -> str | None:
    """Why it would be no pass if the sides agreed, or differed only in accepted ways."""
    skipped = [skipped_sentence(each) for each in account.not_compared]
    if not account.equal + account.differing:
        return f"the sides cannot be matched: nothing could be compared, since all there is are {listing(skipped, 3)}"
    if one_sided := _skipped_by_one_side(sides, alignment):
        return f"the sides cannot be matched in full: {one_sided}; start the scaler with a smaller `init_scale`"
    if blocking := [skipped_sentence(each) for each in account.not_compared if each.blocks_pass]:
        return f"the sides cannot be matched in full: that leaves out {listing(blocking, 3)}"
    if alignment.left_over:
        return f"the sides cannot be matched in full: {alignment.left_over}; `--steps K` compares only the first K"
    if any(side.unrecorded for side in sides):
        return "one of the program's processes ran Python without the recorder; it must be Python 3.10+ with xxhash"
    ends = [end for side in sides for end in side.ends]
    trains = is_script or Role.PARAMETER in sides[0].main.counts
    may_be_nan = {*READ_OR_SAVED, *([Role.GRADIENT] if trains else [])}
    nan = [(role, name) for end in ends for role, name in end.nan if role not in may_be_nan]
    if labels := [result_label(role, name) for role, name in dict.fromkeys(nan) if not name.startswith("input[")]:
        return f"NaN hides differences, and there is NaN in {listing(labels, 3)}"
    if trains and (overflow := lasting_overflow(ends)):
        return overflow
    if (gradients := [each for end in ends for each in end.gradients.values()]) and not any(gradients):
        return "every gradient is zero, so backward was not put to the test"
    return None


def _skipped_by_one_side(sides: Sequence[Sheets], alignment: Alignment) -> str | None:
    """After such a step the sides train on other batches. Float64 does not overflow, and so would call it rounding."""
    first = Counter(sides[0].main.overflows)
    variant = Counter(step + alignment.offset for step in sides[1].main.overflows)
    for step in sorted(first | variant):
        if step in alignment.common and first[step] != variant[step]:
            side = "the first side" if first[step] > variant[step] else "the variant"
            return f"at step {step:,} the loss scaler of {side} skips an update that the other side makes"
    return None
