"""Logs or replays the clock in a process that was running before the audit, and that goes on after it."""

import os
import sys
import time
import uuid
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import Any

from detaudit.record.lines.lookup import own_attributes
from detaudit.record.log.event_log import EventLog
from detaudit.record.outside.clock import Clock
from detaudit.record.outside.readings import Readings
from detaudit.record.patching import replace_references
from detaudit.record.plugins import ProcessPlugin
from detaudit.trace.plan import Plan


class _ReadingsOfOneRun(Readings):
    """Clock readings that end with the run. A module imported meanwhile keeps the stand-ins, and needs real time."""

    _is_over = False

    def is_programs(self, frame: FrameType) -> bool:  # type: ignore[override]
        return not self._is_over and super().is_programs(frame)

    def take(self, function: str, value: Any, frame: FrameType, **options: Any) -> Any:
        if self._is_over:
            return None
        return super().take(function, value, frame, **options)

    def close(self) -> None:
        self._is_over = True
        for descriptor in self._descriptors.values():
            os.close(descriptor)


class LiveClockPlugin(ProcessPlugin):
    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return plan.setup.same_clock is not None and not plan.follows_io

    def install(self, undo: ExitStack) -> None:
        log = self.host.log
        readings = _ReadingsOfOneRun(log, on_first=lambda: None)
        undo.callback(readings.close)
        replacements = _install_clock(undo, readings)
        # Code that has said `from time import time` holds the function itself.
        for module in list(sys.modules.values()):
            if _is_users(module, log):
                replace_references(undo, module, replacements)


def _install_clock(undo: ExitStack, readings: Readings) -> dict[int, object]:
    """Wrap the functions of `time` and `uuid`. Return each replacement by the id of what it replaces."""
    members_before = {module: dict(vars(module)) for module in (time, uuid)}
    Clock(readings).install(undo)
    replacements = {}
    for module, members in members_before.items():
        for name, original in members.items():
            current = vars(module)[name]
            if current is not original:
                replacements[id(original)] = current
    return replacements


def _is_users(module: ModuleType, log: EventLog) -> bool:
    members = own_attributes(module)
    file = members.get("__file__")
    if isinstance(file, str):
        return log.frames.is_user(file)
    # The main module of a notebook or of an interactive session has no file.
    return members.get("__name__") == "__main__"
