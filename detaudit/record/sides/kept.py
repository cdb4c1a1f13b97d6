"""Stores the tensors that one run keeps on disk for a later one. Equal tensors are written once.

A `.values` file has their bytes, one after another. An `.index` file has a pickled dict that gives, for each key, a
`Ref` for each name.
"""

import ctypes
import mmap
import pickle
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash

from detaudit.errors import RunError
from detaudit.record import internals, tensor_parts
from detaudit.record.values.sizes import on_host

_ALIGNMENT = 64


class Ref(NamedTuple):
    """Where a kept tensor is in the file of values, and what it was like."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    fingerprint: int
    wants_gradient: bool


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values as a contiguous tensor on the CPU. Unlike `on_host`, this copies only if it must."""
    plain = type(tensor) in internals.PLAIN and tensor_parts.unwrap(tensor) is tensor and is_strided(tensor)
    if plain and tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor.detach()
    return on_host(tensor)


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def fingerprint(block: torch.Tensor) -> int:
    """Return a hash of the bytes and the shape of a tensor that `dense` has returned."""
    return xxhash.xxh3_64_intdigest(_memory(block), hash(block.shape) % 2**32)


def _memory(block: torch.Tensor) -> memoryview:
    # `numpy()` is avoided, since it forbids resizing the program's tensor ever after.
    return memoryview((ctypes.c_char * block.nbytes).from_address(internals.data_ptr(block)))


class Keeper:
    """Writes the two files."""

    def __init__(self, path: Path) -> None:
        self._path, self.size = path, 0
        self._file = path.with_suffix(".values").open("wb")
        self._offsets: dict[tuple[int, int], int] = {}
        self._index: dict[Hashable, dict[str, Ref]] = {}

    def add(self, key: Hashable, name: str, tensor: torch.Tensor, *, wants_gradient: bool = False) -> None:
        block = dense(tensor)
        content = fingerprint(block), block.nbytes
        if content not in self._offsets:
            self._offsets[content], padding = self.size, -block.nbytes % _ALIGNMENT
            try:
                self._file.write(_memory(block))
                self._file.write(bytes(padding))
                # Without the flush, a forked child would write the buffer again.
                self._file.flush()
            except OSError as error:
                raise RunError(f"cannot keep values in {self._path.parent}: {error.strerror}; set TMPDIR") from None
            self.size += block.nbytes + padding
        ref = Ref(self._offsets[content], block.dtype, tuple(block.shape), content[0], wants_gradient)
        self.touch(key)[name] = ref

    def touch(self, key: Hashable) -> dict[str, Ref]:
        return self._index.setdefault(key, {})

    def close(self) -> None:
        self._file.close()
        self._path.with_suffix(".index").write_bytes(pickle.dumps(self._index))


class Kept:
    """Reads the two files. If there are none, the index is empty."""

    def __init__(self, path: Path) -> None:
        self._values, index = path.with_suffix(".values"), path.with_suffix(".index")
        self.index: dict[Hashable, dict[str, Ref]] = pickle.loads(index.read_bytes()) if index.exists() else {}

    def load(self, ref: Ref) -> torch.Tensor:
        """Return a kept tensor. It is memory-mapped, so only the part that is used is read, and nothing stays."""
        elements, lead = torch.Size(ref.shape).numel(), ref.offset % mmap.ALLOCATIONGRANULARITY
        if not elements:
            return torch.empty(ref.shape, dtype=ref.dtype, device="cpu")
        with self._values.open("rb") as file:
            length = lead + elements * ref.dtype.itemsize
            memory = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=ref.offset - lead)
        return torch.frombuffer(memory, dtype=ref.dtype, count=elements, offset=lead).view(ref.shape)
