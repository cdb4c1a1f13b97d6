"""The table of known ops, which findings, the forecast, `detaudit explain` and the docs all read."""

import re

from detaudit.ops import rows_indexing, rows_layers, rows_libraries
from detaudit.ops.known import KnownOp

# The rows were read from the source of these releases.
_FIRST_TORCH = (2, 11)
_LAST_TORCH = (2, 14)
DESCRIBED_TORCH = "torch {}.{} to {}.{}".format(*_FIRST_TORCH, *_LAST_TORCH)

ROWS: tuple[KnownOp, ...] = (*rows_layers.CUDA, *rows_indexing.CUDA, *rows_libraries.CUDA, *rows_indexing.CPU)


def _first_rows() -> dict[tuple[str, str], KnownOp]:
    """Return the first row for each op on each device type."""
    first: dict[tuple[str, str], KnownOp] = {}
    for row in ROWS:
        for op in row.ops:
            first.setdefault((op, row.device), row)
    return first


_BY_OP = _first_rows()
_BY_ID = {row.id: row for row in ROWS}


def describes(torch_version: str) -> bool:
    """Return whether the table covers this release of torch."""
    major_and_minor = re.findall(r"\d+", torch_version)[:2]
    release = tuple(map(int, major_and_minor))
    return _FIRST_TORCH <= release <= _LAST_TORCH


def plain_variant(op: str) -> str:
    """Drop the overload and the in-place mark: `aten.scatter_.src` becomes `aten.scatter`."""
    namespace_and_name = op.split(".")[:2]
    return ".".join(namespace_and_name).removesuffix("_")


def lookup(op: str, device: str) -> KnownOp | None:
    """Return the row that says how `op` can vary on a device type, or None if it is not known to.

    An op such as `scatter` has several rows, and this is the commonest. The recorder picks by the arguments.
    """
    return _BY_OP.get((plain_variant(op), device))


def flag_depends_on_arguments(op: str, device: str) -> bool:
    """Return whether what the deterministic flag does to `op` depends on its arguments."""
    name = plain_variant(op)
    flags = {row.flag for row in ROWS if row.device == device and name in row.ops}
    return len(flags) > 1


def by_id(row_id: str) -> KnownOp:
    return _BY_ID[row_id]
