"""Compares what a step carries over from the one before: parameters, buffers, generators and the optimizer."""

import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer

from detaudit.record.log.event_log import EventLog
from detaudit.record.sides import wide
from detaudit.record.sides.meeting import Meeting, Met, Named, Spot
from detaudit.record.sides.models import Models
from detaudit.record.sides.scaling import LossScaling
from detaudit.record.values.fingerprints import digest
from detaudit.record.values.host import dense, fingerprint, is_strided
from detaudit.record.values.sizes import distance
from detaudit.terms import Phase, Role
from detaudit.trace.sides import ModuleKey, Pinning, Point, PointKind


class CarriedState:
    """Compares that state before a model's first call in a step, and before and after each update."""

    def __init__(
        self, log: EventLog, meeting: Meeting, models: Models, scaling: LossScaling, widen: Callable[[], None]
    ) -> None:
        self._log, self._meeting, self._models, self._widen = log, meeting, models, widen
        self._scaling = scaling
        self._done: set[tuple[int, str]] = set()
        # This counts the updates in each step.
        self._updates: Counter[int] = Counter()
        # These are the ids of the optimizers whose state, or "moments", has been compared.
        self._known: set[int] = set()

    def is_skipped(self, optimizer: Optimizer) -> bool:
        return self._scaling.skips(optimizer)

    def before_call(self, root: Module, spot: Spot) -> None:
        """Compare the state that an outermost call starts from, unless that has been done in this step."""
        assert spot.at is not None
        meeting, model = self._meeting, spot.at.model
        spot = replace(spot, phase=Phase.SETUP, at=None, part=None, piece=0)
        if self._is_first(f"{model}|{spot.trains}"):
            parameters, buffers = self._models.parameters(root), self._models.buffers(root)
            if self._log.plan.is_script and parameters and not meeting.pins:
                self._note_start(parameters, spot.trains)
            if meeting.is_on:
                # A given model's parameters are the same on both sides by construction, and are results once they are
                # updated.
                named = [*parameters, *buffers] if self._log.plan.is_script else buffers
                point = Point(meeting.step, PointKind.STATE, f"{model}|{spot.trains}")
                self.meet_in_place(replace(spot, point=point), named, held_by=buffers)
                if meeting.task.in_float64:
                    wide.widen_in_place(tensor for _, tensor in (*parameters, *buffers))
        if self._log.plan.is_script and spot.trains and self._is_first("generators"):
            if not meeting.sheet.generators:
                meeting.sheet.generators = {name: fingerprint(state) for name, state, _ in _generators()}
            if meeting.is_on:
                self._generators(replace(spot, point=Point(meeting.step, PointKind.GENERATOR, "")))

    def _is_first(self, what: str) -> bool:
        """Return whether this is the first time in this step that `what` is asked for."""
        first = (self._log.step, what) not in self._done
        self._done.add((self._log.step, what))
        return first

    def _note_start(self, parameters: Named, trains: bool) -> None:
        """Note the parameters that the step starts from, by which the auditor lines up the steps of the sides.

        They are those of the first model that the step trains, or else of the first that it calls.
        """
        sheet, step = self._meeting.sheet, self._log.step
        if self._is_first("trained") if trains else step not in sheet.start_parameters:
            sheet.start_parameters[step] = digest([(name, fingerprint(dense(tensor))) for name, tensor in parameters])
            if step == 0:
                sheet.start_norm = sum(float(dense(tensor).abs().double().sum()) for _, tensor in parameters)

    def meet_in_place(self, spot: Spot, named: Named, *, held_by: Named = ()) -> Met | None:
        """Compare tensors that the program keeps, and copy any replacements into them.

        `held_by` has, by name, the parameter or buffer that each belongs to.
        """
        if held_by:
            tensors, known = dict(held_by), self._models.holders()

            def holders(name: str) -> tuple[ModuleKey, ...]:
                return tuple(dict.fromkeys(owner for _, owner in known.get(id(tensors.get(name)), ())))

            spot = replace(spot, holders=holders)
        together = spot.role in (Role.GRADIENT, Role.PARAMETER)
        met = (self._meeting.meet_together if together else self._meeting.meet)(spot, named)
        for name, tensor in named if met and met.replacements else ():
            if met and name in met.replacements and is_strided(tensor) and 0 not in tensor.stride():
                tensor.data.copy_(met.replacements[name])
                torch.clear_autocast_cache()
        return met

    def _generators(self, spot: Spot) -> None:
        generators = [each for each in _generators() if each[0] not in self._meeting.task.unseeded]
        met = self._meeting.meet(spot, [(name, state) for name, state, _ in generators])
        for name, _, restore in generators:
            if met and name in met.replacements:
                restore(met.replacements[name])

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self.is_skipped(optimizer) or self._log.thread().pooled:
            return None
        meeting = self._meeting
        meeting.sheet.has_optimizer = True
        self._updates[self._log.step] += 1
        if meeting.is_on:
            self._widen()
        if (closure := kwargs.get("closure") or next(iter(args[1:]), None)) is None or not callable(closure):
            self._update_begins(optimizer)
            return None
        # With a closure, the forward and backward passes are still to come.
        once = [partial(self._update_begins, optimizer)]

        def closure_then_meeting() -> Any:
            loss = closure()
            while once:
                once.pop()()
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure_then_meeting}
        return (args[0], closure_then_meeting, *args[2:]), kwargs

    def _spot(self, edge: PointKind, phase: Phase, role: Role | None = None) -> Spot:
        point = Point(self._meeting.step, edge, f"update {self._updates[self._log.step]} {role or ''}")
        stack = self._log.frames.stack(sys._getframe()) if self._meeting.pins else ()
        return Spot(point=point, phase=phase, role=role, stack=stack)

    def _named(self, optimizer: Optimizer) -> list[tuple[str, torch.Tensor]]:
        holders, seen = self._models.holders(), Counter[str]()
        named = []
        for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
            name = holders[id(parameter)][0][0] if id(parameter) in holders else f"#{number}"
            seen[name] += 1
            named.append((name if seen[name] == 1 else f"{name} of model {seen[name]}", parameter))
        return sorted(named, key=lambda pair: pair[0])

    def _update_begins(self, optimizer: Optimizer) -> None:
        """Compare the gradients and the optimizer, once the gradients are complete."""
        meeting = self._meeting
        with meeting.aside():
            named = self._named(optimizer)
            # In detaudit's own loop, the gradients were compared after backward.
            if self._log.plan.is_script:
                self._gradients(optimizer, named)
            if not meeting.is_on:
                return
            self._settings(optimizer)
            if id(optimizer) not in self._known:
                self._known.add(id(optimizer))
                self._moments(optimizer, named)
            if meeting.task.in_float64:
                states = (optimizer.state.get(parameter, {}) for _, parameter in named)
                moments = [v for state in states for k, v in state.items() if torch.is_tensor(v) and k != "step"]
                wide.widen_in_place([*moments, *(parameter for _, parameter in named)])

    def _gradients(self, optimizer: Optimizer, parameters: Named) -> None:
        gradients = [(name, parameter.grad) for name, parameter in parameters if parameter.grad is not None]
        # A loss scaler leaves it to a fused optimizer to unscale them, and the other side may have no such optimizer.
        scale = getattr(optimizer, "grad_scale", None)
        if not torch.is_tensor(scale):
            self._result(Role.GRADIENT, Phase.BACKWARD, gradients, parameters)
            return
        unscaled = [(name, gradient / scale.to(gradient.device)) for name, gradient in gradients]
        met = self._result(Role.GRADIENT, Phase.BACKWARD, unscaled, parameters)
        for name, gradient in gradients:
            if met and name in met.replacements:
                gradient.data.copy_(met.replacements[name] * scale.to(gradient.device))

    def after_update(self, optimizer: Optimizer) -> None:
        if not (self.is_skipped(optimizer) or self._log.thread().pooled) and self._log.plan.is_script:
            with self._meeting.aside():
                self._result(Role.PARAMETER, Phase.OPTIMIZER, self._named(optimizer))
                # The generators are compared here too, before the next step's data are drawn.
                if self._meeting.is_on:
                    self._generators(self._spot(PointKind.GENERATOR, Phase.OPTIMIZER))

    def _result(self, role: Role, phase: Phase, named: Named, held_by: Named = ()) -> Met | None:
        spot = self._spot(PointKind.RESULT, phase, role)
        self._meeting.note(role, spot.point.call, named)
        return self.meet_in_place(spot, named, held_by=held_by) if self._meeting.is_on else None

    def _settings(self, optimizer: Optimizer) -> None:
        groups, places = optimizer.param_groups, {}
        for number, group in enumerate(groups):
            for key, value in group.items():
                numbers = value if isinstance(value, tuple) else (value,)
                # Any other key is a scheduler's or the program's own note, which shows in a setting if it matters.
                is_setting = key in optimizer.defaults
                if is_setting and numbers and all(_is_number(each) for each in numbers):
                    places[key if len(groups) == 1 else f"{key} of group {number}"] = group, key, numbers
        spot = self._spot(PointKind.SETTING, Phase.OPTIMIZER)
        spot = replace(spot, point=spot.point._replace(call=f"{spot.point.call}{type(optimizer).__name__}"))
        named = [(name, _tensor([float(each) for each in numbers])) for name, (_, _, numbers) in places.items()]
        met = self._meeting.meet(spot, named)
        for name, taken in met.replacements.items() if met else ():
            group, key, _ = places[name]
            if torch.is_tensor(group[key]):
                group[key].fill_(float(taken))
            elif isinstance(group[key], tuple):
                group[key] = tuple(taken.tolist())
            else:
                # An optimizer may count with a setting, as Muon does with `ns_steps`.
                is_count = type(group[key]) is int and float(taken).is_integer()
                group[key] = int(taken) if is_count else float(taken)

    def _moments(self, optimizer: Optimizer, named: Named) -> None:
        meeting, spot = self._meeting, self._spot(PointKind.MOMENT, Phase.OPTIMIZER)
        spot = replace(spot, point=spot.point._replace(call=f"{spot.point.call}{type(optimizer).__name__}"))
        moments = {
            f"{key} of {name}": value
            for name, parameter in named
            for key, value in optimizer.state.get(parameter, {}).items()
            if torch.is_tensor(value)
        }
        self.meet_in_place(spot, list(moments.items()))
        parameters = dict(named)
        # State that only the first side has, as after an incomplete resume, is reported as missing, and may be
        # supplied.
        for label, ref in (meeting.refs(spot.point) or {}).items() if meeting.task.second else ():
            key, _, name = label.partition(" of ")
            if label in moments or name not in parameters:
                continue
            first, parameter = ref.load().clone(), parameters[name]
            held = (spot.point, 0, False, label) in meeting.task.held
            if not held and (found := distance(first, torch.zeros_like(first))):
                meeting.add_delta(spot, label, first, torch.zeros_like(first), found, first).missing = True
            if held or meeting.task.pinning is Pinning.ALL:
                on_device = key != "step" or any(optimizer.defaults.get(each) for each in ("fused", "capturable"))
                optimizer.state[parameter][key] = first.to(parameter.device) if on_device else first


