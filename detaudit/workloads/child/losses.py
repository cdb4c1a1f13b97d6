"""Computes the losses that the loops differentiate.

Nothing here may race on any device, or detaudit would blame its own code: class losses are
flattened to two dimensions, and labels are selected with masks, never with `gather` or an index.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from detaudit.errors import UsageError
from detaudit.tensors import contents, dtype_and_shape
from detaudit.workloads.child.inputs import private_generator
from detaudit.workloads.child.specs import seed_of, stated

_IGNORED_LABEL = -100
# Well-known models return their scores, and their own loss, at these paths in the output.
_MAIN_OUTPUTS = ("['logits']", ".logits", "['out']", "['sample']", ".sample")
_OWN_LOSS = ("['loss']", ".loss")
_BY_CLASS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross_entropy": functional.cross_entropy,
    "nll": functional.nll_loss,
}
_ELEMENTWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
    "smooth_l1": functional.smooth_l1_loss,
    "bce": functional.binary_cross_entropy,
    "bce_with_logits": functional.binary_cross_entropy_with_logits,
}


def differentiable(output: object) -> dict[str, Tensor]:
    """Return the output's tensors that are part of an autograd graph, by path, as dense tensors."""
    found: dict[str, Tensor] = {}
    for path, tensor in contents(output).tensors:
        if not tensor.requires_grad:
            continue
        if tensor.is_nested:
            found[path] = tensor.values()
        elif tensor.numel():
            found[path] = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return found


def widened(tensor: Tensor) -> Tensor:
    """Return the tensor in at least single precision."""
    if tensor.element_size() < 4:
        return tensor.float()
    return tensor


