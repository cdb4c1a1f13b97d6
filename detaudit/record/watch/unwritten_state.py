"""Names the parameters and buffers that are still unwritten when their model is first called.

This applies in runs that hold an allocation by filling it with zeros, and gives that finding a name and a line.
"""

import sys
from contextlib import ExitStack

import torch
from torch.nn import Module
from torch.nn.modules import module as modules

from detaudit.record.internals import storage_id
from detaudit.record.intervene.unwritten import Unwritten
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import guarded
from detaudit.terms import Frame, Role
from detaudit.trace.notes import UnwrittenState
from detaudit.trace.plan import HoldKind
from detaudit.trace.sites import user_frame


class StateNames:
    def __init__(self, log: EventLog, unwritten: Unwritten) -> None:
        self._log, self._unwritten = log, unwritten
        self._registered: dict[tuple[int, str], Frame | None] = {}
        self._called: set[int] = set()

    def install(self, undo: ExitStack) -> None:
        if any(hold.kind is HoldKind.FILL for hold in self._log.plan.holds):
            undo.callback(modules.register_module_buffer_registration_hook(guarded(self._register)).remove)
            undo.callback(modules.register_module_parameter_registration_hook(guarded(self._register)).remove)

    def _register(self, module: Module, name: str, tensor: object) -> None:
        self._registered.setdefault((id(module), name), user_frame(self._log.frames.stack(sys._getframe())))

    def before_call(self, model: Module) -> None:
        if not self._unwritten.held or id(model) in self._called:
            return
        self._called.add(id(model))
        for path, module in model.named_modules():
            for role, tensors in ((Role.PARAMETER, module._parameters), (Role.BUFFER, module._buffers)):
                for name, tensor in tensors.items():
                    is_dense = (
                        tensor is not None and not torch.nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided
                    )
                    if tensor is not None and is_dense and (held := self._unwritten.held.get(storage_id(tensor))):
                        note = UnwrittenState(
                            site=held[0],
                            name=f"{path}.{name}".lstrip("."),
                            role=role,
                            in_state_dict=name not in module._non_persistent_buffers_set,
                            frame=self._registered.get((id(module), name)),
                        )
                        self._log.note(note)
