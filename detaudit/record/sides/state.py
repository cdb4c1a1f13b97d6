"""Compares what a step carries over from the one before: parameters, buffers and the global generators."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module

from detaudit.record.log.event_log import EventLog
from detaudit.record.sides import float64
from detaudit.record.sides.comparer import Comparer, Comparison, PointContext, fingerprint_of, share_scale
from detaudit.record.sides.models import Models
from detaudit.record.values.host import dense, fingerprint, is_strided
from detaudit.record.watch.results import Named
from detaudit.terms import Phase, Role
from detaudit.trace.sides import Point, PointKind


class CarriedState:
    """Compares that state before a model's first call in a step."""

    def __init__(self, log: EventLog, comparer: Comparer, models: Models) -> None:
        self._log = log
        self._comparer = comparer
        self._models = models
        self._done: set[tuple[int, str]] = set()

    def before_call(self, root: Module, context: PointContext) -> None:
        """Compare the state that an outermost call starts from, unless that has been done in this step."""
        assert context.at is not None
        comparer = self._comparer
        name = f"{context.at.model}|{context.trains}"
        context = replace(context, phase=Phase.SETUP, at=None, part=None, piece=0)
        if self._is_first_in_step(name):
            self._compare_model(root, replace(context, point=Point(comparer.step, PointKind.STATE, name)))
        if self._log.plan.builds_own_state and context.trains and self._is_first_in_step("generators"):
            if not comparer.record.generators:
                comparer.record.generators = {each.name: fingerprint(each.state) for each in _global_generators()}
            if comparer.is_on:
                self.compare_generators(replace(context, point=Point(comparer.step, PointKind.GENERATOR, "")))

    def _is_first_in_step(self, what: str) -> bool:
        """Return whether this is the first time in this step that `what` is asked for."""
        is_first = (self._log.step, what) not in self._done
        self._done.add((self._log.step, what))
        return is_first

    def _compare_model(self, root: Module, context: PointContext) -> None:
        comparer = self._comparer
        parameters = self._models.parameters(root)
        buffers = self._models.buffers(root)
        # A given model's parameters are equal on both sides by construction, and are results once they are updated.
        own_parameters = parameters if self._log.plan.builds_own_state else []
        if own_parameters and not comparer.pins:
            self._note_start(own_parameters, context.trains)
        if comparer.is_on:
            self.compare_in_place(context, [*own_parameters, *buffers], belong_to=buffers)
            if comparer.task.in_float64:
                float64.widen_in_place(tensor for _, tensor in (*parameters, *buffers))

    def _note_start(self, parameters: Named, trains: bool) -> None:
        """Note the parameters that the step starts from, by which the auditor lines up the steps of the sides.

        They are those of the first model that the step trains, or else of the first that it calls.
        """
        record = self._comparer.record
        step = self._log.step
        is_first_to_train = trains and self._is_first_in_step("trained")
        if step in record.start_parameters and not is_first_to_train:
            return
        record.start_parameters[step] = fingerprint_of(parameters)
        if step == 0:
            record.start_norm = sum(float(dense(tensor).abs().double().sum()) for _, tensor in parameters)

    def compare_in_place(self, context: PointContext, named: Named, *, belong_to: Named = ()) -> Comparison:
        """Save or compare tensors that the program keeps, and copy any replacements into them.

        `belong_to` has, by name, the parameter or buffer whose modules are blamed for a difference in each.
        """
        if belong_to:
            context = replace(context, holders=self._models.holders_of(belong_to))
        comparison = self._comparer.save_or_compare(context, named)
        if context.role in (Role.GRADIENT, Role.PARAMETER):
            share_scale(comparison.deltas, named)
        for name, tensor in named:
            # An expanded tensor has a stride of 0, and cannot be written to.
            if name in comparison.replacements and is_strided(tensor) and 0 not in tensor.stride():
                tensor.data.copy_(comparison.replacements[name])
                torch.clear_autocast_cache()
        return comparison

    def compare_generators(self, context: PointContext) -> None:
        generators = [each for each in _global_generators() if each.name not in self._comparer.task.unseeded]
        comparison = self._comparer.save_or_compare(context, [(each.name, each.state) for each in generators])
        for generator in generators:
            if generator.name in comparison.replacements:
                generator.set_state(comparison.replacements[generator.name])


class _Generator(NamedTuple):
    name: str
    state: torch.Tensor
    set_state: Callable[[torch.Tensor], object]


def _global_generators() -> Iterator[_Generator]:
    yield _Generator("torch's generator", torch.get_rng_state(), lambda state: torch.set_rng_state(state.clone()))
    if torch.cuda.is_initialized():
        yield _Generator("torch's CUDA generator", torch.cuda.get_rng_state(), torch.cuda.set_rng_state)
        for index in range(torch.cuda.device_count()):
            if index != torch.cuda.current_device() and torch.cuda.max_memory_reserved(index):
                set_state = partial(torch.cuda.set_rng_state, device=index)
                yield _Generator(f"the generator of cuda:{index}", torch.cuda.get_rng_state(index), set_state)
    numpy_state: Any = np.random.get_state()
    if isinstance(numpy_state, tuple):
        algorithm, keys, position, has_spare, spare = numpy_state
        packed = _with_spare([*keys.tolist(), position], spare if has_spare else None)
        yield _Generator("NumPy's generator", packed, partial(_set_numpy_state, algorithm))
    version, numbers, spare = random.getstate()
    yield _Generator("the generator of `random`", _with_spare(numbers, spare), partial(_set_python_state, version))


def _with_spare(numbers: Any, spare: float | None) -> torch.Tensor:
    """Pack a generator's state with its spare normal number. Such numbers are made in pairs, and one is kept."""
    bits = int(np.float64(spare or 0.0).view(np.int64))
    return torch.tensor([*numbers, spare is not None, bits], dtype=torch.int64, device="cpu")


def _spare_in(state: torch.Tensor) -> float | None:
    has_spare, bits = state[-2:].tolist()
    if not has_spare:
        return None
    return float(np.int64(bits).view(np.float64))


def _set_numpy_state(algorithm: str, state: torch.Tensor) -> None:
    spare = _spare_in(state)
    np.random.set_state((algorithm, state[:-3].numpy(), int(state[-3]), int(spare is not None), spare or 0.0))


def _set_python_state(version: int, state: torch.Tensor) -> None:
    random.setstate((version, tuple(state[:-2].tolist()), _spare_in(state)))
