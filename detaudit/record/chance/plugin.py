"""The plugin for the order of small sets. Draws are forced by the plugins of `record/random`."""

from contextlib import ExitStack

from detaudit.record.chance.sets import SmallSets
from detaudit.record.plugins import ProcessPlugin
from detaudit.trace.plan import Plan


class SetsPlugin(ProcessPlugin):
    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return plan.compares_processes

    def install(self, undo: ExitStack) -> None:
        SmallSets(self.host.log).install(undo)
