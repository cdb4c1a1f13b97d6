"""A model's arguments: moved to the device once, and handed to each step as fresh copies."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detaudit.tensors import rebuild


def move(value: Any, device: torch.device) -> Any:
    """Move all that `value` holds to the device. Objects with a `to` of their own are moved by it."""

    def moved(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item if item.device == device else item.detach().to(device).requires_grad_(item.requires_grad)
        result = item.to(device)
        return item if result is None else result

    return rebuild(value, moved, lambda item: inspect.isroutine(getattr(type(item), "to", None)))


def positional_names(function: Callable[..., Any], count: int, skip: int = 0) -> list[str]:
    """Return names for `count` positional arguments after the first `skip`, from the signature where possible."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][skip : skip + count]
    return names + [f"input{index}" for index in range(len(names), count)]


class Arguments:
    """Holds the inputs as leaves of its own, so that neither the model nor autograd can change the caller's."""

    def __init__(
        self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], wishes: Mapping[int, bool] | None = None
    ) -> None:
        """`wishes` has the spec's `requires_grad` for those tensors that state it, by their id."""
        self._count = len(args)
        self._keywords = list(kwargs)
        self._wishes: dict[int, bool] = {}

        def detached(tensor: Tensor) -> Tensor:
            leaf = tensor.detach().clone() if tensor.is_inference() else tensor.detach()
            if (wish := (wishes or {}).get(id(tensor), tensor.requires_grad or None)) is not None:
                self._wishes[id(leaf)] = wish
            return leaf

        self._values: list[Any] = rebuild([*args, *kwargs.values()], detached)
        self.names = [*positional_names(model.forward, len(args)), *kwargs]

    @property
    def by_name(self) -> dict[str, Any]:
        return dict(zip(self.names, self._values, strict=True))

    def differentiable(self, names: Collection[str] | None = None, *, wished_only: bool = False) -> dict[str, Tensor]:
        """Return the floating-point leaves of the arguments called `names`.

        By default, a leaf is included as its `requires_grad` was stated, and otherwise unless it is a mask. With
        `wished_only`, only those that were stated to require grad are included.
        """
        found: dict[str, Tensor] = {}
        for name, value in self.by_name.items():
            leaves: list[Tensor] = []
            rebuild(value, lambda leaf, leaves=leaves: leaves.append(leaf) or leaf)  # type: ignore[misc]
            # A mask that requires grad sends attention to another backend than the one the model uses.
            usual = not wished_only and "mask" not in name.lower()
            for index, leaf in enumerate(leaves):
                chosen = self._wishes.get(id(leaf), usual) if names is None else name in names
                floating = _is_dense(leaf) and (leaf.is_floating_point() or leaf.is_complex())
                if chosen and floating and not any(leaf is other for other in found.values()):
                    found[f"{name}[{index}]" if len(leaves) > 1 else name] = leaf
        return found

    def copies(self) -> tuple[list[Any], dict[str, Any]]:
        """Clone the inputs for one step. The model may change them in place, and gradients still reach the leaves."""
        values = rebuild(self._values, lambda leaf: leaf.clone() if _is_dense(leaf) else leaf)
        return values[: self._count], dict(zip(self._keywords, values[self._count :], strict=True))


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
