"""What the loops differentiate.

Nothing here may race on any device, or detaudit would blame its own code: class losses are
flattened to two dimensions, and labels are selected with masks, never with `gather` or an index.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from detaudit.errors import UsageError
from detaudit.tensors import contents, label
from detaudit.workloads.child.inputs import private_generator

_IGNORED_LABEL = -100
_MAIN_OUTPUTS = ("['logits']", ".logits", "['out']", "['sample']", ".sample")
_OWN_LOSS = ("['loss']", ".loss")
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
        if tensor.requires_grad and (tensor.is_nested or tensor.numel()):
            if tensor.is_nested:
                found[path] = tensor.values()
            else:
                found[path] = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return found


class Objective:
    """One run's loss, with the random values that it keeps from step to step."""

    def __init__(self, spec: Mapping[str, Any], targets: Any, function: Callable[..., Any] | None) -> None:
        loss = spec.get("loss") or {}
        self._seed: int = spec.get("seed", 0)
        self._name: str | None = loss.get("name")
        self._part: str | None = loss.get("output")
        self._function = function
        self._targets = targets
        self._kept: dict[tuple[object, ...], Tensor] = {}
        self._labels_checked = False
        self.is_given = bool(self._name or function or targets is not None)

    def select(self, output: Any) -> Any:
        """Return the part of the output that the spec names."""
        for step in self._part.split(".") if self._part else ():
            if isinstance(output, Mapping) and step in output:
                output = output[step]
            elif isinstance(output, list | tuple) and step.isdecimal() and int(step) < len(output):
                output = output[int(step)]
            elif not isinstance(output, Tensor) and hasattr(output, step):
                output = getattr(output, step)
            else:
                paths = ", ".join(f"output{path}" for path, _ in contents(output).tensors[:10])
                raise UsageError(f"loss.output: the model's output has no `{step}`; it holds {paths or 'no tensors'}")
        return output

    def with_noise(self, tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Pair each tensor with its noise. That goes by the order of the paths, since keys may vary between runs."""
        return [(tensors[path], self._noise(tensors[path], position)) for position, path in enumerate(sorted(tensors))]

    def _noise(self, like: Tensor, position: int = 0) -> Tensor:
        """Return fixed, unequal values. Sums of equal ones are exact in any order, which would hide a race."""
        key = position, like.shape, like.dtype, like.device
        if key not in self._kept:
            generator = private_generator(self._seed, f"output{position or ''}")
            dtype = torch.complex64 if like.is_complex() else torch.float32
            dtype = like.dtype if like.dtype in (torch.float64, torch.complex128) else dtype
            drawn = torch.randn(like.shape, generator=generator, dtype=dtype, device="cpu")
            self._kept[key] = drawn.to(like.device, like.dtype)
        return self._kept[key]

    def given(self, output: Any, *, predicted: bool = False) -> Tensor:
        """Return the spec's loss. Missing labels are random, or with `predicted` the model's first predictions."""
        if self._function:
            loss = self._function(output) if self._targets is None else self._function(output, self._targets)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise UsageError("the loss function must return a tensor with one element")
            return loss.reshape(())
        tensors = {path: tensor for path, tensor in contents(output).tensors if tensor.is_floating_point()}
        if not tensors:
            raise UsageError("the loss needs a floating-point tensor, and the model's output has none")
        if self._name == "model":
            return _own_loss(tensors)
        if self._targets is not None and not isinstance(self._targets, Tensor):
            raise UsageError("a built-in loss needs `targets` to be one tensor; for others, give `loss.function`")
        scores = _widened(_named(tensors, _MAIN_OUTPUTS, next(iter(tensors.values()))))
        targets = self._targets
        name = self._name or ("mse" if targets is None or targets.is_floating_point() else "cross_entropy")
        if name in ("cross_entropy", "nll"):
            return self._class_loss(name, scores, predicted)
        if targets is None:
            targets = self._noise(scores) > 0 if name.startswith("bce") else self._noise(scores)
        if targets.squeeze().shape != scores.squeeze().shape:
            raise _misfit(name, scores, targets)
        # Autocast refuses binary cross-entropy.
        with torch.autocast(scores.device.type, enabled=False):
            return _ELEMENTWISE[name](scores, targets.to(scores).reshape(scores.shape))

    def training(self, output: Any) -> Tensor:
        """Return the default training loss: the model's own, or else a pull towards fixed noise.

        The pull weakens with distance, and so cannot blow up.
        """
        tensors = differentiable(output)
        if any(path in tensors for path in _OWN_LOSS):
            return _own_loss(tensors)
        terms = []
        for tensor, noise in self.with_noise(tensors):
            distance = _finite(_widened(tensor) - noise).abs()
            terms.append(distance.square().log1p().mean())
        return _total(terms)

    def adversarial(self, output: Any) -> Tensor:
        """Return the default loss of an attack.

        For class scores it is the log-odds against the first prediction. Otherwise it is a fixed random direction.
        """
        tensors = differentiable(output)
        scores = _named(tensors, _MAIN_OUTPUTS, next(iter(tensors.values())))
        is_main = len(tensors) == 1 or any(path in tensors for path in _MAIN_OUTPUTS)
        if is_main and scores.ndim == 2 and scores.shape[1] > 1 and scores.is_floating_point():
            # Cross-entropy rises with these log-odds, but its gradient is zero for a confident model.
            scores = _widened(scores)
            chosen = torch.arange(scores.shape[1], device=scores.device) == self._prediction(scores)[:, None]
            return (scores.masked_fill(chosen, -torch.inf).logsumexp(1) - scores.masked_fill(~chosen, 0).sum(1)).sum()
        return _total([(_finite(_widened(t)) * noise).sum().real for t, noise in self.with_noise(tensors)])

    def _prediction(self, scores: Tensor) -> Tensor:
        key = "prediction", scores.shape
        if key not in self._kept:
            self._kept[key] = scores.detach().argmax(1)
        return self._kept[key]

    def _class_loss(self, name: str, scores: Tensor, predicted: bool) -> Tensor:
        targets: Tensor | None = self._targets
        if scores.ndim < 2:
            raise UsageError(f"{name} needs scores of shape [batch, classes, ...], and the output is {_label(scores)}")
        if targets is None:
            key = "labels", scores.shape
            if key not in self._kept:
                shape, generator = (len(scores), *scores.shape[2:]), private_generator(self._seed, "labels")
                drawn = torch.randint(scores.shape[1], shape, generator=generator, device="cpu")
                self._kept[key] = self._prediction(scores) if predicted else drawn.to(scores.device)
            targets = self._kept[key]
        loss = functional.cross_entropy if name == "cross_entropy" else functional.nll_loss
        if targets.is_floating_point():
            if name == "nll" or targets.shape != scores.shape:
                raise _misfit(name, scores, targets, "; class labels need `dtype: int64`")
            return -(scores.log_softmax(1) * targets).sum(1).mean()
        if targets.shape == (len(scores), *scores.shape[2:]):
            scores = scores.movedim(1, -1)
        elif targets.shape != scores.shape[:-1]:
            raise _misfit(name, scores, targets)
        classes, targets = scores.shape[-1], targets.long().flatten()
        # The labels are checked once only, since that waits for the device. Unchecked, a bad label would end in a
        # device-side assert.
        if self._targets is not None and not self._labels_checked:
            self._labels_checked = True
            if (((targets < 0) | (targets >= classes)) & (targets != _IGNORED_LABEL)).any():
                raise UsageError(f"`targets` has labels outside 0 to {classes - 1}, the classes of the model's output")
        return loss(scores.reshape(-1, classes), targets)


def _own_loss(tensors: Mapping[str, Tensor]) -> Tensor:
    """Return the entry called `loss`, or else the sum of the scalars, as detection models return them."""
    terms = [tensors[path].mean() for path in _OWN_LOSS if path in tensors]
    terms = terms or [tensor.reshape(()) for tensor in tensors.values() if tensor.numel() == 1]
    if not terms:
        raise UsageError("`loss: model` needs a scalar or an entry called `loss` in the model's output")
    return _total(terms)


def _named(tensors: Mapping[str, Tensor], paths: tuple[str, ...], default: Tensor) -> Tensor:
    return next((tensors[path] for path in paths if path in tensors), default)


def _total(terms: list[Tensor]) -> Tensor:
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def _finite(tensor: Tensor) -> Tensor:
    """Zero the infinities, which masked scores have on purpose. NaN stays, since it must be seen."""
    return tensor.masked_fill(tensor.isinf(), 0)


def _label(tensor: Tensor) -> str:
    return label(tensor.dtype, tuple(tensor.shape))


def _misfit(name: str, scores: Tensor, targets: Tensor, hint: str = "") -> UsageError:
    return UsageError(f"{name} cannot compare the output, {_label(scores)}, with `targets`, {_label(targets)}{hint}")
