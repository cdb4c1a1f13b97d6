"""Names modules and parameters as their outermost model does, and that model after the user's variable for it."""

import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from operator import is_, itemgetter
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.fx
from torch.nn import Module, Parameter

from detaudit.record import internals
from detaudit.record.frames import Frames
from detaudit.record.patching import guarded, hook, wrap

# A larger container is taken to hold data, and is not searched for a model.
MAX_ITEMS = 64
_NAME = itemgetter(0)


class _ModuleName(NamedTuple):
    path: str
    module: weakref.ref[Module]
    # The root is the outermost model around the module.
    root: weakref.ref[Module]
    root_name: str


class _ParameterName(NamedTuple):
    name: str
    owner: weakref.ref[Module]
    attribute: str


class _Replica(NamedTuple):
    """One of the copies that `DataParallel` makes of a module."""

    # This reference is kept for its callback, which removes the entry when the replica dies.
    reference: weakref.ref[Module]
    original: Module
    number: int


class Names:
    """The names of modules and parameters, keyed by id, since a module may define its own hash and equality."""

    def __init__(self) -> None:
        self._modules: dict[int, _ModuleName] = {}
        self._parameters: dict[int, _ParameterName] = {}
        self._parents: dict[int, list[weakref.ref[Module]]] = {}
        self._roots_by_name: dict[str, weakref.ref[Module]] = {}
        # The outermost models that have parameters are numbered, to tell their parameters apart.
        self._numbered_roots: list[tuple[int, weakref.ref[Module]]] = []
        self._root_numbers = itertools.count(1)
        self._replicas: dict[int, _Replica] = {}
        self._replica_numbers = itertools.count(1)
        # These are the names of the model's input tensors, which may get gradients too.
        self.inputs: dict[int, str] = {}

    def follow_parents(self, undo: ExitStack) -> None:
        """Note the parent of each module as it is built, since a script may call only parts of its model."""
        register = torch.nn.modules.module.register_module_module_registration_hook
        undo.callback(register(guarded(self._note_parent)).remove)
        wrap(undo, Module, "__setstate__", self._set_state)

    def follow_replicas(self, undo: ExitStack) -> None:
        """Note what each of `DataParallel`'s copies is a copy of. It makes new ones for every call."""
        for kind in ("nn.Module", "jit.RecursiveScriptModule", "fx.GraphModule"):
            hook(undo, "torch", f"{kind}._replicate_for_data_parallel", self._replicate)

    def _replicate(self, original: Callable[..., Module], module: Module, /) -> Module:
        replica = original(module)
        replicas = self._replicas
        key = id(replica)
        reference = weakref.ref(replica, lambda _: replicas.pop(key, None))
        replicas[key] = _Replica(reference, self.original_of(module), next(self._replica_numbers))
        return replica

    def replica_number(self, module: Module) -> int:
        """Return the replica's number, in the order in which they were made, or 0 if the module is no replica."""
        if replica := self._replicas.get(id(module)):
            return replica.number
        return 0

    def original_of(self, module: Module) -> Module:
        """Return the module whose name this one goes by: itself, unless it is a replica."""
        if replica := self._replicas.get(id(module)):
            return replica.original
        return module

    def note_children(self, parent: Module) -> None:
        """Note the children of a module that was built unwatched."""
        for name, child in parent.named_children():
            self._note_parent(parent, name, child)

    def _set_state(self, original: Callable[..., None], module: Module, state: object, /) -> None:
        """Note the children of a copy, or of a model that was pickled whole."""
        original(module, state)
        self.note_children(module)

    def _note_parent(self, parent: Module, name: str, child: Module | None) -> None:
        if child is None or torch.compiler.is_dynamo_compiling():
            return
        alive = [reference for reference in self._parents.get(id(child), ()) if reference() is not None]
        self._parents[id(child)] = [*alive, weakref.ref(parent)]

    @property
    def any_built(self) -> bool:
        """Whether the program has put any module into another."""
        return bool(self._parents)

    def of(self, module: Module) -> str | None:
        """Return the module's path in its outermost model, or None if it has not been named."""
        known = self._modules.get(id(module))
        # The id may be that of a dead module.
        if known and known.module() is module:
            return known.path
        return None

    def model_of(self, module: Module) -> str:
        """Return the name of the outermost model around a module that already has a name."""
        return self._modules[id(module)].root_name

    def root_of(self, module: Module) -> Module:
        """Return the outermost model around a module, or the module itself if there is none."""
        known = self._modules.get(id(module))
        if known and known.module() is module:
            root = known.root()
            if root is not None:
                return root
        return module

    def by_leaf(self, leaves: Sequence[Any], values: Sequence[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        """Name each value after its leaf, and sort by name. Their order is no result."""
        names = self._of_parameters(leaves) or self._of_leaves(leaves)
        return sorted(zip(names, values, strict=True), key=_NAME)

    def _of_parameters(self, leaves: Sequence[Any]) -> Sequence[str] | None:
        """Like `_of_leaves` in a usual step, where each leaf is still the parameter that was named. Else return None.

        `map` is for speed, as a step has hundreds of them.
        """
        try:
            names, owners, attributes = zip(*map(self._parameters.__getitem__, map(id, leaves)), strict=True)
            tables = map(internals.parameters_of, map(weakref.ref.__call__, owners))
            are_in_place = all(map(is_, map(dict.get, tables, attributes), leaves))
        except (AttributeError, KeyError, TypeError, ValueError):
            # An owner has died, a leaf is not known, an owner is scripted, or there are no leaves.
            return None
        return names if are_in_place else None

    def _of_leaves(self, leaves: Sequence[Any]) -> list[str]:
        names = [self._of_leaf(leaf) for leaf in leaves]
        if any(name is None and isinstance(leaf, Parameter) for name, leaf in zip(names, leaves, strict=True)):
            self._name_parameters()
            names = [self._of_leaf(leaf) for leaf in leaves]
        # A leaf that has no name is known by its position.
        return [name or f"#{index}" for index, name in enumerate(names)]

    def _of_leaf(self, leaf: object) -> str | None:
        if known := self._parameters.get(id(leaf)):
            owner = known.owner()
            # The parameter is looked up again, since its id may have been reused.
            if owner is not None and internals.parameter(owner, known.attribute) is leaf:
                return known.name
        return self.inputs.get(id(leaf))

    def _name_parameters(self) -> None:
        """Name the parameters of all models afresh. This goes backward, so that a shared one gets its first name."""
        self._parameters.clear()
        for number, reference in reversed(self._numbered_roots):
            root = reference()
            if root is None:
                continue
            for path, module in reversed(list(root.named_modules())):
                for attribute, parameter in module.named_parameters(recurse=False):
                    name = f"{path}.{attribute}".lstrip(".")
                    if number > 1:
                        name += f" of model {number}"
                    self._parameters[id(parameter)] = _ParameterName(name, weakref.ref(module), attribute)

    def name_model(self, root: Module, variable: str | None = None) -> None:
        """Name `root` as an outermost model, and every module in it."""
        root_name = self._free_name(root, variable or type(root).__name__)
        self._roots_by_name[root_name] = weakref.ref(root)
        has_parameters = next(root.parameters(), None) is not None
        has_number = any(reference() is root for _, reference in self._numbered_roots)
        if has_parameters and not has_number:
            alive = [(number, reference) for number, reference in self._numbered_roots if reference() is not None]
            self._numbered_roots = [*alive, (next(self._root_numbers), weakref.ref(root))]
        for path, module in root.named_modules():
            self._modules[id(module)] = _ModuleName(path, weakref.ref(module), weakref.ref(root), root_name)

    def _free_name(self, root: Module, wanted: str) -> str:
        """Return `wanted`, with a number after it if another living model has that name."""
        name = wanted
        number = 1
        while name in self._roots_by_name:
            holder = self._roots_by_name[name]()
            if holder is None or holder is root:
                break
            number += 1
            name = f"{wanted} {number}"
        return name

    def discover(self, module: Module, frame: FrameType, frames: Frames) -> None:
        """Name the outermost module that holds this one, after the user's variable for it."""
        seen = set()
        # Modules may hold each other in a circle.
        while id(module) not in seen:
            seen.add(id(module))
            parent = self._parent_of(module)
            if parent is not None:
                module = parent
        self.name_model(module, _variable_of(module, frame, frames))

    def _parent_of(self, module: Module) -> Module | None:
        """Return the first parent that is alive and still holds the module."""
        for reference in self._parents.get(id(module), ()):
            parent = reference()
            if parent is not None and any(child is module for child in parent.children()):
                return parent
        return None


def _variable_of(target: object, frame: FrameType | None, frames: Frames) -> str | None:
    """Return the user's name for `target`. The outermost frame wins, since a helper calls every model `model`."""
    user_frames = []
    while frame is not None and frame is not frames.root:
        if frames.is_user(frame.f_code.co_filename):
            user_frames.append(frame)
        frame = frame.f_back
    namespaces = []
    for user_frame in reversed(user_frames):
        namespaces.append(user_frame.f_globals)
        namespaces.append(_copy_of_locals(user_frame))
    for namespace in namespaces:
        # Names come in order of their first assignment, so a list comes before the variable of a loop over it.
        for name, value in list(namespace.items()):
            if name.startswith("__"):
                continue
            if expression := _expression_for(target, name, value):
                return expression
    return None


def _expression_for(target: object, name: str, value: Any) -> str | None:
    """Return how the variable `name`, which holds `value`, reaches `target`: as itself, an item or an attribute."""
    if value is target:
        return name
    if type(value) in (list, tuple, dict) and len(value) <= MAX_ITEMS:
        items = value.items() if type(value) is dict else enumerate(value)
        for key, item in list(items):
            if item is target and isinstance(key, str | int):
                return f"{name}[{key!r}]"
    elif name == "self":
        attributes: dict[str, object] = getattr(value, "__dict__", {})
        for attribute, item in attributes.items():
            if item is target:
                return attribute
    return None


def _copy_of_locals(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    copy = dict(snapshot)
    # Python keeps a function's `f_locals` with its frame, which would keep tensors alive that the program deletes.
    is_of_function = type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    # The three references are the frame's, the variable's and that of the call.
    is_unused = sys.getrefcount(snapshot) <= 3 and frame.f_trace is None
    if is_of_function and is_unused:
        snapshot.clear()
    return copy
