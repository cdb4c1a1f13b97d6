"""Opens and closes scopes, and hashes what enters and leaves a boundary.

A boundary is a module or autograd.Function whose code may write tensors without the dispatcher seeing it, as an
extension or NumPy does. If equal values go in and different ones come out, and no op explains that, the boundary is
where the difference began.
"""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from detaudit.record.intervene.pins import Pins
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import Context, Scope, ThreadState
from detaudit.record.values.fingerprints import Fingerprints
from detaudit.terms import Phase
from detaudit.trace.sites import Boundary, Kind, Site

# This is the name of a boundary, such as `Net.forward`, and the function that has its code.
BoundaryCode = tuple[str, Callable[..., Any]]


class Boundaries:
    def __init__(self, log: EventLog, fingerprints: Fingerprints, pins: Pins) -> None:
        self._log = log
        self._fingerprints = fingerprints
        self._pins = pins

    def scope(
        self,
        thread: ThreadState,
        frame: FrameType,
        module: str | None,
        module_type: str | None,
        code: BoundaryCode | None = None,
        called_from: Site | Context | None = None,
        model: str | None = None,
    ) -> Scope:
        """Return a new scope inside the current one. It is a boundary if `code` is given.

        A module's call passes its `model`. A Function's backward passes the forward call as `called_from`.
        """
        log = self._log
        parent = thread.scope
        caller = called_from or parent.context
        boundary_name = code[0] if code else None
        forward_stack = called_from.stack if called_from else None
        key: list[object] = [module, module_type, boundary_name, forward_stack, model or caller.model]
        context: Context | None = log.lookup(key, parent, frame)
        if context is not None:
            return Scope(parent, context, frame)

        stack = log.stack(parent, frame) if forward_stack is None else forward_stack
        context = Context(
            module=module,
            module_type=module_type,
            model=model or caller.model,
            calls=caller.calls,
            stack=stack,
            boundary=parent.context.boundary,
        )
        if model:
            context.calls += ((len(stack), module or "", module_type or ""),)
        if code:
            context.boundary = self._boundary(code, context, is_backward=called_from is not None)
        log.remember(key, context, parent, frame)
        return Scope(parent, context, frame)

    def _boundary(self, code: BoundaryCode, context: Context, *, is_backward: bool) -> Boundary:
        name, function = code
        definition = self._log.frames.definition(function)
        stack = context.stack
        # A backward goes by the line of its forward call, and any other boundary by its `def` line.
        if not is_backward:
            stack += definition
        return Boundary(
            name=name,
            module=context.module,
            module_type=context.module_type,
            stack=stack,
            users=any(line.user for line in definition),
        )

    def enter(
        self, thread: ThreadState, scope: Scope, phase: Phase, tensors: Sequence[torch.Tensor], watch: bool
    ) -> None:
        """Record what goes into a boundary. With `watch`, the tensors are hashed again when it ends."""
        assert scope.context.boundary is not None
        site = self._log.site(Kind.ENTER, scope.context.boundary.name, phase, thread, scope.frame)
        self._pins.in_place(site, thread.scope, tensors)
        scope.inputs = self._fingerprints.of_all(self._fingerprints.at_rest(tensors))
        scope.watched = list(tensors) if watch else []
        self._log.emit(site, 0, scope.inputs, [])

    def exit(self, thread: ThreadState, phase: Phase, outputs: Sequence[torch.Tensor]) -> None:
        """Record what comes out of a boundary, and the tensors that it may have written unseen."""
        scope = thread.scope
        assert scope.context.boundary is not None
        watched = scope.watched or ()
        by_id = {id(tensor): tensor for tensor in (*outputs, *watched)}
        tensors = list(by_id.values())
        site = self._log.site(Kind.EXIT, scope.context.boundary.name, phase, thread, None)
        self._pins.in_place(site, scope, tensors)
        values = self._fingerprints.of_all(self._fingerprints.at_rest(tensors))
        # In a pool, calls can be paired across runs only by their inputs, so the event repeats those.
        repeated_inputs = scope.inputs if site.pooled else []
        self._log.emit(site, 0, values, repeated_inputs)

    @staticmethod
    def leave(thread: ThreadState, scope: Scope) -> None:
        """Close the scope, and let go of its frame and tensors."""
        assert scope.parent is not None
        thread.scope = scope.parent
        scope.frame = None
        scope.watched = None
