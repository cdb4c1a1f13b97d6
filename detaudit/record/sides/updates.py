"""Compares an optimizer's settings and state before each update, and a script's gradients and parameters around it."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from detaudit.record.log.event_log import EventLog
from detaudit.record.sides import float64
from detaudit.record.sides.comparer import Comparer, Comparison, PointContext
from detaudit.record.sides.models import Models
from detaudit.record.sides.scaling import LossScaling
from detaudit.record.sides.state import CarriedState
from detaudit.record.values.sizes import distance
from detaudit.record.values.stored import StoredTensor
from detaudit.record.watch.results import Named
from detaudit.terms import Phase, Role
from detaudit.trace.sides import Pinning, Point, PointKind


class Updates:
    """The `UpdateListener` of a side."""

    def __init__(
        self,
        log: EventLog,
        comparer: Comparer,
        models: Models,
        state: CarriedState,
        scaling: LossScaling,
        start_modes: Callable[[], None],
    ) -> None:
        self._log = log
        self._comparer = comparer
        self._models = models
        self._state = state
        self._scaling = scaling
        self._start_modes = start_modes
        self._updates_by_step: Counter[int] = Counter()
        # These are the ids of the optimizers whose state has been compared, which is done once for each.
        self._compared_optimizers: set[int] = set()

    def is_skipped(self, optimizer: Optimizer) -> bool:
        return self._scaling.update_is_skipped(optimizer)

    def _is_followed(self, optimizer: Optimizer) -> bool:
        return not (self.is_skipped(optimizer) or self._log.thread().pooled)

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if not self._is_followed(optimizer):
            return None
        self._comparer.record.has_optimizer = True
        self._updates_by_step[self._log.step] += 1
        if self._comparer.is_on:
            self._start_modes()
        # The first argument is the optimizer itself.
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            self._gradients_are_complete(optimizer)
            return None
        # With a closure, the forward and backward passes are still to come.
        has_run = False

        def closure_then_compare() -> Any:
            nonlocal has_run
            loss = closure()
            if not has_run:
                has_run = True
                self._gradients_are_complete(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure_then_compare}
        return (args[0], closure_then_compare, *args[2:]), kwargs

    def after_update(self, optimizer: Optimizer) -> None:
        # Detaudit's own loop reports the parameters itself.
        if not (self._log.plan.infers_steps and self._is_followed(optimizer)):
            return
        with self._comparer.own_work():
            self._compare_result(Role.PARAMETER, Phase.OPTIMIZER, self._parameters_of(optimizer))
            # The generators are compared here too, before the next step's data are drawn.
            if self._comparer.is_on:
                self._state.compare_generators(self._context(PointKind.GENERATOR))

    def _context(
        self, kind: PointKind, label: str = "", *, phase: Phase = Phase.OPTIMIZER, role: Role | None = None
    ) -> PointContext:
        point = Point(self._comparer.step, kind, f"update {self._updates_by_step[self._log.step]} {label}")
        stack = self._log.frames.stack(sys._getframe()) if self._comparer.pins else ()
        return PointContext(point=point, phase=phase, role=role, stack=stack)

    def _parameters_of(self, optimizer: Optimizer) -> Named:
        """Return the optimizer's parameters, sorted by the names that both sides give them."""
        known = self._models.uses_by_id()
        counts: Counter[str] = Counter()
        named = []
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        for number, parameter in enumerate(parameters):
            name = f"#{number}"
            if id(parameter) in known:
                name = known[id(parameter)][0].name
            counts[name] += 1
            if counts[name] > 1:
                name = f"{name} of model {counts[name]}"
            named.append((name, parameter))
        return sorted(named, key=lambda pair: pair[0])

    def _gradients_are_complete(self, optimizer: Optimizer) -> None:
        comparer = self._comparer
        with comparer.own_work():
            parameters = self._parameters_of(optimizer)
            # In detaudit's own loop, the gradients were compared after backward.
            if self._log.plan.infers_steps:
                self._compare_gradients(optimizer, parameters)
            if not comparer.is_on:
                return
            self._compare_settings(optimizer)
            if id(optimizer) not in self._compared_optimizers:
                self._compared_optimizers.add(id(optimizer))
                self._compare_state(optimizer, parameters)
            if comparer.task.in_float64:
                _widen(optimizer, parameters)

    def _compare_gradients(self, optimizer: Optimizer, parameters: Named) -> None:
        gradients = [(name, parameter.grad) for name, parameter in parameters if parameter.grad is not None]
        # A loss scaler leaves it to a fused optimizer to unscale them, and the other side may have no such optimizer.
        scale = getattr(optimizer, "grad_scale", None)
        if not torch.is_tensor(scale):
            self._compare_result(Role.GRADIENT, Phase.BACKWARD, gradients, parameters)
            return
        unscaled = [(name, gradient / scale.to(gradient.device)) for name, gradient in gradients]
        replacements = self._compare_result(Role.GRADIENT, Phase.BACKWARD, unscaled, parameters).replacements
        for name, gradient in gradients:
            if name in replacements:
                gradient.data.copy_(replacements[name] * scale.to(gradient.device))

    def _compare_result(self, role: Role, phase: Phase, named: Named, belong_to: Named = ()) -> Comparison:
        context = self._context(PointKind.RESULT, role, phase=phase, role=role)
        self._comparer.note_result(role, context.point.call, named)
        if not self._comparer.is_on:
            return Comparison(is_paired=False)
        return self._state.compare_in_place(context, named, belong_to=belong_to)

    def _compare_settings(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        named = []
        places = {}
        for number, group in enumerate(groups):
            for key, value in group.items():
                # Any other key is a scheduler's or the program's own note, which shows in a setting if it matters.
                if key in optimizer.defaults and (numbers := _numbers_in(value)):
                    name = key if len(groups) == 1 else f"{key} of group {number}"
                    named.append((name, torch.tensor(numbers, dtype=torch.float64, device="cpu")))
                    places[name] = group, key
        context = self._context(PointKind.SETTING, type(optimizer).__name__)
        for name, replacement in self._comparer.save_or_compare(context, named).replacements.items():
            _replace_setting(*places[name], replacement)

    def _compare_state(self, optimizer: Optimizer, parameters: Named) -> None:
        context = self._context(PointKind.OPTIMIZER_STATE, type(optimizer).__name__)
        state = {}
        for name, parameter in parameters:
            for key, value in optimizer.state.get(parameter, {}).items():
                if torch.is_tensor(value):
                    state[f"{key} of {name}"] = value
        self._state.compare_in_place(context, list(state.items()))
        if not self._comparer.task.second:
            return
        # State that only the first side has, as after an incomplete resume, is reported and may be supplied.
        by_name = dict(parameters)
        for label, ref in self._comparer.refs(context.point).items():
            key, _, name = label.partition(" of ")
            if label in state or name not in by_name:
                continue
            supplied = self._report_missing(context, label, ref)
            if supplied is None:
                continue
            is_on_device = key != "step" or optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
            if is_on_device:
                supplied = supplied.to(by_name[name].device)
            optimizer.state[by_name[name]][key] = supplied

    def _report_missing(self, context: PointContext, label: str, ref: StoredTensor) -> torch.Tensor | None:
        """Compare state that this side lacks with zeros. Return the first side's value if it is to be supplied."""
        comparer = self._comparer
        first = ref.load().clone()
        if context.key_of(label) in comparer.task.held:
            return first
        zeros = torch.zeros_like(first)
        if found := distance(first, zeros):
            delta = comparer.add_delta(context, label, first, zeros, found, first)
            delta.missing = True
        return first if comparer.task.pinning is Pinning.ALL else None


def _widen(optimizer: Optimizer, parameters: Named) -> None:
    for _, parameter in parameters:
        state = optimizer.state.get(parameter, {})
        float64.widen_in_place(value for key, value in state.items() if torch.is_tensor(value) and key != "step")
    float64.widen_in_place(parameter for _, parameter in parameters)


def _numbers_in(setting: object) -> list[float]:
    """Return the numbers of a setting that is a number or a tuple of them. Any other setting has none."""
    items: Any = setting if isinstance(setting, tuple) else (setting,)
    if not all(map(_is_number, items)):
        return []
    return [float(item) for item in items]


def _is_number(value: object) -> bool:
    return type(value) in (int, float) or isinstance(value, np.floating) or (torch.is_tensor(value) and not value.dim())


def _replace_setting(group: dict[str, Any], key: str, replacement: torch.Tensor) -> None:
    if torch.is_tensor(group[key]):
        group[key].fill_(float(replacement))
    elif isinstance(group[key], tuple):
        group[key] = tuple(replacement.tolist())
    elif type(group[key]) is int and float(replacement).is_integer():
        # An optimizer may count with a setting, as Muon does with `ns_steps`.
        group[key] = int(replacement)
    else:
        group[key] = float(replacement)
