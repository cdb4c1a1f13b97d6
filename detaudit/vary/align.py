"""Lines up the steps of two sides from the fingerprints of their results, and finds where they part."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from detaudit.compare.account import Fate
from detaudit.errors import RunError
from detaudit.report.phrases import count
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.sides import ResultKey, Sheet, SideRun
from detaudit.vary.launch import Sheets


@dataclass(frozen=True, kw_only=True)
class Alignment:
    offset: int  # the first side's number for the variant's step 0
    common: range  # the steps that both make, as the first side counts
    differing: range  # those from the first whose fingerprints are not all equal
    counts: Counter[tuple[Fate, Role]]  # what became of the results in the steps before that
    skipped: frozenset[tuple[int, str]]
    left_over: str | None  # says which steps have no partner
    swap: bool  # the first side works in pieces or recomputes, which only a side that compares can follow

    def task(self, base: SideRun) -> SideRun:
        return replace(base, steps=self.differing, resumed_at=self.offset or None, skipped=self.skipped)


def align(first: Sheets, second: Sheets, *, is_script: bool) -> Alignment:
    """Raise RunError if the sides cannot be matched."""
    a, b = first.main, second.main
    for sheet, side in ((a, "first side"), (b, "variant")):
        if not sheet.results:
            raise RunError(f"nothing was recorded of the {side}: it called no model, and read or saved no tensor")
    offset = _offset(a, b)
    steps = first.end.steps, second.end.steps + offset
    stopped = first.end.stopped or second.end.stopped
    # A script's last step is what it does after its loop.
    common = range(offset, min(steps) + (not is_script or (steps[0] == steps[1] and not stopped)))
    left_over = None
    if steps[0] != steps[1] and not (first if steps[0] < steps[1] else second).end.stopped:
        left_over = f"the first side ends after step {steps[0]:,} and the variant after step {steps[1]:,}"
        if not (a.has_optimizer and b.has_optimizer) and any(_stands_still(sheet) for sheet in (a, b)):
            raise RunError(
                f"the sides cannot be matched: {left_over}, and with no torch optimizer each backward pass counts as "
                "a step, so passes that add up to one update cannot be told"
            )
    if not common:
        raise RunError(f"the sides have no step in common: {left_over or 'they were stopped before one'}")
    results = _by_step(first, 0, offset), _by_step(second, offset, offset)
    start = next((step for step in common if results[0].get(step) != results[1].get(step)), common.stop)
    calls = [sum(key.role is Role.OUTPUT for key in sheet.results) for sheet in (a, b)]
    return Alignment(
        offset=offset,
        common=common,
        differing=range(start, common.stop),
        counts=_counts_before(start, second, offset),
        skipped=_without_partner(a, b, offset),
        left_over=left_over,
        swap=is_script and not offset and (calls[0], bool(a.recomputed)) > (calls[1], bool(b.recomputed)),
    )


def _offset(first: Sheet, second: Sheet) -> int:
    """The step of the first side that starts from the parameters that the second starts from."""
    if not first.starts or not second.starts:
        return 0
    step, start = min(second.starts.items())
    alike = [each - step for each, other in first.starts.items() if other == start and each >= step]
    if len(alike) > 1:  # a learning rate that warms up from zero leaves them as they are
        outputs = {value for key, value in second.results.items() if key.step == step and key.trains}
        shared = Counter(key.step - step for key, value in first.results.items() if value in outputs)
        return max(alike, key=shared.__getitem__)
    if alike or math.isclose(first.start_norm, second.start_norm, rel_tol=1e-6):
        return alike[0] if alike else 0
    raise RunError(
        f"the sides have no step in common: none of the first side's {count(len(first.starts), 'step')} starts from "
        "the parameters that the variant starts from. It is initialised differently, does not load all of the weights, "
        "or resumes from a point that the first side does not train on from"
    )


def _stands_still(sheet: Sheet) -> bool:
    return len(set(sheet.starts.values())) < len(sheet.starts)


def _by_step(sheets: Sheets, shift: int, resumed_at: int) -> dict[int, dict[tuple[str, ResultKey], int]]:
    steps: dict[int, dict[tuple[str, ResultKey], int]] = {}
    for sheet in sheets.all:
        for key, value in sheet.results.items():
            if key.trains or not resumed_at or key.step + shift != resumed_at:
                steps.setdefault(key.step + shift, {})[sheet.process, key._replace(step=0)] = value
    return steps


def _counts_before(start: int, variant: Sheets, offset: int) -> Counter[tuple[Fate, Role]]:
    counts: Counter[tuple[Fate, Role]] = Counter()
    for sheet in variant.all:
        for key, size in sheet.sizes.items():
            if offset and not key.step and not key.trains:
                counts[Fate.BEFORE_RESUMING, key.role] += size
            elif key.step + offset < start:
                counts[Fate.EQUAL, key.role] += size
    return counts


def _without_partner(first: Sheet, second: Sheet, offset: int) -> frozenset[tuple[int, str]]:
    """The reads and saves that the sides make a different number of times in a step, or from other pieces."""
    reads, passes = [], []
    for sheet, shift in ((first, 0), (second, offset)):
        taken = (key for key in sheet.results if key.role in READ_OR_SAVED)
        reads.append(Counter((key.step + shift, key.call.rpartition("#")[0]) for key in taken))
        passes.append(Counter(key.step + shift for key in sheet.results if key.role is Role.OUTPUT and key.trains))
    # What is read of a step often comes after its update, and so counts to the next.
    split = {step + later for step in passes[0] if passes[1][step] not in (0, passes[0][step]) for later in (0, 1)}
    in_loop = {kind for step, kind in reads[0] if step in passes[0]}
    return frozenset(
        (step, kind)
        for step, kind in reads[0].keys() & reads[1].keys()
        if reads[0][step, kind] != reads[1][step, kind]
        or (step in split and kind in in_loop and kind.startswith(Role.READ))
    )
