"""The two plugins for random generators. Python's and NumPy's are followed before torch is imported."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from detaudit.record.plugins import CorePlugin, ProcessPlugin
from detaudit.record.random.python_generators import PythonGenerators
from detaudit.trace.notes import End
from detaudit.trace.plan import Plan
from detaudit.trace.sites import FORK

if TYPE_CHECKING:
    from detaudit.record.process.process import Process


class PythonRandomPlugin(ProcessPlugin):
    def __init__(self, process: "Process") -> None:
        self._seeds = process.seeds
        self._generators = PythonGenerators(process.log, process.seeds)

    def install(self, undo: ExitStack) -> None:
        self._generators.install(undo)

    def forked(self) -> None:
        self._seeds.extremes.forked()
        self._seeds.kept.forked()
        self._generators.restart_random(FORK)

    def finish(self, end: End) -> End:
        self._seeds.kept.finish()
        return replace(end, turns=self._seeds.turns)


class TorchRandomPlugin(CorePlugin):
    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return plan.follows_generators

    def install(self, undo: ExitStack) -> None:
        self.host.generators.install(undo)
