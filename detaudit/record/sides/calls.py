"""Compares the inputs and outputs of each module call, and their gradients, between the two sides.

A difference is blamed on the module whose own code ran since the last comparison, its "owner". One in the inputs of a
call is the caller's doing, and one in its outputs is the module's. In the backward pass it is the other way round.

To replace a tensor, or to see its gradient, a "stand-in" takes its place. That is a clone, so it stays connected to the
autograd graph, and it can be given other values and a hook.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from detaudit.record import internals
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import transparent
from detaudit.record.sides import values, wide
from detaudit.record.sides.caches import Caches
from detaudit.record.sides.meeting import Meeting, Met, Named, Spot, fingerprint_of
from detaudit.record.sides.models import Models, is_built_in
from detaudit.record.sides.pairing import Pairing, Recomputations
from detaudit.record.sides.state import CarriedState
from detaudit.record.values.host import dense
from detaudit.record.values.sizes import distance
from detaudit.tensors import rebuild
from detaudit.terms import Phase, Role, SizeKind
from detaudit.trace.sides import LeftOut, Pinning, Point, PointKind


@dataclass(kw_only=True)
class Visit:
    """A module call that is under way, or whose gradients are still to come."""

    # This is where its inputs are compared. Their owner is the caller.
    spot: Spot
    # This names the outermost call that it is part of.
    top: str
    # This counts the calls of each module within that outermost call.
    counts: Counter[str]
    # Only an outermost call has a name, which goes by its own side's count.
    name: str = ""
    # The first side has this call too. If not, its code counts as its caller's.
    paired: bool = True
    # Its inputs could not be matched, so nothing inside it can be judged.
    muted: bool = False
    # For an outermost call, this says whether its own side is training.
    trains: bool = True
    # For an outermost call of a script, this is the fingerprint of the inputs.
    inputs: int | None = None
    # Only this side makes the call, so nothing of it is kept.
    is_passed_over: bool = False
    # The gradient of its output has been compared.
    has_gradient: bool = False
    # Each item is an input, the stand-in that the module got instead, and the version of that before the call.
    stand_ins: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)
    # These are zeros computed from the inputs. Subtracting them from the outputs makes sure that the inputs get a
    # gradient.
    tied: list[Tensor] = field(default_factory=list)

    @property
    def is_top(self) -> bool:
        return bool(self.name)

    @property
    def blame(self) -> dict[str, Any]:
        """The `owner` and `call` of a difference that this call's own code makes."""
        spot = self.spot
        return {"owner": spot.at, "call": spot.point.call} if self.paired else {"owner": spot.owner, "call": spot.call}


