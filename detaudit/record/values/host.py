"""Brings a tensor's values to the CPU, and reads their bits there."""

import ctypes

import torch
import xxhash

from detaudit.record import internals, tensor_parts

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense CPU copy of the values, which the caller owns."""
    with internals.plain_torch():
        tensor = tensor_parts.unwrap(tensor).detach()
        if tensor.layout is not torch.strided and not tensor.is_nested:
            tensor = tensor.to_dense()
        else:
            parts = tensor_parts.parts(tensor)
            if parts is not None:
                return _joined_on_host(parts)
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return copy.copy_(tensor.cpu())


def _joined_on_host(parts: list[torch.Tensor]) -> torch.Tensor:
    if len(parts) == 1:
        return on_host(parts[0])
    return torch.cat([on_host(part).flatten() for part in parts])


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values as a contiguous tensor on the CPU. Unlike `on_host`, this copies only if it must."""
    if is_plain_and_strided(tensor) and tensor.is_cpu and tensor.is_contiguous():
        return tensor.detach()
    return on_host(tensor)


def is_plain_and_strided(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's values are just what its storage holds at its strides."""
    is_plain = type(tensor) in internals.PLAIN and tensor_parts.unwrap(tensor) is tensor
    return is_plain and is_strided(tensor) and not (tensor.is_conj() or tensor.is_neg())


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a tensor that `dense` or `on_host` has returned."""
    # `numpy()` is avoided, since it forbids resizing the program's tensor ever after.
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(internals.data_ptr(tensor)))


def fingerprint(tensor: torch.Tensor) -> int:
    """Return a hash of the bytes and the shape of a tensor that `dense` has returned."""
    return xxhash.xxh3_64_intdigest(memory_of(tensor), hash(tensor.shape) % 2**32)


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements as flat integers with the same bits. A complex element gives two."""
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    if flat.is_complex():
        flat = torch.view_as_real(flat).reshape(-1)
    return flat.view(_INTEGERS_BY_SIZE[flat.element_size()])


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    # torch.equal on the values would reject matching NaNs and accept -0.0 for 0.0.
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.layout is not torch.strided:
        first = on_host(first)
        second = on_host(second)
    with internals.syncs_allowed():
        return torch.equal(bits_of(first), bits_of(second))
