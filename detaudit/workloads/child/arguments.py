"""Moves a model's arguments to the device once, and hands each step fresh copies of them."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detaudit.tensors import rebuild

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def move(value: Any, device: torch.device) -> Any:
    """Move all that `value` holds to the device. Objects with a `to` of their own are moved by it."""

    def moved(item: Any) -> Any:
        if not isinstance(item, Tensor):
            result = item.to(device)
            return item if result is None else result
        if item.device == device:
            return item
        return item.detach().to(device).requires_grad_(item.requires_grad)

    return rebuild(value, moved, _has_to_method)


def positional_names(function: Callable[..., Any], count: int, skip: int = 0) -> list[str]:
    """Return names for `count` positional arguments after the first `skip`, from the signature where possible."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    declared = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
    names = declared[skip : skip + count]
    return names + [f"input{index}" for index in range(len(names), count)]


class Arguments:
    """Holds the inputs as leaves of its own, so that neither the model nor autograd can change the caller's."""

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        stated_requires_grad: Mapping[int, bool] | None = None,
    ) -> None:
        """`stated_requires_grad` has the spec's `requires_grad` for those tensors that state it, by their id."""
        self._positional_count = len(args)
        self._keywords = list(kwargs)
        # This has the same for the leaves, by their id. A tensor that already requires grad counts as stating it.
        self._stated_requires_grad: dict[int, bool] = {}

        def detached(tensor: Tensor) -> Tensor:
            leaf = tensor.detach()
            if tensor.is_inference():
                leaf = leaf.clone()
            if stated_requires_grad and id(tensor) in stated_requires_grad:
                self._stated_requires_grad[id(leaf)] = stated_requires_grad[id(tensor)]
            elif tensor.requires_grad:
                self._stated_requires_grad[id(leaf)] = True
            return leaf

        self._values: list[Any] = rebuild([*args, *kwargs.values()], detached)
        self.names = [*positional_names(model.forward, len(args)), *kwargs]

    @property
    def by_name(self) -> dict[str, Any]:
        return dict(zip(self.names, self._values, strict=True))

    def differentiable(self, names: Collection[str] | None = None, *, stated_only: bool = False) -> dict[str, Tensor]:
        """Return the floating-point leaves of the arguments called `names`.

        Without `names`, a leaf is included as its `requires_grad` was stated, and otherwise unless it is a mask. With
        `stated_only`, only those that were stated to require grad are included.
        """
        found: dict[str, Tensor] = {}
        for name, value in self.by_name.items():
            if names is not None and name not in names:
                continue
            # A mask that requires grad sends attention to another backend than the one the model uses.
            by_default = not stated_only and "mask" not in name.lower()
            for path, leaf in _leaves_by_path(name, value).items():
                is_chosen = names is not None or self._stated_requires_grad.get(id(leaf), by_default)
                is_new = all(leaf is not other for other in found.values())
                if is_chosen and is_new and _can_have_gradient(leaf):
                    found[path] = leaf
        return found

    def copies(self) -> tuple[list[Any], dict[str, Any]]:
        """Clone the inputs for one step. The model may change them in place, and gradients still reach the leaves."""
        values = rebuild(self._values, _clone_if_dense)
        args = values[: self._positional_count]
        kwargs = dict(zip(self._keywords, values[self._positional_count :], strict=True))
        return args, kwargs


def _has_to_method(item: object) -> bool:
    return inspect.isroutine(getattr(type(item), "to", None))


def _leaves_by_path(name: str, value: Any) -> dict[str, Tensor]:
    """Return the tensors in the argument called `name`. If there are several, they are numbered."""
    leaves: list[Tensor] = []

    def collect(leaf: Tensor) -> Tensor:
        leaves.append(leaf)
        return leaf

    rebuild(value, collect)
    if len(leaves) == 1:
        return {name: leaves[0]}
    return {f"{name}[{index}]": leaf for index, leaf in enumerate(leaves)}


def _can_have_gradient(tensor: Tensor) -> bool:
    return _is_dense(tensor) and (tensor.is_floating_point() or tensor.is_complex())


def _clone_if_dense(tensor: Tensor) -> Tensor:
    return tensor.clone() if _is_dense(tensor) else tensor


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
