"""Finds the line of each origin between two sides, and tells apart the origins of one module."""

import re
from collections.abc import Hashable
from dataclasses import replace

from detaudit.errors import RunError
from detaudit.terms import Phase
from detaudit.trace.sides import Delta, DeltaKey, Pinning, PointKind, SideRun
from detaudit.vary.experiments import Experiments
from detaudit.vary.judge import DeltaSource, Judged

# At most this many lines of one module are told apart.
MAX_LINES = 4


def find_lines(runs: Experiments, judged: Judged, task: SideRun, slight: frozenset[DeltaKey]) -> None:
    """Compare the ops inside the user's differing modules, and split a source that has several faulty lines.

    Torch's own layers are skipped: they have no line but the one that calls them.
    """
    wanted = _deltas_in_users_code(runs)
    if not wanted:
        return
    needs_backward = any(delta.phase is Phase.BACKWARD or delta.recomputed for delta in wanted)
    with_ops = replace(
        task,
        steps=range(task.steps.start, max(delta.point.step for delta in wanted) + 1),
        ops_in=frozenset((delta.point.step, delta.call, delta.piece) for delta in wanted),
        ends_after=frozenset(),
        gradients=task.gradients and (needs_backward or runs.sides.plan.infers_steps),
        values=f"ops of {task.values}",
    )
    if not needs_backward:
        with_ops = replace(with_ops, ends_after=frozenset((delta.point, delta.piece) for delta in wanted))
    try:
        runs.save("finding the lines", with_ops)
        compared = runs.compare("finding the lines", replace(with_ops, pinning=Pinning.ALL))
    except RunError as error:
        runs.failed("the run that finds the lines", error)
        return
    culprits = {delta.key: delta.culprit for delta in compared.deltas}
    for delta in wanted:
        delta.culprit = culprits.get(delta.key)
    for source in list(runs.outcome.sources):
        _split(runs, source, judged, task, slight)


def _deltas_in_users_code(runs: Experiments) -> list[Delta]:
    """Return the deltas whose lines are to be found."""
    users_modules = {key for key, traits in runs.outcome.compared.modules.items() if not traits.built_in}
    deltas = []
    for source in runs.outcome.sources:
        for delta in (*source.firsts(), *_by_way_out(source).values()):
            if delta.call and delta.point.kind is not PointKind.STATE and delta.owner in users_modules:
                deltas.append(delta)
    return deltas


def _split(runs: Experiments, source: DeltaSource, judged: Judged, task: SideRun, slight: frozenset[DeltaKey]) -> None:
    """Replace a source by one for each of its faulty lines, and keep those that reach a result."""
    parts = _by_line(source)
    if len(parts) == 1:
        return
    outcome = runs.outcome
    position = outcome.sources.index(source)
    outcome.sources[position : position + 1] = parts
    held = set(slight)
    held.update(delta.key for delta in source.deltas if delta.phase is Phase.BACKWARD)
    held.update(delta.key for delta in source.effects)
    for part in parts:
        remaining = [other for other in parts if other in outcome.sources]
        if len(remaining) > 1:
            runs.let_go([part], judged, task, held)


def _way_out(delta: Delta) -> Hashable:
    """Return a key for where a value leaves its module's own code. Repeated blocks get the same key."""
    inner = ""
    if delta.at and delta.owner:
        inner = delta.at.module.removeprefix(delta.owner.module)
    return delta.point.kind, re.sub(r"\d+", "", inner), delta.name


def _by_way_out(source: DeltaSource) -> dict[Hashable, Delta]:
    """Return the first forward delta at each way out of the source's first module."""
    found: dict[Hashable, Delta] = {}
    for delta in source.deltas:
        if delta.phase is Phase.FORWARD and delta.owner == source.deltas[0].owner:
            found.setdefault(_way_out(delta), delta)
    return found


def _by_line(source: DeltaSource) -> list[DeltaSource]:
    """Split a source by the lines that are known to start a difference. The first part also gets all the rest."""
    lines = {}
    for way, delta in _by_way_out(source).items():
        if delta.culprit and delta.culprit.sure:
            lines[way] = delta.culprit.stack[-1:]
    parts = {line: DeltaSource([]) for line in list(dict.fromkeys(lines.values()))[:MAX_LINES]}
    if len(parts) < 2 or _way_out(source.deltas[0]) not in lines:
        return [source]
    first = next(iter(parts.values()))
    first.effects = source.effects
    for delta in source.deltas:
        line = lines.get(_way_out(delta), ()) if delta.phase is Phase.FORWARD else ()
        parts.get(line, first).deltas.append(delta)
    return list(parts.values())
