"""Finds the tensors inside arbitrary values, names them, and replaces them.

`contents` lists what a value holds, and `rebuild` makes a copy with some parts replaced.
"""

import copy
import dataclasses
import enum
import functools
import types
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

MAX_DEPTH = 12
# Torch is dropping TorchScript. Without it this is an empty tuple, of which nothing is an instance.
SCRIPTED: Any = getattr(torch.jit, "ScriptModule", ())
_PLAIN = (bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device, enum.Enum, range, slice)
# `contents` skips these types. They are code, or state that is recorded where it is used.
_IGNORED = (
    type(None), type(...), type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType,
    functools.partial, PurePath, torch.nn.Module, torch.Generator, torch.optim.Optimizer,
)  # fmt: skip
# These ignored types are walked after all when they are part of a value that is being saved.
_STATEFUL = (torch.nn.Module, torch.Generator, torch.optim.Optimizer)
# `rebuild` never looks inside these types.
_LEFT_ALONE = (
    type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, torch.nn.Module, torch.optim.Optimizer,
)  # fmt: skip
_SHORT = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


@dataclass
class Contents:
    """The leaves of a value, each with its path, such as `['logits'][0]`."""

    tensors: list[tuple[str, torch.Tensor]] = field(default_factory=list)
    # These are numbers, strings, NumPy arrays and the like.
    plain: list[tuple[str, object]] = field(default_factory=list)
    # These are the values that could not be looked into, each given as the name of its type.
    opaque: list[tuple[str, str]] = field(default_factory=list)
    # This has each container's type, and those keys of a mapping that no path shows.
    structure: list[tuple[str, str]] = field(default_factory=list)
    # This keeps temporary objects alive during the walk, so that their ids are not reused.
    alive: list[object] = field(default_factory=list)


def contents(value: object, *, saved: bool = False) -> Contents:
    """Return the leaves of a value, walking containers, dataclasses and the attributes of plain objects.

    `saved` says that the value is being written to a file, so the state of modules, optimizers and generators counts
    too.
    """
    found = Contents()
    _walk(value, "", found, set(), 0, saved)
    return found


def _walk(value: object, path: str, found: Contents, parents: set[int], depth: int, saved: bool) -> None:
    if isinstance(value, torch.Tensor):
        found.tensors.append((path, value))
    elif isinstance(value, _PLAIN) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        found.plain.append((path, value))
    elif id(value) in parents or (isinstance(value, _IGNORED) and not (saved and isinstance(value, _STATEFUL))):
        return
    elif depth >= MAX_DEPTH or (children := _readable_children(value, saved)) is None:
        found.opaque.append((path, type(value).__name__))
    else:
        # Objects are visited once, since they may link to each other. Tuples are visited each time, since equal tuples
        # may or may not be one object.
        if not isinstance(value, tuple | frozenset):
            parents.add(id(value))
        found.structure.append((path, type(value).__name__))
        if isinstance(value, Mapping):
            found.structure += ((path, repr(key)) for key in value if _is_unnamed_key(key))
        # A child may have been made just now, and its id must not be reused during the walk.
        found.alive.append(children)
        for suffix, child in children:
            _walk(child, path + suffix, found, parents, depth + 1, saved)


def _readable_children(value: object, saved: bool) -> list[tuple[str, object]] | None:
    """Return the value's children, or None if its own code raises when it is looked into.

    The error must not escape: the program may never look there itself, or may catch it.
    """
    try:
        return _saved_children(value) if saved else _children(value)
    except Exception:
        return None


def _is_unnamed_key(key: object) -> bool:
    """Return whether a key is plain data that a path shows only as a position, such as a float or a tuple."""
    parts = key if isinstance(key, tuple) else (key,)
    return not isinstance(key, str | int) and all(isinstance(part, _PLAIN) for part in parts)


