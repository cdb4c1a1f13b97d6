"""Runs a built model through the steps of its loop, and tells the recorder of each step and result."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from detaudit.errors import UsageError
from detaudit.tensors import contents
from detaudit.terms import Phase, Role
from detaudit.workloads.child.arguments import Arguments, positional_names
from detaudit.workloads.child.attacks import Perturbation
from detaudit.workloads.child.inputs import private_generator
from detaudit.workloads.child.losses import Objective, differentiable
from detaudit.workloads.child.specs import attack_method, loop_of, seed_of, stated, steps_of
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
    # This has the `requires_grad` of each input for which the spec states it, by the tensor's id.
    stated_requires_grad: Mapping[int, bool] = field(default_factory=dict)


class Loop:
    """Runs a built model through one of the loops: forward, backward, train, attack, or the file's own `step`."""

    def __init__(self, built: BuiltModel, spec: Mapping[str, Any], watcher: Watcher) -> None:
        self._built = built
        self._spec = spec
        self._watcher = watcher
        self._model = built.model
        self._name = loop_of(spec, built.step is not None)
        self._objective = Objective(spec, built.targets, built.loss_function)

    def run(self) -> None:
        if self._name == "step":
            self._own_steps()
            return
        arguments = Arguments(self._model, self._built.args, self._built.kwargs, self._built.stated_requires_grad)
        loops = {"forward": self._forward, "backward": self._backward, "train": self._train, "attack": self._attack}
        with torch.set_grad_enabled(self._name != "forward"):
            loops[self._name](arguments)

    def _steps(self, inputs: Mapping[str, Any]) -> Iterator[int]:
        """End the setup, and then announce and yield each step."""
        facts = {"loop": self._name, "seed": str(seed_of(self._spec))}
        if self._name == "attack":
            facts["attack"] = attack_method(self._spec.get("attack"))
        if self._spec.get("autocast"):
            facts["autocast"] = self._spec["autocast"]
        self._watcher.watch(self._model, inputs, facts)
        steps = steps_of(self._spec, self._name)
        for step in range(steps):
            self._watcher.begin_step(step, step == steps - 1)
            yield step

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        dtype = self._spec.get("autocast")
        if not dtype:
            return contextlib.nullcontext()
        return torch.autocast(self._built.device.type, dtype=getattr(torch, dtype))

    def _call(self, arguments: Arguments) -> Any:
        args, kwargs = arguments.copies()
        with self._autocast():
            return self._objective.select(self._model(*args, **kwargs))

    def _loss(self, output: Any, default: Callable[[Any], Tensor]) -> Tensor:
        """Compute and record the spec's loss, or `default(output)` if the spec gives none."""
        with self._autocast():
            if self._objective.is_given:
                loss = self._objective.given_loss(output, predicted_labels=self._name == "attack")
            else:
                loss = default(output)
        self._watcher.result(Role.LOSS, loss)
        return loss

    def _forward(self, arguments: Arguments) -> None:
        for _ in self._steps(arguments.by_name):
            self._call(arguments)

    def _backward(self, arguments: Arguments) -> None:
        leaves = [leaf.requires_grad_() for leaf in arguments.differentiable().values()]
        for step in self._steps(arguments.by_name):
            if step == 0:
                self._first_backward(arguments, leaves)
            else:
                self._differentiate(arguments, leaves)

    def _first_backward(self, arguments: Arguments, leaves: list[Tensor]) -> None:
        """Make the first step. If the model fails only because its inputs require grad, empty `leaves` and retry."""
        refusal = None
        try:
            was_differentiable = self._differentiate(arguments, leaves)
        except RuntimeError as error:
            if not leaves or not _AUTOGRAD_ERROR.search(str(error)):
                raise
            refusal = str(error).partition("\n")[0]
        # The retry is outside the handler, which keeps the failed pass's tensors alive.
        if refusal is not None:
            # Every run fails and retries alike, so they stay comparable.
            for leaf in leaves:
                leaf.requires_grad_(False)
                leaf.grad = None
            leaves.clear()
            was_differentiable = self._differentiate(arguments, leaves)
            self._watcher.remark(f"the inputs' gradients were not audited, since asking for them raised: {refusal}")
        if not was_differentiable:
            self._watcher.remark("nothing in the output is differentiable, so only forward was audited")

    def _differentiate(self, arguments: Arguments, leaves: list[Tensor]) -> bool:
        """Make one forward and backward pass. Return whether there was anything to differentiate."""
        self._clear_gradients(leaves)
        output = self._call(arguments)
        if self._objective.is_given:
            loss = self._loss(output, self._objective.given_loss)
            if loss.requires_grad:
                loss.backward()
            return loss.requires_grad
        tensors = differentiable(output)
        if not tensors:
            return False
        outputs, cotangents = zip(*self._objective.with_noise(tensors), strict=True)
        torch.autograd.backward(outputs, cotangents)
        return True

    def _clear_gradients(self, leaves: list[Tensor]) -> None:
        for tensor in (*leaves, *self._model.parameters()):
            tensor.grad = None

    def _train(self, arguments: Arguments) -> None:
        optimizer = self._optimizer()
        leaves = [leaf.requires_grad_() for leaf in arguments.differentiable(stated_only=True).values()]
        for _ in self._steps(arguments.by_name):
            self._clear_gradients(leaves)
            self._differentiable_loss(arguments, self._objective.training_loss, "any parameter").backward()
            optimizer.step()
            self._report_state()

    def _optimizer(self) -> torch.optim.Optimizer:
        settings = stated(self._spec.get("optimizer"))
        name = settings.pop("name", "sgd")
        default_rate = 0.01 if name == "sgd" else 0.001
        settings.setdefault("lr", default_rate)
        parameters = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        if not parameters:
            raise UsageError("the model has no parameters to train; use the `backward` or `forward` loop")
        try:
            optimizer: torch.optim.Optimizer = getattr(torch.optim, _OPTIMIZERS[name])(parameters, **settings)
        except (ValueError, RuntimeError) as error:
            raise UsageError(f"optimizer: {error}") from None
        return optimizer

    def _attack(self, arguments: Arguments) -> None:
        settings = stated(self._spec.get("attack"))
        leaves = _leaves_to_perturb(arguments, settings.get("perturb"))
        generator = private_generator(seed_of(self._spec), "attack")
        perturbations = [Perturbation(name, leaf, settings, generator) for name, leaf in leaves.items()]
        for _ in self._steps(arguments.by_name):
            loss = self._differentiable_loss(arguments, self._objective.attack_loss, "the input")
            gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
            if all(gradient is None for gradient in gradients):
                raise self._no_gradient("the input")
            self._watcher.set_phase(Phase.OPTIMIZER)
            for perturbation, gradient in zip(perturbations, gradients, strict=True):
                if gradient is not None:
                    perturbation.advance(gradient)
            adversarial = leaves if len(leaves) > 1 else perturbations[0].leaf
            self._watcher.result(Role.ADVERSARIAL, adversarial)

    def _differentiable_loss(self, arguments: Arguments, default: Callable[[Any], Tensor], source: str) -> Tensor:
        """Call the model, and return a loss that has a gradient. `source` says what that gradient is wanted for."""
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
        step = self._built.step
        args = self._built.args
        kwargs = self._built.kwargs
        if step is None:
            raise UsageError("the `step` loop needs a function step(model, *inputs) in the model file")
        for key in ("loss", "targets", "autocast"):
            if self._spec.get(key):
                raise UsageError(f"`{key}` is not used by the file's own step(); remove it, or choose another `loop`")
        names = positional_names(step, len(args), skip=1)
        inputs = dict(zip(names, args, strict=True))
        inputs.update(kwargs)
        before = _with_copies(inputs)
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
        self._report_tensors(Role.PARAMETER, self._model.named_parameters())
        self._report_tensors(Role.BUFFER, self._model.named_buffers())

    def _report_tensors(self, role: Role, named: Iterable[tuple[str, Tensor]]) -> None:
        tensors = {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor)}
        if tensors:
            self._watcher.result(role, tensors)


def _leaves_to_perturb(arguments: Arguments, names: list[str] | None) -> dict[str, Tensor]:
    """Return the inputs that an attack changes, and make them require grad. `names` is the spec's `perturb`."""
    for name in names or ():
        if name not in arguments.names:
            raise UsageError(f"attack.perturb: no input is called `{name}`; they are {', '.join(arguments.names)}")
    candidates = arguments.differentiable(names)
    leaves = {name: leaf.requires_grad_() for name, leaf in candidates.items() if leaf.is_floating_point()}
    if not leaves:
        raise UsageError("an attack needs a floating-point input to perturb, and there is none")
    return leaves


def _with_copies(inputs: object) -> list[tuple[str, Tensor, Tensor]]:
    """Return each ordinary tensor among the inputs, with its path and a copy of its present value."""
    found = []
    for path, tensor in contents(inputs).tensors:
        if _is_ordinary(tensor):
            found.append((path, tensor, tensor.detach().clone()))
    return found


def _is_ordinary(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
