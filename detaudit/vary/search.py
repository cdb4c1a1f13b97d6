"""Goes from two sides whose results differ to the origins, and tells which of those are only rounding.

One side saves its values. The other is given them at every point, so each delta that remains is an origin. The same is
then done in float64, where rounding vanishes and other deltas stay.

Each source that stays is then let go, to see whether it reaches a result. Meanwhile the others are corrected by the
difference that was measured. Unlike a replacement, such a correction lets an earlier difference pass through.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from detaudit.errors import RunError
from detaudit.ops.rounding import EPSILON_32
from detaudit.terms import Role
from detaudit.trace.sides import Culprit, Delta, DeltaKey, ModuleKey, Pinning, PointKind, SideRun
from detaudit.vary.experiments import FLOAT64, PLAIN, WITH_GRADIENTS, Experiments, MayBeNoise
from detaudit.vary.judge import NOISE_64, DeltaSource, Judged, by_key, is_beyond, is_slight, persists, without_effects
from detaudit.vary.lines import find_lines
from detaudit.vary.records import SideRecord

# With up to this many sources, the search also looks for two that cancel each other.
MAX_FOR_PAIRS = 4
# Ops without float64 are taken to leave this much relative error in the results.
NOISE_OF_NARROW_OPS = 32 * EPSILON_32


def search(runs: Experiments) -> None:
    """Find the origins of the differing results, and record them in `runs.outcome`."""
    task, deltas = _give_equal_inputs(runs)
    # If a resumed run differs only in its state or outside the modules, it is judged bit for bit.
    if runs.offset and all(delta.owner is None or delta.point.kind is PointKind.STATE for delta in deltas):
        _settle(runs, Judged.BITS, deltas, replace(task, exact=True))
        return
    gross = [delta for delta in deltas if is_beyond(delta, runs.epsilon)]
    try:
        _judge_at_least_cost(runs, task, deltas, gross)
    except RunError as error:
        runs.give_up_float64(error)
        _settle(runs, Judged.PRECISION, gross, task)


def _give_equal_inputs(runs: Experiments) -> tuple[SideRun, list[Delta]]:
    """Give each layer the saved inputs, or each model if that fails. Return the task that worked, and the deltas."""
    outcome = runs.outcome
    task = runs.task
    if Role.GRADIENT in outcome.saved.main.counts:
        runs.sides.forget(PLAIN)
        task = replace(task, values=WITH_GRADIENTS, gradients=True)
        if not outcome.has_gradients:
            runs.save("keeping gradients", task)
    try:
        pinned = runs.compare("giving each layer equal inputs", replace(task, pinning=Pinning.ALL), keeps_output=True)
    except RunError as error:
        runs.failed("the run that gives each layer equal inputs", error)
        task = replace(task, layers=False, gradients=False)
        pinned = runs.compare("giving each model equal inputs", replace(task, pinning=Pinning.ALL), keeps_output=True)
    outcome.pinned = pinned
    return task, pinned.deltas


def _judge_at_least_cost(runs: Experiments, task: SideRun, deltas: list[Delta], gross: list[Delta]) -> None:
    """Judge in float64, but first try it with the convolutions left in float32, which is far quicker.

    Under `batch`, both sides then round alike, unless a sample has lost its padding. Any difference that float32 can
    show still gets through. But so may noise, so a delta that might be noise ends the try.
    """
    outcome = runs.outcome
    are_samples_whole = not any(delta.trimmed for delta in outcome.compared.deltas)
    if runs.sides.change.key == "batch" and are_samples_whole and runs.epsilon == EPSILON_32:
        runs.expects_gross = bool(gross)
        try:
            _judge_in_float64(runs, replace(task, narrows_convolutions=True), deltas, gross)
            return
        except MayBeNoise:
            runs.start_over()
    _judge_in_float64(runs, task, deltas, gross)


def _judge_in_float64(runs: Experiments, task: SideRun, deltas: list[Delta], gross: list[Delta]) -> None:
    """Redo the comparison in float64, and settle the deltas that stay. Raises RunError if that cannot be done.

    `deltas` are those at the program's own precision, and `gross` those of them that are too large for rounding.
    """
    outcome = runs.outcome
    in_float64 = replace(task, values=FLOAT64, in_float64=True, tolerance=None)
    # The torch calls of these modules are noted, since a branch on the dtype may hide their deltas in float64.
    may_branch = _users_modules(runs, gross)
    results_only = replace(in_float64, layers=False, gradients=False)
    to_save = replace(in_float64, torch_calls=may_branch) if gross else results_only
    saved, free = _results_in_float64(runs, to_save, replace(results_only, pinning=Pinning.HELD))
    differs = runs.differs(free, Judged.FLOAT64)
    if not differs and not gross:
        runs.finish(Judged.FLOAT64)
        return

    if not gross:
        runs.save("keeping layers in float64", in_float64)
    pinning_all = replace(in_float64, pinning=Pinning.ALL, torch_calls=may_branch)
    pinned = runs.compare("finding what stays in float64", pinning_all)
    before = by_key(deltas)
    staying = [delta for delta in pinned.deltas if persists(delta, before.get(delta.key))]
    real = [delta for delta in staying if not is_slight(delta)]
    if differs:
        slight = {delta.key for delta in pinned.deltas if delta.error > NOISE_64} - {delta.key for delta in real}
        _settle(runs, Judged.FLOAT64, real, in_float64, frozenset(slight))
    else:
        outcome.harmless = runs.sources(real)
    # However slight its beginning, what is this large in float64 is no rounding.
    has_grown = any(is_beyond(delta, EPSILON_32) for delta in free.differing)
    if has_grown and not outcome.sources and not runs.noise:
        real = staying or free.differing
        _settle(runs, Judged.FLOAT64, real, in_float64)

    owners = {delta.owner for delta in real}
    gone = [delta for delta in gross if delta.owner not in owners]
    _add_what_float64_hides(runs, replace(task, torch_calls=may_branch - owners), gone, (saved, pinned))
    if not differs:
        runs.finish(Judged.FLOAT64)


def _users_modules(runs: Experiments, deltas: Sequence[Delta]) -> frozenset[ModuleKey]:
    """Return the owners of the deltas whose code is not torch's own."""
    modules = runs.outcome.compared.modules
    return frozenset(delta.owner for delta in deltas if delta.owner in modules and not modules[delta.owner].built_in)


