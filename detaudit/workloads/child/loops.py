"""The loops that a model is audited in."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from detaudit.errors import UsageError
from detaudit.tensors import contents
from detaudit.terms import Phase, Role
from detaudit.workloads.child.arguments import Arguments, positional_names
from detaudit.workloads.child.attacks import Perturbation, method_of
from detaudit.workloads.child.inputs import private_generator
from detaudit.workloads.child.losses import Objective, differentiable
from detaudit.workloads.child.watcher import Watcher

# These patterns match torch's errors that come only from an input being part of an autograd graph.
_AUTOGRAD_ERROR = re.compile(r"requires?[ _]grad|derivative|differentia|\bleaf\b|graph leaves|gradient computation")
_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop"}


@dataclass(frozen=True, kw_only=True)
class BuiltModel:
    """A built model with its inputs, on its device."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    device: torch.device
    targets: Any = None
    step: Callable[..., Any] | None = None
    loss_function: Callable[..., Any] | None = None
    # See `InputMaker.wishes`.
    wishes: Mapping[int, bool] = field(default_factory=dict)


def loop_of(spec: Mapping[str, Any], has_step: bool) -> str:
    """Return the name of the loop: the one in the spec, or else the one that its other keys imply."""
    if spec.get("loop"):
        return str(spec["loop"])
    return "attack" if spec.get("attack") else "train" if spec.get("optimizer") else "step" if has_step else "backward"


def steps_of(spec: Mapping[str, Any], loop: str) -> int:
    iterative = loop == "train" or (loop == "attack" and method_of(spec.get("attack")) != "fgsm")
    return int(spec.get("steps") or (10 if iterative else 1))


