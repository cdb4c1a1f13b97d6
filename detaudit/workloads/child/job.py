"""One run of a model, from its file to its last step."""

import copy
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from detaudit.errors import CannotReload, UsageError
from detaudit.spec.target import split_target
from detaudit.tensors import contents, rebuild
from detaudit.trace.plan import Plan
from detaudit.workloads.child.arguments import move
from detaudit.workloads.child.devices import resolve_device
from detaudit.workloads.child.execution import ModelFile, source_of
from detaudit.workloads.child.flags import apply_flags, settings_restored
from detaudit.workloads.child.inputs import InputMaker
from detaudit.workloads.child.loops import BuiltModel, Loop, loop_of
from detaudit.workloads.child.target import as_arguments, build_model, convention, find_target, unfit_arguments
from detaudit.workloads.child.tensor_files import load_weights
from detaudit.workloads.child.variants import run_side
from detaudit.workloads.child.watcher import Watcher


def perform(spec: Mapping[str, Any], watcher: Watcher, *, reload: bool = True) -> None:
    """Do one run. PyTorch's flags are put back afterwards, so the watcher reads them in `watch`.

    Without `reload`, a file that has been executed is not executed again, unless its target is an instance.
    """
    # The spec is copied, since the model may change the lists and dicts that it is given.
    spec = copy.deepcopy(dict(spec))
    with settings_restored():
        Loop(build(spec, watcher.loaded, watcher.remark, reload=reload), spec, watcher).run()


def build(
    spec: Mapping[str, Any],
    loaded: Callable[[torch.device], None],
    remark: Callable[[str], None],
    *,
    reload: bool = True,
) -> BuiltModel:
    """Execute the file, and build the model and its inputs. PyTorch's flags are left as the run is to have them."""
    device = resolve_device(spec.get("device", "auto"))
    name, attribute = split_target(spec["model"])
    source = source_of(name, spec.get("folder"))
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    if source.executions and "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    module = _load(source, attribute, spec, reload)
    apply_flags(spec.get("flags"))
    loaded(device)
    seed_everything(spec.get("seed", 0))
    built = _build(source, module, find_target(module, attribute), spec, device, remark)
    apply_flags(spec.get("flags"))
    return built


def build_port(spec: Mapping[str, Any]) -> nn.Module:
    """Build a port: a second model that is to get the weights and inputs of the first, under --vary."""
    name, attribute = split_target(spec["model"])
    module = _load(source_of(name, spec.get("folder")), attribute, spec, reload=False)
    seed_everything(spec.get("seed", 0))
    model = build_model(module, find_target(module, attribute), spec)
    return model.train(spec["mode"] == "train") if spec.get("mode") else model


def perform_live(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    spec: Mapping[str, Any],
    watcher: Watcher,
    *,
    plan: Plan | None = None,
    port: nn.Module | None = None,
    targets: Any = None,
    step: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
) -> None:
    """Do one run on the caller's objects, on their device. The inputs stay untouched; the model may change."""
    tensors = [*model.parameters(), *model.buffers(), *(tensor for _, tensor in contents((args, kwargs)).tensors)]
    device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))
    if targets is None and spec.get("targets"):
        targets = InputMaker(model, device, spec.get("seed", 0), watcher.remark).make(spec["targets"], "targets")
    if loop_of(spec, step is not None) == "step":
        args, kwargs = rebuild(
            (args, kwargs), lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad)
        )
    built = BuiltModel(
        model=model, args=tuple(args), kwargs=kwargs, device=device, targets=targets, step=step, loss_function=loss
    )
    with settings_restored():
        run_side(built, spec, plan or Plan(), watcher, port)


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _load(source: ModelFile, attribute: str | None, spec: Mapping[str, Any], reload: bool) -> ModuleType:
    """Return the model's module, executing its file again unless it may be reused."""
    if source.module is not None:
        is_instance = isinstance(find_target(source.module, attribute), nn.Module)
        if is_instance and source.is_installed:
            raise CannotReload(f"the model is an instance in the installed module {source.name}, which loads only once")
        if not reload and not is_instance:
            return source.reuse()
    apply_flags(spec.get("flags"))
    seed_everything(spec.get("seed", 0))
    return source.execute(spec.get("seed", 0))


def _build(
    source: ModelFile,
    module: ModuleType,
    target: Any,
    spec: Mapping[str, Any],
    device: torch.device,
    remark: Callable[[str], None],
) -> BuiltModel:
    try:
        model = build_model(module, target, spec)
    except Exception as error:
        if spec["model"] not in source.built or isinstance(error, UsageError):
            raise
        raise CannotReload(f"building the model again raised {type(error).__name__}: {error}") from error
    source.built.add(spec["model"])
    if spec.get("weights"):
        load_weights(model, spec["weights"], remark)
    model.to(device)
    if spec.get("mode"):
        model.train(spec["mode"] == "train")

    step = convention(module, "step")
    loop = loop_of(spec, step is not None)
    maker = InputMaker(model, device, spec.get("seed", 0), remark)
    targets = maker.make(spec["targets"], "targets") if spec.get("targets") else None
    if loop == "attack":
        clamp = (spec.get("attack") or {}).get("clamp", "auto")
        maker.default_range = (0, 1) if isinstance(clamp, str) else (clamp[0], clamp[1])
    args, kwargs = _inputs(module, spec, maker)
    _check_inputs(model, step if loop == "step" else None, args, kwargs)

    function_name = (spec.get("loss") or {}).get("function")
    function = vars(module).get(function_name) if function_name else None
    if function_name and not callable(function):
        raise UsageError(f"loss.function: {source.name} has no function called `{function_name}`")
    return BuiltModel(
        model=model,
        args=args,
        kwargs=kwargs,
        device=device,
        targets=targets,
        step=step,
        loss_function=function.to(device) if isinstance(function, nn.Module) else function,
        wishes=maker.wishes,
    )


def _inputs(module: ModuleType, spec: Mapping[str, Any], maker: InputMaker) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional, keywords = spec.get("inputs"), spec.get("keyword_inputs")
    if positional is None and keywords is None and (provider := convention(module, "get_inputs")):
        args, kwargs = move(as_arguments(provider(), "get_inputs"), maker.device)
        return args, kwargs
    return (
        tuple(maker.make(node, f"inputs[{index}]") for index, node in enumerate(positional or ())),
        {name: maker.make(node, f"keyword_inputs.{name}") for name, node in (keywords or {}).items()},
    )


def _check_inputs(
    model: nn.Module, step: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> None:
    """Raise UsageError if the inputs do not fit the signature of `step` or `forward`."""
    if step:
        callee, problem = "step()", unfit_arguments(step, (model, *args), kwargs)
    # A custom `__call__` or a pre-hook may change the arguments before `forward` gets them.
    elif type(model).__call__ is nn.Module.__call__ and not model._forward_pre_hooks:
        callee, problem = f"{type(model).__name__}.forward()", unfit_arguments(model.forward, args, kwargs)
    else:
        return
    if problem and (args or kwargs):
        raise UsageError(f"the inputs do not fit {callee}: {problem}")
    if problem:
        raise UsageError(
            f"{callee} needs inputs: {problem}. Give them with --input 1x3x224x224, "
            "with get_inputs() in the model file, or under `inputs` in a spec"
        )
