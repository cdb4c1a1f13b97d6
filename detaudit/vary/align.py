"""Lines up the steps of two sides from the fingerprints of their results, and finds where they part."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from detaudit.compare.account import Fate
from detaudit.compare.written.texts import grouped
from detaudit.errors import RunError
from detaudit.report.phrases import count
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.sides import ResultKey, Sheet, SideRun
from detaudit.vary.launch import Sheets


@dataclass(frozen=True, kw_only=True)
class Alignment:
    """How the steps of two sides correspond. All steps are numbered as on the first side."""

    # This is the first side's number for the variant's step 0. It is above 0 if the variant resumes or only evaluates.
    offset: int
    # Both sides make the `common` steps. `differing` is their tail, from the first with an unequal fingerprint.
    common: range
    differing: range
    # This counts what became of the results before the differing steps.
    counts: Counter[tuple[Fate, Role]]
    skipped: frozenset[tuple[int, str]]
    # If some steps have no partner, this sentence says which.
    left_over: str | None
    # The variant trains nothing, and evaluates what the first side has at its end.
    evaluates: bool
    # The first side makes these calls at its end, and such a variant does not.
    passed_over: frozenset[str]
    caches: frozenset[str]
    # The sides must swap roles: the first works in pieces or recomputes, which only the side that compares can follow.
    swap: bool

    def task(self, base: SideRun) -> SideRun:
        """Return `base` with the steps to compare and what to leave out of them."""
        return replace(
            base,
            steps=self.differing,
            resumed_at=self.resumed_at,
            evaluates=self.evaluates,
            passed_over=self.passed_over,
            caches=self.caches,
            skipped=self.skipped,
        )

    @property
    def resumed_at(self) -> int | None:
        """The step of which only the training is compared, since the rest came before the checkpoint."""
        return self.offset if self.offset and not self.evaluates else None


def align(first: Sheets, second: Sheets, *, is_script: bool) -> Alignment:
    """Match the steps of two sides by their first runs. Raises RunError if they cannot be matched."""
    a, b = first.main, second.main
    for sheet, side in ((a, "first side"), (b, "variant")):
        if not sheet.results and (a.results or b.results or not is_script):
            raise RunError(f"nothing was recorded of the {side}: it called no model, and read or saved no tensor")
    evaluates = is_script and _only_evaluates(first, second)
    offset = first.end.steps if evaluates else _offset(a, b)
    resumed_at = 0 if evaluates else offset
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
    results = _by_step(first, 0, resumed_at), _by_step(second, offset, resumed_at)
    start = next((step for step in common if results[0].get(step) != results[1].get(step)), common.stop)
    calls = [sum(key.role is Role.OUTPUT for key in sheet.results) for sheet in (a, b)]
    return Alignment(
        offset=offset,
        common=common,
        differing=range(start, common.stop),
        counts=_counts_before(start, first, second, offset, resumed_at),
        evaluates=evaluates,
        passed_over=_passed_over(a, b, offset) if evaluates else frozenset(),
        caches=frozenset(b.caches),
        skipped=_without_partner(a, b, offset),
        left_over=left_over,
        swap=is_script and not offset and (calls[0], bool(a.recomputed)) > (calls[1], bool(b.recomputed)),
    )


def _offset(first: Sheet, second: Sheet) -> int:
    """Return the step of the first side that starts from the same parameters as the second side does."""
    if not first.starts or not second.starts:
        return 0
    step, start = min(second.starts.items())
    alike = [each - step for each, other in first.starts.items() if other == start and each >= step]
    # Several steps may start from the same parameters, as when a learning rate warms up from zero. Take the one that
    # shares the most results with the second side's first step.
    if len(alike) > 1:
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
    """Return whether two steps start from the same parameters."""
    return len(set(sheet.starts.values())) < len(sheet.starts)


def _by_step(sheets: Sheets, shift: int, resumed_at: int) -> dict[int, dict[tuple[str, ResultKey], int]]:
    """Return the fingerprints of a side's results, grouped by step as the first side counts."""
    steps: dict[int, dict[tuple[str, ResultKey], int]] = {}
    for sheet in sheets.all:
        for key, value in sheet.results.items():
            if key.trains or not resumed_at or key.step + shift != resumed_at:
                steps.setdefault(key.step + shift, {})[sheet.process, key._replace(step=0)] = value
    return steps