class Visits:
    """Wraps every module call. `stack` has the calls in progress that are being followed."""

    def __init__(
        self,
        log: EventLog,
        meeting: Meeting,
        models: Models,
        state: CarriedState,
        widen: Callable[[], None],
        setup_ends: Callable[[], None],
    ) -> None:
        self._setup_ends = setup_ends
        self._caches = Caches()
        self._log, self._meeting, self._models, self._state, self._widen = log, meeting, models, state, widen
        self._task = meeting.task
        self.pairing, self._recomputations = Pairing(log, meeting), Recomputations()
        self.stack: list[Visit] = []

    @transparent
    def call(self, original: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._log.thread()
        if thread.paused or thread.loading or self._log.loads_data or internals.compiling() or internals.transforming():
            return original(module, *args, **kwargs)
        if thread.pooled:
            if thread.modules == 1:
                self._meeting.leave_out(Role.OUTPUT, LeftOut.THREAD, type(module).__name__)
            return original(module, *args, **kwargs)
        if self.stack and self._looks_for_caches:
            with self._meeting.aside():
                self._caches.layer_is_given([*args, *kwargs.values()])
        if (visit := self._visit(module, args, kwargs, bool(thread.backward))) is None:
            return original(module, *args, **kwargs)
        if self._meeting.is_on and not visit.is_passed_over:
            visit.spot = replace(visit.spot, differentiates=torch.is_grad_enabled())
            args, kwargs = self._enter(visit, module, args, kwargs)
        self.stack.append(visit)
        try:
            output = original(module, *args, **kwargs)
        finally:
            self.stack.pop()
        return self._exit(visit, output)

    @property
    def _looks_for_caches(self) -> bool:
        """Whether caches are looked for. Only a run that replaces no value returns the object that its layers got."""
        return self._task.values is None and self.pairing.sample is not None

    def _visit(self, module: Module, args: Any, kwargs: Any, in_backward: bool) -> Visit | None:
        """Return a `Visit` for a call that is about to be made, or None if the call is not followed."""
        meeting, caller = self._meeting, self.stack[-1] if self.stack else None
        if in_backward and (recomputed := self._models.owner(module)):
            meeting.sheet.recomputed.add(recomputed)
        if (caller or in_backward) and not (meeting.is_on and self._task.layers and not (caller and caller.muted)):
            return None
        trains = torch.is_grad_enabled() or internals.in_function()
        with meeting.aside():
            at = self._models.owner(module)
            # The second case is the model inside a wrapper, such as DDP, which has the same key as the wrapper.
            if at is None or (caller and caller.spot.at == at):
                return None
            if not meeting.sheet.calls:
                self._setup_ends()
            meeting.sheet.calls += 1
            # A call during backward is a recomputation, as under checkpointing. It is compared as the call that it
            # repeats.
            if in_backward:
                first = self._recomputations.find(at, values.inputs(args, kwargs)) if self._task.gradients else None
                return first and Visit(spot=replace(first.spot, again=True), top=first.top, counts=Counter())
            if caller:
                caller.counts[at.module] += 1
                call = f"{caller.top}>{at.model}{at.module}#{caller.counts[at.module]}"
                point = Point(meeting.step, PointKind.INPUT, call)
                spot = replace(caller.spot, point=point, at=at, stack=(), given=frozenset(), **caller.blame)
                return Visit(spot=spot, top=caller.top, counts=caller.counts)
            trains |= not self._log.plan.is_script
            inputs = values.inputs(args, kwargs, whole=True)
            name, spot = self.pairing.next(at, trains, inputs)
            spot = replace(spot, stack=self._log.frames.stack(sys._getframe()))
            visit = Visit(spot=spot, top=spot.point.call, counts=Counter(), name=name, trains=trains)
            if self._log.plan.is_script and self._task.values is None:
                visit.inputs = fingerprint_of(inputs)
            if self.pairing.is_passed_over(name):
                return replace(visit, is_passed_over=True, muted=True)
            self._state.before_call(self._models.root_of(module), spot)
        if meeting.is_on:
            self._widen()
        return visit

    def _enter(self, visit: Visit, module: Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Keep or compare the inputs of a call. Return the arguments to call it with, which may have stand-ins."""
        meeting, task, spot = self._meeting, self._task, visit.spot
        with meeting.aside():
            named = values.inputs(args, kwargs, whole=visit.is_top)
            visit.spot = replace(spot, given=frozenset(tensor.dtype for _, tensor in named))
            if task.gradients and not spot.again:
                self._recomputations.add(visit, spot.at, spot.point.step, named)
            if task.second and not meeting.pins:
                met = None if meeting.refs(spot.point) is None else Met()
            else:
                met = self._meet_inputs(spot, named)
        visit.paired, visit.muted = met is not None and not met.misfit, met is not None and met.misfit
        # A module that cannot be given equal inputs cannot be blamed.
        if met and not visit.is_top:
            unequal = (delta.name for delta in met.deltas if delta.size.kind is not SizeKind.ROUNDING)
            visit.paired &= all(map(values.is_replaceable, unequal))
            named = [pair for pair in named if values.is_replaceable(pair[0])]
        changes: dict[int, Tensor] = {}
        for name, tensor in named:
            value = met.replacements.get(name) if met and visit.paired else None
            partner = met.partners.get(name) if met and visit.paired else None
            # `taps` says that the gradient of this input is to be compared.
            taps = partner is not None and task.gradients and spot.differentiates and tensor.requires_grad
            widens = task.in_float64 and visit.is_top
            if id(tensor) in changes or not (value is not None or taps or widens):
                continue
            with internals.no_overrides(), self._log.thread().pause():
                stand_in = values.stand_in(tensor, value) if value is not None or taps else tensor
                stand_in = changes[id(tensor)] = wide.widened(stand_in) if widens else stand_in
                if taps and partner is not None:
                    stand_in.register_hook(partial(self._gradient, visit, PointKind.INPUT, partner, count(1)))
                    # Code that detaches an input would send no gradient, and leave its caller to be blamed for that.
                    has_it = task.second and partner in (meeting.refs(spot.point._replace(backward=1)) or ())
                    if has_it and not is_built_in(module):
                        visit.tied.append(stand_in.flatten()[:0].sum())
                if stand_in is not tensor and not (visit.is_top and tensor.is_leaf and tensor.requires_grad):
                    visit.stand_ins.append((tensor, stand_in, values.version(stand_in)))
        if not changes:
            return args, kwargs
        if visit.is_top:
            return rebuild((args, kwargs), lambda t: changes[id(t)], lambda t: id(t) in changes)  # type: ignore[no-any-return]
        return values.replaced(args, changes), {key: values.replaced(each, changes) for key, each in kwargs.items()}

    def _meet_inputs(self, spot: Spot, named: Named) -> Met | None:
        """Compare the inputs. If some have shapes that cannot be matched, drop the differences of the others."""
        deltas = self._meeting.sheet.deltas
        before, met = len(deltas), self._meeting.meet(spot, named)
        if met and met.misfit:
            del deltas[before:]
        return met

    def _exit(self, visit: Visit, output: Any) -> Any:
        """Keep or compare the outputs of a call. Return the output to hand on, which may have stand-ins."""
        meeting, spot = self._meeting, visit.spot
        with internals.no_overrides(), self._log.thread().pause():
            for tensor, stand_in, version in visit.stand_ins:
                # The module has changed its input in place, and the caller may count on that.
                if values.version(stand_in) != version:
                    tensor.copy_(stand_in)
            visit.stand_ins.clear()
        if not (visit.is_top or visit.paired):
            return output
        role = Role.OUTPUT if visit.is_top else None
        with meeting.aside():
            named = values.outputs(output, whole=visit.is_top)
            if role:
                sample = spot.piece if self.pairing.sample else 0
                meeting.note(role, visit.name, named, piece=sample, trains=visit.trains, inputs=visit.inputs)
                if self._looks_for_caches:
                    meeting.sheet.caches |= self._caches.among(named)
            if not meeting.is_on or visit.is_passed_over:
                return output
            point = spot.point._replace(kind=PointKind.OUTPUT)
            met = meeting.meet(replace(spot, point=point, role=role, **visit.blame), named)
        changes: dict[int, Tensor] = {}
        for name, tensor in named if met else ():
            assert met is not None
            value, partner = met.replacements.get(name), met.partners.get(name)
            taps = partner is not None and self._task.gradients and spot.differentiates and tensor.is_floating_point()
            taps = taps and (tensor.requires_grad or bool(visit.tied)) and values.is_usual(tensor)
            if id(tensor) not in changes and values.is_usual(tensor) and (value is not None or taps):
                with internals.no_overrides(), self._log.thread().pause():
                    tied = reduce(torch.sub, (each.to(tensor) for each in visit.tied if taps), tensor)
                    changes[id(tensor)] = values.stand_in(tied, value)
                    if taps and partner is not None:
                        hook = partial(self._gradient, visit, PointKind.OUTPUT, partner, count(1))
                        changes[id(tensor)].register_hook(hook)
        visit.tied.clear()
        return rebuild(output, lambda t: changes[id(t)], lambda t: id(t) in changes) if changes else output

    def _gradient(
        self, visit: Visit, edge: PointKind, name: str, passes: "count[int]", gradient: Tensor
    ) -> Tensor | None:
        """Keep or compare a gradient, in a tensor hook. Return the gradient to go on with instead, if any."""
        if gradient is None or not values.is_usual(gradient):
            return None
        meeting, forward = self._meeting, visit.spot.point._replace(kind=edge)
        spot = replace(visit.spot, point=forward._replace(backward=next(passes)), phase=Phase.BACKWARD, again=False)
        if edge is PointKind.INPUT and visit.has_gradient:
            spot = replace(spot, **visit.blame)
        if spot.owner is None and meeting.pins:
            # The difference is outside any module, so it is named at the call of `backward`.
            spot = replace(spot, stack=self._log.stack(self._log.thread().scope, None))
        with meeting.aside():
            met = meeting.meet(spot, [(name, gradient)])
            value = met.replacements.get(name) if met else None
            first = (meeting.refs(forward) or {}).get(name) if meeting.pins and spot.point.backward == 1 else None
            # On the first side, this tensor got no gradient.
            if first and name not in (meeting.refs(spot.point) or ()):
                visit.has_gradient |= edge is PointKind.OUTPUT
                if first.wants_gradient and visit.has_gradient:
                    value = self._against_zero(spot, name, gradient)
            visit.has_gradient |= edge is PointKind.OUTPUT and bool(met and met.partners)
        if value is None:
            return None
        with internals.no_overrides(), self._log.thread().pause():
            return values.stand_in(gradient, value)

    def _against_zero(self, spot: Spot, name: str, gradient: Tensor) -> Tensor | None:
        """Compare a gradient that the first side lacks with zeros. Return the zeros if they are to replace it."""
        value, held = dense(gradient), (spot.point, spot.piece, False, name) in self._task.held
        if (found := distance(zeros := torch.zeros_like(value), value)) is None:
            return None
        if not held:
            self._meeting.add_delta(spot, name, zeros, value, found, gradient)
        return torch.zeros_like(gradient) if held or self._task.pinning is Pinning.ALL else None
