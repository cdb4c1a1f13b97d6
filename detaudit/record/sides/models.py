"""Names modules and parameters alike on both sides, whatever wraps a model or holds it."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch.nn import Module

from detaudit.record.log.event_log import EventLog
from detaudit.record.values.fingerprints import digest
from detaudit.record.watch.names import Names
from detaudit.tensors import SCRIPTED
from detaudit.trace.sides import ModuleKey, ModuleTraits, ProcessRecord

_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


class TensorUse(NamedTuple):
    """One name of a parameter or buffer, and the module that uses it by that name. A tied parameter has several."""

    name: str
    module: ModuleKey


class Models:
    def __init__(self, log: EventLog, names: Names, record: ProcessRecord) -> None:
        self._log = log
        self._names = names
        self._record = record
        # This has each model that was called, with its key, by its id.
        self._known: dict[int, tuple[weakref.ref[Module], str]] = {}
        self._models_by_form: Counter[int] = Counter()

    def root_of(self, module: Module) -> Module:
        return self._names.root_of(module)

    def key_of(self, module: Module) -> ModuleKey | None:
        """Return the module's key, or None if it is not part of a model. A new module is added to the record."""
        name = self._names.of(module)
        if name is None:
            return None
        root = self.root_of(module)
        key = ModuleKey(self._model_key(root), _without_wrappers(name, root))
        if key not in self._record.modules:
            self._record.modules[key] = self._traits(module)
        return key

    def _model_key(self, root: Module) -> str:
        if id(root) in self._known:
            reference, key = self._known[id(root)]
            if reference() is root:
                return key
        key = self._new_model_key(root)
        self._known[id(root)] = weakref.ref(root), key
        return key

    def _new_model_key(self, root: Module) -> str:
        """Return a key for a model, which is empty if the workload is one given model.

        A script's models go by the names of their parameters, since each side may have other variables. Models that are
        alike are numbered.
        """
        if not self._log.plan.finds_models:
            return ""
        names = [name for name, _ in self.parameters(root)]
        form = digest(names or [type(root).__name__])
        self._models_by_form[form] += 1
        if next(root.parameters(), None) is None:
            # A model without parameters, such as a loss, may be built anew for each call.
            return f"{form:x}.0"
        return f"{form:x}.{self._models_by_form[form]}"

    def _traits(self, module: Module) -> ModuleTraits:
        model = self._names.model_of(module)
        module = _uncompiled(module)
        definition = () if isinstance(module, SCRIPTED) else self._log.frames.definition(type(module).forward)
        return ModuleTraits(
            model=model,
            kind=type(module).__name__,
            built_in=is_built_in(module),
            training=module.training,
            settings=module.extra_repr(),
            time_first=getattr(module, "batch_first", None) is False,
            definition=definition,
            called_from=self._log.frames.stack(sys._getframe()),
        )

    def parameters(self, root: Module) -> list[tuple[str, torch.Tensor]]:
        return sorted(_with_values(root, root.named_parameters()), key=lambda pair: pair[0])

    def buffers(self, root: Module) -> list[tuple[str, torch.Tensor]]:
        return list(_with_values(root, root.named_buffers()))

    def uses_by_id(self) -> dict[int, list[TensorUse]]:
        """Return the uses of each parameter and buffer of the models that were called so far."""
        uses: dict[int, list[TensorUse]] = {}
        for root, model in self._living():
            named = [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]
            for name, tensor in _with_values(root, named):
                uses.setdefault(id(tensor), []).append(TensorUse(name, self._module_around(model, name)))
        return uses

    def holders_of(self, named: Iterable[tuple[str, torch.Tensor]]) -> dict[str, tuple[ModuleKey, ...]]:
        """Return the modules that use each of these parameters or buffers."""
        uses = self.uses_by_id()
        holders = {}
        for name, tensor in named:
            modules = (use.module for use in uses.get(id(tensor), ()))
            holders[name] = tuple(dict.fromkeys(modules))
        return holders

    def parameters_with(self, gradients: Iterable[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
        """Return the parameter that each of these is the gradient of, where there is one."""
        by_gradient = {}
        for root, _ in self._living():
            for parameter in root.parameters():
                if parameter.grad is not None:
                    by_gradient[id(parameter.grad)] = parameter
        return [(name, by_gradient[id(gradient)]) for name, gradient in gradients if id(gradient) in by_gradient]

    def _living(self) -> Iterator[tuple[Module, str]]:
        for reference, key in list(self._known.values()):
            root = reference()
            if root is not None:
                yield root, key

    def _module_around(self, model: str, name: str) -> ModuleKey:
        """Return the innermost module around a named tensor that has been called."""
        path = name.rpartition(".")[0]
        while path and ModuleKey(model, path) not in self._record.modules:
            path = path.rpartition(".")[0]
        return ModuleKey(model, path)


def is_built_in(module: Module) -> bool:
    forward = getattr(type(module), "forward", None)
    return getattr(forward, "__module__", "").startswith("torch.nn.")


def _with_values(root: Module, named: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors that are neither lazy nor on the meta device, by the names that both sides give them."""
    for name, tensor in named:
        if not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta):
            yield _without_wrappers(name, root), tensor


def _uncompiled(module: Module) -> Module:
    return getattr(module, "_orig_mod", module)


def _without_wrappers(name: str, root: Module) -> str:
    """Return a dotted name without the parts that `torch.compile`, `DataParallel` and DDP add."""
    words = [word for word in name.split(".") if word != "_orig_mod"]
    if isinstance(_uncompiled(root), _WRAPPERS):
        words = words[1:]
    return ".".join(words)
