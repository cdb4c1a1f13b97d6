"""Notes which torch functions a module's own code calls, to see whether it takes the same branches in float64."""

import sys
from typing import Any

from torch.overrides import TorchFunctionMode

from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import pass_on
from detaudit.record.sides.calls import Visits
from detaudit.trace.sides import ModuleKey, ProcessRecord

# Casts, attribute reads and `contiguous` are not noted.
_OF_DTYPES = frozenset({"__get__", "to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"})


class Trail(TorchFunctionMode):
    def __init__(self, log: EventLog, visits: Visits, owners: frozenset[ModuleKey], sheet: ProcessRecord) -> None:
        super().__init__()
        self._log, self._visits, self._owners, self._sheet = log, visits, owners, sheet

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        owner = self._visits.stack[-1].blame["owner"] if self._visits.stack else None
        name, caller = getattr(func, "__name__", ""), sys._getframe(1)
        if owner in self._owners and name not in _OF_DTYPES and not self._log.thread().paused:
            stack = self._log.frames.stack(caller)
            self._sheet.torch_calls.setdefault(owner, {}).setdefault((name, stack[-1:]), stack)
        return pass_on(func, args, kwargs or {})
