"""Finds the tensors inside arbitrary values, names them, and replaces them.

`contents` lists what a value holds, and `rebuild` makes a copy with some parts replaced. The recorder calls
`contents` for every module call, so its walk makes as few calls as it can.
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

# Neither walk looks into a value that lies inside this many others.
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
# A path shows a mapping's key if it has one of these types, and otherwise only the key's position.
_SHOWN_KEYS = (str, int)
# `rebuild` never looks inside these types.
_LEFT_ALONE = (
    type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, torch.nn.Module, torch.optim.Optimizer,
)  # fmt: skip
_DTYPE_ABBREVIATIONS = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}

# These are the values directly inside another, each with the text that it adds to the path.
_Children = list[tuple[str, object]]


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


def _walk(value: object, path: str, found: Contents, visited: set[int], depth: int, saved: bool) -> None:
    """Add the leaves of `value` to `found`. `visited` has the ids of the objects that were already looked into."""
    if isinstance(value, torch.Tensor):
        found.tensors.append((path, value))
        return
    if isinstance(value, _PLAIN) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        found.plain.append((path, value))
        return
    if id(value) in visited:
        return
    is_saved_state = saved and isinstance(value, _STATEFUL)
    if isinstance(value, _IGNORED) and not is_saved_state:
        return

    children = None
    if depth < MAX_DEPTH:
        try:
            children = _saved_children(value) if saved else _children(value)
        except Exception:
            # The value's own code raised. The error must not escape: the program may never look there, or may catch it.
            children = None
    if children is None:
        found.opaque.append((path, type(value).__name__))
        return

    # Objects are visited once, since they may link to each other. Tuples are visited each time, since equal tuples may
    # or may not be one object.
    if not isinstance(value, tuple | frozenset):
        visited.add(id(value))
    found.structure.append((path, type(value).__name__))
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, _SHOWN_KEYS) and _is_plain_key(key):
                found.structure.append((path, repr(key)))
    # A child may have been made just now, and its id must not be reused during the walk.
    found.alive.append(children)
    for suffix, child in children:
        _walk(child, path + suffix, found, visited, depth + 1, saved)


def _is_plain_key(key: object) -> bool:
    """Return whether a mapping's key is plain data, or a tuple of plain data."""
    if isinstance(key, tuple):
        return all(isinstance(part, _PLAIN) for part in key)
    return isinstance(key, _PLAIN)


def _children(value: object) -> _Children | None:
    """Return the children of a value, or None if it cannot be looked into."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value, strict=False)]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        children: _Children = []
        for index, (key, item) in enumerate(value.items()):
            suffix = f"[{key!r}]" if isinstance(key, _SHOWN_KEYS) else f"[#{index}]"
            children.append((suffix, item))
        return children
    if isinstance(value, set | frozenset):
        # Only plain members can be put in an order that is the same in every run.
        if not all(isinstance(item, _PLAIN) for item in value):
            return None
        return [("{}", item) for item in sorted(value, key=repr)]
    return _attributes(value)


def _attributes(value: object) -> _Children | None:
    """Return what an object has in its `__dict__` and its slots, or None if it keeps its state elsewhere."""
    names = list(getattr(value, "__dict__", ()))
    for base in type(value).__mro__:
        slots = base.__dict__.get("__slots__", ())
        if isinstance(slots, str):
            slots = [slots]
        for name in slots:
            if not name.startswith("__"):
                names.append(name)
            elif not name.endswith("__"):
                # Python stores a private slot under a name that includes its class.
                names.append(f"_{base.__name__.lstrip('_')}{name}")
    if names:
        return [(f".{name}", getattr(value, name, None)) for name in names if isinstance(name, str)]
    is_merely_empty = hasattr(value, "__dict__") or dataclasses.is_dataclass(value)
    return [] if is_merely_empty else None


def _saved_children(value: Any) -> _Children | None:
    """Return the children of a value as a file would hold them."""
    if isinstance(value, torch.nn.Module):
        return _module_state(value)
    if isinstance(value, torch.optim.Optimizer):
        return _children(value.state_dict())
    if isinstance(value, torch.Generator):
        return [("", value.get_state())]
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        as_bytes = torch.empty(0, dtype=torch.uint8, device=value.device)
        as_bytes.set_(value.untyped())  # type: ignore[no-untyped-call]
        return [("", as_bytes)]
    if type(value).__name__ == "ExportedProgram":
        return _children({**value.state_dict, **value.constants})
    if hasattr(type(value), "__array__"):
        # This is an array of objects, or a table.
        array = np.asarray(value)
        child = array.tolist() if array.dtype.hasobject else array
        return [("", child)]
    # A class with its own `__getstate__` chooses what is pickled of it. `object` has one from Python 3.11 on.
    has_own_getstate = getattr(type(value), "__getstate__", None) is not getattr(object, "__getstate__", None)
    if has_own_getstate and not isinstance(value, Mapping | list | tuple):
        return [("", value.__getstate__())]
    return _children(value)


def _module_state(root: torch.nn.Module) -> _Children:
    """Return the state of a module and of all its submodules."""
    children: _Children = []
    for path, module in root.named_modules():
        prefix = f".{path}" if path else ""
        children += [(f"{prefix}.{name}", item) for name, item in _own_state(module)]
    return children


def _own_state(module: torch.nn.Module) -> list[tuple[str, object]]:
    """Return a module's parameters, buffers and public attributes, without those of its submodules."""
    state: list[tuple[str, object]] = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    if isinstance(module, SCRIPTED) and hasattr(module, "code_with_constants"):
        # Tracing and freezing turn tensors into constants of the code.
        _, constants = module.code_with_constants
        state += constants.const_mapping.items()
    state += [(name, item) for name, item in vars(module).items() if not name.startswith("_")]
    return state