class Loop:
    """Runs a built model through one of the loops: forward, backward, train, attack, or the file's own `step`."""

    def __init__(self, built: BuiltModel, spec: Mapping[str, Any], watcher: Watcher) -> None:
        self._built, self._spec, self._watcher = built, spec, watcher
        self._model = built.model
        self._name = loop_of(spec, built.step is not None)
        self._objective = Objective(spec, built.targets, built.loss_function)

    def run(self) -> None:
        if self._name == "step":
            self._own_steps()
            return
        arguments = Arguments(self._model, self._built.args, self._built.kwargs, self._built.wishes)
        loop = {"forward": self._forward, "backward": self._backward, "train": self._train, "attack": self._attack}
        with torch.set_grad_enabled(self._name != "forward"):
            loop[self._name](arguments)

    def _steps(self, inputs: Mapping[str, Any]) -> Iterator[int]:
        """End the setup, and then announce and yield each step."""
        facts = {"loop": self._name, "seed": str(self._spec.get("seed", 0))}
        if self._name == "attack":
            facts["attack"] = method_of(self._spec.get("attack"))
        if self._spec.get("autocast"):
            facts["autocast"] = self._spec["autocast"]
        self._watcher.watch(self._model, inputs, facts)
        steps = steps_of(self._spec, self._name)
        for step in range(steps):
            self._watcher.begin_step(step, step == steps - 1)
            yield step

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        if not (dtype := self._spec.get("autocast")):
            return contextlib.nullcontext()
        return torch.autocast(self._built.device.type, dtype=getattr(torch, dtype))

    def _call(self, arguments: Arguments) -> Any:
        args, kwargs = arguments.copies()
        with self._autocast():
            return self._objective.select(self._model(*args, **kwargs))

    def _loss(self, output: Any, default: Callable[[Any], Tensor]) -> Tensor:
        given = self._objective.is_given
        with self._autocast():
            loss = self._objective.given(output, predicted=self._name == "attack") if given else default(output)
        self._watcher.result(Role.LOSS, loss)
        return loss

    def _forward(self, arguments: Arguments) -> None:
        for _ in self._steps(arguments.by_name):
            self._call(arguments)

    def _backward(self, arguments: Arguments) -> None:
        leaves = [leaf.requires_grad_() for leaf in arguments.differentiable().values()]
        for step in self._steps(arguments.by_name):
            try:
                reached = self._differentiate(arguments, leaves)
            except RuntimeError as error:
                if step or not leaves or not _AUTOGRAD_ERROR.search(str(error)):
                    raise
                reached, reason = None, str(error).partition("\n")[0]
            if reached is None:
                # Every run fails and retries alike, so they stay comparable.
                for leaf in leaves:
                    leaf.requires_grad_(False).grad = None
                leaves = []
                reached = self._differentiate(arguments, leaves)
                self._watcher.remark(f"the inputs' gradients were not audited, since asking for them raised: {reason}")
            if not reached and step == 0:
                self._watcher.remark("nothing in the output is differentiable, so only forward was audited")

    def _differentiate(self, arguments: Arguments, leaves: list[Tensor]) -> bool:
        """Make one forward and backward pass. Return whether there was anything to differentiate."""
        for tensor in (*leaves, *self._model.parameters()):
            tensor.grad = None
        output = self._call(arguments)
        if self._objective.is_given:
            loss = self._loss(output, self._objective.given)
            if loss.requires_grad:
                loss.backward()
            return loss.requires_grad
        if tensors := differentiable(output):
            outputs, cotangents = zip(*self._objective.with_noise(tensors), strict=True)
            torch.autograd.backward(outputs, cotangents)
        return bool(tensors)

    def _train(self, arguments: Arguments) -> None:
        optimizer = self._optimizer()
        leaves = [leaf.requires_grad_() for leaf in arguments.differentiable(wished_only=True).values()]
        for _ in self._steps(arguments.by_name):
            for tensor in (*leaves, *self._model.parameters()):
                tensor.grad = None
            self._differentiable_loss(arguments, self._objective.training, "any parameter").backward()
            optimizer.step()
            self._report_state()

    def _optimizer(self) -> torch.optim.Optimizer:
        settings = {key: value for key, value in (self._spec.get("optimizer") or {}).items() if value is not None}
        name = settings.pop("name", "sgd")
        settings.setdefault("lr", 0.01 if name == "sgd" else 0.001)
        parameters = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        if not parameters:
            raise UsageError("the model has no parameters to train; use the `backward` or `forward` loop")
        try:
            optimizer: torch.optim.Optimizer = getattr(torch.optim, _OPTIMIZERS[name])(parameters, **settings)
        except (ValueError, RuntimeError) as error:
            raise UsageError(f"optimizer: {error}") from None
        return optimizer

    def _attack(self, arguments: Arguments) -> None:
        settings = self._spec.get("attack") or {}
        if unknown := [name for name in settings.get("perturb") or () if name not in arguments.names]:
            raise UsageError(
                f"attack.perturb: no input is called `{unknown[0]}`; they are {', '.join(arguments.names)}"
            )
        candidates = arguments.differentiable(settings.get("perturb"))
        leaves = {name: leaf.requires_grad_() for name, leaf in candidates.items() if leaf.is_floating_point()}
        if not leaves:
            raise UsageError("an attack needs a floating-point input to perturb, and there is none")
        generator = private_generator(self._spec.get("seed", 0), "attack")
        perturbations = [Perturbation(name, leaf, settings, generator) for name, leaf in leaves.items()]
        for _ in self._steps(arguments.by_name):
            loss = self._differentiable_loss(arguments, self._objective.adversarial, "the input")
            gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
            if all(gradient is None for gradient in gradients):
                raise self._no_gradient("the input")
            self._watcher.set_phase(Phase.OPTIMIZER)
            for perturbation, gradient in zip(perturbations, gradients, strict=True):
                if gradient is not None:
                    perturbation.advance(gradient)
            self._watcher.result(Role.ADVERSARIAL, leaves if len(leaves) > 1 else perturbations[0].leaf)

    def _differentiable_loss(self, arguments: Arguments, default: Callable[[Any], Tensor], source: str) -> Tensor:
        output = self._call(arguments)
        if self._objective.is_given or differentiable(output):
            loss = self._loss(output, default)
            if loss.requires_grad:
                return loss
        raise self._no_gradient(source)

    def _no_gradient(self, source: str) -> UsageError:
        return UsageError(f"no gradient leads from the output to {source}, which `{self._name}` needs; use `forward`")

    def _own_steps(self) -> None:
        """Run the `step` function of the model's file."""
        step, args, kwargs = self._built.step, self._built.args, self._built.kwargs
        if step is None:
            raise UsageError("the `step` loop needs a function step(model, *inputs) in the model file")
        if unused := [key for key in ("loss", "targets", "autocast") if self._spec.get(key)]:
            raise UsageError(f"`{unused[0]}` is not used by the file's own step(); remove it, or choose another `loop`")
        inputs = {**dict(zip(positional_names(step, len(args), skip=1), args, strict=True)), **kwargs}
        before = [
            (path, tensor, tensor.detach().clone()) for path, tensor in contents(inputs).tensors if _is_dense(tensor)
        ]
        steps = steps_of(self._spec, self._name)
        for number in self._steps(inputs):
            returned = step(self._model, *args, **kwargs)
            if returned is not None:
                self._watcher.result(Role.RETURNED, returned)
            # A change to the inputs in an earlier step shows in the next one, so only the last needs this.
            if number == steps - 1:
                self._watcher.changed(Role.INPUT, before)
            self._report_state()

    def _report_state(self) -> None:
        for role, named in (
            (Role.PARAMETER, self._model.named_parameters()),
            (Role.BUFFER, self._model.named_buffers()),
        ):
            if tensors := {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor)}:
                self._watcher.result(role, tensors)


def _is_dense(tensor: Tensor) -> bool:
    unusual = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not unusual
