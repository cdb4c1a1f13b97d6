"""Compares the inputs and outputs of each module call, and their gradients, between the two sides.

A difference is blamed on the module whose own code ran since the last comparison, its owner. One in the inputs of a
call is the caller's doing, and one in its outputs is the module's. In the backward pass it is the other way round.

To replace a tensor, or to see its gradient, a stand-in takes its place. That is a clone, so it stays connected to the
autograd graph, and it can be given other values and a hook.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from detaudit.record import internals
from detaudit.record.headroom import headroom
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import transparent
from detaudit.record.sides import float64, values
from detaudit.record.sides.caches import Caches
from detaudit.record.sides.comparer import Comparer, Comparison, PointContext, fingerprint_of
from detaudit.record.sides.models import Models, is_built_in
from detaudit.record.sides.pairing import CallTree, Pairing, Recomputations
from detaudit.record.sides.state import CarriedState
from detaudit.record.values.host import dense
from detaudit.record.values.sizes import distance
from detaudit.record.watch.results import Named
from detaudit.terms import Phase, Role, SizeKind
from detaudit.trace.sides import LeftOut, ModuleKey, Pinning, Point, PointKind


@dataclass(kw_only=True)
class ModuleCall:
    """A module call that is under way, or whose gradients are still to come."""

    # This is where its inputs are compared. Their owner is the caller.
    context: PointContext
    tree: CallTree
    # The first side has this call too. If not, its code counts as its caller's.
    is_paired: bool = True
    # This is false if its inputs could not be matched, so that nothing inside it can be judged.
    follows_inner_calls: bool = True
    # The gradient of its output has been compared.
    has_gradient: bool = False
    # Each item is an input, the stand-in that the module got instead, and the version of that before the call.
    stand_ins: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)
    # These are computed from the inputs. Subtracting them from the outputs makes sure that the inputs get a gradient.
    zeros: list[Tensor] = field(default_factory=list)

    # The remaining fields are set only for an outermost call. Its name and `trains` go by its own side.
    name: str = ""
    trains: bool = True
    inputs_fingerprint: int | None = None
    # Only this side makes the call, so nothing of it is saved.
    is_extra: bool = False

    @property
    def is_outermost(self) -> bool:
        return bool(self.name)

    @property
    def owner(self) -> ModuleKey | None:
        """The module that is blamed for a difference which this call's own code makes."""
        return self.context.at if self.is_paired else self.context.owner

    @property
    def owner_call(self) -> str:
        return self.context.point.call if self.is_paired else self.context.call

    def after_own_code(self, context: PointContext, **changes: Any) -> PointContext:
        """Return the context of a point that this call's own code leads up to."""
        return replace(context, owner=self.owner, call=self.owner_call, **changes)