def _saved_children(value: Any) -> list[tuple[str, object]] | None:
    """Return the children of a value as a file would hold them."""
    if isinstance(value, torch.nn.Module):
        return [
            (f".{path}.{name}" if path else f".{name}", item)
            for path, module in value.named_modules()
            for name, item in _own_state(module)
        ]
    if isinstance(value, torch.optim.Optimizer):
        return _children(value.state_dict())
    if isinstance(value, torch.Generator):
        return [("", value.get_state())]
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        return [("", torch.empty(0, dtype=torch.uint8, device=value.device).set_(value.untyped()))]  # type: ignore[no-untyped-call]
    if type(value).__name__ == "ExportedProgram":
        return _children({**value.state_dict, **value.constants})
    if hasattr(type(value), "__array__"):
        # This is an array of objects, or a table.
        array = np.asarray(value)
        return [("", array.tolist() if array.dtype.hasobject else array)]
    # A class with its own `__getstate__` chooses what is pickled of it.
    chooses = getattr(type(value), "__getstate__", None) is not getattr(object, "__getstate__", None)
    if chooses and not isinstance(value, Mapping | list | tuple):
        return [("", value.__getstate__())]
    return _children(value)


def _own_state(module: torch.nn.Module) -> list[tuple[str, object]]:
    """Return a module's parameters, buffers and public attributes, without those of its submodules."""
    state: list[tuple[str, object]] = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    if isinstance(module, SCRIPTED) and hasattr(module, "code_with_constants"):
        # Tracing and freezing turn tensors into constants of the code.
        state += module.code_with_constants[1].const_mapping.items()
    return state + [(name, item) for name, item in vars(module).items() if not name.startswith("_")]


def _children(value: object) -> list[tuple[str, object]] | None:
    """Return each child with its suffix for the path, or None if the value cannot be looked into."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value, strict=False)]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return [
            (f"[{key!r}]" if isinstance(key, str | int) else f"[#{index}]", item)
            for index, (key, item) in enumerate(value.items())
        ]
    if isinstance(value, set | frozenset):
        return [("{}", item) for item in sorted(value, key=repr)] if all(isinstance(i, _PLAIN) for i in value) else None
    names = list(getattr(value, "__dict__", ()))
    for base in type(value).__mro__:
        slots = base.__dict__.get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__"):
                names.append(name)
            elif not name.endswith("__"):
                # Python stores a private slot under a name that includes its class.
                names.append(f"_{base.__name__.lstrip('_')}{name}")
    if not names and not hasattr(value, "__dict__") and not dataclasses.is_dataclass(value):
        return None
    return [(f".{name}", getattr(value, name, None)) for name in names if isinstance(name, str)]


def rebuild(value: Any, change: Callable[[Any], Any], selects: Callable[[Any], bool] = torch.is_tensor) -> Any:
    """Return `value` with `change` applied to each part that `selects` picks.

    A container is copied if it holds a changed part. `value` itself is never modified.
    """
    done: dict[int, tuple[Any, Any]] = {}

    def visit(item: Any, depth: int) -> Any:
        if id(item) not in done:
            # Storing `item` keeps its id from being reused. Storing it before the descent ends cycles.
            done[id(item)] = item, item
            if selects(item):
                done[id(item)] = item, change(item)
            elif depth < MAX_DEPTH and not isinstance(item, _LEFT_ALONE):
                done[id(item)] = item, _with_parts(item, lambda part: visit(part, depth + 1))
        return done[id(item)][1]

    return visit(value, 0)


def _with_parts(value: Any, visit: Callable[[Any], Any]) -> Any:
    """Return a shallow copy with `visit` applied to each direct part, or the value itself if none changed."""
    parts: dict[Any, Any]
    if isinstance(value, list | tuple | dict):
        parts = dict(value if isinstance(value, dict) else enumerate(value))
    else:
        parts = dict(getattr(value, "__dict__", {}))
        for base in type(value).__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                    parts[name] = getattr(value, name)
    changed = {key: new for key, part in parts.items() if (new := visit(part)) is not part}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(list((parts | changed).values()))
    duplicate = copy.copy(value)
    for key, part in changed.items():
        if isinstance(duplicate, list | dict):
            duplicate[key] = part
        else:
            # Unlike `setattr`, this works on frozen dataclasses too.
            object.__setattr__(duplicate, key, part)
    return duplicate


def label(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    """Name a dtype and shape, as in `f32[2,3]`."""
    name = str(dtype).removeprefix("torch.")
    stem = name.rstrip("0123456789")
    return f"{_SHORT.get(stem, stem)}{name[len(stem) :]}[{','.join(map(str, shape))}]"
