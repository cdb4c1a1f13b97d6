"""Lines up the steps of two sides from the fingerprints of their results, and finds the first difference."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from detaudit.compare.account import Fate
from detaudit.compare.written.texts import grouped
from detaudit.errors import RunError
from detaudit.report.phrases import count
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.plan import Plan
from detaudit.trace.sides import ProcessRecord, ResultKey, SideRun
from detaudit.vary.records import SideRecord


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
    # This field and `caches` are explained in `SideRun`.
    skipped: frozenset[tuple[int, str]]
    # If some steps have no partner, this sentence says which.
    left_over: str | None
    # The variant trains nothing, and evaluates what the first side has at its end.
    evaluates: bool
    # The first side makes these calls at its end, and such a variant does not.
    extra_calls: frozenset[str]
    caches: frozenset[str]
    # The sides must swap roles: the first works in pieces or recomputes, which only the side that compares can follow.
    needs_swap: bool

    def task(self, base: SideRun) -> SideRun:
        """Return `base` with the steps to compare and what to leave out of them."""
        return replace(
            base,
            steps=self.differing,
            resumed_at=self.resumed_at,
            evaluates=self.evaluates,
            extra_calls=self.extra_calls,
            caches=self.caches,
            skipped=self.skipped,
        )

    @property
    def resumed_at(self) -> int | None:
        """The step of which only the training is compared, since the rest came before the checkpoint."""
        if self.evaluates:
            return None
        return self.offset or None


def align(first: SideRecord, variant: SideRecord, plan: Plan) -> Alignment:
    """Match the steps of two sides by their first runs. Raises RunError if they cannot be matched."""
    _check_results(first.main, variant.main, plan)
    evaluates = plan.builds_own_state and _only_evaluates(first, variant)
    if evaluates:
        offset = first.end.steps
        resumed_at = 0
        extra_calls = _extra_calls(first.main, variant.main, offset)
    else:
        offset = _offset(first.main, variant.main)
        resumed_at = offset
        extra_calls = frozenset()
    left_over = _left_over(first, variant, offset)
    common = _common_steps(first, variant, offset, plan)
    if not common:
        raise RunError(f"the sides have no step in common: {left_over or 'they were stopped before one'}")

    first_results = _by_step(first, 0, resumed_at)
    variant_results = _by_step(variant, offset, resumed_at)
    start = next((step for step in common if first_results.get(step) != variant_results.get(step)), common.stop)
    return Alignment(
        offset=offset,
        common=common,
        differing=range(start, common.stop),
        counts=_counts_before(start, first, variant, offset, resumed_at),
        evaluates=evaluates,
        extra_calls=extra_calls,
        caches=frozenset(variant.main.caches),
        skipped=_without_partner(first.main, variant.main, offset),
        left_over=left_over,
        needs_swap=plan.infers_steps and not offset and _division(first.main) > _division(variant.main),
    )


def _check_results(first: ProcessRecord, variant: ProcessRecord, plan: Plan) -> None:
    """Raise RunError if a side has no tensors. Two scripts without any are compared by their output alone."""
    if plan.follows_io and not first.results and not variant.results:
        return
    for process, side in ((first, "first side"), (variant, "variant")):
        if not process.results:
            raise RunError(f"nothing was recorded of the {side}: it called no model, and read or saved no tensor")


def _left_over(first: SideRecord, variant: SideRecord, offset: int) -> str | None:
    """Say which steps have no partner because one side ends sooner, unless `--steps` has stopped that side."""
    first_end = first.end.steps
    variant_end = variant.end.steps + offset
    shorter = first if first_end < variant_end else variant
    if first_end == variant_end or shorter.end.stopped:
        return None
    left_over = f"the first side ends after step {first_end:,} and the variant after step {variant_end:,}"
    have_optimizers = first.main.has_optimizer and variant.main.has_optimizer
    if not have_optimizers and (_stands_still(first.main) or _stands_still(variant.main)):
        raise RunError(
            f"the sides cannot be matched: {left_over}, and with no torch optimizer each backward pass counts as "
            "a step, so passes that add up to one update cannot be told"
        )
    return left_over


def _common_steps(first: SideRecord, variant: SideRecord, offset: int, plan: Plan) -> range:
    first_end = first.end.steps
    variant_end = variant.end.steps + offset
    last = min(first_end, variant_end)
    # A script's last step is what it does after its loop. It counts only if both sides have come to the same end.
    have_same_end = first_end == variant_end and not (first.end.stopped or variant.end.stopped)
    if plan.infers_steps and not have_same_end:
        return range(offset, last)
    return range(offset, last + 1)


def _division(process: ProcessRecord) -> tuple[int, bool]:
    """Return a key for how finely a side divides its work: its model calls, and then whether it recomputes."""
    outputs = [key for key in process.results if key.role is Role.OUTPUT]
    return len(outputs), bool(process.recomputed)


def _offset(first: ProcessRecord, variant: ProcessRecord) -> int:
    """Return the step of the first side that starts from the same parameters as the variant does."""
    if not first.start_parameters or not variant.start_parameters:
        return 0
    own_step, parameters = min(variant.start_parameters.items())
    offsets = [
        step - own_step for step, start in first.start_parameters.items() if start == parameters and step >= own_step
    ]
    if len(offsets) == 1:
        return offsets[0]
    # Several steps may start from the same parameters, as when a learning rate warms up from zero. The one that shares
    # the most results with the variant's first step is taken.
    if offsets:
        outputs = {value for key, value in variant.results.items() if key.step == own_step and key.trains}
        shared = Counter(key.step - own_step for key, value in first.results.items() if value in outputs)
        return max(offsets, key=shared.__getitem__)
    if math.isclose(first.start_norm, variant.start_norm, rel_tol=1e-6):
        return 0
    steps = count(len(first.start_parameters), "step")
    raise RunError(
        f"the sides have no step in common: none of the first side's {steps} starts from "
        "the parameters that the variant starts from. It is initialised differently, does not load all of the weights, "
        "or resumes from a point that the first side does not train on from"
    )


def _stands_still(process: ProcessRecord) -> bool:
    """Return whether two steps start from the same parameters."""
    return len(set(process.start_parameters.values())) < len(process.start_parameters)


def _precedes_checkpoint(key: ResultKey, shift: int, resumed_at: int) -> bool:
    """Return whether a result is of the step at which the variant resumes, but is no part of its training."""
    return bool(resumed_at) and key.step + shift == resumed_at and not key.trains


def _by_step(run: SideRecord, shift: int, resumed_at: int) -> dict[int, dict[tuple[str, ResultKey], int]]:
    """Return the fingerprints of a side's results, grouped by step as the first side counts."""
    steps: dict[int, dict[tuple[str, ResultKey], int]] = {}
    for process in run.processes:
        for key, fingerprint in process.results.items():
            if not _precedes_checkpoint(key, shift, resumed_at):
                steps.setdefault(key.step + shift, {})[process.process, key._replace(step=0)] = fingerprint
    return steps