class ModuleCalls:
    """Listens to every module call. `stack` has the calls in progress that are being followed."""

    def __init__(
        self,
        log: EventLog,
        comparer: Comparer,
        models: Models,
        state: CarriedState,
        start_modes: Callable[[], None],
        before_first_call: Callable[[], None],
    ) -> None:
        self._log = log
        self._comparer = comparer
        self._task = comparer.task
        self._models = models
        self._state = state
        self._start_modes = start_modes
        self._before_first_call = before_first_call
        self._caches = Caches()
        self._recomputations = Recomputations()
        self.pairing = Pairing(log, comparer)
        self.stack: list[ModuleCall] = []

    @property
    def innermost(self) -> ModuleCall | None:
        return self.stack[-1] if self.stack else None

    @transparent
    def call(self, original: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        """Make a module call for the program, and compare what goes in and what comes out."""
        call = self._follow(module, args, kwargs)
        if call:
            if self._comparer.is_on and not call.is_extra:
                args, kwargs = self._enter(call, module, args, kwargs)
            self.stack.append(call)
        headroom.used += 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            headroom.used -= 1
            if call:
                self.stack.pop()
        if call:
            return self._exit(call, output)
        return output

    @property
    def _looks_for_caches(self) -> bool:
        """Whether caches are looked for. Only a run that replaces no value returns the object that its layers got."""
        return self._task.values is None and self.pairing.sample is not None

    @contextmanager
    def _in_program_graph(self) -> Iterator[None]:
        """Do work on tensors that autograd must follow, but that is not recorded or cast to float64."""
        with internals.no_overrides(), self._log.thread().pause():
            yield

    def _follow(self, module: Module, args: Any, kwargs: Any) -> ModuleCall | None:
        """Return a `ModuleCall` for a call that is about to be made, or None if the call is not followed."""
        comparer = self._comparer
        thread = self._log.thread()
        if thread.paused or thread.loading or self._log.loads_data or internals.compiling() or internals.transforming():
            return None
        if thread.pooled:
            if thread.modules == 1:
                comparer.leave_out(Role.OUTPUT, LeftOut.THREAD, type(module).__name__)
            return None
        caller = self.innermost
        if caller and self._looks_for_caches:
            with comparer.own_work():
                self._caches.layer_is_given([*args, *kwargs.values()])
        if thread.backward and (key := self._models.key_of(module)):
            comparer.record.recomputed.add(key)
        if (caller or thread.backward) and not self._follows_layers_of(caller):
            return None

        # In detaudit's own loop, both sides make the same calls, so evaluation need not be told from training.
        trains = torch.is_grad_enabled() or internals.in_function() or not self._log.plan.infers_steps
        with comparer.own_work():
            key = self._models.key_of(module)
            # The second case is the model inside a wrapper, such as DDP, which has the same key as the wrapper.
            if key is None or (caller and caller.context.at == key):
                return None
            if not comparer.record.calls:
                self._before_first_call()
            comparer.record.calls += 1
            if thread.backward:
                return self._recomputation(key, args, kwargs)
            if caller:
                return self._inner_call(key, caller)
            call = self._outermost_call(key, module, trains, values.inputs(args, kwargs, whole=True))
        if comparer.is_on and not call.is_extra:
            self._start_modes()
        return call

    def _follows_layers_of(self, caller: ModuleCall | None) -> bool:
        return self._task.layers and self._comparer.is_on and (caller is None or caller.follows_inner_calls)

    def _recomputation(self, key: ModuleKey, args: Any, kwargs: Any) -> ModuleCall | None:
        """Follow a call during backward, as under checkpointing. It is compared as the call that it repeats."""
        if not self._task.gradients:
            return None
        repeated = self._recomputations.find(key, values.inputs(args, kwargs))
        if repeated is None:
            return None
        return ModuleCall(context=replace(repeated.context, recomputed=True), tree=CallTree(repeated.tree.root))

    def _inner_call(self, key: ModuleKey, caller: ModuleCall) -> ModuleCall:
        point = Point(self._comparer.step, PointKind.INPUT, caller.tree.name_next_call(key))
        context = caller.after_own_code(caller.context, point=point, at=key, stack=(), input_dtypes=frozenset())
        return ModuleCall(context=context, tree=caller.tree)

    def _outermost_call(self, key: ModuleKey, module: Module, trains: bool, inputs: Named) -> ModuleCall:
        name, context = self.pairing.next(key, trains, inputs)
        context = replace(context, stack=self._log.frames.stack(sys._getframe()))
        call = ModuleCall(context=context, tree=CallTree(context.point.call), name=name, trains=trains)
        if self._log.plan.builds_own_state and self._task.values is None:
            call.inputs_fingerprint = fingerprint_of(inputs)
        if self.pairing.is_extra(name):
            call.is_extra = True
            call.follows_inner_calls = False
        else:
            self._state.before_call(self._models.root_of(module), context)
        return call

    def _enter(self, call: ModuleCall, module: Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Save or compare the inputs of a call. Return the arguments to call it with, which may have stand-ins."""
        context = replace(call.context, grad_enabled=torch.is_grad_enabled())
        with self._comparer.own_work():
            named = values.inputs(args, kwargs, whole=call.is_outermost)
            call.context = replace(context, input_dtypes=frozenset(tensor.dtype for _, tensor in named))
            if self._task.gradients and not context.recomputed:
                self._recomputations.add(call.context, call.tree, named)
            comparison = self._compare_inputs(context, named)
        call.follows_inner_calls = not comparison.has_unmatched_shapes
        call.is_paired = comparison.is_paired and not comparison.has_unmatched_shapes
        if not call.is_outermost:
            # A module that cannot be given equal inputs cannot be blamed.
            unequal = (delta.name for delta in comparison.deltas if delta.size.kind is not SizeKind.ROUNDING)
            call.is_paired &= all(map(values.is_replaceable, unequal))
            named = [(name, tensor) for name, tensor in named if values.is_replaceable(name)]
        if not call.is_paired:
            comparison = Comparison(is_paired=False)

        stand_ins: dict[int, Tensor] = {}
        for name, tensor in named:
            if id(tensor) not in stand_ins:
                stand_in = self._for_input(call, module, name, tensor, comparison)
                if stand_in is not None:
                    stand_ins[id(tensor)] = stand_in
        if not stand_ins:
            return args, kwargs
        if call.is_outermost:
            args, kwargs = values.replaced_everywhere((args, kwargs), stand_ins)
            return args, kwargs
        kwargs = {name: values.replaced_in_tuples(value, stand_ins) for name, value in kwargs.items()}
        return values.replaced_in_tuples(args, stand_ins), kwargs

    def _compare_inputs(self, context: PointContext, named: Named) -> Comparison:
        """Compare the inputs. If some have shapes that cannot be matched, drop the differences of the others."""
        comparer = self._comparer
        if self._task.second and not comparer.pins:
            # Inputs that cannot be replaced need no comparison.
            return Comparison(is_paired=comparer.first_has(context.point))
        deltas_before = len(comparer.record.deltas)
        comparison = comparer.save_or_compare(context, named)
        if comparison.has_unmatched_shapes:
            del comparer.record.deltas[deltas_before:]
        return comparison

    def _for_input(
        self, call: ModuleCall, module: Module, name: str, tensor: Tensor, comparison: Comparison
    ) -> Tensor | None:
        """Return the stand-in for an input, or None if it needs none."""
        replacement = comparison.replacements.get(name)
        hooks_gradient = self._compares_gradient(call, name, comparison) and tensor.requires_grad
        needs_copy = replacement is not None or hooks_gradient
        needs_float64 = self._task.in_float64 and call.is_outermost
        if not (needs_copy or needs_float64):
            return None
        with self._in_program_graph():
            stand_in = tensor
            if needs_copy:
                stand_in = values.stand_in(stand_in, replacement)
            if needs_float64:
                stand_in = float64.widened(stand_in)
            if hooks_gradient:
                partner = comparison.partners[name]
                self._hook_gradient(call, PointKind.INPUT, partner, stand_in)
                # Code that detaches an input would send no gradient, and leave its caller to be blamed for that.
                backward = call.context.point._replace(backward=1)
                first_has_gradient = self._task.second and partner in self._comparer.refs(backward)
                if first_has_gradient and not is_built_in(module):
                    call.zeros.append(stand_in.flatten()[:0].sum())
            cannot_be_written = call.is_outermost and tensor.is_leaf and tensor.requires_grad
            if stand_in is not tensor and not cannot_be_written:
                call.stand_ins.append((tensor, stand_in, values.version(stand_in)))
        return stand_in

    def _exit(self, call: ModuleCall, output: Any) -> Any:
        """Save or compare the outputs of a call. Return the output to hand on, which may have stand-ins."""
        if call.stand_ins:
            self._write_inputs_back(call)
        if not (call.is_outermost or call.is_paired):
            return output
        comparer = self._comparer
        with comparer.own_work():
            named = values.outputs(output, whole=call.is_outermost)
            role = None
            if call.is_outermost:
                role = Role.OUTPUT
                self._note_output(call, named)
            if not comparer.is_on or call.is_extra:
                return output
            point = call.context.point._replace(kind=PointKind.OUTPUT)
            comparison = comparer.save_or_compare(call.after_own_code(call.context, point=point, role=role), named)
        stand_ins: dict[int, Tensor] = {}
        for name, tensor in named:
            if id(tensor) not in stand_ins and values.is_usual(tensor):
                stand_in = self._for_output(call, name, tensor, comparison)
                if stand_in is not None:
                    stand_ins[id(tensor)] = stand_in
        call.zeros.clear()
        if not stand_ins:
            return output
        return values.replaced_everywhere(output, stand_ins)

    def _write_inputs_back(self, call: ModuleCall) -> None:
        """Pass on what the module has written to its inputs in place, since the caller may count on that."""
        with self._in_program_graph():
            for tensor, stand_in, version in call.stand_ins:
                if values.version(stand_in) != version:
                    tensor.copy_(stand_in)
        call.stand_ins.clear()

    def _note_output(self, call: ModuleCall, named: Named) -> None:
        sample = call.context.piece if self.pairing.sample else 0
        self._comparer.note_result(
            Role.OUTPUT, call.name, named, piece=sample, trains=call.trains, inputs=call.inputs_fingerprint
        )
        if self._looks_for_caches:
            self._comparer.record.caches |= self._caches.among(named)

    def _for_output(self, call: ModuleCall, name: str, tensor: Tensor, comparison: Comparison) -> Tensor | None:
        """Return the stand-in for an output, or None if it needs none."""
        replacement = comparison.replacements.get(name)
        hooks_gradient = (
            self._compares_gradient(call, name, comparison)
            and tensor.is_floating_point()
            and (tensor.requires_grad or bool(call.zeros))
        )
        if replacement is None and not hooks_gradient:
            return None
        with self._in_program_graph():
            if not hooks_gradient:
                return values.stand_in(tensor, replacement)
            tied_to_inputs = tensor
            for zero in call.zeros:
                tied_to_inputs = tied_to_inputs - zero.to(tensor)
            stand_in = values.stand_in(tied_to_inputs, replacement)
            self._hook_gradient(call, PointKind.OUTPUT, comparison.partners[name], stand_in)
        return stand_in

    def _compares_gradient(self, call: ModuleCall, name: str, comparison: Comparison) -> bool:
        return self._task.gradients and call.context.grad_enabled and name in comparison.partners

    def _hook_gradient(self, call: ModuleCall, kind: PointKind, name: str, stand_in: Tensor) -> None:
        stand_in.register_hook(partial(self._on_gradient, call, kind, name, count(1)))

    def _on_gradient(
        self, call: ModuleCall, kind: PointKind, name: str, passes: Iterator[int], gradient: Tensor | None
    ) -> Tensor | None:
        """Save or compare the gradient of an input or output. Return the gradient to go on with instead, if any."""
        if gradient is None or not values.is_usual(gradient):
            return None
        comparer = self._comparer
        point = call.context.point._replace(kind=kind, backward=next(passes))
        context = replace(call.context, point=point, phase=Phase.BACKWARD, recomputed=False)
        if kind is PointKind.INPUT and call.has_gradient:
            context = call.after_own_code(context)
        if context.owner is None and comparer.pins:
            # The difference is outside any module, so it is named at the call of `backward`.
            context = replace(context, stack=self._log.stack(self._log.thread().scope, None))
        with comparer.own_work():
            comparison = comparer.save_or_compare(context, [(name, gradient)])
            replacement = comparison.replacements.get(name)
            forward_ref = None
            if comparer.pins and point.backward == 1 and name not in comparer.refs(point):
                # The first side may have the tensor, though it got no gradient there.
                forward_ref = comparer.refs(point._replace(backward=0)).get(name)
            if kind is PointKind.OUTPUT and (comparison.partners or forward_ref):
                call.has_gradient = True
            if forward_ref and forward_ref.wants_gradient and call.has_gradient:
                replacement = self._compare_with_zeros(context, name, gradient)
        if replacement is None:
            return None
        with self._in_program_graph():
            return values.stand_in(gradient, replacement)

    def _compare_with_zeros(self, context: PointContext, name: str, gradient: Tensor) -> Tensor | None:
        """Compare a gradient that the first side lacks with zeros. Return the zeros if they are to replace it."""
        value = dense(gradient)
        zeros = torch.zeros_like(value)
        found = distance(zeros, value)
        if found is None:
            return None
        is_held = context.key_of(name) in self._task.held
        if not is_held:
            self._comparer.add_delta(context, name, zeros, value, found, gradient)
        if is_held or self._task.pinning is Pinning.ALL:
            return torch.zeros_like(gradient)
        return None
