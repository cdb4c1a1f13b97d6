"""Records what enters and leaves each autograd.Function, since its code may bypass the dispatcher."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from detaudit.features import FUNCTIONS
from detaudit.record import applying, internals
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import Scope, ThreadState
from detaudit.record.patching import guarded, transparent, wrap
from detaudit.record.signatures import tensors_in
from detaudit.record.values.opaque import OpaqueMemory
from detaudit.record.watch.attribution import Attribution
from detaudit.record.watch.boundaries import Boundaries
from detaudit.record.watch.reads import TensorReads
from detaudit.terms import Phase
from detaudit.trace.sites import Kind


class Functions:
    """Makes a boundary of the forward and the backward of each Function, in steps whose ops are recorded."""

    def __init__(self, log: EventLog, boundaries: Boundaries, attribution: Attribution, opaque: OpaqueMemory) -> None:
        self._log = log
        self._boundaries = boundaries
        self._attribution = attribution
        self._opaque = opaque

    def install(self, undo: ExitStack) -> None:
        if FUNCTIONS.missing():
            return
        if not self._log.plan.records_ops:
            applying.watch_functions(undo, None)
            return

        @transparent
        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            thread = self._log.thread()
            if thread.paused or not thread.depth.records_ops or internals.compiling():
                return applying.apply_function(cls, args, kwargs)
            scope = self._enter_forward(thread, cls, args, sys._getframe())
            try:
                # The phase is read first, since the Function's code may change it.
                phase = thread.phase
                result = applying.apply_function(cls, args, kwargs)
                self._exit(thread, phase, result)
                return result
            finally:
                self._leave_forward(thread, scope)

        applying.watch_functions(undo, guarded(apply))
        node_class = torch.autograd.function.BackwardCFunction
        for name in ("apply", "apply_boxed"):
            if name in vars(node_class):
                wrap(undo, node_class, name, self._backward)
        wrap(undo, torch.autograd.function.FunctionCtx, "save_for_backward", self._save)

    def _enter_forward(self, thread: ThreadState, cls: Any, args: tuple[Any, ...], frame: FrameType) -> Scope:
        timeline = thread.timeline()
        number = internals.sequence_number()
        site = self._attribution.op(Kind.ENTER, cls.__name__, thread, frame)
        # The Function's own node takes the next number.
        timeline.claim(number, site.number)
        timeline.unclaimed = number + 1
        context = thread.scope.context
        code = (f"{cls.__name__}.forward", cls.forward)
        scope = self._boundaries.scope(thread, frame, context.module, context.module_type, code)
        self._enter(thread, scope, thread.phase, args)
        return scope

    def _leave_forward(self, thread: ThreadState, scope: Scope) -> None:
        self._boundaries.leave(thread, scope)
        thread.timeline().unclaimed = internals.sequence_number()

    @transparent
    def _backward(self, original: Callable[..., Any], node: Any, /, *gradients: Any) -> Any:
        thread = self._log.thread()
        scope = self._enter_backward(thread, node, gradients, sys._getframe())
        if scope is None:
            return original(node, *gradients)
        try:
            result = original(node, *gradients)
            self._exit(thread, Phase.BACKWARD, result)
            return result
        finally:
            self._boundaries.leave(thread, scope)

    def _enter_backward(
        self, thread: ThreadState, node: Any, gradients: tuple[Any, ...], frame: FrameType
    ) -> Scope | None:
        """Record the start of a Function's backward and return its scope, or None if it is not followed."""
        if thread.paused or not thread.depth.records_ops:
            return None
        if not thread.backward or internals.compiling():
            return None
        cls = applying.function_class(node)
        call = self._attribution.forward_of(node, thread) or thread.scope.context
        code = (f"{cls.__name__}.backward", cls.backward)
        scope = self._boundaries.scope(thread, frame, call.module, call.module_type, code, called_from=call)
        self._enter(thread, scope, Phase.BACKWARD, gradients)
        return scope

    def _enter(self, thread: ThreadState, scope: Scope, phase: Phase, args: tuple[Any, ...]) -> None:
        assert scope.context.boundary is not None
        # Holding on to a compiled Function's arguments would keep it from reusing their memory.
        watch = phase is not Phase.BACKWARD and not scope.context.boundary.name.startswith("CompiledFunction")
        with thread.pause():
            self._boundaries.enter(thread, scope, phase, tensors_in(args), watch)
        thread.scope = scope

    def _exit(self, thread: ThreadState, phase: Phase, result: Any) -> None:
        with thread.pause():
            self._boundaries.exit(thread, phase, tensors_in([result]))

    def _save(self, original: Callable[..., None], context: object, /, *tensors: object) -> None:
        """Wrap `save_for_backward`, so that the saved tensors are hashed when the forward ends."""
        # What a compiled graph saves has just been recorded as its outputs, and may be scratch memory.
        if not is_compiled_node(context):
            with_values = [tensor for tensor in tensors if not self._opaque.is_scratch(tensor)]
            TensorReads.watch(self._log.thread(), *with_values)
        original(context, *tensors)


def is_compiled_node(node: object) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"
