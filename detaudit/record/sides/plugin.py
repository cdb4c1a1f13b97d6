"""The plugin for `--vary`."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from detaudit.features import SIDES
from detaudit.record.plugins import CorePlugin
from detaudit.record.sides.side import Side
from detaudit.trace.notes import End
from detaudit.trace.plan import Plan
from detaudit.trace.sides import SideRun

if TYPE_CHECKING:
    from detaudit.record.core import Core


class SidesPlugin(CorePlugin):
    def __init__(self, core: "Core") -> None:
        core.log.need(SIDES)
        task = core.log.plan.kind
        assert isinstance(task, SideRun)
        self.side = Side(core.log, core.names, task, lambda: core.steps.has_optimizer)
        core.results.listener = self.side.result
        core.steps.listener = self.side.updates
        core.modules.listener = self.side.calls.call
        core.on_remark = lambda text: self.side.record.remarks.append(text)

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return isinstance(plan.kind, SideRun)

    def install(self, undo: ExitStack) -> None:
        self.side.install(undo)

    def finish(self, end: End) -> End:
        self.side.finish()
        return end
