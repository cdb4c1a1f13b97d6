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
# Of the variables that a function refers to, only those of these types are saved.
_SAVED_VARIABLES = (*_STATEFUL, *_GENERATORS, torch.Tensor, torch.utils.data.DataLoader, types.FunctionType)


class Snapshot:
    """The state of all that is reachable from `roots`, and of the global generators.

    It covers tensors, generators, containers, modules, optimizers and instances of the user's own classes.
    """

    def __init__(self, *roots: object, parameters: bool = True) -> None:
        self._saves_parameters = parameters
        self._restorers: list[Callable[[], object]] = []
        self._frames = Frames()
        saved = self._save_reachable(roots)
        self.modules = [value for value in saved if isinstance(value, torch.nn.Module)]
        self._save_global_generators(_devices(saved))

    def restore(self) -> None:
        for restorer in self._restorers:
            restorer()

    def _save_reachable(self, roots: Iterable[object]) -> list[object]:
        """Save each object that can be reached from the roots, the nearest first, and return them."""
        waiting = deque(roots)
        seen: dict[int, object] = {}
        while waiting and len(seen) < MAX_OBJECTS:
            value = waiting.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                waiting += self._save(value)
        return list(seen.values())

    def _save_global_generators(self, devices: Iterable[torch.device]) -> None:
        self._restorers += [
            functools.partial(torch.set_rng_state, torch.get_rng_state()),
            functools.partial(np.random.set_state, np.random.get_state()),
            functools.partial(random.setstate, random.getstate()),
        ]
        for device in devices:
            module = torch.get_device_module(device)
            self._restorers.append(functools.partial(module.set_rng_state, module.get_rng_state(device), device))

    def _save(self, value: Any) -> list[object]:
        """Note how to restore `value`, and return what it refers to."""
        if isinstance(value, torch.nn.Parameter) and not self._saves_parameters:
            return []
        if isinstance(value, torch.Tensor):
            self._restorers.append(_tensor_restorer(value))
            return [value.grad] if value.is_leaf else []
        if isinstance(value, _GENERATORS):
            self._restorers.append(_generator_restorer(value))
            return []
        if isinstance(value, dict):
            entries = dict(value)
            self._save_container(value, value.update, entries)
            return list(entries.values())
        if isinstance(value, list | set | deque):
            items = list(value)
            refill = value.update if isinstance(value, set) else value.extend
            self._save_container(value, refill, items)
            return items
        if isinstance(value, torch.utils.data.DataLoader):
            return [value.generator, getattr(value.sampler, "generator", None)]
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, types.FunctionType | types.MethodType | functools.partial):
            return list(self._used_by(value))
        if isinstance(value, _STATEFUL) or self._is_of_users_class(value):
            # The class is restored too, since a lazy module changes its own.
            self._restorers.append(functools.partial(object.__setattr__, value, "__class__", type(value)))
            return [vars(value)]
        return []

    def _save_container(self, container: Any, refill: Callable[[Any], None], content: object) -> None:
        """Note how to give a container its content back. A subclass may refuse that, so only Python's own are saved."""
        if type(container).__module__ in ("builtins", "collections"):
            self._restorers.append(container.clear)
            self._restorers.append(functools.partial(refill, content))

    def _used_by(self, function: Any) -> Iterator[object]:
        """Yield the models, optimizers, tensors and generators that a function refers to."""
        if isinstance(function, functools.partial):
            yield from (function.func, function.args, function.keywords)
        elif isinstance(function, types.MethodType):
            yield from (function.__self__, function.__func__)
        elif self._frames.is_user(function.__code__.co_filename):
            variables = [function.__globals__.get(name) for name in _names_in(function.__code__)]
            for cell in function.__closure__ or ():
                # The variable may not have been assigned yet.
                with contextlib.suppress(ValueError):
                    variables.append(cell.cell_contents)
            yield from (value for value in variables if isinstance(value, _SAVED_VARIABLES))

    def _is_of_users_class(self, value: object) -> bool:
        if isinstance(value, type | types.ModuleType) or not hasattr(value, "__dict__"):
            return False
        module = type(value).__module__
        if module == "__main__":
            return True
        file = getattr(sys.modules.get(module), "__file__", None)
        return file is not None and self._frames.is_user(file)


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the global names that the code may use, also in its lambdas, comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _devices(values: Iterable[object]) -> set[torch.device]:
    """Return the devices whose generators a run may draw from. It can make tensors on one that holds none yet."""
    device_types = {value.device.type for value in values if isinstance(value, torch.Tensor)} - {"cpu", "meta"}
    if torch.cuda.is_available():
        device_types.add("cuda")
    devices = set()
    for device_type in device_types:
        for index in range(torch.get_device_module(device_type).device_count()):
            devices.add(torch.device(device_type, index))
    return devices


def _tensor_restorer(tensor: torch.Tensor) -> Callable[[], None]:
    tensor_class = type(tensor)
    requires_grad = tensor.requires_grad
    gradient = tensor.grad if tensor.is_leaf else None
    if torch.nn.parameter.is_lazy(tensor):
        data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        values = None
    else:
        data = tensor.data
        values = None if _is_expanded(data) else data.clone()

    def restore() -> None:
        with torch.inference_mode(data.is_inference()):
            if values is not None:
                data.copy_(values)
            if tensor.is_leaf:
                tensor.grad = None
                tensor.data = data
                tensor.__class__ = tensor_class
                tensor.requires_grad = requires_grad
                tensor.grad = gradient

    return restore


def _is_expanded(tensor: torch.Tensor) -> bool:
    """Return whether several elements of the tensor share their memory. Torch refuses to copy into such a tensor."""
    return tensor.layout is torch.strided and 0 in tensor.stride()


def _generator_restorer(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return lambda: None
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())