def _is_number(value: object) -> bool:
    return type(value) in (int, float) or isinstance(value, np.floating) or (torch.is_tensor(value) and not value.dim())


def _tensor(values: Any, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def _generators() -> Iterator[tuple[str, torch.Tensor, Callable[[torch.Tensor], object]]]:
    """Yield the global generators: the name of each, its state, and a function that sets its state."""
    yield "torch's generator", torch.get_rng_state(), lambda state: torch.set_rng_state(state.clone())
    if torch.cuda.is_initialized():
        yield "torch's CUDA generator", torch.cuda.get_rng_state(), torch.cuda.set_rng_state
        for index in range(torch.cuda.device_count()):
            if index != torch.cuda.current_device() and torch.cuda.max_memory_reserved(index):
                restore = partial(torch.cuda.set_rng_state, device=index)
                yield f"the generator of cuda:{index}", torch.cuda.get_rng_state(index), restore
    legacy: Any = np.random.get_state()
    if isinstance(legacy, tuple):
        yield (
            "NumPy's generator",
            _with_spare([*legacy[1].tolist(), legacy[2]], legacy[4] if legacy[3] else None),
            partial(_set_numpy_state, legacy[0]),
        )
    version, numbers, spare = random.getstate()
    yield (
        "the generator of `random`",
        _with_spare(numbers, spare),
        lambda state: random.setstate((version, tuple(state[:-2].tolist()), _spare_in(state))),
    )


def _with_spare(numbers: Any, spare: float | None) -> torch.Tensor:
    """Pack a generator's state with its spare normal number. Such numbers are made in pairs, and one is kept."""
    bits = int(np.float64(spare or 0.0).view(np.int64))
    return _tensor([*numbers, spare is not None, bits], torch.int64)


def _spare_in(state: torch.Tensor) -> float | None:
    has_spare, bits = state[-2:].tolist()
    return float(np.int64(bits).view(np.float64)) if has_spare else None


def _set_numpy_state(algorithm: str, state: torch.Tensor) -> None:
    spare = _spare_in(state)
    np.random.set_state((algorithm, state[:-3].numpy(), int(state[-3]), int(spare is not None), spare or 0.0))
