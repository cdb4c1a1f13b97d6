"""Opens and closes scopes, and fingerprints what crosses the edge of those that may hide writes."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from detaudit.record.fingerprints import Fingerprints
from detaudit.record.journal import Context, Journal, Lane, Scope
from detaudit.record.pins import Pins
from detaudit.report.model import Phase
from detaudit.trace.events import Boundary, Kind, Site


class Boundaries:
    def __init__(self, journal: Journal, fingerprints: Fingerprints, pins: Pins) -> None:
        self._journal, self._fingerprints, self._pins = journal, fingerprints, pins

    def scope(
        self,
        lane: Lane,
        frame: FrameType,
        module: str | None,
        module_type: str | None,
        code: tuple[str, Callable[..., Any]] | None = None,
        called_from: Site | Context | None = None,
        model: str | None = None,
    ) -> Scope:
        """A scope inside the current one. `code` is the name and function of a boundary.

        A module's call gives its `model`. A Function's backward gives the forward call, as `called_from`.
        """
        journal, parent = self._journal, lane.scope
        around = called_from or parent.context
        key: list[object] = [
            module,
            module_type,
            code and code[0],
            called_from and called_from.stack,
            model or around.model,
        ]
        context: Context | None = journal.lookup(key, parent, frame)
        if context is None:
            stack = journal.stack(parent, frame) if called_from is None else called_from.stack
            calls = (*around.calls, (len(stack), module or "", module_type or "")) if model else around.calls
            boundary = parent.context.boundary
            if code:
                definition = journal.frames.definition(code[1])
                boundary = Boundary(
                    name=code[0],
                    module=module,
                    module_type=module_type,
                    stack=stack + definition if called_from is None else stack,  # backward goes by its forward call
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
            journal.remember(key, context, parent, frame)
        return Scope(parent, context, frame)

    def enter(self, lane: Lane, scope: Scope, phase: Phase, tensors: Sequence[torch.Tensor], watch: bool) -> None:
        """Seen from outside: a value that already differs here is not this boundary's doing."""
        assert scope.context.boundary is not None
        mark = self._journal.mark(Kind.ENTER, scope.context.boundary.name, phase, lane, scope.frame)
        self._pins.in_place(mark, lane.scope, tensors)
        scope.inputs = self._fingerprints.of_all(tensors)
        scope.watched = list(tensors) if watch else []
        self._journal.emit(mark, 0, scope.inputs, [])

    def exit(self, lane: Lane, phase: Phase, outputs: Sequence[torch.Tensor]) -> None:
        scope = lane.scope
        assert scope.context.boundary is not None
        tensors = list({id(tensor): tensor for tensor in (*outputs, *(scope.watched or ()))}.values())
        mark = self._journal.mark(Kind.EXIT, scope.context.boundary.name, phase, lane, None)
        self._pins.in_place(mark, scope, tensors)
        values = self._fingerprints.of_all(tensors)
        # In a pool, calls can be paired across runs only by their inputs, so those are repeated.
        self._journal.emit(mark, 0, values, scope.inputs if mark.site.pooled else [])

    @staticmethod
    def leave(lane: Lane, scope: Scope) -> None:
        assert scope.parent is not None
        lane.scope, scope.frame, scope.watched = scope.parent, None, None
