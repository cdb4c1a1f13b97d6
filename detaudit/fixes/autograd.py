"""What the drop-ins share: a way to join torch's own forward pass to a backward pass that sums in a fixed order.

Padding, resizing and average pooling are linear in their input. The backward pass of a linear map is its transpose, so
each drop-in only has to supply that to `linear`.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from detaudit.fixes import private

P = ParamSpec("P")
R = TypeVar("R")
Map = Callable[..., Tensor]


def drop_in(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function honour `__torch_function__`, as those of `torch.nn.functional` do, and keep it uncompiled."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():
            # Inductor would turn the ordered sums back into atomic adds.
            return cast(R, torch.compiler.disable(function)(*args, **kwargs))
        values = (*args, *kwargs.values())
        if has_torch_function(values):
            return handle_torch_function(call, values, *args, **kwargs)
        return function(*args, **kwargs)

    return call


def needs_backward(tensor: Tensor) -> bool:
    # Under vmap a tensor does not say that it requires a gradient.
    return torch.is_grad_enabled() and (tensor.requires_grad or private.under_func_transform())


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to sum values of `dtype`, which is at least float32."""
    return torch.promote_types(dtype, torch.float32)


def layout_of(tensor: Tensor) -> torch.memory_format:
    """Return the tensor's memory format: channels-last if it is only that, and otherwise contiguous."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    if layout is not None and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=layout):
        return layout
    return torch.contiguous_format


def part(tensor: Tensor, last_axes: Iterable[slice]) -> Tensor:
    """Return `tensor[..., *last_axes]`."""
    index: tuple[Any, ...] = (..., *last_axes)
    return tensor[index]


class SliceBySlice(torch.autograd.Function):
    """An autograd function that `vmap` runs once for each slice of the batch."""

    apply: ClassVar[Callable[..., Any]]

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, int]:
        def sliced(index: int) -> list[Any]:
            return [a.select(d, index) if isinstance(d, int) else a for a, d in zip(args, in_dims, strict=True)]

        results = [cls.apply(*sliced(index)) for index in range(info.batch_size)]
        if isinstance(results[0], tuple):
            return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), 0
        return torch.stack(results), 0


class _Linear(SliceBySlice):
    @staticmethod
    def forward(tensor: Tensor, forward: Map, transpose: Map, *indices: Tensor) -> Tensor:
        result = forward(tensor, *indices)
        # Autograd forbids in-place changes to a view that leaves a custom function.
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.map, ctx.transpose, *indices = inputs
        ctx.dtype = output.dtype
        ctx.save_for_backward(*indices)
        ctx.save_for_forward(*indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indices = ctx.saved_tensors
        return linear(grad, ctx.transpose, ctx.map, *indices), None, None, *(None for _ in indices)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return linear(tangent, ctx.map, ctx.transpose, *ctx.saved_tensors).to(ctx.dtype)


def linear(tensor: Tensor, forward: Map, transpose: Map, *indices: Tensor) -> Tensor:
    """Return `forward(tensor, *indices)` for a linear map, with `transpose` as its backward pass.

    The two are each other's backward pass, so derivatives of any order are deterministic.
    """
    if not torch.is_grad_enabled() and not private.under_func_transform():
        return forward(tensor, *indices)
    return cast(Tensor, _Linear.apply(tensor, forward, transpose, *indices))
