"""Records module calls. Wrapping the call, unlike a hook, sees keyword arguments and keeps fused paths on."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from detaudit.record import internals
from detaudit.record.boundaries import Boundaries
from detaudit.record.fingerprints import Fingerprints, digest
from detaudit.record.journal import Journal, Lane, Scope
from detaudit.record.keeper import Keeper
from detaudit.record.names import Names
from detaudit.record.patching import transparent, wrap
from detaudit.record.plan import Depth
from detaudit.record.results import Results
from detaudit.record.timeline import NO_OWNER
from detaudit.report.model import Phase
from detaudit.tensors import contents
from detaudit.trace.events import Kind

_FORWARD = Phase.FORWARD
_FLAT = (torch.Tensor, type(None), bool, int, float)


class Modules:
    def __init__(
        self,
        journal: Journal,
        fingerprints: Fingerprints,
        boundaries: Boundaries,
        keeper: Keeper,
        results: Results,
        names: Names,
        after_top: Callable[[Module], None],
    ) -> None:
        self._journal, self._fingerprints, self._boundaries = journal, fingerprints, boundaries
        self._keeper, self._results, self._after_top = keeper, results, after_top
        self._layers = journal.plan.depth is Depth.LAYERS
        self._last_output: tuple[int, list[Any]] = 0, []
        self._names = names
        self.calls = 0
        self.before_first_call: Callable[[], None] = lambda: None
        self.first_call: float | None = None

    def install(self, undo: ExitStack) -> None:
        wrap(undo, *internals.MODULE_CALL, self._call)
        if self._journal.plan.find_models:
            self._names.follow_parents(undo)

    @transparent
    def _call(self, original: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        lane = self._journal.lane()
        scope = None if lane.quiet else self._enter(lane, module, args, kwargs, sys._getframe())
        if scope is None:
            return original(module, *args, **kwargs)
        try:
            output = original(module, *args, **kwargs)
            self._exit(lane, scope, output)
        finally:
            self._leave(lane, scope)
        if not (lane.modules or lane.backward or lane.loading):
            self._results.of_value(
                "output",
                output,
                lane,
                sys._getframe(),
                module.forward,
                module=scope.context.module,
                model=scope.context.model,
            )
            self._after_top(self._names.root_of(module))
        return output

    def _enter(
        self, lane: Lane, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Scope | None:
        journal = self._journal
        if internals.compiling():
            return None
        name = self._names.of(module)
        if name is None and journal.plan.find_models and not lane.modules:
            self._names.discover(module, frame, journal.frames)
            name = self._names.of(module)
        if name is None:
            return None  # not part of the model, so its work counts as its caller's
        kind = type(module)
        self.calls += 1
        lane.quiet += 1
        try:
            if not (lane.modules or lane.backward or lane.loading):
                lane.phase = Phase.FORWARD
                if self.first_call is None:
                    self.before_first_call()
                    self.first_call = time.perf_counter()
                called = {"module": name, "module_type": kind.__name__, "model": self._names.model_of(module)}
                top = journal.mark(Kind.TOP, "", lane.phase, lane, frame, **called)
                journal.emit(top, 0, [], [])
            phase = _FORWARD if lane.backward else lane.phase
            opaque = not self._layers and _may_hide_writes(module)
            code = (f"{kind.__name__}.forward", module.forward) if opaque else None
            scope = self._boundaries.scope(lane, frame, name, kind.__name__, code, None, self._names.model_of(module))
            scope.owner = module
            if opaque:
                tensors = [tensor for _, tensor in contents((args, kwargs)).tensors]
                tensors += module.buffers(recurse=False)
                self._boundaries.enter(lane, scope, phase, tensors, watch=True)
            elif self._layers:
                self._enter_layer(lane, scope, phase, args, kwargs)
        finally:
            lane.quiet -= 1
        lane.scope = scope
        lane.modules += 1
        return scope

    def _enter_layer(
        self, lane: Lane, scope: Scope, phase: Phase, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        journal, context = self._journal, scope.context
        if context.marks is None:
            # Both marks follow from the context, which saves walking the stack for them.
            outer = journal.mark(Kind.ENTER, "", phase, lane, scope.frame, names=(context.module, context.module_type))
            inner = {"module": context.module, "module_type": context.module_type, "names": (outer.site.module,)}
            outer = journal.vary(outer, model=context.model)
            context.marks = outer, journal.vary(outer, kind=Kind.EXIT, **inner)
        simple = not kwargs and len(args) == 1 and type(args[0]) is torch.Tensor
        tensors, constants = (list(args), 0) if simple else _flatten((*args, *kwargs.values()))
        if simple and type(lane.scope.owner) is torch.nn.Sequential and id(args[0]) == self._last_output[0]:
            values = self._last_output[1]  # no code runs between the layers of a Sequential
        else:
            values = self._fingerprints.of_all(tensors)
        self._last_output = 0, []
        journal.emit(context.marks[0], constants, values, [])
        lane.timeline().claim(internals.sequence_number(), context.marks[1].number)

    def _exit(self, lane: Lane, scope: Scope, output: object) -> None:
        context = scope.context
        lane.quiet += 1
        try:
            if self._layers and context.marks:
                simple = isinstance(output, torch.Tensor)
                tensors, constants = (
                    ([output], 0)
                    if isinstance(output, torch.Tensor)
                    else _flatten(output if type(output) is tuple else (output,))
                )
                values = self._fingerprints.of_all(tensors)
                self._last_output = (id(output) if simple else 0), values
                self._journal.emit(context.marks[1], constants, values, [])
                self._keeper.layer(context.marks[1], tensors, values)
            elif scope.parent and context.boundary is not scope.parent.context.boundary:
                phase = _FORWARD if lane.backward else lane.phase
                self._boundaries.exit(lane, phase, [tensor for _, tensor in contents(output).tensors])
        finally:
            lane.quiet -= 1

    def _leave(self, lane: Lane, scope: Scope) -> None:
        self._boundaries.leave(lane, scope)
        lane.modules -= 1
        if self._layers:
            marks = lane.scope.context.marks
            lane.timeline().claim(internals.sequence_number(), marks[1].number if marks else NO_OWNER)


def _may_hide_writes(module: Module) -> bool:
    """torch's own layers write nothing that the dispatcher does not see."""
    home = getattr(getattr(module, "forward", None), "__globals__", {}).get("__name__", "")
    return not home.startswith("torch.nn.") or internals.has_hooks(module)


def _flatten(items: Sequence[object]) -> tuple[list[torch.Tensor], int]:
    if all(type(item) in _FLAT for item in items):
        plain = [item for item in items if type(item) is not torch.Tensor]
        return [item for item in items if type(item) is torch.Tensor], digest(plain) if plain else 0
    found = contents(items)
    plain = [item.tobytes() if hasattr(item, "tobytes") else item for _, item in found.plain]
    return [tensor for _, tensor in found.tensors], digest(plain) if plain else 0
