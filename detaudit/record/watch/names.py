"""Names each module as `named_modules()` of the outermost model does, and each such model."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from operator import itemgetter
from types import FrameType
from typing import Any

import torch
import torch.fx
from torch.nn import Module, Parameter

from detaudit.record import internals
from detaudit.record.frames import Frames
from detaudit.record.patching import guarded, hook, wrap
from detaudit.record.watch.variables import variable_of


class Names:
    """The names of modules and parameters, keyed by id, since a module may define its own hash and equality."""

    def __init__(self) -> None:
        # Each module has its path, references to itself and to its outermost model, and that model's name.
        self._names: dict[int, tuple[str, weakref.ref[Module], weakref.ref[Module], str]] = {}
        self._models: dict[str, weakref.ref[Module]] = {}
        self._parents: dict[int, list[weakref.ref[Module]]] = {}
        # Each parameter has its name, the module that owns it, and its attribute there.
        self._parameters: dict[int, tuple[str, weakref.ref[Module], str]] = {}
        # The outermost models that have parameters are numbered, to tell their parameters apart.
        self._roots: list[tuple[int, weakref.ref[Module]]] = []
        # Each live DataParallel replica has a reference to itself, its original and its number.
        self._originals: dict[int, tuple[weakref.ref[Module], Module, int]] = {}
        self._replicas = itertools.count(1)
        self._numbers = itertools.count(1)
        self.inputs: dict[int, str] = {}

    def follow_parents(self, undo: ExitStack) -> None:
        """Note the parent of each module as it is built, since a script may call only parts of its model."""
        register = torch.nn.modules.module.register_module_module_registration_hook
        undo.callback(register(guarded(self._registered)).remove)
        wrap(undo, Module, "__setstate__", self._restored)

    def follow_replicas(self, undo: ExitStack) -> None:
        """Note what each of `DataParallel`'s copies is a copy of. It makes new ones for every call."""
        for kind in ("nn.Module", "jit.RecursiveScriptModule", "fx.GraphModule"):
            hook(undo, "torch", f"{kind}._replicate_for_data_parallel", self._replicated)

    def _replicated(self, original: Callable[..., Module], module: Module, /) -> Module:
        replica, originals = original(module), self._originals
        key = id(replica)
        reference = weakref.ref(replica, lambda _: originals.pop(key, None))
        originals[key] = reference, self.original_of(module), next(self._replicas)
        return replica

    def replica_number(self, module: Module) -> int:
        """Return the replica's number, in the order in which they were made, or 0 if the module is no replica."""
        known = self._originals.get(id(module))
        return known[2] if known else 0

    def original_of(self, module: Module) -> Module:
        """Return the module whose name this one goes by: itself, unless it is a replica."""
        known = self._originals.get(id(module))
        return known[1] if known else module

    def know(self, parent: Module) -> None:
        """Note the children of a module that was built unwatched."""
        for name, child in parent.named_children():
            self._registered(parent, name, child)

    def _restored(self, original: Callable[..., None], module: Module, state: object, /) -> None:
        # The module is a copy, or a model that was pickled whole.
        original(module, state)
        self.know(module)

    def _registered(self, parent: Module, name: str, child: Module | None) -> None:
        if child is not None and not torch.compiler.is_dynamo_compiling():
            alive = [known for known in self._parents.get(id(child), ()) if known() is not None]
            self._parents[id(child)] = [*alive, weakref.ref(parent)]

    @property
    def any_built(self) -> bool:
        return bool(self._parents)

    def of(self, module: Module) -> str | None:
        known = self._names.get(id(module))
        return known[0] if known and known[1]() is module else None

    def model_of(self, module: Module) -> str:
        """Return the name of the outermost model around a module that already has a name."""
        return self._names[id(module)][3]

    def root_of(self, module: Module) -> Module:
        known = self._names.get(id(module))
        root = known[2]() if known and known[1]() is module else None
        return module if root is None else root

    def by_leaf(self, pairs: Sequence[tuple[Any, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
        """Name each (leaf, value) pair's value after its leaf, and sort by name. Their order is no result."""
        names = [self._of_leaf(leaf) for leaf, _ in pairs]
        if any(name is None and isinstance(leaf, Parameter) for name, (leaf, _) in zip(names, pairs, strict=True)):
            self._name_parameters()
            names = [self._of_leaf(leaf) for leaf, _ in pairs]
        named = [(name or f"#{index}", pairs[index][1]) for index, name in enumerate(names)]
        return sorted(named, key=itemgetter(0))

    def _of_leaf(self, leaf: object) -> str | None:
        if known := self._parameters.get(id(leaf)):
            name, owner, attribute = known
            # The parameter is looked up again, since its id may have been reused.
            if (module := owner()) is not None and internals.parameter(module, attribute) is leaf:
                return name
        return self.inputs.get(id(leaf))

    def _name_parameters(self) -> None:
        self._parameters.clear()
        for number, reference in reversed(self._roots):
            root = reference()
            for path, module in () if root is None else reversed(list(root.named_modules())):
                for attribute, parameter in module.named_parameters(recurse=False):
                    name = f"{path}.{attribute}".lstrip(".") + (f" of model {number}" if number > 1 else "")
                    self._parameters[id(parameter)] = name, weakref.ref(module), attribute

    def adopt(self, root: Module, variable: str | None = None) -> None:
        """Name `root` as an outermost model, and every module in it."""
        stem = variable or type(root).__name__
        models = (stem if number == 1 else f"{stem} {number}" for number in itertools.count(1))
        model = next(
            m for m in models if m not in self._models or (known := self._models[m]()) is None or known is root
        )
        self._models[model] = weakref.ref(root)
        if next(root.parameters(), None) is not None and all(other() is not root for _, other in self._roots):
            self._roots = [pair for pair in self._roots if pair[1]() is not None]
            self._roots.append((next(self._numbers), weakref.ref(root)))
        for name, module in root.named_modules():
            self._names[id(module)] = name, weakref.ref(module), weakref.ref(root), model

    def discover(self, module: Module, frame: FrameType, frames: Frames) -> None:
        """Name the outermost module that holds this one, after the user's variable for it."""
        seen = set()
        while id(module) not in seen:
            seen.add(id(module))
            parents = (known() for known in self._parents.get(id(module), ()))
            holds = (p for p in parents if p is not None and any(child is module for child in p.children()))
            module = next(holds, module)
        self.adopt(module, variable_of(module, frame, frames))
