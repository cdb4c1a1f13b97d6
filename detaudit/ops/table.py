"""The table of known ops, which findings, the forecast, `detaudit explain` and the docs all read."""

import re

from detaudit.ops import rows_indexing, rows_layers, rows_libraries
from detaudit.ops.known import Flag, KnownOp, Seen, SteadyOp
from detaudit.ops.rows_steady import STEADY

__all__ = [
    "DESCRIBED",
    "ROWS",
    "STEADY",
    "Flag",
    "KnownOp",
    "Seen",
    "SteadyOp",
    "by_id",
    "describes",
    "is_ambiguous",
    "lookup",
    "plain_variant",
]

# The rows were read from the source of these releases.
_FIRST_TORCH, _LAST_TORCH = (2, 11), (2, 14)
DESCRIBED = "torch {}.{} to {}.{}".format(*_FIRST_TORCH, *_LAST_TORCH)
ROWS: tuple[KnownOp, ...] = (*rows_layers.CUDA, *rows_indexing.CUDA, *rows_libraries.CUDA, *rows_indexing.CPU)
_BY_ID = {row.id: row for row in ROWS}
# The rows are reversed so that the first row for an op wins.
_BY_OP = {(op, row.device): row for row in reversed(ROWS) for op in row.ops}


def describes(torch_version: str) -> bool:
    """Return whether the table covers this release of torch."""
    return _FIRST_TORCH <= tuple(map(int, re.findall(r"\d+", torch_version)[:2])) <= _LAST_TORCH


def plain_variant(op: str) -> str:
    """Drop the overload and the in-place mark: `aten.scatter_.src` becomes `aten.scatter`."""
    return ".".join(op.split(".")[:2]).removesuffix("_")


def lookup(op: str, device: str) -> KnownOp | None:
    """Return the row that says how `op` can vary on a device type, or None if it is not known to.

    An op such as `scatter` has several rows, and this is the commonest. The recorder picks by the arguments.
    """
    return _BY_OP.get((plain_variant(op), device))


def is_ambiguous(op: str, device: str) -> bool:
    """Return whether what the deterministic flag does to `op` depends on its arguments."""
    return len({row.flag for row in ROWS if row.device == device and plain_variant(op) in row.ops}) > 1


def by_id(row_id: str) -> KnownOp:
    return _BY_ID[row_id]
