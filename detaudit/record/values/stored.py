"""Keeps tensors in a store. Each becomes a block, and a small description that can be put under a key."""

import io
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

import torch

from detaudit.record import internals
from detaudit.record.store import Block, Store
from detaudit.record.values.host import dense, fingerprint, is_strided, memory_of

# A store has at most one table, under this key.
_TABLE = 0


class StoredTensor(NamedTuple):
    block: Block
    dtype: torch.dtype
    shape: tuple[int, ...]
    # A sparse tensor has no single stretch of memory, so its block is what `torch.save` made of it.
    is_serialized: bool = False
    # Only the entries of a table have these two.
    fingerprint: int = 0
    wants_gradient: bool = False

    def load(self) -> torch.Tensor:
        """Return the tensor. It is memory-mapped, and holds a file open for as long as it lives."""
        with internals.plain_torch():
            if self.is_serialized:
                loaded: torch.Tensor = torch.load(io.BytesIO(self.block.load()), weights_only=True)
                return loaded
            if not self.block.size:
                return torch.empty(self.shape, dtype=self.dtype, device="cpu")
            return torch.frombuffer(self.block.load(), dtype=self.dtype).view(self.shape)


def store_tensor(store: Store, tensor: torch.Tensor) -> StoredTensor:
    """Store a tensor that `on_host` or `dense` has returned, or a sparse one on the CPU."""
    if is_strided(tensor):
        return StoredTensor(store.add_block(memory_of(tensor)), tensor.dtype, tuple(tensor.shape))
    serialized = io.BytesIO()
    torch.save(tensor, serialized)
    return StoredTensor(store.add_block(serialized.getbuffer()), tensor.dtype, tuple(tensor.shape), is_serialized=True)


# A table has a row for each key, and a row has a tensor for each name.
Table = dict[Hashable, dict[str, StoredTensor]]


def read_table(store: Store) -> Table:
    return store.get(_TABLE) or {}


class TableWriter:
    """Stores many tensors for a later run, which gets them all with `read_table`. Equal tensors are written once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._table: Table = {}
        self._blocks: dict[tuple[int, int], Block] = {}
        self._delete_earlier_table()

    @property
    def size(self) -> int:
        return self._store.bytes_written

    def row(self, key: Hashable) -> dict[str, StoredTensor]:
        """Return the row under `key`, which is added if it is new."""
        return self._table.setdefault(key, {})

    def add(self, key: Hashable, name: str, tensor: torch.Tensor, *, wants_gradient: bool = False) -> None:
        values = dense(tensor)
        hashed = fingerprint(values)
        content = hashed, values.nbytes
        if content not in self._blocks:
            self._blocks[content] = self._store.add_block(memory_of(values))
        self.row(key)[name] = StoredTensor(
            self._blocks[content], values.dtype, tuple(values.shape), fingerprint=hashed, wants_gradient=wants_gradient
        )

    def close(self) -> None:
        self._store.close()
        self._store.put(_TABLE, self._table)

    def _delete_earlier_table(self) -> None:
        """Free the space of the table that this one replaces. Another process may still be writing the other files."""
        earlier = read_table(self._store)
        paths = {stored.block.path for row in earlier.values() for stored in row.values()}
        self._store.path(_TABLE).unlink(missing_ok=True)
        for path in paths:
            Path(path).unlink(missing_ok=True)
