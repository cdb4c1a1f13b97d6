"""Finds the smallest modules whose compiled form computes something else."""

from dataclasses import replace

from detaudit.errors import RunError
from detaudit.terms import Role
from detaudit.trace.sides import Delta, ModuleKey, Pinning, SideRun
from detaudit.vary.judge import Judged, is_slight
from detaudit.vary.search import TAPPED, WIDE, SideSearch


class CompiledSearch(SideSearch):
    """Nothing inside compiled code can be seen without changing it, so ever smaller modules are compiled alone."""

    def run(self) -> None:
        outcome = self._outcome
        outcome.pinned = outcome.plain
        layered = replace(self._task, layers=True, gradients=Role.GRADIENT in outcome.first.main.counts)
        try:
            self._locate(Judged.FLOAT64, replace(layered, values=WIDE, wide=True, tolerance=None))
        except RunError as error:
            self._give_up_float64(error)
            self._locate(Judged.PRECISION, replace(layered, values=TAPPED))

    def _locate(self, judged: Judged, task: SideRun) -> None:
        outcome, whole = self._outcome, replace(task, layers=False, gradients=False, pinning=Pinning.HELD)
        modules = self._keep("redoing it eagerly", task).modules
        for side in (outcome.first, outcome.plain):  # so far only the whole model has been seen
            side.modules.update(modules)
        found: dict[str, list[Delta]] = {}
        while "" not in found:
            rest = self._compare("compiling the whole model", replace(whole, eager=tuple(found)))
            self._check_whole(rest)
            if not self._differs(rest, judged):
                break
            staying = [delta for delta in rest.differing if self._stays(delta, judged)]
            if judged is Judged.FLOAT64 and all(map(is_slight, staying)):
                break
            found |= self._smallest({"": staying}, judged, replace(task, eager=tuple(found)))
            outcome.sources = self._sources([delta for deltas in found.values() for delta in deltas])[0]
        self._finish(judged, certain=True)

    def _smallest(self, suspects: dict[str, list[Delta]], judged: Judged, task: SideRun) -> dict[str, list[Delta]]:
        """Of these modules and those inside them, the ones that differ when compiled while none of their parts does."""
        called = [owner.module for owner in self._outcome.first.modules if owner.module not in task.eager]
        called = [name for name in called if not any(_is_inside(name, each) for each in task.eager)]
        inner = [name for name in called if any(_is_inside(name, suspect) for suspect in suspects)]
        parts = [name for name in inner if not any(_is_inside(name, other) for other in inner)]
        differing: dict[str, list[Delta]] = {}
        if parts:
            run = self._compare("compiling smaller parts", replace(task, compiled=tuple(parts), pinning=Pinning.ALL))
            for delta in run.deltas:
                module = delta.owner.module if delta.owner else ""
                part = next((name for name in parts if module == name or _is_inside(module, name)), None)
                if part and self._stays(delta, judged) and not is_slight(delta):
                    differing.setdefault(part, []).append(delta)
        whole = {name: deltas for name, deltas in suspects.items() if not any(_is_inside(p, name) for p in differing)}
        smallest = {name: [replace(each, owner=ModuleKey("", name)) for each in whole[name]] for name in whole}
        return smallest | (self._smallest(differing, judged, task) if differing else {})


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))
