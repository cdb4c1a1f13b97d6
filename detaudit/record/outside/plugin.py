"""The plugin for printed text and the clock."""

import time
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from detaudit.record.outside.clock import Clock
from detaudit.record.outside.printing import Printing
from detaudit.record.outside.readings import Readings
from detaudit.record.plugins import ProcessPlugin
from detaudit.trace.notes import End
from detaudit.trace.plan import Plan
from detaudit.trace.printout import Tag

if TYPE_CHECKING:
    from detaudit.record.process.process import Process


class OutsidePlugin(ProcessPlugin):
    def __init__(self, process: "Process") -> None:
        self._printing = Printing(process.log)
        self._readings = Readings(process.log, on_first=lambda: self._printing.add_record(Tag.CLOCK, time.time()))
        self._readings.on_label = lambda label: self._printing.add_record(Tag.LABEL, label)

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return plan.follows_io

    def install(self, undo: ExitStack) -> None:
        self._printing.install(undo)
        Clock(self._readings).install(undo)

    def forked(self) -> None:
        self._printing.forked()
        self._readings.forked()

    def finish(self, end: End) -> End:
        return replace(end, readings=dict(self._readings.by_user))
