"""Finds the tensors that go into and come out of a call, and puts others in their place."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from detaudit.record import internals
from detaudit.record.values.host import is_strided
from detaudit.record.watch import plain
from detaudit.tensors import MAX_DEPTH, contents, rebuild


def is_usual(tensor: Tensor) -> bool:
    """Return whether this is a dense tensor of no special class, for which a stand-in can be made."""
    return type(tensor) in internals.PLAIN and is_strided(tensor)


def inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any], *, whole: bool = False) -> list[tuple[str, Tensor]]:
    """Return the tensors among a call's arguments, each with its path.

    Only `whole` looks into objects other than tuples, lists and dicts, such as a cache that a module shares with its
    caller.
    """
    positional = [(f"#{number}", value) for number, value in enumerate(args)]
    found = []
    for name, value in (*positional, *kwargs.items()):
        tensors = contents(value).tensors if whole else _in_containers(value)
        found += [(name + path, tensor) for path, tensor in tensors if is_usual(tensor)]
    return found


def _in_containers(value: object, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield "", value
    elif isinstance(value, tuple | list | dict) and depth < MAX_DEPTH:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            # A plain tuple's items get round brackets, which `is_replaceable` goes by.
            index = f"({key})" if type(value) is tuple else f"[{key!r}]"
            for path, tensor in _in_containers(item, depth + 1):
                yield index + path, tensor


def is_replaceable(name: str) -> bool:
    """Return whether the named input may be replaced.

    One in a list or a dict may not. That must stay the caller's own object, since the module may change it.
    """
    return "[" not in name


def replaced_in_tuples(value: Any, stand_ins: Mapping[int, Tensor]) -> Any:
    """Return `value` with stand-ins, which are given by the ids of their tensors. Only plain tuples are rebuilt."""
    if type(value) is tuple:
        return tuple(replaced_in_tuples(item, stand_ins) for item in value)
    return stand_ins.get(id(value), value)


def replaced_everywhere(value: Any, stand_ins: Mapping[int, Tensor]) -> Any:
    """Do what `replaced_in_tuples` does, but rebuild any object that holds one of the tensors."""
    return rebuild(value, lambda tensor: stand_ins[id(tensor)], lambda tensor: id(tensor) in stand_ins)


def outputs(output: object, *, whole: bool) -> list[tuple[str, Tensor]]:
    """Return the tensors in a call's output, each with its path.

    All of a result counts. So `whole` adds tensors of unusual layouts, and numbers and texts in the form of tensors.
    """
    found = contents(output)
    if not whole:
        return [(path, tensor) for path, tensor in found.tensors if is_usual(tensor)]
    beside = plain.prepare(found, found.plain)
    # The hash of a text is shortened, so that it is exact in float64.
    texts = [(path, torch.tensor(text >> 12, device="cpu")) for path, text in beside.texts.items()]
    tensors = [(path, tensor) for path, tensor in found.tensors if not tensor.is_meta]
    return [*tensors, *beside.numbers, *texts]


def stand_in(tensor: Tensor, value: Tensor | None) -> Tensor:
    """Return a copy that sends its gradient on to the tensor. If `value` is given, the copy holds that instead."""
    copy = tensor.clone()
    if value is not None:
        untracked = copy if copy.is_inference() else copy.data
        untracked.copy_(value)
    return copy


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
