"""The update rules of FGSM, BIM, PGD and MIM. Norms are taken for each sample along the first dimension."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from detaudit.errors import UsageError
from detaudit.workloads.child.losses import widened
from detaudit.workloads.child.specs import attack_method, stated

_DEFAULT_EPS = 8 / 255


class Perturbation:
    """Moves one input within `eps` of its clean value, in place."""

    def __init__(self, name: str, leaf: Tensor, settings: Mapping[str, Any], generator: torch.Generator) -> None:
        given = stated(settings)
        method = attack_method(settings)
        self.leaf = leaf
        self._is_l2 = given.get("norm") == "l2"
        self._eps: float = given.get("eps", _DEFAULT_EPS)
        default_step_size = self._eps if method == "fgsm" else self._eps / 4
        self._step_size: float = given.get("step_size", default_step_size)
        # A targeted attack lowers the loss, and any other raises it.
        self._sign = -1 if given.get("targeted") else 1
        self._uses_momentum = method == "mim"
        self._decay: float = given.get("decay", 1.0)
        self._momentum: Tensor | None = None
        self._clean = widened(leaf.detach())
        self._range = _valid_range(name, self._clean, given.get("clamp", "auto"))
        # The leaf still shares the caller's storage, which must not be changed.
        leaf.data = leaf.detach().clone()
        if given.get("random_start", method == "pgd"):
            self._place(self._random_offset(generator).to(self._clean))

    def advance(self, gradient: Tensor) -> None:
        """Take one step of the attack."""
        direction = widened(gradient.to_dense())
        if self._uses_momentum:
            direction = direction / _nonzero(_sample_sums(direction.abs()))
            if self._momentum is not None:
                direction = self._decay * self._momentum + direction
            self._momentum = direction
        direction = _unit_length(direction) if self._is_l2 else direction.sign()
        self._place(self.leaf.detach() + self._sign * self._step_size * direction - self._clean)

    def _place(self, offset: Tensor) -> None:
        """Set the input to its clean value plus `offset`, limited to the `eps` ball and to the valid range."""
        if self._is_l2:
            offset = offset * (self._eps / _l2_norms(offset)).clamp(max=1)
        else:
            offset = offset.clamp(-self._eps, self._eps)
        value = self._clean + offset
        with torch.no_grad():
            if self._range:
                value = value.clamp(*self._range)
            self.leaf.copy_(value)

    def _random_offset(self, generator: torch.Generator) -> Tensor:
        """Draw an offset, uniformly over the ball."""
        offset = torch.empty(self.leaf.shape, dtype=torch.float32, device="cpu")
        if not self._is_l2:
            return offset.uniform_(-self._eps, self._eps, generator=generator)
        direction = _unit_length(offset.normal_(generator=generator))
        radius = _sample_sums(direction).uniform_(generator=generator)
        # A ball's volume grows with its radius to the power of its dimensions, so the draw's root is taken.
        exponent = radius.numel() / max(offset.numel(), 1)
        return direction * self._eps * radius**exponent


def _valid_range(name: str, clean: Tensor, clamp: Any) -> tuple[float, float] | None:
    """Return the range to clamp to, or None. `auto` means 0 to 1, if the clean input lies within that."""
    if clamp == "none":
        return None
    low, high = (0.0, 1.0) if clamp == "auto" else clamp
    if ((clean >= low) & (clean <= high)).all():
        return low, high
    if clamp == "auto":
        return None
    raise UsageError(f"attack.clamp is [{low:g}, {high:g}], but the input `{name}` has values outside that range")


def _sample_sums(values: Tensor) -> Tensor:
    """Return the sum of each sample, shaped to broadcast. A vector counts as one sample."""
    if values.ndim <= 1:
        return values.sum()
    return values.sum(tuple(range(1, values.ndim)), keepdim=True)


def _l2_norms(values: Tensor) -> Tensor:
    return _sample_sums(values.square()).sqrt()


def _unit_length(values: Tensor) -> Tensor:
    # The values are scaled first, since the squares of a small gradient underflow.
    values = values / _nonzero(_sample_sums(values.abs()))
    return values / _nonzero(_l2_norms(values))


def _nonzero(norms: Tensor) -> Tensor:
    return norms.clamp(min=torch.finfo(norms.dtype).tiny)
