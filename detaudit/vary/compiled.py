"""Finds the smallest modules whose compiled form computes something else.

Nothing inside compiled code can be seen without changing it, so ever smaller modules are compiled alone.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from detaudit.errors import RunError
from detaudit.terms import Role
from detaudit.trace.sides import Delta, ModuleKey, Pinning, SideRun
from detaudit.vary.experiments import FLOAT64, WITH_GRADIENTS, Experiments
from detaudit.vary.judge import Judged, is_slight

_ByModule = dict[str, list[Delta]]
_WHOLE_MODEL = ""


def search_compiled(runs: Experiments) -> None:
    """Search for the origins under `--vary compile`: in float64, or by the dtype's precision if that fails."""
    outcome = runs.outcome
    outcome.pinned = outcome.compared
    task = replace(runs.task, layers=True, gradients=Role.GRADIENT in outcome.saved.main.counts)
    try:
        _locate(runs, Judged.FLOAT64, replace(task, values=FLOAT64, in_float64=True, tolerance=None))
    except RunError as error:
        runs.give_up_float64(error)
        _locate(runs, Judged.PRECISION, replace(task, values=WITH_GRADIENTS))


def _locate(runs: Experiments, judged: Judged, task: SideRun) -> None:
    """Find differing modules until the whole model agrees when it is compiled with those left eager."""
    outcome = runs.outcome
    whole = replace(task, layers=False, gradients=False, pinning=Pinning.HELD)
    modules = runs.save("redoing it eagerly", task).modules
    # So far only the whole model has been seen, and none of its modules.
    outcome.saved.modules.update(modules)
    outcome.compared.modules.update(modules)
    outcome.sources = []
    found: _ByModule = {}
    while _WHOLE_MODEL not in found:
        rest = runs.compare("compiling the whole model", replace(whole, eager=tuple(found)))
        staying = [delta for delta in rest.differing if _is_real(runs, delta, judged)]
        if not runs.differs(rest, judged) or not staying:
            break
        found |= _smallest(runs, {_WHOLE_MODEL: staying}, judged, replace(task, eager=tuple(found)))
        outcome.sources = runs.sources(list(chain.from_iterable(found.values())))
    runs.finish(judged)


def _smallest(runs: Experiments, suspects: _ByModule, judged: Judged, task: SideRun) -> _ByModule:
    """Return the modules among or inside the suspects that differ when compiled, while none of their parts does."""
    differing = _differing_parts(runs, _largest_parts(runs, suspects, task.eager), judged, task)
    smallest: _ByModule = {}
    for name, deltas in suspects.items():
        if not any(_is_inside(part, name) for part in differing):
            smallest[name] = [replace(delta, owner=ModuleKey("", name)) for delta in deltas]
    if differing:
        smallest |= _smallest(runs, differing, judged, task)
    return smallest


def _largest_parts(runs: Experiments, suspects: _ByModule, eager: tuple[str, ...]) -> list[str]:
    """Return the outermost called modules inside the suspects, apart from those that are left eager."""
    called = [key.module for key in runs.outcome.saved.modules]
    inner = [name for name in called if _is_inside_any(name, suspects) and not _holder_among(name, eager)]
    return [name for name in inner if not _is_inside_any(name, inner)]


def _differing_parts(runs: Experiments, parts: list[str], judged: Judged, task: SideRun) -> _ByModule:
    """Compile each of the parts alone, and return the deltas of those that then compute something else."""
    if not parts:
        return {}
    run = runs.compare("compiling smaller parts", replace(task, compiled=tuple(parts), pinning=Pinning.ALL))
    differing: _ByModule = {}
    for delta in run.deltas:
        if delta.owner is None or not _is_real(runs, delta, judged):
            continue
        if part := _holder_among(delta.owner.module, parts):
            differing.setdefault(part, []).append(delta)
    return differing


def _is_real(runs: Experiments, delta: Delta, judged: Judged) -> bool:
    return runs.stays(delta, judged) and not is_slight(delta)


def _holder_among(name: str, modules: Iterable[str]) -> str | None:
    """Return the first of the modules that is this one, or is around it."""
    return next((module for module in modules if name == module or _is_inside(name, module)), None)


def _is_inside_any(name: str, modules: Iterable[str]) -> bool:
    return any(_is_inside(name, module) for module in modules)


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (outer == _WHOLE_MODEL or name.startswith(f"{outer}."))
