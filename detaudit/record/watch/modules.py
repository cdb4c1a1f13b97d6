"""Records module calls. Wrapping the call, unlike a hook, sees keyword arguments and keeps fused paths on.

At every depth, the output of an outermost call is a result. At the depth of layers, the inputs and outputs of every
module are hashed. At the depth of ops, only those of modules that may write tensors unseen are.
"""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from detaudit.record import internals
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import Scope, ThreadState
from detaudit.record.log.timeline import NO_OWNER
from detaudit.record.patching import transparent, wrap
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.record.values.measurements import Measurements
from detaudit.record.watch.boundaries import Boundaries
from detaudit.record.watch.names import Names
from detaudit.record.watch.results import Results
from detaudit.tensors import contents
from detaudit.terms import Phase, Role
from detaudit.trace.plan import Depth
from detaudit.trace.sites import Kind

# Looking up an enum's member is slow.
_FORWARD, _STEPS, _LAYERS, _OPS = Phase.FORWARD, Depth.STEPS, Depth.LAYERS, Depth.OPS
_FLAT = (torch.Tensor, type(None), bool, int, float)


class Modules:
    """Wraps `Module._call_impl`. `before_top` and `after_top` are called around each outermost call of a model."""

    def __init__(
        self,
        log: EventLog,
        fingerprints: Fingerprints,
        boundaries: Boundaries,
        measurements: Measurements,
        results: Results,
        names: Names,
        after_top: Callable[[Module], None],
    ) -> None:
        self._log, self._fingerprints, self._boundaries = log, fingerprints, boundaries
        self._measurements, self._results, self._after_top = measurements, results, after_top
        self._hides_writes = log.plan.depth is Depth.OPS
        self._names = names
        self.calls = 0
        self.before_first_call: Callable[[], None] = lambda: None
        self.before_top: Callable[[Module], None] = lambda model: None
        self.first_call: float | None = None

    def install(self, undo: ExitStack) -> None:
        wrap(undo, *internals.MODULE_CALL, self._call)
        self._names.follow_replicas(undo)
        if self._log.plan.finds_models:
            self._names.follow_parents(undo)

    @transparent
    def _call(self, original: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._log.thread()
        if thread.depth is _STEPS and thread.modules and not _may_hide_writes(module):
            # Torch's own layers neither read nor draw in Python, so nothing would need their name.
            self.calls += 1
            return original(module, *args, **kwargs)
        if thread.started_in and not thread.modules and (replica := self._names.replica_number(module)):
            thread.replica = replica
            # A DataParallel replica works for the module call that waits for it.
            with thread.continuing(thread.started_in):
                return self._call(original, module, *args, **kwargs)
        scope = None if thread.paused else self._enter(thread, module, args, kwargs, sys._getframe())
        if scope is None:
            return original(module, *args, **kwargs)
        try:
            output = original(module, *args, **kwargs)
            self._exit(thread, scope, output)
        finally:
            self._leave(thread, scope)
        if not (thread.modules or thread.backward or thread.loading):
            self._results.of_value(
                Role.OUTPUT,
                output,
                thread,
                sys._getframe(),
                module.forward,
                module=scope.context.module,
                model=scope.context.model,
            )
            self._after_top(self._names.root_of(self._names.original_of(module)))
        return output

    def _enter(
        self, thread: ThreadState, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Scope | None:
        """Record the start of a call and return its scope, or None if the call is not followed."""
        log = self._log
        if internals.compiling():
            return None
        named = self._names.original_of(module)
        name = self._names.of(named)
        if name is None and log.plan.finds_models and not thread.modules:
            self._names.discover(named, frame, log.frames)
            name = self._names.of(named)
        if name is None:
            # The module is not part of the model, so its work counts as its caller's.
            return None
        kind = type(module)
        self.calls += 1
        thread.paused += 1
        try:
            if not (thread.modules or thread.backward or thread.loading):
                thread.phase = Phase.FORWARD
                if self.first_call is None:
                    self.before_first_call()
                    self.first_call = time.perf_counter()
                self.before_top(named)
                called = {"module": name, "module_type": kind.__name__, "model": self._names.model_of(named)}
                top = log.site(Kind.TOP, "", thread.phase, thread, frame, **called)
                log.emit(top, 0, [], [])
            phase = _FORWARD if thread.backward else thread.phase
            opaque = self._hides_writes and _may_hide_writes(module)
            code = (f"{kind.__name__}.forward", module.forward) if opaque else None
            scope = self._boundaries.scope(thread, frame, name, kind.__name__, code, None, self._names.model_of(named))
            scope.owner = module
            if opaque and thread.depth is _OPS:
                tensors = [tensor for _, tensor in contents((args, kwargs)).tensors]
                tensors += module.buffers(recurse=False)
                self._boundaries.enter(thread, scope, phase, tensors, watch=True)
            elif thread.depth is _LAYERS:
                self._enter_layer(thread, scope, phase, args, kwargs)
        finally:
            thread.paused -= 1
        thread.scope = scope
        thread.modules += 1
        return scope

    def _enter_layer(
        self, thread: ThreadState, scope: Scope, phase: Phase, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        log, context = self._log, scope.context
        if context.sites is None:
            # Both sites follow from the context, which saves walking the stack for them.
            outer = log.site(Kind.ENTER, "", phase, thread, scope.frame, names=(context.module, context.module_type))
            inner = {"module": context.module, "module_type": context.module_type, "names": (outer.module,)}
            outer = log.vary(outer, model=context.model)
            context.sites = outer, log.vary(outer, kind=Kind.EXIT, **inner)
        simple = not kwargs and len(args) == 1 and type(args[0]) is torch.Tensor
        tensors, constants = (list(args), 0) if simple else _flatten((*args, *kwargs.values()))
        if simple and type(thread.scope.owner) is torch.nn.Sequential and id(args[0]) == thread.last_output[0]:
            # No code runs between the layers of a Sequential, so the last output's hash still holds.
            values = thread.last_output[1]
        else:
            values = self._fingerprints.of_all(self._fingerprints.at_rest(tensors))
        thread.last_output = 0, []
        log.emit(context.sites[0], constants, values, [])
        # The autograd nodes that are made from here on belong to this module.
        thread.timeline().claim(internals.sequence_number(), context.sites[1].number)

    def _exit(self, thread: ThreadState, scope: Scope, output: object) -> None:
        context = scope.context
        thread.paused += 1
        try:
            if thread.marks:
                thread.marks.mark(output, internals.sequence_number())
            if thread.depth is _LAYERS and context.sites:
                simple = isinstance(output, torch.Tensor)
                tensors, constants = (
                    ([output], 0)
                    if isinstance(output, torch.Tensor)
                    else _flatten(output if type(output) is tuple else (output,))
                )
                values = self._fingerprints.of_all(self._fingerprints.at_rest(tensors))
                thread.last_output = (id(output) if simple else 0), values
                self._log.emit(context.sites[1], constants, values, [])
                self._measurements.layer(context.sites[1], tensors, values)
            elif thread.depth is _OPS and scope.parent and context.boundary is not scope.parent.context.boundary:
                phase = _FORWARD if thread.backward else thread.phase
                self._boundaries.exit(thread, phase, [tensor for _, tensor in contents(output).tensors])
        finally:
            thread.paused -= 1

    def _leave(self, thread: ThreadState, scope: Scope) -> None:
        self._boundaries.leave(thread, scope)
        thread.modules -= 1
        if thread.depth is _LAYERS:
            sites = thread.scope.context.sites
            thread.timeline().claim(internals.sequence_number(), sites[1].number if sites else NO_OWNER)


def _may_hide_writes(module: Module) -> bool:
    """Return whether the module may write what the dispatcher does not see. Torch's own do so only through hooks."""
    home = getattr(getattr(module, "forward", None), "__globals__", {}).get("__name__", "")
    return not home.startswith("torch.nn.") or internals.has_hooks(module)


def _flatten(items: Sequence[object]) -> tuple[list[torch.Tensor], int]:
    """Return the tensors in `items`, and a hash of the other values."""
    if all(type(item) in _FLAT for item in items):
        plain = [item for item in items if type(item) is not torch.Tensor]
        return [item for item in items if type(item) is torch.Tensor], digest(plain) if plain else 0
    found = contents(items)
    plain = [item.tobytes() if hasattr(item, "tobytes") else item for _, item in found.plain]
    return [tensor for _, tensor in found.tensors], digest(plain) if plain else 0
