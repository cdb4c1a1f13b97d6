"""Goes from two sides whose results differ to the origins, and tells which of those are only rounding.

The first side saves its values. The second is given them at every point, so each delta that remains is an origin. The
same is then done in float64, where rounding vanishes and other deltas stay.

Each source that stays is then let go, to see whether it reaches a result. Meanwhile the others are corrected by the
difference that was measured. Unlike a replacement, such a correction lets an earlier difference pass through.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from detaudit.errors import RunError
from detaudit.terms import Role
from detaudit.trace.sides import EPSILON_32, Culprit, Delta, DeltaKey, Edge, ModuleKey, Pinning, SideRun
from detaudit.vary.experiments import PLAIN, TAPPED, WIDE, Experiments
from detaudit.vary.judge import NOISE_64, Judged, by_key, is_beyond, is_slight, persists, without_effects
from detaudit.vary.launch import Sheets
from detaudit.vary.lines import find_lines

# With up to this many sources, the search also looks for two that cancel each other.
MAX_FOR_PAIRS = 4


def search(runs: Experiments) -> None:
    """Find the origins of the differing results, and record them in `runs.outcome`."""
    outcome, task = runs.outcome, runs.task
    if Role.GRADIENT in outcome.first.main.counts:
        runs.sides.forget(PLAIN)
        task = replace(task, values=TAPPED, gradients=True)
        runs.keep("keeping gradients", task)
    try:
        outcome.pinned = runs.compare(
            "giving each layer equal inputs", replace(task, pinning=Pinning.ALL), keeps_output=True
        )
    except RunError as error:
        runs.failed("the run that gives each layer equal inputs", error)
        task = replace(task, layers=False, gradients=False)
        outcome.pinned = runs.compare(
            "giving each model equal inputs", replace(task, pinning=Pinning.ALL), keeps_output=True
        )
    deltas = outcome.pinned.deltas
    # If a resumed run differs only in its state or outside the modules, it is judged bit for bit.
    if runs.offset and all(delta.owner is None or delta.point.edge is Edge.STATE for delta in deltas):
        _settle(runs, Judged.BITS, deltas, replace(task, exact=True))
        return
    gross = [delta for delta in deltas if is_beyond(delta, runs.epsilon)]
    try:
        _in_float64(runs, task, by_key(deltas), gross)
    except RunError as error:
        runs.give_up_float64(error)
        _settle(runs, Judged.PRECISION, gross, task)


def _in_float64(runs: Experiments, task: SideRun, narrow: Mapping[DeltaKey, Delta], gross: list[Delta]) -> None:
    """Redo the comparison in float64, and settle the deltas that stay. Raises RunError if that cannot be done.

    `narrow` has the deltas at the program's own precision, and `gross` those of them that are too large for rounding.
    """
    outcome, modules = runs.outcome, runs.outcome.plain.modules
    own_code = frozenset(each.owner for each in gross if each.owner in modules and not modules[each.owner].built_in)
    wide = replace(task, values=WIDE, wide=True, tolerance=None)
    results_only = replace(wide, layers=False, gradients=False)
    kept = runs.keep(
        "redoing it in float64", replace(wide, trails=own_code) if gross else results_only, keeps_output=True
    )
    free = runs.compare("redoing it in float64", replace(results_only, pinning=Pinning.HELD), keeps_output=True)
    # A NaN that only float64 has would pass for agreement on both sides, and for an overflow on one.
    if (kept.nan | free.nan) - (outcome.first.nan | outcome.plain.nan):
        raise RunError("it gave NaN")
    outcome.wide = kept, free
    if ops := ", ".join(dict.fromkeys(f"`{op}`" for sheet in free.all for op in sheet.narrow.values())):
        runs.noise = 32 * EPSILON_32
        outcome.remarks.append(f"{ops} has no float64, so its layers were judged by the dtype's precision")
    differs = runs.differs(free, Judged.FLOAT64)
    if not (differs or gross):
        runs.finish(Judged.FLOAT64)
        return
    if not gross:
        runs.keep("keeping layers in float64", wide)
    pinned = runs.compare("finding what stays in float64", replace(wide, pinning=Pinning.ALL, trails=own_code))
    staying = [delta for delta in pinned.deltas if persists(delta, narrow.get(delta.key))]
    real = [delta for delta in staying if not is_slight(delta)]
    if differs:
        slight = {delta.key for delta in pinned.deltas if delta.error > NOISE_64} - {delta.key for delta in real}
        _settle(runs, Judged.FLOAT64, real, wide, frozenset(slight))
    else:
        outcome.harmless = runs.sources(real)
    # However slight its beginning, what is this large in float64 is no rounding.
    if not outcome.sources and any(is_beyond(delta, EPSILON_32) for delta in free.differing) and not runs.noise:
        _settle(runs, Judged.FLOAT64, real := staying or free.differing, wide)
    owners = {delta.owner for delta in real}
    gone = [delta for delta in gross if delta.owner not in owners]
    _add_what_float64_hides(runs, replace(task, trails=own_code - owners), gone, kept, pinned)
    if not differs:
        runs.finish(Judged.FLOAT64)


def _add_what_float64_hides(runs: Experiments, task: SideRun, gone: list[Delta], *wide: Sheets) -> None:
    """Add the large deltas that went away in float64 but are no rounding: overflows, and branches on the dtype."""
    overflows = any(delta.size.non_finite for delta in runs.outcome.plain.differing)
    hidden = [delta for delta in gone if delta.size.non_finite and overflows]
    branches: dict[ModuleKey, Culprit] = {}
    if task.trails:
        narrow = runs.keep("checking the branches", task), runs.compare("checking the branches", task)
        for before, after in zip(narrow, wide, strict=True):
            for owner, calls in before.main.trails.items():
                if stacks := [stack for call, stack in calls.items() if call not in after.main.trails.get(owner, ())]:
                    branches[owner] = Culprit(op=None, stack=stacks[0], sure=True)
    branching = branches.keys() - {delta.owner for delta in hidden}
    hidden += [replace(each, culprit=branches[each.owner]) for each in gone if each.owner in branching]
    runs.outcome.sources += [replace(source, hidden=True) for source in runs.sources(hidden)]


def _settle(
    runs: Experiments, judged: Judged, deltas: Sequence[Delta], task: SideRun, slight: frozenset[DeltaKey] = frozenset()
) -> None:
    """Keep the sources that reach a result, and find their lines. The `slight` deltas are held in every trial."""
    outcome = runs.outcome
    sources = runs.sources(deltas)
    outcome.sources, outcome.harmless = sources, []
    # If results differ and nothing else could have made them, a lone source needs no trial.
    is_known = not (slight or runs.noise) and (judged is not Judged.PRECISION or runs.differs(outcome.plain, judged))
    may_cancel = judged is not Judged.BITS and 2 + is_known <= len(sources) <= MAX_FOR_PAIRS
    trials = [*zip(sources), *(itertools.combinations(sources, 2) if may_cancel else ())]
    for trial in trials if len(sources) > is_known else ():
        if not any(source in outcome.harmless for source in trial):
            runs.let_go(trial, judged, task, slight)
    outcome.sources, certain = without_effects(outcome.sources)
    runs.finish(judged, certain=certain)
    find_lines(runs, judged, task, slight)
