"""Finds the smallest modules whose compiled form computes something else.

Nothing inside compiled code can be seen without changing it, so ever smaller modules are compiled alone.
"""

from dataclasses import replace

from detaudit.errors import RunError
from detaudit.terms import Role
from detaudit.trace.sides import Delta, ModuleKey, Pinning, SideRun
from detaudit.vary.experiments import TAPPED, WIDE, Experiments
from detaudit.vary.judge import Judged, is_slight

_ByModule = dict[str, list[Delta]]


def search_compiled(runs: Experiments) -> None:
    """Search for the origins under `--vary compile`: in float64, or by the dtype's precision if that fails."""
    outcome = runs.outcome
    outcome.pinned = outcome.plain
    task = replace(runs.task, layers=True, gradients=Role.GRADIENT in outcome.first.main.counts)
    try:
        _locate(runs, Judged.FLOAT64, replace(task, values=WIDE, wide=True, tolerance=None))
    except RunError as error:
        runs.give_up_float64(error)
        _locate(runs, Judged.PRECISION, replace(task, values=TAPPED))


def _locate(runs: Experiments, judged: Judged, task: SideRun) -> None:
    """Find differing modules until the whole model agrees when it is compiled with those left eager."""
    outcome, whole = runs.outcome, replace(task, layers=False, gradients=False, pinning=Pinning.HELD)
    modules = runs.keep("redoing it eagerly", task).modules
    # So far only the whole model has been seen, and none of its modules.
    for side in (outcome.first, outcome.plain):
        side.modules.update(modules)
    found: _ByModule = {}
    outcome.sources = []
    while "" not in found:
        rest = runs.compare("compiling the whole model", replace(whole, eager=tuple(found)))
        staying = [delta for delta in rest.differing if runs.stays(delta, judged) and not is_slight(delta)]
        if not runs.differs(rest, judged) or not staying:
            break
        found |= _smallest(runs, {"": staying}, judged, replace(task, eager=tuple(found)))
        outcome.sources = runs.sources([delta for deltas in found.values() for delta in deltas])
    runs.finish(judged)


def _smallest(runs: Experiments, suspects: _ByModule, judged: Judged, task: SideRun) -> _ByModule:
    """Return the modules among or inside the suspects that differ when compiled, while none of their parts does."""
    called = [owner.module for owner in runs.outcome.first.modules]
    called = [name for name in called if not any(name == each or _is_inside(name, each) for each in task.eager)]
    inner = [name for name in called if any(_is_inside(name, suspect) for suspect in suspects)]
    parts = [name for name in inner if not any(_is_inside(name, other) for other in inner)]
    differing: _ByModule = {}
    if parts:
        run = runs.compare("compiling smaller parts", replace(task, compiled=tuple(parts), pinning=Pinning.ALL))
        for delta in run.deltas:
            module = delta.owner.module if delta.owner else ""
            part = next((name for name in parts if module == name or _is_inside(module, name)), None)
            if part and runs.stays(delta, judged) and not is_slight(delta):
                differing.setdefault(part, []).append(delta)
    whole = [name for name in suspects if not any(_is_inside(part, name) for part in differing)]
    smallest = {name: [replace(each, owner=ModuleKey("", name)) for each in suspects[name]] for name in whole}
    return smallest | (_smallest(runs, differing, judged, task) if differing else {})


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))
