"""Saves the state of live objects, and puts it back in place. `deepcopy` fails on many models, so it is not used."""

import contextlib
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from detaudit.record.frames import Frames

MAX_OBJECTS = 1_000_000
_STATEFUL = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Snapshot:
    """The state of all that is reachable from `roots`, and of the global generators.

    It covers tensors, generators, containers, modules, optimizers and instances of the user's own classes.
    """

    def __init__(self, *roots: object, parameters: bool = True) -> None:
        self._parameters = parameters
        self._undo: list[Callable[[], object]] = []
        self._frames = Frames()
        waiting = deque(roots)
        seen: dict[int, object] = {}
        while waiting and len(seen) < MAX_OBJECTS:
            if id(value := waiting.popleft()) not in seen:
                seen[id(value)] = value
                waiting += self._save(value)
        self.modules = [value for value in seen.values() if isinstance(value, torch.nn.Module)]
        self._undo += [
            functools.partial(torch.set_rng_state, torch.get_rng_state()),
            functools.partial(np.random.set_state, np.random.get_state()),
            functools.partial(random.setstate, random.getstate()),
        ]
        for device in _devices(seen.values()):
            module = torch.get_device_module(device)
            self._undo.append(functools.partial(module.set_rng_state, module.get_rng_state(device), device))

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _save(self, value: Any) -> list[object]:
        """Note how to restore `value`, and return what it refers to."""
        if isinstance(value, torch.nn.Parameter) and not self._parameters:
            return []
        if isinstance(value, torch.Tensor):
            self._undo.append(_tensor_restorer(value))
            return [value.grad] if value.is_leaf else []
        if isinstance(value, _GENERATORS):
            self._undo.append(_generator_restorer(value))
        elif isinstance(value, dict | list | set | deque):
            items = dict(value) if isinstance(value, dict) else list(value)
            refill = getattr(value, "update", None) or value.extend  # type: ignore[union-attr]
            self._undo += (
                [value.clear, functools.partial(refill, items)]
                if type(value).__module__ in ("builtins", "collections")
                else []
            )
            return list(items.values() if isinstance(items, dict) else items)
        elif isinstance(value, torch.utils.data.DataLoader):
            return [value.generator, getattr(value.sampler, "generator", None)]
        elif isinstance(value, tuple):
            return list(value)
        elif isinstance(value, types.FunctionType | types.MethodType | functools.partial):
            return list(self._used_by(value))
        elif isinstance(value, _STATEFUL) or self._is_users(value):
            # The class is restored too, since a lazy module changes its own.
            self._undo.append(functools.partial(object.__setattr__, value, "__class__", type(value)))
            return [vars(value)]
        return []

    def _used_by(self, function: Any) -> Iterator[object]:
        """Yield the models, optimizers, tensors and generators that a function refers to."""
        if isinstance(function, functools.partial):
            yield from (function.func, function.args, function.keywords)
        elif isinstance(function, types.MethodType):
            yield from (function.__self__, function.__func__)
        elif self._frames.is_user(function.__code__.co_filename):
            named = [function.__globals__.get(name) for name in _names_in(function.__code__)]
            for cell in function.__closure__ or ():
                # The variable may not have been assigned yet.
                with contextlib.suppress(ValueError):
                    named.append(cell.cell_contents)
            kinds = (*_STATEFUL, *_GENERATORS, torch.Tensor, torch.utils.data.DataLoader, types.FunctionType)
            yield from (value for value in named if isinstance(value, kinds))

    def _is_users(self, value: object) -> bool:
        if isinstance(value, type | types.ModuleType) or not hasattr(value, "__dict__"):
            return False
        module = type(value).__module__
        file = getattr(sys.modules.get(module), "__file__", None)
        return module == "__main__" or (file is not None and self._frames.is_user(file))


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the global names that the code may use, also in its lambdas, comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _devices(values: Iterable[object]) -> set[torch.device]:
    """Return the devices whose generators a run may draw from. It can make tensors on one that holds none yet."""
    kinds = {value.device.type for value in values if isinstance(value, torch.Tensor)} - {"cpu", "meta"}
    if torch.cuda.is_available():
        kinds.add("cuda")
    counts = {kind: torch.get_device_module(kind).device_count() for kind in kinds}
    return {torch.device(kind, index) for kind, count in counts.items() for index in range(count)}


def _tensor_restorer(tensor: torch.Tensor) -> Callable[[], None]:
    kind, requires_grad, gradient = type(tensor), tensor.requires_grad, tensor.grad if tensor.is_leaf else None
    lazy = torch.nn.parameter.is_lazy(tensor)
    data = torch.empty(0, dtype=tensor.dtype, device=tensor.device) if lazy else tensor.data
    values = None if lazy or 0 in (data.stride() if data.layout is torch.strided else ()) else data.clone()

    def restore() -> None:
        with torch.inference_mode(data.is_inference()):
            if values is not None:
                data.copy_(values)
            if tensor.is_leaf:
                tensor.grad = None
                tensor.data = data
                tensor.__class__ = kind
                tensor.requires_grad = requires_grad
                tensor.grad = gradient

    return restore


def _generator_restorer(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return lambda: None
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())
