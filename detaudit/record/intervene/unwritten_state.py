"""Names the parameters and buffers that are still unwritten when their model is first called.

This applies in runs that hold an allocation by filling it with zeros, and gives that finding a name and a line.
"""

import sys
from collections.abc import Mapping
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
        self._log = log
        self._unwritten = unwritten
        # This is the user's line that registered each parameter or buffer, by its module's id and its name.
        self._registered_at: dict[tuple[int, str], Frame | None] = {}
        self._called_models: set[int] = set()

    def install(self, undo: ExitStack) -> None:
        if self._log.plan.holds_of(HoldKind.FILL):
            undo.callback(modules.register_module_buffer_registration_hook(guarded(self._register)).remove)
            undo.callback(modules.register_module_parameter_registration_hook(guarded(self._register)).remove)

    def _register(self, module: Module, name: str, tensor: object) -> None:
        stack = self._log.frames.stack(sys._getframe())
        self._registered_at.setdefault((id(module), name), user_frame(stack))

    def before_call(self, model: Module) -> None:
        if not self._unwritten.held or id(model) in self._called_models:
            return
        self._called_models.add(id(model))
        for path, module in model.named_modules():
            self._note_unwritten(path, module, Role.PARAMETER, module._parameters)
            self._note_unwritten(path, module, Role.BUFFER, module._buffers)

    def _note_unwritten(
        self, path: str, module: Module, role: Role, tensors: Mapping[str, torch.Tensor | None]
    ) -> None:
        for name, tensor in tensors.items():
            if tensor is None or torch.nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided:
                continue
            if held := self._unwritten.held.get(storage_id(tensor)):
                allocation_site, _ = held
                note = UnwrittenState(
                    site=allocation_site,
                    name=f"{path}.{name}".lstrip("."),
                    role=role,
                    in_state_dict=name not in module._non_persistent_buffers_set,
                    frame=self._registered_at.get((id(module), name)),
                )
                self._log.note(note)
