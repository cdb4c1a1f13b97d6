"""Logs or replays the clock in a process that was running before the audit, and that goes on after it."""

import os
import sys
import time
import uuid
from contextlib import ExitStack
from types import FrameType
from typing import Any

from detaudit.record.lines.lookup import own_attributes
from detaudit.record.log.event_log import EventLog
from detaudit.record.outside.clock import Clock
from detaudit.record.outside.readings import Readings
from detaudit.record.patching import StandIn, patch


class _ReadingsOfOneRun(Readings):
    """Clock readings that end with the run. A module imported meanwhile keeps the stand-ins, and needs real time."""

    _is_over = False

    def is_programs(self, frame: FrameType) -> bool:  # type: ignore[override]
        return not self._is_over and super().is_programs(frame)

    def take(self, function: str, value: Any, frame: FrameType, **options: Any) -> Any:
        return None if self._is_over else super().take(function, value, frame, **options)

    def close(self) -> None:
        self._is_over = True
        for descriptor in self._descriptors.values():
            os.close(descriptor)


def replay_clock(undo: ExitStack, log: EventLog) -> None:
    readings = _ReadingsOfOneRun(log, on_first=lambda: None)
    undo.callback(readings.close)
    before = {module: dict(vars(module)) for module in (time, uuid)}
    Clock(readings).install(undo)
    replacements = {
        id(original): vars(module)[name]
        for module, members in before.items()
        for name, original in members.items()
        if vars(module)[name] is not original
    }
    # Code that has said `from time import time` holds the function itself.
    for module in list(sys.modules.values()):
        members = own_attributes(module)
        file = members.get("__file__")
        is_users = log.frames.is_user(file) if isinstance(file, str) else members.get("__name__") == "__main__"
        for name, value in list(members.items()) if is_users else ():
            original = value.__wrapped__ if type(value) is StandIn else value
            if id(original) in replacements:
                patch(undo, module, name, replacements[id(original)])
