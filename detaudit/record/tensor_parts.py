"""Finds the plain tensors inside other ones: those of vmap, wrapper subclasses, and sparse or nested tensors."""

from typing import Any

import torch

from detaudit.record import internals, patching

_C: Any = torch._C


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """Return the real tensor behind a wrapper that vmap or grad has handed out."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    # Batched gradients, as of `jacobian(vectorize=True)`, come from an older vmap. Its levels count from 1.
    level = 0
    while _C._functorch.is_legacy_batchedtensor(tensor):
        level += 1
        tensor = torch._remove_batch_dim(tensor, level, 1, 0)
    return tensor


def is_part(tensor: torch.Tensor) -> bool:
    """Return whether a strided tensor covers less than its whole storage."""
    return bool(tensor.nbytes < tensor.untyped_storage().nbytes())


def is_awaitable(tensor: object) -> bool:
    """Return whether this is the output of a functional collective, which waits for the work when it is used."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def wait_tensor(tensor: torch.Tensor) -> Any:
    """Have the current stream wait for the functional collective that fills the tensor."""
    return patching.pass_on(torch.ops._c10d_functional.wait_tensor, (tensor,), {})


def innermost(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensor, or the innermost ones that it wraps. Unlike `parts`, this runs no op and never waits."""
    found = []
    for part in _inner(tensor):
        found += innermost(part)
    return found or [tensor]


def is_unawaited(tensor: torch.Tensor) -> bool:
    """Return whether reading the tensor would wait for a functional collective."""
    if is_awaitable(tensor):
        return not tensor.completed  # type: ignore[attr-defined]
    return any(map(is_unawaited, _inner(tensor)))


def _inner(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors directly inside a wrapper subclass. Any other tensor has none."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return []
    found = []
    names = tensor.__tensor_flatten__()[0]
    for name in names:
        part = getattr(tensor, name)
        if isinstance(part, torch.Tensor):
            found.append(part)
    return found


def parts(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """Return the dense tensors inside a sparse, nested, quantized or wrapper tensor, or None for an ordinary one."""
    if is_awaitable(tensor):
        # This stands in for the program's own wait, which will find nothing left to wait for.
        with internals.modes_off():
            return [wait_tensor(tensor.elem)]  # type: ignore[attr-defined]
    if hasattr(tensor, "__tensor_flatten__"):
        return _inner(tensor)
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    if tensor.layout is torch.sparse_coo:
        return [tensor._values(), tensor._indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return None
