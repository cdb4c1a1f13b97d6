"""Records module calls. Wrapping the call, unlike a hook, sees keyword arguments and keeps fused paths on.

At every depth, the output of an outermost call is a result. At the depth of layers, the inputs and outputs of every
module are hashed. At the depth of ops, only those of modules that may write tensors unseen are.
"""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from detaudit.record import internals
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import Scope, ThreadState
from detaudit.record.log.timeline import NO_OWNER
from detaudit.record.patching import transparent, wrap
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.record.values.host import is_plain_and_strided
from detaudit.record.values.measurements import Measurements
from detaudit.record.watch.boundaries import Boundaries
from detaudit.record.watch.names import Names
from detaudit.record.watch.results import Results
from detaudit.tensors import contents
from detaudit.terms import Phase, Role
from detaudit.trace.sites import Kind

# Looking up an enum's member for each call would be slow.
_FORWARD = Phase.FORWARD
# Values of these types hold no others.
_FLAT = (torch.Tensor, type(None), bool, int, float)
# No object has this id.
_NO_ID = 0


class Modules:
    """Wraps `Module._call_impl`. `before_model_call` and `after_model_call` surround each outermost call."""

    def __init__(
        self,
        log: EventLog,
        fingerprints: Fingerprints,
        boundaries: Boundaries,
        measurements: Measurements,
        results: Results,
        names: Names,
        after_model_call: Callable[[Module], None],
    ) -> None:
        self._log = log
        self._fingerprints = fingerprints
        self._boundaries = boundaries
        self._measurements = measurements
        self._results = results
        self._names = names
        self._has_boundaries = log.plan.records_ops
        self.before_first_call: Callable[[], None] = lambda: None
        self.before_model_call: Callable[[Module], None] = lambda model: None
        self._after_model_call = after_model_call
        # A listener is given `(original, module, *args, **kwargs)`, and makes each call itself. So it can replace the
        # inputs and the output.
        self.listener: Callable[..., Any] | None = None
        self.calls = 0
        # This is the time at which the first outermost call began.
        self.first_call_at: float | None = None

    def install(self, undo: ExitStack) -> None:
        wrap(undo, *internals.MODULE_CALL, self._call, shortcut=self._shortcut)
        self._names.follow_replicas(undo)
        if self._log.plan.finds_models:
            self._names.follow_parents(undo)

    def _shortcut(self, original: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any] | None:
        """At the depth of steps, pass over torch's own layers. They neither read nor draw in Python."""
        thread = self._log.thread()
        if not (thread.depth.ignores_ops and thread.modules and args) or _may_hide_writes(args[0]):
            return None
        self.calls += 1
        if self.listener:
            return partial(self.listener, original)
        return original

    @transparent
    def _call(self, original: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._log.thread()
        if thread.started_in and not thread.modules:
            replica = self._names.replica_number(module)
            if replica:
                thread.replica = replica
                # A DataParallel replica works for the module call that waits for it.
                with thread.continuing(thread.started_in):
                    call = self._shortcut(original, (module,)) or partial(self._call, original)
                    return call(module, *args, **kwargs)
        if self.listener:
            original = partial(self.listener, original)
        scope = None
        if not thread.paused:
            scope = self._enter(thread, module, args, kwargs, sys._getframe())
        if scope is None:
            return original(module, *args, **kwargs)
        try:
            output = original(module, *args, **kwargs)
            self._exit(thread, scope, output)
        finally:
            self._leave(thread, scope)
        is_outermost = not (thread.modules or thread.backward or thread.loading)
        if is_outermost:
            self._results.of_value(
                Role.OUTPUT,
                output,
                thread,
                sys._getframe(),
                module.forward,
                module=scope.context.module,
                model=scope.context.model,
            )
            self._after_model_call(self._names.root_of(self._names.original_of(module)))
        return output

    def _enter(
        self, thread: ThreadState, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Scope | None:
        """Record the start of a call and return its scope, or None if the call is not followed."""
        log = self._log
        if internals.compiling():
            return None
        # A DataParallel replica goes by the name of its original.
        named_module = self._names.original_of(module)
        name = self._names.of(named_module)
        if name is None and log.plan.finds_models and not thread.modules:
            self._names.discover(named_module, frame, log.frames)
            name = self._names.of(named_module)
        if name is None:
            # The module is not part of the model, so its work counts as its caller's.
            return None
        module_type = type(module).__name__
        model = self._names.model_of(named_module)
        self.calls += 1
        thread.paused += 1
        try:
            is_outermost = not (thread.modules or thread.backward or thread.loading)
            if is_outermost:
                thread.phase = _FORWARD
                if self.first_call_at is None:
                    self.before_first_call()
                    self.first_call_at = time.perf_counter()
                self.before_model_call(named_module)
                top = log.site(Kind.TOP, "", _FORWARD, thread, frame, module=name, module_type=module_type, model=model)
                log.emit(top, 0, [], [])
            # A module that is called during a backward pass is a checkpoint repeating its forward.
            phase = _FORWARD if thread.backward else thread.phase
            boundary_code = None
            if self._has_boundaries and _may_hide_writes(module):
                boundary_code = (f"{module_type}.forward", module.forward)
            scope = self._boundaries.scope(thread, frame, name, module_type, boundary_code, None, model)
            scope.owner = module
            if boundary_code and thread.depth.records_ops:
                tensors = [tensor for _, tensor in contents((args, kwargs)).tensors]
                tensors += module.buffers(recurse=False)
                self._boundaries.enter(thread, scope, phase, tensors, watch=True)
            elif thread.depth.records_layers:
                self._enter_layer(thread, scope, phase, args, kwargs)
        finally:
            thread.paused -= 1
        thread.scope = scope
        thread.modules += 1
        return scope

    def _enter_layer(
        self, thread: ThreadState, scope: Scope, phase: Phase, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Record the inputs of a call at the depth of layers."""
        context = scope.context
        if context.sites is None:
            context.sites = self._layer_sites(thread, scope, phase)
        entry_site, exit_site = context.sites
        last_output_id, last_values = thread.last_output
        takes_one_tensor = not kwargs and len(args) == 1 and type(args[0]) is torch.Tensor
        if takes_one_tensor:
            tensors = list(args)
            constants = 0
        else:
            tensors, constants = _flatten((*args, *kwargs.values()))
        if takes_one_tensor and type(thread.scope.owner) is torch.nn.Sequential and id(args[0]) == last_output_id:
            # No code runs between the layers of a Sequential, so the last output's hash still holds.
            values = last_values
        else:
            values = self._fingerprints.of_all(self._fingerprints.at_rest(tensors))
        thread.last_output = (_NO_ID, [])
        self._log.emit(entry_site, constants, values, [])
        # The autograd nodes that are made from here on belong to this module.
        thread.timeline().claim(internals.sequence_number(), exit_site.number)

    def _layer_sites(self, thread: ThreadState, scope: Scope, phase: Phase) -> tuple[LoggedSite, LoggedSite]:
        """Return the sites of a layer's entry and exit. They follow from its context, so the stack is walked once.

        The entry is in the caller's module, and names the callee. The exit is in the callee, and names the caller.
        """
        log = self._log
        callee = scope.context
        in_caller = log.site(Kind.ENTER, "", phase, thread, scope.frame, names=(callee.module, callee.module_type))
        entry_site = log.vary(in_caller, model=callee.model)
        exit_site = log.vary(
            entry_site, kind=Kind.EXIT, module=callee.module, module_type=callee.module_type, names=(in_caller.module,)
        )
        return entry_site, exit_site

    def _exit(self, thread: ThreadState, scope: Scope, output: object) -> None:
        """Record what a call has returned."""
        context = scope.context
        thread.paused += 1
        try:
            if thread.marks:
                thread.marks.mark(output, internals.sequence_number())
            if thread.depth.records_layers and context.sites:
                _, exit_site = context.sites
                if isinstance(output, torch.Tensor):
                    output_id = id(output)
                    tensors = [output]
                    constants = 0
                else:
                    output_id = _NO_ID
                    items = output if type(output) is tuple else (output,)
                    tensors, constants = _flatten(items)
                values = self._fingerprints.of_all(self._fingerprints.at_rest(tensors))
                thread.last_output = (output_id, values)
                self._log.emit(exit_site, constants, values, [])
                self._measurements.layer(exit_site, tensors, values)
            elif thread.depth.records_ops:
                is_boundary = scope.parent and context.boundary is not scope.parent.context.boundary
                if is_boundary:
                    phase = _FORWARD if thread.backward else thread.phase
                    self._boundaries.exit(thread, phase, [tensor for _, tensor in contents(output).tensors])
                if self._measurements.differing.wants_layers() and not thread.backward:
                    self._measure_output(thread, output)
        finally:
            thread.paused -= 1

    def _measure_output(self, thread: ThreadState, output: object) -> None:
        """Have a module's output measured while ops are recorded, when it is no event."""
        items = output if type(output) is tuple else (output,)
        tensors = [item for item in items if type(item) is torch.Tensor and is_plain_and_strided(item)]
        # Looking at a tensor that a collective is still filling would count as a use of it.
        if tensors and not (self._fingerprints.pending_collectives or self._fingerprints.unawaited.fillings):
            site = self._log.site(Kind.EXIT, "", thread.phase, thread, None)
            self._measurements.differing.result(site, tensors, self._fingerprints.of_all(tensors))

    def _leave(self, thread: ThreadState, scope: Scope) -> None:
        self._boundaries.leave(thread, scope)
        thread.modules -= 1
        if thread.depth.records_layers:
            # The autograd nodes that are made from here on belong to the caller again.
            owner = NO_OWNER
            if caller_sites := thread.scope.context.sites:
                _, exit_site = caller_sites
                owner = exit_site.number
            thread.timeline().claim(internals.sequence_number(), owner)


def _may_hide_writes(module: Module) -> bool:
    """Return whether the module may write what the dispatcher does not see. Torch's own do so only through hooks."""
    try:
        defined_in = module.forward.__globals__["__name__"]
    except (AttributeError, KeyError):
        return True
    return not defined_in.startswith("torch.nn.") or any(internals.hooks_of(module))


def _flatten(items: Sequence[Any]) -> tuple[list[torch.Tensor], int]:
    """Return the tensors in `items`, and a hash of the other values."""
    if all(type(item) in _FLAT for item in items):
        tensors = [item for item in items if type(item) is torch.Tensor]
        others = [item for item in items if type(item) is not torch.Tensor]
    else:
        found = contents(items)
        tensors = [tensor for _, tensor in found.tensors]
        others = []
        for _, value in found.plain:
            if hasattr(value, "tobytes"):
                others.append(value.tobytes())
            else:
                others.append(value)
    if not others:
        return tensors, 0
    return tensors, digest(others)
