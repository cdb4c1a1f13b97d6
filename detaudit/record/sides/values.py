"""Finds the tensors that go into and come out of a call, and puts others in their place."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from detaudit.record import internals
from detaudit.record.values.host import is_strided
from detaudit.record.watch import plain
from detaudit.tensors import MAX_DEPTH, contents


def is_usual(tensor: Tensor) -> bool:
    return type(tensor) in internals.PLAIN and is_strided(tensor)


def inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any], *, whole: bool = False) -> list[tuple[str, Tensor]]:
    """Return the tensors among a call's arguments, each with its path.

    Only `whole` looks into objects other than tuples, lists and dicts, such as a cache that a module shares with its
    caller.
    """
    given = [*((f"#{number}", value) for number, value in enumerate(args)), *kwargs.items()]
    found = (
        (name + path, tensor)
        for name, value in given
        for path, tensor in (contents(value).tensors if whole else _in_containers(value))
    )
    return [(name, tensor) for name, tensor in found if is_usual(tensor)]


def _in_containers(value: object, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield "", value
    elif isinstance(value, tuple | list | dict) and depth < MAX_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            # A plain tuple's items get round brackets, which `is_replaceable` goes by.
            step = f"({key})" if type(value) is tuple else f"[{key!r}]"
            yield from ((step + path, tensor) for path, tensor in _in_containers(item, depth + 1))


def is_replaceable(name: str) -> bool:
    """Return whether the named input may be replaced.

    One in a list or a dict may not. That must stay the caller's own object, since the module may change it.
    """
    return "[" not in name


def replaced(value: Any, changes: Mapping[int, Tensor]) -> Any:
    return tuple(replaced(item, changes) for item in value) if type(value) is tuple else changes.get(id(value), value)


def outputs(output: object, *, whole: bool) -> list[tuple[str, Tensor]]:
    """Return the tensors in a call's output, each with its path.

    All of a result counts. So `whole` adds tensors of unusual layouts, and numbers and texts in the form of tensors.
    """
    found = contents(output)
    if not whole:
        return [(path, tensor) for path, tensor in found.tensors if is_usual(tensor)]
    beside = plain.prepare(found, found.plain)
    texts = [(path, torch.tensor(text >> 12, device="cpu")) for path, text in beside.texts.items()]
    return [*(pair for pair in found.tensors if not pair[1].is_meta), *beside.numbers, *texts]


def stand_in(tensor: Tensor, value: Tensor | None) -> Tensor:
    """Return a copy that sends its gradient on to the tensor. If `value` is given, the copy holds that instead."""
    copy = tensor.clone()
    if value is not None:
        (copy if copy.is_inference() else copy.data).copy_(value)
    return copy


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
