"""Stands in for the hash of memory that ops use, but whose bytes may differ between runs without harm."""

import weakref
from typing import Any

import torch

from detaudit.ops.scratch import STATE_INPUTS, STATE_MAKERS
from detaudit.record.internals import storage_id
from detaudit.record.signatures import Signature, tensors_in
from detaudit.record.values.fingerprints import digest
from detaudit.trace.events import IS_PARTIAL, Value, unread_value


class OpaqueMemory:
    """Gives a library's random state a value made from its seed and the draws since. Workspaces are not compared."""

    def __init__(self) -> None:
        # This has the number that stands for each random state, by storage.
        self._random_states: dict[int, int] = {}
        self._scratch: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def returned(self, op: Signature, result: Any) -> None:
        """Remember the scratch memory among an op's returns, which a Function may save for its backward pass."""
        if isinstance(result, list | tuple):
            scratch = tensors_in(value for index, value in enumerate(result) if index in op.scratch)
            self._scratch.update((id(tensor), tensor) for tensor in scratch)

    def is_scratch(self, value: object) -> bool:
        return id(value) in self._scratch

    def read(self, op: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Value]:
        """Return the value of the state that this call draws from, if the run has made it, and advance that state."""
        if op.name not in STATE_INPUTS or not op.may_draw(args, kwargs):
            return []
        state = op.argument(STATE_INPUTS[op.name], args, kwargs)
        if state is None:
            return []
        storage = storage_id(state)
        if storage not in self._random_states:
            return []
        before = self._random_states[storage]
        self._random_states[storage] = digest(before)
        return [(before, storage, 0, 0)]

    def written(
        self, op: Signature, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, constants: int
    ) -> list[Value]:
        """Return the values that go before the call's other outputs: that of a new random state, or its workspaces'."""
        if op.name in STATE_MAKERS:
            storage = storage_id(result)
            self._random_states[storage] = constants
            return [(constants, storage, 0, 0)]
        workspaces = tensors_in(op.argument(name, args, kwargs) for name in op.workspaces)
        # Outputs are paired by position, and the trace format gives workspaces the first positions of these ops. Their
        # write counts as partial, so that a difference in a random state is still traced to its origin after this use.
        return [unread_value(storage_id(tensor)) + IS_PARTIAL for tensor in workspaces]
