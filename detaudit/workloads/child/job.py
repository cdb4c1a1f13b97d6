"""Makes one run of a model, from its file to its last step."""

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
from detaudit.workloads.child.execution import ModelFile, model_file
from detaudit.workloads.child.flags import apply_flags, settings_restored
from detaudit.workloads.child.inputs import InputMaker
from detaudit.workloads.child.loops import BuiltModel, Loop
from detaudit.workloads.child.specs import loop_of, seed_of, stated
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
        built = build(spec, watcher.loaded, watcher.remark, reload=reload)
        Loop(built, spec, watcher).run()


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
    source = model_file(name, spec.get("folder"))
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    if source.executions and "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    module = _load(source, attribute, spec, reload)
    apply_flags(spec.get("flags"))
    loaded(device)
    seed_everything(seed_of(spec))
    model = _build_model(source, module, attribute, spec)
    if spec.get("weights"):
        load_weights(model, spec["weights"], remark)
    model.to(device)
    if spec.get("mode"):
        model.train(spec["mode"] == "train")
    built = _with_inputs(source, module, spec, InputMaker(model, device, seed_of(spec), remark))
    # The flags are applied again, since the user's code may have changed them.
    apply_flags(spec.get("flags"))
    return built


def build_port(spec: Mapping[str, Any]) -> nn.Module:
    """Build a port: a second model that is to get the weights and inputs of the first, under --vary."""
    name, attribute = split_target(spec["model"])
    source = model_file(name, spec.get("folder"))
    module = _load(source, attribute, spec, reload=False)
    seed_everything(seed_of(spec))
    model = build_model(module, find_target(module, attribute), spec)
    if spec.get("mode"):
        return model.train(spec["mode"] == "train")
    return model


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
    device = _device_of(model, (args, kwargs))
    if targets is None:
        targets = _targets(spec, InputMaker(model, device, seed_of(spec), watcher.remark))
    if loop_of(spec, step is not None) == "step":
        # The other loops make their own copies.
        args, kwargs = rebuild((args, kwargs), _copy_of)
    built = BuiltModel(
        model=model, args=tuple(args), kwargs=kwargs, device=device, targets=targets, step=step, loss_function=loss
    )
    with settings_restored():
        run_side(built, spec, plan or Plan(), watcher, port)


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _device_of(model: nn.Module, inputs: object) -> torch.device:
    """Return the first device other than the CPU that holds any of the tensors, or else the CPU."""
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [tensor for _, tensor in contents(inputs).tensors]
    for tensor in tensors:
        if tensor.device.type != "cpu":
            return tensor.device
    return torch.device("cpu")


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _load(source: ModelFile, attribute: str | None, spec: Mapping[str, Any], reload: bool) -> ModuleType:
    """Return the model's module, executing its file again unless it may be reused."""
    if source.module is not None:
        is_instance = isinstance(find_target(source.module, attribute), nn.Module)
        if is_instance and source.is_installed:
            raise CannotReload(f"the model is an instance in the installed module {source.name}, which loads only once")
        if not reload and not is_instance:
            return source.reuse()
    apply_flags(spec.get("flags"))
    seed_everything(seed_of(spec))
    return source.execute(seed_of(spec))


def _build_model(source: ModelFile, module: ModuleType, attribute: str | None, spec: Mapping[str, Any]) -> nn.Module:
    """Build the model. If that worked earlier in this process and fails now, the fault lies in sharing the process."""
    target = find_target(module, attribute)
    try:
        model = build_model(module, target, spec)
    except Exception as error:
        if spec["model"] not in source.built or isinstance(error, UsageError):
            raise
        raise CannotReload(f"building the model again raised {type(error).__name__}: {error}") from error
    source.built.add(spec["model"])
    return model


def _with_inputs(source: ModelFile, module: ModuleType, spec: Mapping[str, Any], maker: InputMaker) -> BuiltModel:
    """Return the maker's model with all else that its loop needs: the inputs, the targets and the file's functions."""
    step = convention(module, "step")
    loop = loop_of(spec, step is not None)
    targets = _targets(spec, maker)
    if loop == "attack":
        maker.default_range = _attack_range(spec)
    args, kwargs = _inputs(module, spec, maker)
    if loop == "step" and step:
        _require_fit("step()", unfit_arguments(step, (maker.model, *args), kwargs), args, kwargs)
    elif _passes_arguments_to_forward(maker.model):
        callee = f"{type(maker.model).__name__}.forward()"
        _require_fit(callee, unfit_arguments(maker.model.forward, args, kwargs), args, kwargs)
    return BuiltModel(
        model=maker.model,
        args=args,
        kwargs=kwargs,
        device=maker.device,
        targets=targets,
        step=step,
        loss_function=_loss_function(source, module, spec, maker.device),
        stated_requires_grad=maker.stated_requires_grad,
    )


def _targets(spec: Mapping[str, Any], maker: InputMaker) -> Any:
    if not spec.get("targets"):
        return None
    return maker.make(spec["targets"], "targets")


def _attack_range(spec: Mapping[str, Any]) -> tuple[float, float]:
    """Return the range in which an attack's inputs start."""
    clamp = stated(spec.get("attack")).get("clamp", "auto")
    if isinstance(clamp, str):
        return 0, 1
    return clamp[0], clamp[1]


def _inputs(module: ModuleType, spec: Mapping[str, Any], maker: InputMaker) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the inputs that the spec describes, or else those from the file's `get_inputs`."""
    positional = spec.get("inputs")
    keywords = spec.get("keyword_inputs")
    provider = convention(module, "get_inputs")
    if positional is None and keywords is None and provider:
        args, kwargs = move(as_arguments(provider(), "get_inputs"), maker.device)
    else:
        args = tuple(maker.make_items(positional or (), "inputs"))
        kwargs = maker.make_entries(keywords or {}, "keyword_inputs")
    return args, kwargs


def _passes_arguments_to_forward(model: nn.Module) -> bool:
    """Return whether `forward` gets the model's arguments as they are. A custom `__call__` or a hook may edit them."""
    return type(model).__call__ is nn.Module.__call__ and not model._forward_pre_hooks


def _require_fit(callee: str, problem: str | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """Raise UsageError if there is a `problem` with passing the inputs to `callee`."""
    if not problem:
        return
    if args or kwargs:
        raise UsageError(f"the inputs do not fit {callee}: {problem}")
    raise UsageError(
        f"{callee} needs inputs: {problem}. Give them with --input 1x3x224x224, "
        "with get_inputs() in the model file, or under `inputs` in a spec"
    )


def _loss_function(
    source: ModelFile, module: ModuleType, spec: Mapping[str, Any], device: torch.device
) -> Callable[..., Any] | None:
    """Return the function of the model's file that the spec names as the loss, if it names one."""
    name = stated(spec.get("loss")).get("function")
    if not name:
        return None
    function: Callable[..., Any] | None = vars(module).get(name)
    if not callable(function):
        raise UsageError(f"loss.function: {source.name} has no function called `{name}`")
    if isinstance(function, nn.Module):
        return function.to(device)
    return function
