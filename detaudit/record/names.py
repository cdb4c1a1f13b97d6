"""Names each module as `named_modules()` of the outermost model does."""

import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch.nn import Module

from detaudit.record.patching import wrap


class Names:
    """Keyed by id, since a module may define its own hash and equality."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[str, weakref.ref[Module], weakref.ref[Module]]] = {}
        self._parents: dict[int, list[weakref.ref[Module]]] = {}
        self._parameters: dict[int, str] = {}
        self._roots: list[weakref.ref[Module]] = []

    def follow_parents(self, undo: ExitStack) -> None:
        """A script may call only parts of its model, as `generate` does."""
        undo.callback(torch.nn.modules.module.register_module_module_registration_hook(self._registered).remove)
        wrap(undo, Module, "__setstate__", self._restored)

    def know(self, parent: Module) -> None:
        """For a module that was built unwatched."""
        for name, child in parent.named_children():
            self._registered(parent, name, child)

    def _restored(self, original: Callable[..., None], module: Module, state: object, /) -> None:
        original(module, state)  # a copy, or a model that was pickled whole
        self.know(module)

    def _registered(self, parent: Module, name: str, child: Module | None) -> None:
        if child is not None and not torch.compiler.is_dynamo_compiling():
            alive = [known for known in self._parents.get(id(child), ()) if known() is not None]
            self._parents[id(child)] = [*alive, weakref.ref(parent)]

    def of(self, module: Module) -> str | None:
        known = self._names.get(id(module))
        return known[0] if known and known[1]() is module else None

    def root_of(self, module: Module) -> Module:
        known = self._names.get(id(module))
        root = known[2]() if known and known[1]() is module else None
        return module if root is None else root

    def of_parameter(self, tensor: torch.Tensor) -> str | None:
        """Models that have the same name for a parameter are told apart by number."""
        if type(tensor) is torch.Tensor:
            return None
        if id(tensor) not in self._parameters:
            self._parameters[id(tensor)] = ""
            taken: Counter[str] = Counter()
            for root in self._roots:
                model = root()
                for name, parameter in () if model is None else model.named_parameters():
                    taken[name] += 1
                    self._parameters[id(parameter)] = name if taken[name] == 1 else f"{name} ({taken[name]})"
        return self._parameters[id(tensor)] or None

    def adopt(self, root: Module) -> None:
        self._roots = [*(known for known in self._roots if known() is not None), weakref.ref(root)]
        for name, module in root.named_modules():
            self._names[id(module)] = name, weakref.ref(module), weakref.ref(root)

    def discover(self, module: Module) -> None:
        seen = set()
        while id(module) not in seen:
            seen.add(id(module))
            parents = (known() for known in self._parents.get(id(module), ()))
            holds = (p for p in parents if p is not None and any(child is module for child in p.children()))
            module = next(holds, module)
        self.adopt(module)
