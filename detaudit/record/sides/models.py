"""Names modules and parameters alike on both sides, whatever wraps a model or holds it."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch.nn import Module

from detaudit.record.log.event_log import EventLog
from detaudit.record.values.fingerprints import digest
from detaudit.record.watch.names import Names
from detaudit.tensors import SCRIPTED
from detaudit.trace.sides import ModuleKey, ModuleTraits, ProcessRecord

_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


class Models:
    def __init__(self, log: EventLog, names: Names, sheet: ProcessRecord) -> None:
        self._log, self._names, self._sheet = log, names, sheet
        self._keys: dict[int, tuple[weakref.ref[Module], str]] = {}
        self._alike: Counter[int] = Counter()

    def root_of(self, module: Module) -> Module:
        return self._names.root_of(module)

    def owner(self, module: Module) -> ModuleKey | None:
        """Return the module's key, or None if it is not part of a model."""
        if (name := self._names.of(module)) is None:
            return None
        root = self.root_of(module)
        owner = ModuleKey(self._key(root), _plain(name, root))
        if owner not in self._sheet.modules:
            self._sheet.modules[owner] = self._traits(module)
        return owner

    def _key(self, root: Module) -> str:
        """Return the key of a model, which is empty if the workload is one given model.

        A script's models go by the names of their parameters, since each side may have other variables. Models that are
        alike are numbered.
        """
        known = self._keys.get(id(root))
        if known is None or known[0]() is not root:
            form = digest([name for name, _ in self.parameters(root)] or [type(root).__name__])
            self._alike[form] += 1
            # One without parameters, such as a loss, may be built anew for each call, so it always gets the number 0.
            number = self._alike[form] if next(root.parameters(), None) is not None else 0
            known = self._keys[id(root)] = weakref.ref(root), f"{form:x}.{number}" * self._log.plan.finds_models
        return known[1]

    def _traits(self, module: Module) -> ModuleTraits:
        model, module = self._names.model_of(module), getattr(module, "_orig_mod", module)
        forward = type(module).forward if not isinstance(module, SCRIPTED) else print
        return ModuleTraits(
            model=model,
            kind=type(module).__name__,
            built_in=is_built_in(module),
            training=module.training,
            settings=module.extra_repr(),
            time_first=getattr(module, "batch_first", None) is False,
            definition=self._log.frames.definition(forward),
            called_from=self._log.frames.stack(sys._getframe()),
        )

    def parameters(self, root: Module) -> list[tuple[str, torch.Tensor]]:
        return sorted(_ready(root, root.named_parameters()), key=lambda pair: pair[0])

    def buffers(self, root: Module) -> list[tuple[str, torch.Tensor]]:
        return list(_ready(root, root.named_buffers()))

    def holders(self) -> dict[int, list[tuple[str, ModuleKey]]]:
        """Map the id of each parameter and buffer seen so far to its names, each with the module that uses it."""
        found: dict[int, list[tuple[str, ModuleKey]]] = {}
        for root, key in self._roots():
            named = [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]
            for name, tensor in _ready(root, iter(named)):
                found.setdefault(id(tensor), []).append((name, self._user_of(key, name)))
        return found

    def leaves(self, gradients: Sequence[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
        """Return the parameter that each of these is the gradient of, where there is one."""
        parameters = {id(p.grad): p for root, _ in self._roots() for p in root.parameters() if p.grad is not None}
        return [(name, parameters[id(gradient)]) for name, gradient in gradients if id(gradient) in parameters]

    def _roots(self) -> list[tuple[Module, str]]:
        return [(root, key) for reference, key in self._keys.values() if (root := reference()) is not None]

    def _user_of(self, model: str, name: str) -> ModuleKey:
        """Return the innermost module around a named tensor that has been called."""
        while (name := name.rpartition(".")[0]) and ModuleKey(model, name) not in self._sheet.modules:
            pass
        return ModuleKey(model, name)


def is_built_in(module: Module) -> bool:
    return getattr(getattr(type(module), "forward", None), "__module__", "").startswith("torch.nn.")


def _ready(root: Module, named: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    usable = ((name, tensor) for name, tensor in named if not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta))
    return ((_plain(name, root), tensor) for name, tensor in usable)


def _plain(name: str, root: Module) -> str:
    """Return a dotted name without the parts that `torch.compile`, `DataParallel` and DDP add."""
    words = [word for word in name.split(".") if word != "_orig_mod"]
    return ".".join(words[1:] if isinstance(getattr(root, "_orig_mod", root), _WRAPPERS) else words)