def _counts_before(
    start: int, first: Sheets, variant: Sheets, offset: int, resumed_at: int
) -> Counter[tuple[Fate, Role]]:
    counts: Counter[tuple[Fate, Role]] = Counter()
    for key, size in (item for sheet in first.all for item in sheet.sizes.items()):
        if key.step < offset:
            counts[Fate.BEFORE_RESUMING, key.role] += size
    for key, size in (item for sheet in variant.all for item in sheet.sizes.items()):
        if resumed_at and not key.step and not key.trains:
            counts[Fate.BEFORE_RESUMING, key.role] += size
        elif key.step + offset < start:
            counts[Fate.EQUAL, key.role] += size
    return counts


def _only_evaluates(first: Sheets, second: Sheets) -> bool:
    """Return whether the variant makes no step, and calls a model as the first side does once it has trained."""
    a, b, last = first.main, second.main, first.end.steps
    if second.end.steps or not last or first.end.stopped:
        return False
    ours = {(given, a.results[key]) for key, given in a.inputs.items() if key.step == last}
    theirs = {(given, b.results[key]) for key, given in b.inputs.items()}
    if ours & theirs:
        return True
    try:
        return _offset(a, b) == last
    # The variant has not loaded all the weights, which the comparison will show.
    except RunError:
        return bool({given for given, _ in ours} & {given for given, _ in theirs})


def _passed_over(first: Sheet, second: Sheet, step: int) -> frozenset[str]:
    """Return the first side's model calls in `step` that an evaluating variant does not make.

    The first side may validate before it tests, while the variant only tests.
    """
    names: set[str] = set()
    calls = [key for key in first.inputs if key.step == step]
    for ours, theirs in grouped(calls, list(second.inputs), lambda key: key.call.rpartition("|")[0]):
        partners = (
            _in_order(ours, theirs, first, second, lambda sheet, key: (sheet.inputs[key], sheet.results[key]))
            or _in_order(ours, theirs, first, second, lambda sheet, key: sheet.inputs[key])
            # With no inputs to go by, the last calls are taken as the partners.
            or set(ours[max(0, len(ours) - len(theirs)) :])
        )
        names |= {key.call for key in ours if key not in partners}
    return frozenset(names)


def _in_order(
    ours: list[ResultKey],
    theirs: list[ResultKey],
    first: Sheet,
    second: Sheet,
    mark: Callable[[Sheet, ResultKey], object],
) -> set[ResultKey]:
    """Return the latest of `ours` that have the marks of `theirs`, in order. It is empty unless all are there."""
    candidates = reversed(ours)
    found = set()
    for wanted in reversed(theirs):
        partner = next((key for key in candidates if mark(first, key) == mark(second, wanted)), None)
        if partner is None:
            return set()
        found.add(partner)
    return found


def _without_partner(first: Sheet, second: Sheet, offset: int) -> frozenset[tuple[int, str]]:
    """Return the reads and saves that the sides make unequally often in a step, or from other pieces of the batch."""
    reads, passes = [], []
    for sheet, shift in ((first, 0), (second, offset)):
        taken = (key for key in sheet.results if key.role in READ_OR_SAVED)
        reads.append(Counter((key.step + shift, key.call.rpartition("#")[0]) for key in taken))
        passes.append(Counter(key.step + shift for key in sheet.results if key.role is Role.OUTPUT and key.trains))
    # A step's values are often read after its update, and so count to the next step.
    split = {step + later for step in passes[0] if passes[1][step] not in (0, passes[0][step]) for later in (0, 1)}
    in_loop = {kind for step, kind in reads[0] if step in passes[0]}
    return frozenset(
        (step, kind)
        for step, kind in reads[0].keys() & reads[1].keys()
        if reads[0][step, kind] != reads[1][step, kind]
        or (step in split and kind in in_loop and kind.startswith(Role.READ))
    )
