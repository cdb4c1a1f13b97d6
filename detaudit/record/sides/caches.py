"""Finds the outputs of a model that are a cache: a container that its layers were handed empty, and have filled."""

from collections.abc import Iterable

from torch import Tensor

from detaudit.record.watch.results import Named
from detaudit.tensors import contents


class Caches:
    def __init__(self) -> None:
        # Holding each object keeps its id from going to another.
        self._given: dict[int, object] = {}
        self._empty: list[object] = []

    def layer_is_given(self, arguments: Iterable[object]) -> None:
        for argument in arguments:
            if not isinstance(argument, Tensor) and id(argument) not in self._given:
                self._given[id(argument)] = argument
                if not contents(argument).tensors:
                    self._empty.append(argument)

    def among(self, outputs: Named) -> set[str]:
        """Return the names of the outputs that are in a cache. Call this once the model has returned.

        If the model returns nothing else but single numbers, the container is its answer, and is no cache.
        """
        filled = {id(tensor) for _, tensor in contents(self._empty).tensors}
        self._given = {}
        self._empty = []
        names = {name for name, tensor in outputs if id(tensor) in filled}
        has_more = any(name not in names and tensor.dim() for name, tensor in outputs)
        return names if has_more else set()
