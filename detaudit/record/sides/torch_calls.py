"""Notes which torch functions a module's own code calls, to see whether it takes the same branches in float64."""

import sys
from typing import Any

from torch.overrides import TorchFunctionMode

from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import pass_on
from detaudit.record.sides.calls import ModuleCalls
from detaudit.trace.sides import ModuleKey, ProcessRecord

# Casts, attribute reads and `contiguous` are not noted.
_IGNORED = frozenset({"__get__", "to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"})


class TorchCalls(TorchFunctionMode):
    def __init__(self, log: EventLog, calls: ModuleCalls, modules: frozenset[ModuleKey], record: ProcessRecord) -> None:
        super().__init__()
        self._log = log
        self._calls = calls
        self._modules = modules
        self._record = record

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = self._calls.innermost
        name = getattr(func, "__name__", "")
        if call and call.owner in self._modules and name not in _IGNORED and not self._log.thread().paused:
            stack = self._log.frames.stack(sys._getframe(1))
            noted = self._record.torch_calls.setdefault(call.owner, {})
            noted.setdefault((name, stack[-1:]), stack)
        return pass_on(func, args, kwargs or {})