def rebuild(value: Any, change: Callable[[Any], Any], selects: Callable[[Any], bool] = torch.is_tensor) -> Any:
    """Return `value` with `change` applied to each part that `selects` picks.

    A container is copied if it holds a changed part. `value` itself is never modified.
    """
    # This maps the id of each item to the item and its replacement. Holding the item keeps its id from being reused.
    visited: dict[int, tuple[Any, Any]] = {}

    def visit(item: Any, depth: int) -> Any:
        identity = id(item)
        if identity in visited:
            _, replacement = visited[identity]
            return replacement
        # Until its replacement is known an item stands for itself, which ends cycles.
        visited[identity] = (item, item)
        if selects(item):
            replacement = change(item)
        elif depth < MAX_DEPTH and not isinstance(item, _LEFT_ALONE):
            replacement = _with_visited_parts(item, visit, depth + 1)
        else:
            return item
        visited[identity] = (item, replacement)
        return replacement

    return visit(value, 0)


def _with_visited_parts(value: Any, visit: Callable[[Any, int], Any], depth: int) -> Any:
    """Return a shallow copy with `visit` applied to each direct part, or the value itself if none changed."""
    parts = _parts_by_key(value)
    changed = {}
    for key, part in parts.items():
        replacement = visit(part, depth)
        if replacement is not part:
            changed[key] = replacement
    if not changed:
        return value
    if isinstance(value, tuple):
        # A named tuple is built from a list by `_make`, and any other tuple by its class.
        make = getattr(type(value), "_make", type(value))
        parts.update(changed)
        return make(list(parts.values()))
    duplicate = copy.copy(value)
    for key, part in changed.items():
        if isinstance(duplicate, list | dict):
            duplicate[key] = part
        else:
            # Unlike `setattr`, this works on frozen dataclasses too.
            object.__setattr__(duplicate, key, part)
    return duplicate


def _parts_by_key(value: Any) -> dict[Any, Any]:
    """Return a new dict of a value's direct parts, each under its key, its index or its attribute's name."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    parts = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                parts[name] = getattr(value, name)
    return parts


def dtype_and_shape(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    """Name a dtype and shape, as in `f32[2,3]`."""
    name = str(dtype).removeprefix("torch.")
    kind = name.rstrip("0123456789")
    bits = name[len(kind) :]
    sizes = ",".join(map(str, shape))
    return f"{_DTYPE_ABBREVIATIONS.get(kind, kind)}{bits}[{sizes}]"