def _counts_before(
    start: int, first: SideRecord, variant: SideRecord, offset: int, resumed_at: int
) -> Counter[tuple[Fate, Role]]:
    """Count the results before the step `start`, by their fates and roles."""
    counts: Counter[tuple[Fate, Role]] = Counter()
    for process in first.processes:
        for key, size in process.sizes.items():
            if key.step < offset:
                counts[Fate.BEFORE_RESUMING, key.role] += size
    for process in variant.processes:
        for key, size in process.sizes.items():
            if _precedes_checkpoint(key, offset, resumed_at):
                counts[Fate.BEFORE_RESUMING, key.role] += size
            elif key.step + offset < start:
                counts[Fate.EQUAL, key.role] += size
    return counts


def _only_evaluates(first: SideRecord, variant: SideRecord) -> bool:
    """Return whether the variant makes no step, and calls a model as the first side does once it has trained."""
    last = first.end.steps
    if variant.end.steps or not last or first.end.stopped:
        return False
    ours = {_inputs_and_output(first.main, key) for key in first.main.inputs if key.step == last}
    theirs = {_inputs_and_output(variant.main, key) for key in variant.main.inputs}
    if ours & theirs:
        return True
    try:
        return _offset(first.main, variant.main) == last
    except RunError:
        # The variant has not loaded all the weights, which the comparison will show.
        return bool({inputs for inputs, _ in ours} & {inputs for inputs, _ in theirs})