def _results_in_float64(runs: Experiments, to_save: SideRun, to_compare: SideRun) -> tuple[SideRecord, SideRecord]:
    """Run both sides in float64, and return the run that saved its values and the run that compared its results."""
    outcome = runs.outcome
    saved = runs.save("redoing it in float64", to_save, keeps_output=True, replays=True)
    compared = runs.compare("redoing it in float64", to_compare, keeps_output=True, replays=True)
    # A NaN that only float64 has would pass for agreement on both sides, and for an overflow on one.
    if (saved.nan | compared.nan) - (outcome.saved.nan | outcome.compared.nan):
        raise RunError("it gave NaN")
    outcome.in_float64 = saved, compared
    float32_ops = dict.fromkeys(op for process in compared.processes for op in process.float32_ops.values())
    if float32_ops:
        runs.noise = NOISE_OF_NARROW_OPS
        names = ", ".join(f"`{op}`" for op in float32_ops)
        outcome.remarks.append(f"{names} has no float64, so its layers were judged by the dtype's precision")
    return saved, compared


def _add_what_float64_hides(
    runs: Experiments, task: SideRun, gone: list[Delta], in_float64: tuple[SideRecord, SideRecord]
) -> None:
    """Add the large deltas that went away in float64 but are no rounding: overflows, and branches on the dtype."""
    hidden = []
    if any(delta.size.non_finite for delta in runs.outcome.compared.differing):
        hidden = [delta for delta in gone if delta.size.non_finite]
    overflowing = {delta.owner for delta in hidden}
    branches = _branches_on_dtype(runs, task, in_float64) if task.torch_calls else {}
    for delta in gone:
        if delta.owner in branches and delta.owner not in overflowing:
            hidden.append(replace(delta, culprit=branches[delta.owner]))
    runs.outcome.sources += [replace(source, hidden=True) for source in runs.sources(hidden)]


def _branches_on_dtype(
    runs: Experiments, task: SideRun, in_float64: tuple[SideRecord, SideRecord]
) -> dict[ModuleKey, Culprit]:
    """Return, for each module in `task.torch_calls`, a call that either side makes, but not in float64."""
    in_own_precision = runs.save("checking the branches", task), runs.compare("checking the branches", task)
    branches = {}
    for own_run, float64_run in zip(in_own_precision, in_float64, strict=True):
        for module, calls in own_run.main.torch_calls.items():
            float64_calls = float64_run.main.torch_calls.get(module, ())
            stacks = [stack for call, stack in calls.items() if call not in float64_calls]
            if stacks:
                branches[module] = Culprit(op=None, stack=stacks[0], sure=True)
    return branches


def _settle(
    runs: Experiments, judged: Judged, deltas: Sequence[Delta], task: SideRun, slight: frozenset[DeltaKey] = frozenset()
) -> None:
    """Keep the sources that reach a result, and find their lines. The `slight` deltas are held in every trial."""
    outcome = runs.outcome
    sources = runs.sources(deltas)
    outcome.sources = sources
    outcome.harmless = []
    # If the results differ and nothing else could have made them, there is no need to let all the sources go at once.
    most_at_once = len(sources)
    if not slight and not runs.noise and _do_results_differ(runs, judged):
        most_at_once -= 1
    trials: list[tuple[DeltaSource, ...]] = []
    if most_at_once >= 1:
        trials += itertools.combinations(sources, 1)
    if most_at_once >= 2 and len(sources) <= MAX_FOR_PAIRS and judged is not Judged.BITS:
        trials += itertools.combinations(sources, 2)
    for trial in trials:
        if not any(source in outcome.harmless for source in trial):
            runs.let_go(trial, judged, task, slight)
    outcome.sources, certain = without_effects(outcome.sources)
    runs.finish(judged, certain=certain)
    find_lines(runs, judged, task, slight)


def _do_results_differ(runs: Experiments, judged: Judged) -> bool:
    """Return whether the results differ by more than rounding. Any other way of judging is used only if they do."""
    return judged is not Judged.PRECISION or runs.differs(runs.outcome.compared, judged)
