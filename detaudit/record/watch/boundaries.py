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


class Boundaries:
    def __init__(self, log: EventLog, fingerprints: Fingerprints, pins: Pins) -> None:
        self._log, self._fingerprints, self._pins = log, fingerprints, pins

    def scope(
        self,
        thread: ThreadState,
        frame: FrameType,
        module: str | None,
        module_type: str | None,
        code: tuple[str, Callable[..., Any]] | None = None,
        called_from: Site | Context | None = None,
        model: str | None = None,
    ) -> Scope:
        """Return a new scope inside the current one. For a boundary, `code` has its name and its function.

        A module's call passes its `model`. A Function's backward passes the forward call as `called_from`.
        """
        log, parent = self._log, thread.scope
        around = called_from or parent.context
        key: list[object] = [
            module,
            module_type,
            code and code[0],
            called_from and called_from.stack,
            model or around.model,
        ]
        context: Context | None = log.lookup(key, parent, frame)
        if context is None:
            stack = log.stack(parent, frame) if called_from is None else called_from.stack
            calls = (*around.calls, (len(stack), module or "", module_type or "")) if model else around.calls
            boundary = parent.context.boundary
            if code:
                definition = log.frames.definition(code[1])
                boundary = Boundary(
                    name=code[0],
                    module=module,
                    module_type=module_type,
                    # A backward goes by the line of its forward call.
                    stack=stack + definition if called_from is None else stack,
                    users=any(line.user for line in definition),
                )
            context = Context(
                module=module,
                module_type=module_type,
                model=model or around.model,
                calls=calls,
                stack=stack,
                boundary=boundary,
            )
            log.remember(key, context, parent, frame)
        return Scope(parent, context, frame)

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
        tensors = list({id(tensor): tensor for tensor in (*outputs, *(scope.watched or ()))}.values())
        site = self._log.site(Kind.EXIT, scope.context.boundary.name, phase, thread, None)
        self._pins.in_place(site, scope, tensors)
        values = self._fingerprints.of_all(self._fingerprints.at_rest(tensors))
        # In a pool, calls can be paired across runs only by their inputs, so the event repeats those.
        self._log.emit(site, 0, values, scope.inputs if site.pooled else [])

    @staticmethod
    def leave(thread: ThreadState, scope: Scope) -> None:
        assert scope.parent is not None
        thread.scope, scope.frame, scope.watched = scope.parent, None, None
