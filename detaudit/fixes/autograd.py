"""What the drop-ins share: a way to join torch's own forward pass to a backward pass that sums in a fixed order.

Padding, resizing and average pooling are linear in their input. The backward pass of a linear map is its transpose, so
each drop-in only has to supply that to `linear`.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from detaudit.fixes import private

P = ParamSpec("P")
R = TypeVar("R")
Map = Callable[..., Tensor]

_CHANNELS_LAST_BY_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}


def drop_in(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function honour `__torch_function__`, as those of `torch.nn.functional` do, and keep it uncompiled."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():
            # Inductor would turn the ordered sums back into atomic adds.
            return cast(R, torch.compiler.disable(function)(*args, **kwargs))
        arguments = (*args, *kwargs.values())
        if has_torch_function(arguments):
            return handle_torch_function(call, arguments, *args, **kwargs)
        return function(*args, **kwargs)

    return call


def needs_backward(tensor: Tensor) -> bool:
    """Return whether a backward pass may reach `tensor`."""
    if not torch.is_grad_enabled():
        return False
    # Under vmap a tensor does not say that it requires a gradient.
    return tensor.requires_grad or private.under_func_transform()


def has_no_values(tensor: Tensor) -> bool:
    return tensor.numel() == 0 or tensor.is_meta


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to sum values of `dtype`, which is at least float32."""
    return torch.promote_types(dtype, torch.float32)


def layout_of(tensor: Tensor) -> torch.memory_format:
    """Return channels-last if the tensor is in that memory format and is not also contiguous, or else contiguous."""
    channels_last = _CHANNELS_LAST_BY_RANK.get(tensor.dim())
    if channels_last is None or tensor.is_contiguous():
        return torch.contiguous_format
    if tensor.is_contiguous(memory_format=channels_last):
        return channels_last
    return torch.contiguous_format


def slice_last_axes(tensor: Tensor, slices: Iterable[slice]) -> Tensor:
    """Return `tensor[..., *slices]`, which is a syntax error in Python 3.10."""
    index: tuple[Any, ...] = (..., *slices)
    return tensor[index]


class SliceBySlice(torch.autograd.Function):
    """An autograd function that `vmap` runs once for each slice of the batch."""

    apply: ClassVar[Callable[..., Any]]

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, int]:
        """Return the outputs for the whole batch, and the dimension in which they are stacked."""
        results = [cls.apply(*_arguments_at(index, args, in_dims)) for index in range(info.batch_size)]
        if isinstance(results[0], tuple):
            return tuple(torch.stack(outputs) for outputs in zip(*results, strict=True)), 0
        return torch.stack(results), 0


def _arguments_at(index: int, args: tuple[Any, ...], batch_dims: tuple[Any, ...]) -> Iterator[Any]:
    """Yield the arguments for one slice of the batch. An argument with no batch dimension is the same for all."""
    for argument, batch_dim in zip(args, batch_dims, strict=True):
        if isinstance(batch_dim, int):
            yield argument.select(batch_dim, index)
        else:
            yield argument


class _Linear(SliceBySlice):
    """The autograd function behind `linear`."""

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
        tensor_grad = linear(grad, ctx.transpose, ctx.map, *indices)
        # The two maps and the indices have no gradients.
        no_grads = [None] * (2 + len(indices))
        return tensor_grad, *no_grads

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return linear(tangent, ctx.map, ctx.transpose, *ctx.saved_tensors).to(ctx.dtype)


def linear(tensor: Tensor, forward: Map, transpose: Map, *indices: Tensor) -> Tensor:
    """Return `forward(tensor, *indices)` for a linear map, with `transpose` as its backward pass.

    The two are each other's backward pass, so derivatives of any order are deterministic. `indices` are integer tensors
    that both maps need, such as the positions of maxima.
    """
    if not torch.is_grad_enabled() and not private.under_func_transform():
        return forward(tensor, *indices)
    return cast(Tensor, _Linear.apply(tensor, forward, transpose, *indices))