class Objective:
    """One run's loss, with the random values that it keeps from step to step."""

    def __init__(self, spec: Mapping[str, Any], targets: Any, function: Callable[..., Any] | None) -> None:
        loss = stated(spec.get("loss"))
        self._seed = seed_of(spec)
        self._name: str | None = loss.get("name")
        self._output_path: str | None = loss.get("output")
        self._function = function
        self._targets = targets
        # This has the noise, labels and predictions that are made once and used in every step.
        self._kept: dict[tuple[object, ...], Tensor] = {}
        self._labels_checked = False
        # The user has chosen a loss, by its name, by a function or by giving targets.
        self.is_given = bool(self._name or function or targets is not None)

    def select(self, output: Any) -> Any:
        """Return the part of the output that the spec names."""
        if self._output_path:
            for key in self._output_path.split("."):
                output = _part_of(output, key)
        return output

    def with_noise(self, tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Pair each tensor with its noise. That goes by the order of the paths, since keys may vary between runs."""
        return [(tensors[path], self._noise(tensors[path], position)) for position, path in enumerate(sorted(tensors))]

    def given_loss(self, output: Any, *, predicted_labels: bool = False) -> Tensor:
        """Return the spec's loss. Missing labels are random, or with `predicted_labels` the first predictions."""
        if self._function:
            return self._function_loss(self._function, output)
        tensors = {path: tensor for path, tensor in contents(output).tensors if tensor.is_floating_point()}
        if not tensors:
            raise UsageError("the loss needs a floating-point tensor, and the model's output has none")
        if self._name == "model":
            return _own_loss(tensors)
        if self._targets is not None and not isinstance(self._targets, Tensor):
            raise UsageError("a built-in loss needs `targets` to be one tensor; for others, give `loss.function`")
        scores = widened(_main_output(tensors))
        name = self._name or _default_name(self._targets)
        if name in _BY_CLASS:
            return self._class_loss(name, scores, predicted_labels)
        return self._elementwise_loss(name, scores)

    def training_loss(self, output: Any) -> Tensor:
        """Return the default training loss: the model's own, or else a pull towards fixed noise.

        The pull weakens with distance, and so cannot blow up.
        """
        tensors = differentiable(output)
        if any(path in tensors for path in _OWN_LOSS):
            return _own_loss(tensors)
        terms = []
        for tensor, noise in self.with_noise(tensors):
            distance = _without_infinities(widened(tensor) - noise).abs()
            terms.append(distance.square().log1p().mean())
        return _total(terms)

    def attack_loss(self, output: Any) -> Tensor:
        """Return the default loss of an attack.

        For class scores it is the log-odds against the first prediction. Otherwise it is a fixed random direction.
        """
        tensors = differentiable(output)
        scores = _main_output(tensors)
        is_unambiguous = len(tensors) == 1 or any(path in tensors for path in _MAIN_OUTPUTS)
        if is_unambiguous and _are_class_scores(scores):
            return self._odds_against_prediction(widened(scores))
        terms = []
        for tensor, noise in self.with_noise(tensors):
            terms.append((_without_infinities(widened(tensor)) * noise).sum().real)
        return _total(terms)

    def _odds_against_prediction(self, scores: Tensor) -> Tensor:
        """Return the log-odds. Cross-entropy rises with them, but its gradient is zero for a confident model."""
        classes = torch.arange(scores.shape[1], device=scores.device)
        is_predicted = classes == self._prediction(scores)[:, None]
        of_others = scores.masked_fill(is_predicted, -torch.inf).logsumexp(1)
        of_predicted = scores.masked_fill(~is_predicted, 0).sum(1)
        return (of_others - of_predicted).sum()

    def _function_loss(self, function: Callable[..., Any], output: Any) -> Tensor:
        loss = function(output) if self._targets is None else function(output, self._targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UsageError("the loss function must return a tensor with one element")
        return loss.reshape(())

    def _elementwise_loss(self, name: str, scores: Tensor) -> Tensor:
        targets = self._targets
        if targets is None:
            targets = self._noise(scores)
            if name.startswith("bce"):
                targets = targets > 0
        if targets.squeeze().shape != scores.squeeze().shape:
            raise _shape_error(name, scores, targets)
        # Autocast refuses binary cross-entropy.
        with torch.autocast(scores.device.type, enabled=False):
            return _ELEMENTWISE[name](scores, targets.to(scores).reshape(scores.shape))

    def _class_loss(self, name: str, scores: Tensor, predicted_labels: bool) -> Tensor:
        if scores.ndim < 2:
            raise UsageError(
                f"{name} needs scores of shape [batch, classes, ...], and the output is {_described(scores)}"
            )
        targets: Tensor | None = self._targets
        if targets is None:
            targets = self._made_up_labels(scores, predicted_labels)
        if targets.is_floating_point():
            # The targets are the probabilities of the classes.
            if name == "nll" or targets.shape != scores.shape:
                raise _shape_error(name, scores, targets, "; class labels need `dtype: int64`")
            return -(scores.log_softmax(1) * targets).sum(1).mean()
        # The classes may lie along the second axis or the last.
        if targets.shape == _shape_of_labels(scores):
            scores = scores.movedim(1, -1)
        elif targets.shape != scores.shape[:-1]:
            raise _shape_error(name, scores, targets)
        classes = scores.shape[-1]
        labels = targets.long().flatten()
        # The labels are checked once only, since that waits for the device.
        if self._targets is not None and not self._labels_checked:
            self._labels_checked = True
            _require_valid_labels(labels, classes)
        return _BY_CLASS[name](scores.reshape(-1, classes), labels)

    def _made_up_labels(self, scores: Tensor, predicted_labels: bool) -> Tensor:
        key = ("labels", scores.shape)
        if key not in self._kept:
            generator = private_generator(self._seed, "labels")
            drawn = torch.randint(scores.shape[1], _shape_of_labels(scores), generator=generator, device="cpu")
            self._kept[key] = self._prediction(scores) if predicted_labels else drawn.to(scores.device)
        return self._kept[key]

    def _prediction(self, scores: Tensor) -> Tensor:
        """Return the classes that the model predicted in the first step."""
        key = ("prediction", scores.shape)
        if key not in self._kept:
            self._kept[key] = scores.detach().argmax(1)
        return self._kept[key]

    def _noise(self, like: Tensor, position: int = 0) -> Tensor:
        """Return fixed, unequal values. Sums of equal ones are exact in any order, which would hide a race."""
        key = (position, like.shape, like.dtype, like.device)
        if key not in self._kept:
            purpose = f"output{position}" if position else "output"
            generator = private_generator(self._seed, purpose)
            drawn = torch.randn(like.shape, generator=generator, dtype=_noise_dtype(like), device="cpu")
            self._kept[key] = drawn.to(like.device, like.dtype)
        return self._kept[key]


def _part_of(output: Any, key: str) -> Any:
    """Return the entry, item or attribute of the output that `key` names."""
    if isinstance(output, Mapping) and key in output:
        return output[key]
    if isinstance(output, list | tuple) and key.isdecimal() and int(key) < len(output):
        return output[int(key)]
    if not isinstance(output, Tensor) and hasattr(output, key):
        return getattr(output, key)
    paths = ", ".join(f"output{path}" for path, _ in contents(output).tensors[:10])
    raise UsageError(f"loss.output: the model's output has no `{key}`; it holds {paths or 'no tensors'}")


def _default_name(targets: Tensor | None) -> str:
    if targets is None or targets.is_floating_point():
        return "mse"
    return "cross_entropy"


def _own_loss(tensors: Mapping[str, Tensor]) -> Tensor:
    """Return the entry called `loss`, or else the sum of the scalars, as detection models return them."""
    terms = [tensors[path].mean() for path in _OWN_LOSS if path in tensors]
    if not terms:
        terms = [tensor.reshape(()) for tensor in tensors.values() if tensor.numel() == 1]
    if not terms:
        raise UsageError("`loss: model` needs a scalar or an entry called `loss` in the model's output")
    return _total(terms)


def _main_output(tensors: Mapping[str, Tensor]) -> Tensor:
    """Return the tensor at a well-known path, or else the first."""
    for path in _MAIN_OUTPUTS:
        if path in tensors:
            return tensors[path]
    return next(iter(tensors.values()))


def _are_class_scores(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.shape[1] > 1 and tensor.is_floating_point()


def _shape_of_labels(scores: Tensor) -> tuple[int, ...]:
    """Return the shape of the labels for scores that have their classes along the second axis."""
    return (len(scores), *scores.shape[2:])


def _require_valid_labels(labels: Tensor, classes: int) -> None:
    """Raise UsageError for a label that is out of range, which would otherwise end in a device-side assert."""
    is_outside = (labels < 0) | (labels >= classes)
    if (is_outside & (labels != _IGNORED_LABEL)).any():
        raise UsageError(f"`targets` has labels outside 0 to {classes - 1}, the classes of the model's output")


def _noise_dtype(like: Tensor) -> torch.dtype:
    if like.dtype in (torch.float64, torch.complex128):
        return like.dtype
    if like.is_complex():
        return torch.complex64
    return torch.float32


def _total(terms: list[Tensor]) -> Tensor:
    """Return the sum of the terms, on the device of the first."""
    total = terms[0]
    for term in terms[1:]:
        total = total + term.to(terms[0].device)
    return total


def _without_infinities(tensor: Tensor) -> Tensor:
    """Zero the infinities, which masked scores have on purpose. NaN stays, since it must be seen."""
    return tensor.masked_fill(tensor.isinf(), 0)


def _described(tensor: Tensor) -> str:
    return dtype_and_shape(tensor.dtype, tuple(tensor.shape))


def _shape_error(name: str, scores: Tensor, targets: Tensor, hint: str = "") -> UsageError:
    return UsageError(
        f"{name} cannot compare the output, {_described(scores)}, with `targets`, {_described(targets)}{hint}"
    )
