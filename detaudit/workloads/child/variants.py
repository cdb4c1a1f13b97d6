"""Applies the change that --vary asks for to a built model, and runs it. The caller restores the model afterwards."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from detaudit.errors import RunError
from detaudit.record import internals
from detaudit.trace.plan import Plan
from detaudit.trace.sides import SideRun, Variant
from detaudit.workloads.child.arguments import move
from detaudit.workloads.child.devices import resolve_device
from detaudit.workloads.child.flags import apply_flags
from detaudit.workloads.child.loops import BuiltModel, Loop
from detaudit.workloads.child.samples import SampleLoop
from detaudit.workloads.child.tensor_files import load_weights
from detaudit.workloads.child.watcher import Watcher

# Changing one of these keys means building another model, which is called a port.
PORT_KEYS = ("model", "init_kwargs")


def run_side(
    built: BuiltModel, spec: Mapping[str, Any], plan: Plan, watcher: Watcher, port: nn.Module | None = None
) -> None:
    """Run the loop on the model, or on its variant if the plan has one."""
    variant = plan.setup.variant or Variant(text="", key="")
    key = variant.key
    value = variant.value
    if key in spec:
        spec = {**spec, key: value}
    if port is not None:
        built = _with_port(built, port, watcher)
    elif key == "device":
        built = _moved(built, resolve_device(value))
    elif key == "mode":
        built.model.train(value == "train")
    elif key == "weights":
        load_weights(built.model, value, watcher.remark)
    apply_flags(spec.get("flags"))
    watcher.loaded(built.device)
    with ExitStack() as undo:
        if key == "compile":
            task = plan.kind if isinstance(plan.kind, SideRun) else SideRun()
            _compile(undo, built.model, task)
        runs_own_step = built.step and spec.get("loop") in (None, "step")
        if key == "autocast" and value and runs_own_step:
            # The loop refuses `autocast` with the file's own step, so the whole loop is put under it here.
            undo.enter_context(torch.autocast(built.device.type, dtype=getattr(torch, value)))
            spec = {**spec, "autocast": None}
        if key == "batch":
            SampleLoop(built, spec, watcher, axis=value).run()
        else:
            Loop(built, spec, watcher).run()


def _with_port(built: BuiltModel, port: nn.Module, watcher: Watcher) -> BuiltModel:
    """Put the port in the model's place, with the model's weights."""
    watcher.note_unmatched_weights(_copy_weights(built.model, port))
    if tied := sorted(_tied(built.model) ^ _tied(port)):
        watcher.remark(f"{', '.join(tied)} are one tied weight on one side, and apart on the other")
    return replace(built, model=port.to(built.device))


def _copy_weights(model: nn.Module, port: nn.Module) -> list[str]:
    """Copy the weights by name, and return the names that one of the two lacks or has in another shape."""
    given = _weights(model)
    own = _weights(port)
    fitting = [name for name in own if name in given and own[name].shape == given[name].shape]
    if given and own and not fitting:
        raise RunError(
            f"no weight has the name and shape of one of the first side's (such as `{next(iter(own))}` "
            f"against `{next(iter(given))}`), so the two cannot be given the same weights"
        )
    for name in fitting:
        own[name].data.copy_(given[name].data)
    # A tied weight needs only one of its names.
    used = {id(given[name]) for name in fitting} | {id(own[name]) for name in fitting}
    return [name for name, tensor in (given | own).items() if id(tensor) not in used]


def _tied(model: nn.Module) -> set[str]:
    """Return the names of the weights that share their tensor with another name."""
    weights = _weights(model)
    uses = Counter(map(id, weights.values()))
    return {name for name, tensor in weights.items() if uses[id(tensor)] > 1}


def _weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors of the model's state dict, under the names that they have without torch.compile."""
    weights = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if torch.is_tensor(value) and not nn.parameter.is_lazy(value):
            weights[name.replace("_orig_mod.", "")] = value
    return weights


def _moved(built: BuiltModel, device: torch.device) -> BuiltModel:
    args, kwargs, targets = move((built.args, dict(built.kwargs), built.targets), device)
    for module in (built.model, built.loss_function):
        if isinstance(module, nn.Module):
            module.to(device)
    return replace(built, args=args, kwargs=kwargs, targets=targets, device=device)


def _compile(undo: ExitStack, model: nn.Module, task: SideRun) -> None:
    """Compile the modules that `task` names. Only `forward` is compiled, so a call's inputs and outputs show."""
    internals.compile_without_limit(undo)
    for name in task.eager:
        module = model.get_submodule(name)
        module.forward = torch.compiler.disable(module.forward)
    for name in task.compiled:
        module = model.get_submodule(name)
        # The whole model, whose name is empty, is compiled with torch's defaults.
        dynamic = False if name else None
        module.forward = torch.compile(module.forward, dynamic=dynamic)