def _inputs_and_output(process: ProcessRecord, call: ResultKey) -> tuple[int, int]:
    return process.inputs[call], process.results[call]


def _inputs(process: ProcessRecord, call: ResultKey) -> int:
    return process.inputs[call]


def _extra_calls(first: ProcessRecord, variant: ProcessRecord, step: int) -> frozenset[str]:
    """Return the first side's model calls in `step` that an evaluating variant does not make.

    The first side may validate before it tests, while the variant only tests.
    """
    names: set[str] = set()
    calls = [key for key in first.inputs if key.step == step]
    for ours, theirs in grouped(calls, list(variant.inputs), lambda key: key.call.rpartition("|")[0]):
        partners = _in_order(ours, theirs, first, variant, _inputs_and_output)
        if not partners:
            partners = _in_order(ours, theirs, first, variant, _inputs)
        if not partners:
            # With no inputs to go by, the last calls are taken as the partners.
            partners = set(ours[max(0, len(ours) - len(theirs)) :])
        names |= {key.call for key in ours if key not in partners}
    return frozenset(names)


def _in_order(
    ours: list[ResultKey],
    theirs: list[ResultKey],
    first: ProcessRecord,
    variant: ProcessRecord,
    fingerprints: Callable[[ProcessRecord, ResultKey], object],
) -> set[ResultKey]:
    """Return the latest of `ours` that have the fingerprints of `theirs`, in order, or none unless all are there."""
    candidates = reversed(ours)
    found = set()
    for call in reversed(theirs):
        wanted = fingerprints(variant, call)
        partner = next((key for key in candidates if fingerprints(first, key) == wanted), None)
        if partner is None:
            return set()
        found.add(partner)
    return found


def _without_partner(first: ProcessRecord, variant: ProcessRecord, offset: int) -> frozenset[tuple[int, str]]:
    """Return the reads and saves that the sides make unequally often in a step, or from other pieces of the batch."""
    first_passes = _training_passes(first, 0)
    variant_passes = _training_passes(variant, offset)
    split_steps = set()
    for step, passes in first_passes.items():
        if variant_passes[step] not in (0, passes):
            # A step's values are often read after its update, and so count to the next step.
            split_steps |= {step, step + 1}

    first_reads = _reads_and_saves(first, 0)
    variant_reads = _reads_and_saves(variant, offset)
    read_in_loop = {line for step, line in first_reads if step in first_passes and line.startswith(Role.READ)}
    found = set()
    for step, line in first_reads.keys() & variant_reads.keys():
        is_of_a_piece = step in split_steps and line in read_in_loop
        if is_of_a_piece or first_reads[step, line] != variant_reads[step, line]:
            found.add((step, line))
    return frozenset(found)


def _training_passes(process: ProcessRecord, shift: int) -> Counter[int]:
    """Count the model calls that train, by step."""
    return Counter(key.step + shift for key in process.results if key.role is Role.OUTPUT and key.trains)


def _reads_and_saves(process: ProcessRecord, shift: int) -> Counter[tuple[int, str]]:
    """Count the reads and saves, by step and line."""
    keys = (key for key in process.results if key.role in READ_OR_SAVED)
    return Counter((key.step + shift, key.call.rpartition("#")[0]) for key in keys)
