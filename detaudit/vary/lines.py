"""Finds the line of each origin between two sides, and tells apart the origins of one module."""

import re
from collections.abc import Hashable
from dataclasses import replace

from detaudit.errors import RunError
from detaudit.terms import Phase
from detaudit.trace.sides import Delta, DeltaKey, Edge, Pinning, SideRun
from detaudit.vary.experiments import Experiments
from detaudit.vary.judge import DeltaSource, Judged, by_key

# At most this many lines of one module are told apart.
MAX_LINES = 4


def find_lines(runs: Experiments, judged: Judged, task: SideRun, slight: frozenset[DeltaKey]) -> None:
    """Compare the ops inside the user's differing modules, and split a source that has several faulty lines.

    Torch's own layers are skipped: they have no line but the one that calls them.
    """
    outcome, modules = runs.outcome, runs.outcome.plain.modules
    firsts = [delta for source in outcome.sources for delta in (*source.firsts(), *_by_way_out(source).values())]
    firsts = [delta for delta in firsts if delta.call and delta.point.edge is not Edge.STATE]
    firsts = [delta for delta in firsts if delta.owner in modules and not modules[delta.owner].built_in]
    if not firsts:
        return
    gradients = any(delta.phase is Phase.BACKWARD or delta.again for delta in firsts)
    looking = replace(
        task,
        steps=range(task.steps.start, max(delta.point.step for delta in firsts) + 1),
        inside=frozenset((delta.point.step, delta.call, delta.piece) for delta in firsts),
        last=frozenset((delta.point, delta.piece) for delta in firsts if not gradients),
        gradients=task.gradients and (gradients or runs.sides.plan.is_script),
        values=f"ops of {task.values}",
    )
    try:
        runs.keep("finding the lines", looking)
        found = by_key(runs.compare("finding the lines", replace(looking, pinning=Pinning.ALL)).deltas)
    except RunError as error:
        runs.failed("the run that finds the lines", error)
        return
    for delta in firsts:
        delta.culprit = found[delta.key].culprit if delta.key in found else None
    for source in list(outcome.sources):
        if len(parts := _by_line(source)) > 1:
            position = outcome.sources.index(source)
            outcome.sources[position : position + 1] = parts
            backward = (delta.key for delta in source.deltas if delta.phase is Phase.BACKWARD)
            held = slight.union(backward, (delta.key for delta in source.effects))
            for part in parts:
                if sum(each in outcome.sources for each in parts) > 1:
                    runs.let_go([part], judged, task, held)


def _way_out(delta: Delta) -> Hashable:
    """Return a key for where a value leaves its module's own code. Repeated blocks get the same key."""
    inner = delta.at.module.removeprefix(delta.owner.module) if delta.at and delta.owner else ""
    return delta.point.edge, re.sub(r"\d+", "", inner), delta.name


def _by_way_out(source: DeltaSource) -> dict[Hashable, Delta]:
    """Return the first forward delta at each way out of the source's first module."""
    found: dict[Hashable, Delta] = {}
    for delta in source.deltas:
        if delta.phase is Phase.FORWARD and delta.owner == source.deltas[0].owner:
            found.setdefault(_way_out(delta), delta)
    return found


def _by_line(source: DeltaSource) -> list[DeltaSource]:
    """Split a source by the lines that are known to start a difference. The first part also gets all the rest."""
    firsts = _by_way_out(source).items()
    lines = {way: delta.culprit.stack[-1:] for way, delta in firsts if delta.culprit and delta.culprit.sure}
    parts = {line: DeltaSource([]) for line in list(dict.fromkeys(lines.values()))[:MAX_LINES]}
    if len(parts) < 2 or _way_out(source.deltas[0]) not in lines:
        return [source]
    first = next(iter(parts.values()))
    first.effects = source.effects
    for delta in source.deltas:
        line = lines.get(_way_out(delta), ()) if delta.phase is Phase.FORWARD else ()
        parts.get(line, first).deltas.append(delta)
    return list(parts.values())
