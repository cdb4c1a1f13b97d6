"""Keeps the scratch tensors among a graph's inputs and outputs from being compared.

Scratch tensors are the workspaces that `ops/scratch.py` lists. They may differ between runs without harm.
`called_ops.py` finds their positions.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from detaudit.record.internals import storage_id
from detaudit.record.signatures import tensors_in
from detaudit.trace.events import Value, unread_value


def without_scratch(values: Sequence[Any], scratch: Collection[int]) -> list[torch.Tensor]:
    """Return the tensors among a graph's inputs or outputs, except those at the `scratch` positions."""
    return tensors_in(value for position, value in enumerate(values) if position not in scratch)


def scratch_values(values: Sequence[Any], scratch: Collection[int]) -> dict[int, Value]:
    """Return a value with no fingerprint for each scratch tensor, by its slot among the tensors."""
    if not scratch:
        return {}
    found = {}
    slot = 0
    for position, value in enumerate(values):
        for tensor in tensors_in([value]):
            if position in scratch:
                found[slot] = unread_value(storage_id(tensor))
            slot += 1
    return found


def with_scratch_values(values: list[Any], scratch: dict[int, Value]) -> list[Any]:
    """Put the values of scratch tensors in their slots, so that every tensor's slot is its position in the call.

    Traces are paired slot by slot. The slots must therefore not depend on which tensors are known to be scratch, since
    a stored recording may have been made with a shorter list of them.
    """
    merged = list(values)
    for slot, value in scratch.items():
        merged.insert(slot, value)
    return merged
